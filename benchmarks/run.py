"""Measures fxx beside PyTorch. Name some of the SECTIONS to run only those."""

from __future__ import annotations

import os
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterable
from functools import partial
from statistics import geometric_mean, median
from time import process_time
from timeit import timeit
from typing import Any

import torch
import torch.fx
from torch import nn
from torch.fx.experimental import proxy_tensor as torch_proxy_tensor
from torch.utils import _pytree as pytree

import fxx
import large_graph
import zoo
from full_size import bfloat16, full_size
from fxx.experimental import proxy_tensor
from gpu import cuda
from language import generation, one_file, perplexity
from lowering import cold, fusion, lowered
from measure import (
    Capture,
    ProgramSteps,
    call_times,
    check_against_eager,
    in_new_process,
    interleaved,
    peak_bytes,
    summarize,
    time_to_capture,
    verdict,
)
from quantized import int8
from serving import memory, shapes
from toolkit import partition
from training import training, training_drift, training_start
from whole_programs import breaks, decoding

# It branches on the values of its mask, so it fits no single graph.
MODELS = {name: build for name, build in zoo.MODELS.items() if name != "nn_transformer"}


# Those that torch.fx can trace.
TRACEABLE = [*list(zoo.MODELS)[:8], "lstm_tagger", "dlrm"]


# Fewer rounds for a slower peer, and then several measurements of fxx in each.
ROUNDS = {
    "torch.fx": (15, 1),
    "torch.export": (5, 1),
    "dynamic export": (2, 5),
    "make_fx": (2, 3),
}


def compare_captures(
    peer: str,
    ours: Capture,
    theirs: Capture,
    names: Iterable[str],
    header: bool = True,
) -> dict[str, float]:
    if header:
        print(f"{'time to capture, ms':22}{'fxx':>8}{peer:>14}{'ratio':>8}")
    ratios = {}
    for name in names:
        case = zoo.MODELS[name]()
        measures = [
            partial(time_to_capture, c, case.module, case.inputs(2, 16)) for c in (ours, theirs)
        ]
        rounds, repeats = ROUNDS[peer]
        *own, other = interleaved([measures[0]] * repeats + [measures[1]], rounds)
        mine = median(own)
        ratios[name] = other / mine
        print(f"{name:22}{mine * 1e3:8.1f}{other * 1e3:14.0f}{ratios[name]:8.1f}", flush=True)
    return ratios


def export() -> None:
    ours, theirs = (
        lambda *call, tool=tool: tool.export(*call).module() for tool in (fxx.export, torch.export)
    )
    ratios = compare_captures("torch.export", ours, theirs, MODELS)
    worst = min(ratios, key=ratios.__getitem__)
    verdict("geometric mean", geometric_mean(ratios.values()), 100)
    verdict(f"worst model, {worst}", ratios[worst], 30)


def dynamic() -> None:
    ratios = {}
    for name in MODELS:
        case = MODELS[name]()

        def capture(tool: Any, *call: Any, case: zoo.Case = case) -> nn.Module:
            shapes = case.dynamic_shapes(lambda _: tool.Dim.AUTO)
            return tool.export(*call, dynamic_shapes=shapes).module()

        ours, theirs = partial(capture, fxx.export), partial(capture, torch.export)
        ratios |= compare_captures("dynamic export", ours, theirs, [name], header=not ratios)
    summarize(ratios, 100)


def programs() -> None:
    steps = {"unflatten": 30, "save": 10, "load": 10}
    print(f"{'ms, fxx and torch':22}{''.join(f'{step:>16}' for step in steps)}{'eager / call':>14}")
    ratios: dict[str, dict[str, float]] = {step: {} for step in (*steps, "call")}
    for name, build in MODELS.items():
        case = build()
        inputs = case.inputs(2, 16)
        with tempfile.TemporaryDirectory() as folder:
            tools = [
                ProgramSteps(t, case.module, inputs, folder) for t in (fxx.export, torch.export)
            ]
            row = ""
            for step in steps:
                ours, theirs = (getattr(tool, step) for tool in tools)
                *own, other = interleaved([ours] * 3 + [theirs], 1)
                ratios[step][name] = other / median(own)
                row += f"{median(own) * 1e3:9.1f}{other * 1e3:7.0f}"
        mine, eager = call_times([fxx.export.unflatten(tools[0].program), case.module], inputs, 15)
        ratios["call"][name] = eager / mine
        print(f"{name:22}{row}{eager / mine:14.2f}", flush=True)
    for step, target in {**steps, "call": 1}.items():
        summarize(ratios[step], target, step)


def trace() -> None:
    ours, theirs = (lambda model, *_, fx=fx: fx.symbolic_trace(model) for fx in (fxx, torch.fx))
    ratios = compare_captures("torch.fx", ours, theirs, TRACEABLE)
    summarize(ratios, 5)


def make_fx() -> None:
    def capture(tool: Any, model: nn.Module, *call: Any) -> Any:
        leaves, spec = pytree.tree_flatten(call)

        def flat(*leaves: Any) -> Any:
            args, kwargs = spec.unflatten(leaves)
            return model(*args, **kwargs)

        with torch.no_grad():
            graph = tool.make_fx(flat, _error_on_data_dependent_ops=False)(*leaves)
        return lambda *args, **kwargs: graph(*pytree.tree_leaves((args, kwargs)))

    ours, theirs = (partial(capture, tool) for tool in (proxy_tensor, torch_proxy_tensor))
    summarize(compare_captures("make_fx", ours, theirs, MODELS), 30)


def compile() -> None:
    def theirs(model: nn.Module, *_: object) -> nn.Module:
        return torch.compile(model, backend="eager")

    def ours(model: nn.Module, *_: object, backend: str | None = None) -> nn.Module:
        return fxx.compile(model, backend=backend, fullgraph=True)

    print(f"{'time to capture, ms':22}{'exact':>8}{'default':>9}{'torch.compile':>15}")
    ratios: tuple[dict[str, float], dict[str, float]] = {}, {}
    for name, build in MODELS.items():
        case = build()
        call = case.module, case.inputs(2, 16), torch.compiler.reset
        measures = [partial(time_to_capture, partial(ours, backend="exact"), *call)] * 5
        measures += [partial(time_to_capture, ours, *call, calls=20)] * 5
        *own, other = interleaved([*measures, partial(time_to_capture, theirs, *call)], 2)
        exact, default = median(own[:5]), median(own[5:])
        ratios[0][name], ratios[1][name] = other / exact, other / default
        print(f"{name:22}{exact * 1e3:8.1f}{default * 1e3:9.1f}{other * 1e3:15.0f}", flush=True)
    summarize(ratios[0], 100, "exact")
    summarize(ratios[1], 40, "default, with planning")


def steady() -> None:
    print(f"{'one compiled call':22}{'fxx ms':>8}{'eager ms':>10}{'ratio':>7}")
    speed = {}
    for name in zoo.TRANSFORMERS:
        case = MODELS[name]()
        inputs = case.inputs(2, 16)
        modules = fxx.compile(case.module, fullgraph=True), case.module
        for _ in range(3):
            check_against_eager(*modules, inputs)
        ours, eager = call_times(modules, inputs, rounds=31)
        speed[name] = eager / ours
        print(f"{name:22}{ours * 1e3:8.2f}{eager * 1e3:10.2f}{speed[name]:7.2f}", flush=True)
    worst = min(speed, key=speed.__getitem__)
    mean = geometric_mean(speed.values())
    verdict(f"geometric mean (worst: {worst}, {speed[worst]:.2f})", mean, 4)

    def add_one(x: torch.Tensor) -> torch.Tensor:
        return x + 1

    x, calls = torch.ones(2), 5000
    versions = add_one, fxx.compile(add_one), torch.compile(add_one, backend="eager")
    measures = [partial(timeit, partial(f, x), timer=process_time, number=calls) for f in versions]
    eager, ours, theirs = (seconds / calls * 1e6 for seconds in interleaved(measures, rounds=15))
    print(f"one operator, us: eager {eager:.2f}, fxx {ours:.2f}, torch.compile {theirs:.2f}")
    verdict("overhead over torch.compile's", (ours - eager) / (theirs - eager), 1, at_most=True)


def edit() -> None:
    ours, theirs = (in_new_process("large_graph.py", fx, runs=3) for fx in ("fxx", "torch.fx"))
    *steps, kept, peak = zip(large_graph.MEASURES, ours, theirs, strict=True)
    print(f"{'100,000 nodes':22}{'fxx':>8}{'torch.fx':>14}")
    for name, mine, other in (*steps, kept, peak):
        print(f"{name:22}{mine:8.1f}{other:14.1f}")
    for name, mine, other in steps:
        verdict(name.removesuffix(", ms"), other / mine, 20)
    verdict("peak memory over torch.fx's", peak[1] / peak[2], 0.33, at_most=True)


def run() -> None:
    print(
        f"{'one call':22}{'fxx ms':>8}{'eager ms':>10}{'ratio':>7}{'fxx KiB':>10}{'eager KiB':>11}"
    )
    speed, peaks = {}, {}
    for name, build in (MODELS | zoo.FULL_SIZE).items():
        case = build()
        inputs = case.inputs(2, 16)
        modules = fxx.export.export(case.module, *inputs).module(), case.module
        check_against_eager(*modules, inputs)
        ours, eager = call_times(modules, inputs, rounds=31)
        held, eager_held = (peak_bytes(module, inputs) for module in modules)
        speed[name], peaks[name] = eager / ours, held / eager_held
        times = f"{ours * 1e3:8.2f}{eager * 1e3:10.2f}{speed[name]:7.2f}"
        print(f"{name:22}{times}{held / 1024:10.0f}{eager_held / 1024:11.0f}", flush=True)
    worst = min(zoo.TRANSFORMERS, key=speed.__getitem__)
    mean = geometric_mean(speed[name] for name in zoo.TRANSFORMERS)
    verdict(f"transformers, geometric mean (worst: {worst}, {speed[worst]:.2f})", mean, 1.5)
    for name in zoo.FULL_SIZE:
        verdict(name, speed[name], 0.97)
    verdict("peak memory over eager's, worst model", max(peaks.values()), 1, at_most=True)


def scaling() -> None:
    print(f"{'operators':>10}{'capture ms':>12}{'MiB':>8}{'us each':>9}{'bytes each':>12}")
    each = []
    for count in (10_000, 30_000, 100_000):
        seconds, size = in_new_process("long_chain.py", count)
        each.append((seconds / count, size / count))
        totals = f"{count:10}{seconds * 1e3:12.0f}{size / 2**20:8.1f}"
        print(f"{totals}{seconds / count * 1e6:9.1f}{size / count:12.0f}", flush=True)
    for i, what in enumerate(("time", "memory")):
        verdict(
            f"{what} per operator, 100,000 over 10,000",
            each[-1][i] / each[0][i],
            1.25,
            at_most=True,
        )


def startup() -> None:
    torch_seconds, fxx_seconds, heavy_imports = in_new_process("first_export.py")
    print(f"import torch: {torch_seconds * 1e3:.0f} ms")
    print(f"import fxx and export: {fxx_seconds * 1e3:.0f} ms")
    verdict("ratio", fxx_seconds / torch_seconds, 0.1, at_most=True)
    verdict("imports of sympy and torch._dynamo", heavy_imports, 0, at_most=True)


SECTIONS: dict[str, Callable[[], None]] = {
    f.__name__: f
    for f in (
        *(export, dynamic, programs, run, scaling, startup, trace, make_fx, edit, partition),
        *(compile, steady, decoding, breaks),
        *(training, training_start, training_drift),
        *(generation, perplexity, one_file),
        *(full_size, bfloat16, shapes, memory, lowered, cold, fusion, int8, cuda),
    )
}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(SECTIONS):
        sys.exit(f"no section {unknown.pop()!r}; there are: {', '.join(SECTIONS)}")
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # The profiler would announce each use.
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    print(f"torch {torch.__version__}, one thread, CPU time")
    for section in sys.argv[1:] or SECTIONS:
        print()
        SECTIONS[section]()
