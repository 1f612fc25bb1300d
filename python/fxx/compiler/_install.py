"""Makes `torch.compile` stand for `fxx.compile`, in the user's code and in libraries."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from fxx._authors import is_pytorchs_file
from fxx._dynamo import hidden_from_dynamo
from fxx.compiler._compile import compile

# PyTorch's other calls need Dynamo itself, as that in eager `flex_attention` does.
_ON_BEHALF_OF_USERS = (nn.Module.compile.__code__, torch.compiler.compile.__code__)


def install() -> None:
    """Make `torch.compile` and `nn.Module.compile` use fxx, with its kernels for Inductor's."""
    if hasattr(torch.compile, "_fxx_displaced"):
        return
    displaced: Callable[..., Any] = torch.compile

    @hidden_from_dynamo
    @functools.wraps(displaced)
    def through_fxx(model: Any = None, **options: Any) -> Any:
        caller = sys._getframe(1).f_code
        is_internal = is_pytorchs_file(caller.co_filename) and caller not in _ON_BEHALF_OF_USERS
        # A library may have kept this function past `uninstall`.
        if is_internal or not hasattr(torch.compile, "_fxx_displaced"):
            return displaced(model, **options)
        if options.get("backend") == "inductor":
            del options["backend"]
        return compile(model, **options)

    vars(through_fxx)["_fxx_displaced"] = displaced
    torch.compile = through_fxx


def uninstall() -> None:
    """Undo `install`. What has been compiled meanwhile stays as it is."""
    torch.compile = getattr(torch.compile, "_fxx_displaced", torch.compile)
