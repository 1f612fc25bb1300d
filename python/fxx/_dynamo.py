"""Keeps fxx's captures and Dynamo's apart. Nothing here imports `torch._dynamo`, which is slow."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

_F = TypeVar("_F", bound=Callable[..., Any])


def hidden_from_dynamo(function: _F) -> _F:
    """Make `torch.compile` leave a function and its callees alone, without wrapping it."""
    frames = vars(torch._C)["_dynamo"].eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    vars(function)["_torchdynamo_disable"] = True
    return function


def hidden_only_from_dynamo(function: _F) -> _F:
    """Likewise, but fxx still captures it, since its mark is not `True` itself."""
    vars(hidden_from_dynamo(function))["_torchdynamo_disable"] = 1
    return function


class _OnlyForDynamo(str):
    """Compiled functions of fxx, on other threads too, ignore a stance that is no plain `str`."""


@contextlib.contextmanager
def compiled_code_as_written() -> Iterator[None]:
    """Make functions under `torch.compile` run their own code."""
    frames: Any = sys.modules.get("torch._dynamo.eval_frame")
    if frames is None:
        yield
        return
    before = frames._stance
    name: Any = _OnlyForDynamo("force_eager")
    try:
        with torch.compiler.set_stance(name):
            yield
    finally:
        frames._stance = before  # Ctrl-C may come inside `set_stance`.
