"""Runs two full-size models compiled and lowered, and captures them beside torch.export."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.models import resnet50
from transformers import BertConfig, BertModel

import fxx


def timed(work: Callable[[], Any]) -> tuple[Any, float]:
    """The result, and the milliseconds of the faster of two runs: a first one loads code."""
    times = []
    for _ in range(2):
        start = time.perf_counter()
        result = work()
        times.append((time.perf_counter() - start) * 1e3)
    return result, min(times)


def show_speed(name: str, model: nn.Module, new_input: Callable[[], Tensor]) -> None:
    example, other = new_input(), new_input()
    compiled, lowered = fxx.compile(model), fxx.lower(model, (example,))
    compiled(example)  # Captures.
    compiled(example)  # Plans.
    results, times = zip(
        *(timed(partial(m, other)) for m in (model, compiled, lowered)), strict=True
    )
    for result in results[1:]:
        torch.testing.assert_close(result, results[0], rtol=1e-3, atol=1e-3)
    cells = "".join(f"{ms:9.1f} ({times[0] / ms:.1f}x)" for ms in times[1:])
    print(f"{name:14}{times[0]:8.1f}{cells}", flush=True)


def show_capture(name: str, model: nn.Module, new_input: Callable[[], Tensor]) -> None:
    example, other = new_input(), new_input()
    ours, our_time = timed(lambda: fxx.export.export(model, (example,)).module())
    _, their_time = timed(lambda: torch.export.export(model, (example,)).module())
    torch.testing.assert_close(ours(other), model(other))
    print(f"{name:14}{our_time:8.1f}{their_time:16.0f}{their_time / our_time:15.0f}x", flush=True)


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    models = [
        ("ResNet-50", resnet50().eval(), lambda: torch.randn(1, 3, 224, 224)),
        (
            "BERT-base",
            BertModel(BertConfig(use_cache=False)).eval(),
            lambda: torch.randint(1024, (1, 128)),
        ),
    ]
    print(f"{'one call, ms':14}{'eager':>8}{'fxx.compile':>16}{'fxx.lower':>16}")
    for each in models:
        show_speed(*each)
    print(f"\n{'capture, ms':14}{'fxx':>8}{'torch.export':>16}{'ratio':>16}")
    for each in models:
        show_capture(*each)
    print("On new inputs, the outputs of fxx's modules equal eager's, up to rounding.")
