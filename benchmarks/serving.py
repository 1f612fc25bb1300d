"""What a server cares about besides steady speed: new sizes, and memory."""

from __future__ import annotations

import ctypes
import gc
import random
import sys
from functools import partial

import torch

import full_size
import fxx
import zoo
from measure import cpu_seconds, in_new_process, peak_resident_bytes, verdict


@torch.no_grad()
def shapes() -> None:
    """MiniLM on 500 pairs of batch and length, each seen for the first time."""
    model = zoo.seeded(full_size.MODELS["MiniLM, 1 x 16"])().module
    sizes = [(batch, length) for batch in range(1, 6) for length in range(4, 104)]
    random.Random(0).shuffle(sizes)
    modules, totals = (fxx.compile(model), model), [0.0, 0.0]
    for batch, length in sizes:
        inputs = zoo.text(batch, length)
        for i, module in enumerate(modules):
            totals[i] += cpu_seconds(partial(module, **inputs))
    print(
        f"500 new sizes on MiniLM, with all capture, s: fxx {totals[0]:.1f}, eager {totals[1]:.1f}"
    )
    verdict("ratio", totals[1] / totals[0], 1)


def memory() -> None:
    [eager], [compiled], [lowered] = (
        in_new_process("serving.py", tool, runs=1) for tool in ("eager", "compile", "lower")
    )
    verdict("BERT-base, peak of compile over eager's", compiled / eager, 1.15, at_most=True)
    verdict("a lowered BERT-base over its weights", lowered, 1.15, at_most=True)


def resident_bytes() -> int:
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) * 1024 for line in status if line.startswith("VmRSS"))


@torch.no_grad()
def memory_of(tool: str) -> float:
    """The peak from before the model is built, or for `lower` what it adds over the weights."""
    torch.set_num_threads(1)
    full_size.build("MiniLM, 1 x 16")(*zoo.text(1, 16).values())  # Loads the libraries.
    start = resident_bytes()
    model = full_size.build("BERT-base, 1 x 128")
    before = resident_bytes()
    module = full_size.TOOLS[tool](model, "")
    for _ in range(4):
        module(*model.inputs)
    if tool == "lower":
        return (resident_bytes() - before) / sum(p.nbytes for p in model.parameters())
    return peak_resident_bytes() - start


if __name__ == "__main__":
    print(memory_of(sys.argv[1]))
