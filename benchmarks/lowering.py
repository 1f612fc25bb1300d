"""Lowered modules beside eager, frozen `torch.jit.trace` and frozen Inductor."""

from __future__ import annotations

import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from time import perf_counter
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.testing import assert_close
from torch.utils._pytree import tree_flatten, tree_leaves

import fxx
import zoo
from measure import Inputs, in_new_process, milliseconds, on_threads, summarize, verdict

CONVOLUTIONAL = list(zoo.MODELS)[:6]
# Inductor takes up to a minute for each model and each number of threads.
WITH_INDUCTOR = ["resnet18", "mobilenet_v3_small", "bert", *zoo.FULL_SIZE]


class Flat(nn.Module):
    """Takes and gives bare tensors, as `torch.jit.trace` needs."""

    def __init__(self, model: nn.Module, inputs: Inputs) -> None:
        super().__init__()
        self.model = model
        self.inputs, self.spec = tree_flatten(inputs)
        self.eval()

    def forward(self, *leaves: Tensor) -> tuple[Tensor, ...]:
        args, kwargs = self.spec.unflatten(leaves)
        return tuple(tree_leaves(self.model(*args, **kwargs)))


def until_first_result(
    prepare: Callable[[], Any], inputs: Sequence[Tensor]
) -> tuple[nn.Module, float]:
    start = perf_counter()
    module = prepare()
    module(*inputs)
    seconds = perf_counter() - start
    start = perf_counter()
    module(*inputs)
    return module, seconds - (perf_counter() - start)


def with_inductor(model: Flat) -> tuple[nn.Module, float]:
    """With an empty cache of kernels, though this process may have compiled before."""
    torch.compiler.reset()
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict("os.environ", TORCHINDUCTOR_CACHE_DIR=folder),
        torch._inductor.config.patch(freezing=True),
    ):
        return until_first_result(partial(torch.compile, model), model.inputs)


@dataclass
class Result:
    over_eager: float
    over_peer: float
    share_of_inductor: float | None


def compare(name: str, case: zoo.Case) -> Result:
    model = Flat(case.module, case.inputs(2, 16))
    inputs = tuple(model.inputs)
    lowered, lowering = until_first_result(partial(fxx.lower, model, inputs), inputs)
    modules = [lowered, model, torch.jit.freeze(torch.jit.trace(model, inputs, check_trace=False))]
    compiling = None
    if name in WITH_INDUCTOR:
        compiled, compiling = with_inductor(model)
        modules.append(compiled)
    for module in modules * 3:  # TorchScript optimizes on its second call.
        assert_close(module(*inputs), model(*inputs), rtol=1e-3, atol=1e-3)
    rounds = 11 if name in zoo.FULL_SIZE else 31
    ours, *others = milliseconds([partial(module, *inputs) for module in modules], rounds)
    times = "".join(f"{time:10.2f}" for time in (ours, *others))
    cold = f"{compiling * 1e3:10.0f}" if compiling else ""
    print(f"{name:22}{times:40}{lowering * 1e3:10.0f}{cold}", flush=True)
    return Result(others[0] / ours, min(others) / ours, compiling and lowering / compiling)


@torch.no_grad()
def lowered() -> None:
    builders = zoo.MODELS | zoo.FULL_SIZE
    names = [*zoo.TRANSFORMERS, *CONVOLUTIONAL, *zoo.FULL_SIZE]
    headings = "fxx", "eager", "jit", "Inductor", "lowering", "compile"
    for threads in (1, 2):
        with on_threads(threads):
            print(f"{'ms':22}{''.join(f'{heading:>10}' for heading in headings)}")
            results = {name: compare(name, builders[name]()) for name in names}
        summarize({n: results[n].over_eager for n in zoo.TRANSFORMERS}, 3, "transformers, eager")
        summarize({n: results[n].over_peer for n in zoo.TRANSFORMERS}, 1.2, "transformers, peer")
        summarize({n: results[n].over_peer for n in CONVOLUTIONAL}, 1, "convolutional, peer")
        for name in zoo.FULL_SIZE:
            verdict(f"{name}, peer", results[name].over_peer, 1)
        shares = [result.share_of_inductor or 0 for result in results.values()]
        verdict("lowering in % of a warm process's compile", max(shares) * 100, 1, at_most=True)


def cold() -> None:
    """Each tool in a new process, and with empty caches."""
    print(f"{'ms to the first result':22}{'lowering':>10}{'Inductor':>10}")
    shares = []
    for name in WITH_INDUCTOR:
        with (
            tempfile.TemporaryDirectory() as folder,
            mock.patch.dict("os.environ", TMPDIR=folder),
        ):
            [ours], [theirs] = (
                in_new_process("lowering.py", name, tool, runs=1) for tool in ("fxx", "Inductor")
            )
        print(f"{name:22}{ours * 1e3:10.0f}{theirs * 1e3:10.0f}", flush=True)
        shares.append(ours / theirs)
    verdict("lowering in % of Inductor's cold compile", max(shares) * 100, 1, at_most=True)


@torch.no_grad()
def seconds_to_prepare(name: str, tool: str) -> float:
    torch.set_num_threads(1)
    case = (zoo.MODELS | zoo.FULL_SIZE)[name]()
    model = Flat(case.module, case.inputs(2, 16))
    if tool == "Inductor":
        return with_inductor(model)[1]
    return until_first_result(partial(fxx.lower, model, tuple(model.inputs)), model.inputs)[1]


class TenOperators(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        y = (x * 1.5 + 0.25).relu()
        return (((y - x).abs() + 1).sqrt() * y).sigmoid() / 3


@torch.no_grad()
def fusion() -> None:
    model, x = TenOperators(), torch.randn(16_000_000)
    fused, target = fxx.lower(model, (x,)), torch.empty_like(x)
    assert_close(fused(x), model(x))
    calls = [partial(fused, x), partial(model, x), x.clone, partial(target.copy_, x)]
    for threads in (1, 2):
        with on_threads(threads):
            ours, eager, clone, copy = milliseconds(calls, rounds=11)
        print(f"ms: fxx {ours:.1f}, eager {eager:.1f}, clone {clone:.1f}, copy_ {copy:.1f}")
        verdict("ten operators on 16 million floats", eager / ours, 4)


if __name__ == "__main__":
    print(seconds_to_prepare(*sys.argv[1:]))
