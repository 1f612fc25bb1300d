"""The plain functions that stand for the engine's own operators in a backend's graph."""

from __future__ import annotations

import builtins
import math
import operator
from contextvars import ContextVar
from typing import Any

import torch
import torch.fx
from torch import Tensor, nn
from torch._subclasses.fake_tensor import is_fake
from torch._subclasses.functional_tensor import FunctionalTensor

from fxx import _C
from fxx._conversion import to_torch
from fxx.compiler._errors import FailedSpeculation, NeedsRealTensors
from fxx.graph import Graph
from fxx.graph_module import GraphModule

aten = torch.ops.aten

in_trial = ContextVar("in_trial", default=False)
"""Whether a run of the graph is only the backend's, in the middle of a cached call."""

MEASURES = (
    aten.sym_size.int,
    aten.sym_stride.int,
    aten.sym_numel.default,
    aten.sym_is_contiguous.default,
)
_SYMBOLIC_ARITHMETIC = (
    *(getattr(operator, name) for name in ("add", "sub", "mul", "truediv", "floordiv", "mod")),
    *(getattr(operator, name) for name in ("pow", "neg", "abs", "eq", "ne", "lt", "le")),
    *(getattr(torch, f"sym_{name}") for name in ("min", "max", "not", "float", "int", "sqrt")),
    math.floor,
    math.ceil,
    math.trunc,
)
_LIBRARIES = {"math": math, "_operator": operator, "builtins": builtins}


def as_torch_module(graph: Graph) -> torch.fx.GraphModule:
    """The graph as Dynamo would spell it, with plain calls for modes and checks."""
    plain_calls = {
        torch.ops.fxx.enter_grad_mode.default: torch._C._set_grad_enabled,
        torch.ops.fxx.enter_autocast.default: set_autocast,
        torch.ops.fxx.push_setting.default: push_setting,
        torch.ops.fxx.pop_setting.default: pop_setting,
        torch.ops.fxx.expect.default: expect,
        torch.ops.fxx.expect_rank.default: expect_rank,
        torch.ops.fxx.expect_count.default: expect_count,
        torch.ops.fxx.expect_same.default: expect_same,
        aten._assert_tensor_metadata.default: check_result,
        aten.requires_grad_.default: set_requires_grad,
    }
    for node in graph.nodes:
        target: Any = node.target
        if isinstance(target, torch._ops.OpOverload):
            node.target = plain_calls.get(target, target)
        elif target is math.sqrt:
            node.target = vars(torch)["sym_sqrt"]
        elif _is_python_arithmetic(target, len(node.args)):
            node.target, node.args = calculate, (target.__module__, target.__name__, *node.args)
    with_effects: list[Any] = [
        run_python,
        set_autocast,
        set_requires_grad,
        push_setting,
        pop_setting,
        check_result,
        *SPECULATIONS,
    ]
    for function in with_effects:
        torch.fx.node.has_side_effect(function)
    return to_torch(GraphModule(nn.Module(), graph))


def _is_python_arithmetic(target: Any, arity: int) -> bool:
    """Whether it is a function of numbers that would fix a symbol to its present value."""
    library = _LIBRARIES.get(getattr(target, "__module__", ""))
    if library is None or getattr(library, getattr(target, "__name__", ""), None) is not target:
        return False
    return target not in (*_SYMBOLIC_ARITHMETIC, operator.getitem) and (target, arity) != (round, 1)


def is_arithmetic(node: torch.fx.Node) -> bool:
    """Whether the node is a pure function of numbers, or a check of one."""
    others = (round, calculate, expect, aten._assert_scalar.default)
    return node.target in _SYMBOLIC_ARITHMETIC or node.target in others


def calculate(library: str, name: str, *numbers: float) -> Any:
    if any(
        isinstance(n, (torch.SymInt, torch.SymFloat)) and n.node.expr.free_symbols for n in numbers
    ):
        raise NeedsRealTensors(f"{name}() needs the value of a number that varies")
    return getattr(_LIBRARIES[library], name)(*map(example_of, numbers))


def example_of(value: Any) -> Any:
    """The value behind a symbolic number, without a guard on it."""
    return value.node.hint if isinstance(value, (torch.SymInt, torch.SymFloat)) else value


def set_autocast(device_type: str, dtype: torch.dtype | None) -> None:
    torch.set_autocast_enabled(device_type, dtype is not None)
    if dtype is not None:
        torch.set_autocast_dtype(device_type, dtype)
    torch.clear_autocast_cache()


def is_wrapper(value: object) -> bool:
    """Whether it is a tensor with a `__torch_dispatch__`."""
    keys = torch._C._dispatch_keys
    return isinstance(value, Tensor) and keys(value).has(torch._C.DispatchKey.Python)


def is_traced(*values: object) -> bool:
    """Whether a backend is running the graph to record it."""
    return torch._C._len_torch_dispatch_stack() > 0 or not all(map(_is_real, values))


def _is_real(value: object) -> bool:
    if isinstance(value, Tensor):
        return not is_wrapper(value) or not (is_fake(value) or isinstance(value, FunctionalTensor))
    return isinstance(value, (int, float))


def run_python(index: int, *values: Tensor | float) -> tuple[Tensor, ...]:
    """The node for a call that stays in Python, such as an `autograd.Function`'s."""
    if is_traced(*values) or in_trial.get():
        raise NeedsRealTensors("this node calls the user's Python code, and cannot be traced")
    return _C.call_opaque(index, values)


def set_requires_grad(tensor: Tensor, requires_grad: bool = True) -> Tensor:
    if is_traced(tensor):
        raise NeedsRealTensors("a trace would lose the leaf that this makes")
    return tensor.requires_grad_(requires_grad)


def push_setting(name: str, value: int) -> None:
    if is_traced():
        raise NeedsRealTensors("a trace would lose this change of a setting")
    torch.ops.fxx.push_setting(name, value)


def pop_setting(name: str) -> None:
    torch.ops.fxx.pop_setting(name)


def expect(holds: bool) -> None:
    if not holds:
        raise FailedSpeculation("this graph was captured for other sizes")


def expect_rank(tensor: Tensor, rank: int) -> None:
    expect(tensor.dim() == rank)


def expect_count(tensors: list[Tensor], count: int) -> None:
    expect(len(tensors) == count)


def expect_same(tensor: Tensor, other: Tensor, same: bool) -> None:
    expect((tensor is other) == same)


SPECULATIONS = (expect, expect_rank, expect_count, expect_same)


def check_result(tensor: Tensor, sizes: list[int], strides: None, dtype: torch.dtype) -> None:
    """ATen's own check cannot be traced on every supported torch."""
    torch._check(tensor.dtype == dtype and tensor.dim() == len(sizes))
    for actual, size in zip(tensor.shape, sizes, strict=True):
        torch._check(actual == size)
