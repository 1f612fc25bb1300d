"""Functions that a capture calls in the place of those that it cannot follow."""

from __future__ import annotations

import math
import random
import sys
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import Tensor

from fxx._authors import is_users_file
from fxx.compiler._subgraphs import _checkpoint_impl, checkpoint, cond, while_loop

Function = Callable[..., Any]


def draw(method: Function, generator: random.Random, /, *args: Any, **kwargs: Any) -> Any:
    """A number of Python's generator, as one that the graph computes."""
    return _drawn(method, generator, *args, **kwargs).item()


def _drawn(method: Function, /, *args: Any, **kwargs: Any) -> Tensor:
    number = method(*args, **kwargs)
    return torch.tensor(number, dtype=torch.int64 if type(number) is int else torch.float64)


def _check_tensor_all_with(error_type: type[Exception], cond: Any, message: Any = None) -> None:
    """A test that only raises stays in the graph, where `item()` of a truth would not."""
    if not isinstance(cond, Tensor):
        raise TypeError(f"cond must be a tensor, but got {type(cond)}")
    if cond.dtype != torch.bool:
        raise TypeError(f"cond tensor must have dtype torch.bool, but got {cond.dtype}")
    if not cond.all():
        torch._check_with(error_type, False, message)
        raise AssertionError("that call raises")


def reads_only_arguments(function: FunctionType) -> bool:
    """Whether its code names nothing but PyTorch's functions and the attributes of tensors."""

    def is_stateless(name: str) -> bool:
        if name in function.__globals__:
            return any(function.__globals__[name] is each for each in _LIBRARIES)
        return any(hasattr(each, name) for each in (Tensor, *_LIBRARIES))

    code = function.__code__
    defaults = function.__defaults__ or function.__kwdefaults__
    has_inner_code = any(isinstance(constant, CodeType) for constant in code.co_consts)
    if function.__closure__ or defaults or has_inner_code:
        return False
    return all(map(is_stateless, code.co_names))


_LIBRARIES = (torch, torch.nn.functional, math)
_BY_NAME: dict[str, Function] = {
    f.__name__: f for f in (checkpoint, _checkpoint_impl, cond, while_loop, _check_tensor_all_with)
}


def substitute_for(callee: Any) -> Function | None:
    """Ours for a function of PyTorch's, or the user's from `substitute_in_graph`."""
    if isinstance(callee, FunctionType):
        return _BY_NAME[callee.__name__]
    functions = sys.modules.get("torch._dynamo.variables.functions")
    handlers = functions.PolyfilledFunctionVariable._get_polyfill_handlers() if functions else {}
    found = next((wrapper for original, wrapper in handlers.items() if original is callee), None)
    substitute: Any = getattr(found, "__torch_dynamo_polyfill__", None)
    code = getattr(substitute, "__code__", None)
    return substitute if code is not None and is_users_file(code.co_filename) else None
