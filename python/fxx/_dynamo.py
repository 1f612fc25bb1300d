"""Keeps fxx's captures and Dynamo's apart. Nothing here imports `torch._dynamo`, which is slow."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable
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


def compiled_code_as_written() -> contextlib.AbstractContextManager[Any]:
    """Make functions under `torch.compile` run their own code."""
    if "torch._dynamo" not in sys.modules:
        return contextlib.nullcontext()
    stance: contextlib.AbstractContextManager[Any] = torch.compiler.set_stance("force_eager")
    return stance
