"""Prints the MEASURES of `fxx` or of `torch.fx` on a graph of 100,000 nodes."""

import copy
import gc
import importlib
import operator
import sys
from types import ModuleType
from typing import Any

import torch

from measure import cpu_seconds, peak_resident_bytes

MEASURES = [
    "copy, ms",
    "lint, ms",
    "dead code, ms",
    "replace_pattern, ms",
    "graph, MiB",
    "peak, MiB",
]


def build(fx: ModuleType, blocks: int) -> Any:
    """A block has five nodes, of which one is dead. One block in 200 matches the pattern: the time
    that torch.fx takes grows with the matches times the nodes."""
    graph = fx.Graph()
    x = graph.placeholder("x")
    for block in range(blocks):
        y = graph.call_function(operator.add, (x, 1 + block % 200))
        y = graph.call_method("tanh", (graph.call_function(torch.relu, (y,)),))
        graph.call_method("neg", (y,))
        x = graph.call_function(operator.mul, (y, x))
    graph.output(x)
    return graph


def measure(fx: ModuleType, blocks: int) -> list[float]:
    before = peak_resident_bytes()
    graph = build(fx, blocks)
    kept = peak_resident_bytes() - before
    gm, copies, matches = fx.GraphModule({}, graph), [], []

    def replace() -> None:
        matches.extend(
            fx.replace_pattern(gm, lambda a: torch.relu(a + 1), lambda a: a.clamp(min=-1) + 1)
        )

    times = []
    for step in (
        lambda: copies.append(copy.deepcopy(graph)),
        graph.lint,
        graph.eliminate_dead_code,
        replace,
    ):
        gc.collect()
        times.append(cpu_seconds(step) * 1e3)
    peak = peak_resident_bytes() - before
    assert (len(copies[0].nodes), len(graph.nodes)) == (blocks * 5 + 2, blocks * 4 + 2)
    assert len(matches) == blocks // 200
    assert gm(torch.zeros(1)) == 0
    return [*times, kept / 2**20, peak / 2**20]


if __name__ == "__main__":
    library = importlib.import_module(sys.argv[1])
    measure(library, 200)
    print(*measure(library, 20_000))
