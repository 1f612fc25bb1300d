"""A step of training, with clipping and AdamW, beside eager and Inductor.

As a script it runs one tool on one model in this process, and prints the seconds of warming up and
the peak of resident memory.
"""

from __future__ import annotations

import copy
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from itertools import cycle
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

import fxx
from measure import (
    in_new_process,
    milliseconds,
    on_threads,
    peak_resident_bytes,
    summarize,
    verdict,
)

Step = Callable[[], Tensor]


@dataclass
class Task:
    model: nn.Module
    batch: Callable[[], tuple[Tensor, ...]]
    loss: Callable[..., Tensor]  # Of the model and a batch.


def language_task(model: Any) -> Task:
    return Task(
        model,
        lambda: (torch.randint(model.config.vocab_size, (4, 128)),),
        lambda model, ids: model(input_ids=ids, labels=ids, use_cache=False).loss,
    )


def classification_task(model: nn.Module, *shape: int) -> Task:
    return Task(
        model,
        lambda: (torch.randn(shape), torch.randint(10, shape[:1])),
        lambda model, x, classes: nn.functional.cross_entropy(model(x), classes),
    )


def distilgpt2() -> Task:
    import transformers

    return language_task(transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6)))


def smollm2_lora() -> Task:
    import peft
    import transformers

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return language_task(peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM")))


def vision_task(name: str) -> Task:
    import torchvision

    return classification_task(torchvision.models.get_model(name), 16, 3, 96, 96)


def mlp() -> Task:
    layers = [m for _ in range(8) for m in (nn.Linear(128, 128), nn.LayerNorm(128), nn.GELU())]
    return classification_task(nn.Sequential(*layers), 64, 128)


TASKS: dict[str, Callable[[], Task]] = {
    "mlp": mlp,
    "resnet18": lambda: vision_task("resnet18"),
    "mobilenet_v3": lambda: vision_task("mobilenet_v3_large"),
    "distilgpt2": distilgpt2,
    "smollm2_lora": smollm2_lora,
}


def make_step(tool: str, task: Task, model: nn.Module, batches: Iterator[Any]) -> Step:
    parameters = [p for p in model.train().parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(parameters, lr=1e-4)
    loss_of, update = task.loss, optimizer.step
    if tool == "inductor":  # As PyTorch's tutorials do it.
        loss_of, update = torch.compile(loss_of), torch.compile(lambda: optimizer.step())

    def step(*batch: Tensor) -> Tensor:
        loss = loss_of(model, *batch)
        loss.backward()
        nn.utils.clip_grad_norm_(parameters, 1.0)
        update()
        optimizer.zero_grad()
        return loss.detach()

    backend = "exact" if tool == "exact" else None
    run = fxx.compile(step, backend=backend) if tool in ("fxx", "exact") else step
    return lambda: run(*next(batches))


def steps_of(name: str, tools: list[str]) -> tuple[list[Step], list[nn.Module]]:
    torch.manual_seed(0)
    task = TASKS[name]()
    batches = [task.batch() for _ in range(8)]
    models = [task.model, *(copy.deepcopy(task.model) for _ in tools[1:])]
    pairs = zip(tools, models, strict=True)
    return [make_step(tool, task, model, cycle(batches)) for tool, model in pairs], models


def training() -> None:
    for threads in (1, 2):
        torch.compiler.reset()
        ratios: tuple[dict[str, float], dict[str, float]] = {}, {}
        with on_threads(threads):
            print(f"{'a step, ms':16}{'fxx':>9}{'eager':>9}{'Inductor':>10}")
            for name in TASKS:
                steps, _ = steps_of(name, ["fxx", "eager", "inductor"])
                # Dynamo patches classes as it compiles, and fxx would then capture again.
                for step in (*steps[1:], *[steps[0]] * 4):
                    step()
                ours, eager, inductor = milliseconds(steps, 200 if name == "mlp" else 3)
                ratios[0][name], ratios[1][name] = eager / ours, inductor / ours
                print(f"{name:16}{ours:9.2f}{eager:9.2f}{inductor:10.2f}", flush=True)
        summarize(ratios[0], 1.5, "over eager")
        summarize(ratios[1], 1.1, "over Inductor")
        verdict("mlp over eager", ratios[0]["mlp"], 2.5)


def training_start() -> None:
    print(f"{'':16}{'warm-up, s':>12}{'Inductor':>10}{'peak, MiB':>11}{'eager':>8}")
    shares, peaks = {}, {}
    for name in TASKS:
        ours, eager, inductor = (
            in_new_process("training.py", tool, name, runs=1)
            for tool in ("fxx", "eager", "inductor")
        )
        shares[name], peaks[name] = inductor[0] / ours[0], ours[1] / eager[1]
        times = f"{ours[0]:12.2f}{inductor[0]:10.1f}"
        print(f"{name:16}{times}{ours[1] / 2**20:11.0f}{eager[1] / 2**20:8.0f}", flush=True)
    summarize(shares, 30, "Inductor's warm-up over fxx's")
    verdict("peak memory over eager's, worst model", max(peaks.values()), 1, at_most=True)


def as_if_compiled() -> AbstractContextManager[object]:
    """transformers builds another mask when it is compiled, and eager must run the same program."""

    def is_compiling() -> bool:
        return not sys._getframe(1).f_globals["__name__"].startswith("torch.")

    return mock.patch("torch.compiler.is_compiling", is_compiling)


def training_drift() -> None:
    """Eager on two threads shows how far rounding alone takes 50 steps."""
    print(f"{'after 50 steps':16}{'loss':>10}{'weights':>10}{'eager on 2':>12}{'':8}{'exact':>8}")
    for name in TASKS:
        tools = ["eager", "fxx", "eager", "exact"]
        steps, models = steps_of(name, tools)
        results = []
        for tool, step, model, threads in zip(tools, steps, models, (1, 1, 2, 1), strict=True):
            torch.manual_seed(0)
            torch.set_num_threads(threads)
            with as_if_compiled() if tool == "eager" else nullcontext():
                losses = torch.stack([step() for _ in range(50)])
            trained = [p for p in model.parameters() if p.requires_grad]
            results.append((losses, torch.cat([p.detach().flatten() for p in trained])))
        errors = [
            [float((x - y).norm() / y.norm()) for x, y in zip(result, results[0], strict=True)]
            for result in results[1:]
        ]
        row = "".join(f"{error:10.1e}" for error in (*errors[0], *errors[1]))
        print(f"{name:16}{row}{'DIFFERS' if any(errors[2]) else 'same':>8}", flush=True)


def warm_up(tool: str, name: str) -> float:
    """What the first five steps take beyond the time of five later ones, of which it runs two."""
    (step,), _ = steps_of(name, [tool])
    marks = [time.perf_counter()]
    for count in (5, 2):
        for _ in range(count):
            step()
        marks.append(time.perf_counter())
    return (marks[1] - marks[0]) - (marks[2] - marks[1]) * 5 / 2


if __name__ == "__main__":
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = folder
        print(warm_up(*sys.argv[1:]), peak_resident_bytes())
