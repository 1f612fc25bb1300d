"""`mode="reduce-overhead"` on a GPU, beside eager and `torch.compile` in the same mode.

Each model has a process of its own, so that every cache is cold. They take turns at all that is
timed, except that PyTorch compiles in one of them for every four cores.
"""

from __future__ import annotations

import multiprocessing
import os
import tempfile
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map_only

import fxx
import zoo
from measure import interleaved, summarize

DECODING = "decoding step"
NAMES = [*zoo.TRANSFORMERS, DECODING]
WARM_UP_CALLS = 5
ROUNDS = 101

Step = Callable[[], Any]


def decoder(model: nn.Module, call: Callable[..., Any]) -> Step:
    """Each step feeds the next token to `call`, with a static cache that `model` has begun."""
    import transformers

    device = next(model.parameters()).device
    cache = transformers.StaticCache(config=model.config, max_cache_len=256)
    tokens = zoo.tokens(1, 256).to(device)
    model(input_ids=tokens[:, :16], past_key_values=cache, use_cache=True)
    rest = iter([token.clone() for token in tokens[:, 16:].split(1, dim=1)])
    return lambda: call(input_ids=next(rest), past_key_values=cache, use_cache=True).logits


def workload(name: str, device: str = "cuda") -> tuple[nn.Module, Callable[[Any], Step]]:
    """A model, and what makes a step of it or of its compiled form. Inputs lie in two places."""
    case = zoo.MODELS["llama" if name == DECODING else name]()
    model = case.module.to(device)
    if name == DECODING:
        return model, partial(decoder, model)

    def make_step(call: Callable[..., Any]) -> Step:
        turns = [
            tree_map_only(torch.Tensor, lambda t: t.to(device), case.inputs(2, 16)) for _ in "ab"
        ]

        def step() -> Any:
            turns.reverse()
            return call(*turns[0][0], **turns[0][1])

        return step

    return model, make_step


def seconds(step: Step, calls: int = 1) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        step()
        torch.cuda.synchronize()
    return time.perf_counter() - start


@torch.no_grad()
def measure_model(name: str, alone: Any, few: Any, all_ready: Any) -> list[float]:
    """Seconds for a call of eager, fxx and PyTorch's compiler, and for the warm-up of those two."""
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(TORCHINDUCTOR_CACHE_DIR=folder, TRITON_CACHE_DIR=folder)
        try:
            model, make_step = workload(name)
            compiled = [tool.compile(model, mode="reduce-overhead") for tool in (fxx, torch)]
            steps = [make_step(call) for call in (model, *compiled)]
            warm_ups = []
            for step, turn in zip(steps, (few, alone, few), strict=True):
                all_ready.wait()
                with turn:
                    warm_ups.append(seconds(step, WARM_UP_CALLS))
            all_ready.wait()
        except BaseException:
            all_ready.abort()
            raise
        assert_close(tree_leaves(steps[1]()), tree_leaves(steps[0]()), rtol=1e-2, atol=1e-2)
        assert compiled[0]._fxx_target()._hits() > 0
        with alone:
            calls = interleaved([partial(seconds, step) for step in steps], ROUNDS)
    return [*calls, *(warm_ups[i] - WARM_UP_CALLS * calls[i] for i in (1, 2))]


def cuda() -> None:
    if not torch.cuda.is_available():
        print("there is no GPU")
        return
    context = multiprocessing.get_context("spawn")
    with context.Manager() as shared, ProcessPoolExecutor(len(NAMES), context) as pool:
        few = shared.Semaphore(max(len(os.sched_getaffinity(0)) // 4, 1))
        turns = {"alone": shared.Lock(), "few": few, "all_ready": shared.Barrier(len(NAMES))}
        rows = dict(zip(NAMES, pool.map(partial(measure_model, **turns), NAMES), strict=True))
    print(f"{torch.cuda.get_device_name()}, wall time")
    columns = "eager", "fxx", "torch.compile", "fxx's warm-up", "torch's"
    print(f"{'ms':16}" + "".join(f"{column:>15}" for column in columns))
    for name, row in rows.items():
        print(f"{name:16}" + "".join(f"{value * 1e3:15.2f}" for value in row))
    for what, ours, theirs, target in (
        ("speed over eager's", 1, 0, 3),
        ("speed over torch.compile's", 1, 2, 0.8),
        ("torch.compile's warm-up over fxx's", 3, 4, 50),
    ):
        summarize({name: row[theirs] / row[ours] for name, row in rows.items()}, target, what)
