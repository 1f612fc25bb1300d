"""The measures that the benchmarks and the demo share. See docs/benchmarks.md for the method."""

from __future__ import annotations

import copy
import gc
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from timeit import timeit
from typing import Any

import torch
from torch import nn
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

Capture = Callable[[nn.Module, tuple[Any, ...], dict[str, Any]], nn.Module]
Inputs = tuple[tuple[Any, ...], dict[str, Any]]


def verdict(what: str, value: float, target: float, *, at_most: bool = False) -> None:
    met = value <= target if at_most else value >= target
    bound = "at most" if at_most else "at least"
    print(f"  {what}: {value:.2f} (target: {bound} {target}) {'met' if met else 'MISSED'}")


def summarize(ratios: dict[str, float], target: float, what: str = "geometric mean") -> None:
    worst = min(ratios, key=ratios.__getitem__)
    mean = statistics.geometric_mean(ratios.values())
    verdict(f"{what} (worst: {worst}, {ratios[worst]:.2f})", mean, target)


def cpu_seconds(work: Callable[[], object]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


@torch.no_grad()
def check_against_eager(module: nn.Module, model: nn.Module, inputs: Inputs) -> None:
    args, kwargs = inputs
    actual, expected = tree_leaves(module(*args, **kwargs)), tree_leaves(model(*args, **kwargs))
    assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def time_to_capture(
    capture: Capture,
    model: nn.Module,
    inputs: Inputs,
    forget: Callable[[], None] = lambda: None,
    calls: int = 3,
) -> float:
    """The capture and the first `calls` of its result, less as many steady calls.

    `forget` empties the caches that an earlier capture has filled.
    """
    forget()
    args, kwargs = inputs
    fresh = copy.deepcopy(model)
    gc.collect()
    start = time.process_time()
    module = capture(fresh, args, kwargs)
    seconds = time.process_time() - start
    with torch.no_grad():
        times = [cpu_seconds(lambda: module(*args, **kwargs)) for _ in range(2 * calls)]
    check_against_eager(module, model, inputs)
    # Where the later calls are slower, that is noise, and must not shorten the capture.
    return seconds + max(sum(times[:calls]) - sum(times[calls:]), 0)


class ProgramSteps:
    """Times what `tool`, which is `fxx.export` or `torch.export`, does with its own program."""

    def __init__(self, tool: Any, model: nn.Module, inputs: Inputs, folder: str) -> None:
        self.tool, self.model, self.inputs = tool, model, inputs
        self.program = tool.export(model, *inputs)
        self.path = f"{folder}/{tool.__name__}.pt2"
        self.is_checked = False

    def unflatten(self) -> float:
        """As the time to capture, so that work which is put off still counts."""
        return time_to_capture(
            lambda *_: self.tool.unflatten(self.program), self.model, self.inputs
        )

    def save(self) -> float:
        return cpu_seconds(lambda: self.tool.save(self.program, self.path))

    def load(self) -> float:
        """Up to a program. The results of the first are checked."""
        loaded = []
        seconds = cpu_seconds(lambda: loaded.append(self.tool.load(self.path)))
        if not self.is_checked:
            check_against_eager(loaded[0].module(), self.model, self.inputs)
        self.is_checked = True
        return seconds


def in_new_process(script: str, *arguments: object, runs: int = 5) -> list[float]:
    """The median of each number that a script prints."""
    command = [sys.executable, str(Path(__file__).with_name(script)), *map(str, arguments)]
    rows = [subprocess.check_output(command, text=True).split() for _ in range(runs)]
    return [statistics.median(map(float, column)) for column in zip(*rows, strict=True)]


def interleaved(measures: Sequence[Callable[[], float]], rounds: int) -> list[float]:
    """The median of each measure. They take turns, after one round to warm up."""
    table = [[measure() for measure in measures] for _ in range(rounds + 1)]
    return [statistics.median(column) for column in zip(*table[1:], strict=True)]


@contextmanager
def on_threads(count: int, wall: bool = False) -> Iterator[None]:
    clock = "wall time" if wall or count > 1 else "CPU time"
    print("one thread," if count == 1 else f"{count} threads,", clock)
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def milliseconds(calls: Sequence[Callable[[], object]], rounds: int) -> list[float]:
    timer = time.process_time if torch.get_num_threads() == 1 else time.perf_counter
    measures = [partial(timeit, call, timer=timer, number=1) for call in calls]
    return [seconds * 1e3 for seconds in interleaved(measures, rounds)]


@torch.no_grad()
def call_times(modules: Sequence[nn.Module], inputs: Inputs, rounds: int) -> list[float]:
    args, kwargs = inputs
    return interleaved(
        [lambda m=m: cpu_seconds(lambda: m(*args, **kwargs)) for m in modules], rounds
    )


@torch.no_grad()
def peak_bytes(module: nn.Module, inputs: Inputs) -> int:
    """The most tensor memory that one call holds at a time."""
    args, kwargs = inputs
    with torch.profiler.profile(profile_memory=True, acc_events=True) as profiler:
        module(*args, **kwargs)
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    held = peak = 0
    for event in sorted(events, key=lambda e: e.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak


def peak_resident_bytes() -> int:
    """Unlike `getrusage`, this does not start at the peak of the parent process."""
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) * 1024 for line in status if line.startswith("VmHWM"))
