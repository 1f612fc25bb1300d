"""Programs that change their sizes and branch on data, beside eager."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from time import process_time
from timeit import timeit
from typing import Any

import torch
from torch import Tensor, nn

import fxx
import zoo
from measure import cpu_seconds, interleaved, verdict

NEW_TOKENS = 64


@torch.no_grad()
def decode(model: nn.Module, ids: Tensor) -> Tensor:
    """Greedy decoding with a cache that grows."""
    cache, tokens = None, []
    for _ in range(NEW_TOKENS):
        result = model(input_ids=ids, past_key_values=cache, use_cache=True)
        cache, ids = result.past_key_values, result.logits[:, -1:].argmax(-1)
        tokens.append(ids)
    return torch.cat(tokens, dim=1)


def decoding() -> None:
    model, prompt = zoo.MODELS["llama"]().module, zoo.tokens(1, 16)
    warm = fxx.compile(model, dynamic=True)
    assert torch.equal(decode(warm, prompt), decode(model, prompt))
    versions: list[Callable[[], nn.Module]] = [
        lambda: model,
        lambda: fxx.compile(model, dynamic=True),
        lambda: fxx.compile(model),
        lambda: warm,
    ]
    eager, cold, by_default, steady = interleaved(
        [lambda make=make: cpu_seconds(lambda: decode(make(), prompt)) for make in versions], 5
    )
    print(f"{NEW_TOKENS} tokens on llama, ms: eager {eager * 1e3:.0f}, warm {steady * 1e3:.0f}")
    verdict("with all capture, dynamic=True", eager / cold, 1.2)
    verdict("with all capture, dynamic=None", eager / by_default, 1.2)
    verdict("warm", eager / steady, 1.7)

    arguments = {"input_ids": prompt, "past_key_values": None, "use_cache": True}
    with torch.no_grad():
        before = fxx.explain(warm)(**arguments).graph_count
        longer = zoo.tokens(1, 23)
        assert torch.equal(decode(warm, longer), decode(model, longer))
        after = fxx.explain(warm)(**arguments).graph_count
    verdict("captures for a new length of prompt", after - before, 0, at_most=True)


def breaks() -> None:
    count = 16

    def in_a_loop(x: Tensor) -> Tensor:
        for _ in range(count):
            x = x + 1
            if not x:
                x = x - 1
        return x

    names: dict[str, Any] = {}
    turn = "    x = x + 1\n    if not x:\n        x = x - 1\n"
    exec(f"def in_a_line(x):\n{turn * count}    return x", names)
    x, calls = torch.ones(()), 200
    versions = [
        in_a_loop,
        fxx.compile(in_a_loop),
        names["in_a_line"],
        torch.compile(names["in_a_line"], backend="eager"),
    ]
    assert all(f(x) == count + 1 for f in versions for _ in range(3))
    measures = [partial(timeit, partial(f, x), timer=process_time, number=calls) for f in versions]
    loop, ours, line, theirs = (s / calls / count * 1e6 for s in interleaved(measures, rounds=15))
    print(f"one operator and one branch on its value, us: eager {loop:.2f}, fxx {ours:.2f}")
    print(f"the same without a loop, us: eager {line:.2f}, torch.compile {theirs:.2f}")
    verdict("a break's cost over torch.compile's", (ours - loop) / (theirs - line), 1, at_most=True)
    verdict("a break's cost, us", ours - loop, 10, at_most=True)
