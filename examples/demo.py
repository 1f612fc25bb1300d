"""Captures two models with fxx and with torch.export, checks them, and prints the times."""

import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.models import resnet50
from transformers import LlamaConfig, LlamaForCausalLM

import fxx


def llama() -> nn.Module:
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 8}
    config = LlamaConfig(vocab_size=1024, num_hidden_layers=16, use_cache=False, **sizes)
    return LlamaForCausalLM(config)


def timed(work: Callable[[], Any]) -> tuple[Any, float]:
    """The result, and the milliseconds of the faster of two runs: a first one loads code."""
    times = []
    for _ in range(2):
        start = time.perf_counter()
        result = work()
        times.append((time.perf_counter() - start) * 1e3)
    return result, min(times)


@torch.no_grad()
def show(name: str, model: nn.Module, new_input: Callable[[], Tensor]) -> None:
    example, other = new_input(), new_input()
    ours, our_capture = timed(lambda: fxx.export.export(model, (example,)).module())
    theirs, their_capture = timed(lambda: torch.export.export(model, (example,)).module())
    results, calls = zip(*(timed(lambda m=m: m(other)) for m in (ours, theirs, model)), strict=True)
    for result in results[:2]:
        torch.testing.assert_close(result, results[2])
    capture = f"{our_capture:7.1f}{their_capture:14.0f}{their_capture / our_capture:7.0f}x"
    print(f"{name:11}{capture}  |{calls[0]:7.1f}{calls[1]:14.1f}{calls[2]:8.1f}", flush=True)


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_num_threads(1)
    print(f"{'':11}{'capture, ms':^29}  |{'one call, ms':^29}")
    tools = f"{'fxx':>7}{'torch.export':>14}"
    print(f"{'':11}{tools}{'ratio':>8}  |{tools}{'eager':>8}")
    show("ResNet-50", resnet50().eval(), lambda: torch.randn(1, 3, 224, 224))
    show("Llama", llama().eval(), lambda: torch.randint(1024, (1, 16)))
    print("On new inputs, the outputs of both exported models equal eager's.")
