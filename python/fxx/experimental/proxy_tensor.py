"""`make_fx`, which records the operators below autograd."""

from __future__ import annotations

import contextlib
import inspect
import operator
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack

from fxx import _C
from fxx._assumptions import Assumption, assume
from fxx.codegen import FlatInputs
from fxx.export import Dim, ExportError, export
from fxx.export._decompositions import composites
from fxx.export._support import CONSTANT_TYPES
from fxx.graph import Graph
from fxx.graph_module import GraphModule

__all__ = ["make_fx"]

Function = Callable[..., Any]
Table = Mapping[Any, Function]

_MODES = ("real", "fake", "symbolic")
_lock = threading.RLock()  # A recording patches `Tensor`.


def make_fx(
    f: Function,
    decomposition_table: Table | None = None,
    tracing_mode: Literal["real", "fake", "symbolic"] = "real",
    _allow_non_fake_inputs: bool = False,
    *,
    pre_dispatch: bool = False,
    _error_on_data_dependent_ops: bool = True,
) -> Callable[..., GraphModule]:
    """A function that takes example arguments for `f`, and returns its ATen operators as a graph.

    Args:
        decomposition_table: Each operator in it is replaced by what its function calls.
        tracing_mode: "real" calls `f`. So does "fake", and then takes back its writes to tensors
            and its random draws. "symbolic" exports `f`, so that the graph suits other sizes.
        _allow_non_fake_inputs: Always so.
        pre_dispatch: Export `f`, which keeps operators such as `linear` whole.
        _error_on_data_dependent_ops: If false, `f` may branch on computed values and call `item()`.
            The graph then raises for inputs that give other values.
    """
    if tracing_mode not in _MODES:
        raise ValueError(f"tracing_mode must be one of {_MODES}, but is {tracing_mode!r}")
    table = dict(decomposition_table or {})

    def trace(*args: Any) -> GraphModule:
        if tracing_mode == "symbolic" or pre_dispatch:
            whole = table if pre_dispatch else {**composites("aten".__eq__), **table}
            return _exported(f, args, whole, is_dynamic=tracing_mode == "symbolic")
        return _recorded(f, args, table, tracing_mode == "fake", not _error_on_data_dependent_ops)

    return trace


class _Calls(nn.Module):
    def __init__(self, function: Function) -> None:
        super().__init__()
        self.function = function

    def forward(self, *args: Any) -> Any:
        return self.function(*args)


def _exported(f: Function, args: tuple[Any, ...], table: Table, is_dynamic: bool) -> GraphModule:
    def dimensions(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return dict.fromkeys(range(leaf.dim()), Dim.AUTO)
        return Dim.AUTO if type(leaf) is int else None

    shapes = {f"args[{i}]": pytree.tree_map(dimensions, each) for i, each in enumerate(args)}
    program = export(_Calls(f), args, dynamic_shapes=shapes if is_dynamic else None)
    return (program.run_decompositions(table) if table else program).module()


class _Mode(_C.DispatchTracer, TorchDispatchMode):  # type: ignore[no-untyped-call]
    def __init__(self, graph: Graph, table: dict[Any, Function], *options: bool) -> None:
        _C.DispatchTracer.__init__(self, graph, table, *options)
        TorchDispatchMode.__init__(self)  # type: ignore[no-untyped-call]


def _recorded(
    f: Function,
    args: tuple[Any, ...],
    table: dict[Any, Function],
    undoes: bool,
    allows_values: bool,
) -> GraphModule:
    graph = Graph()
    mode = _Mode(graph, table, undoes, allows_values)
    inputs = _add_inputs(graph, mode, _names(f, len(args)), args)
    with _lock, torch.random.fork_rng(devices=(), enabled=undoes):
        try:
            with _refusing_reads(), mode:
                result = f(*inputs)
        finally:
            mode.undo()
    graph.output(_spelled(result, graph, mode))
    return GraphModule(mode.constants, graph)


def _names(f: Function, count: int) -> list[str]:
    """As PyTorch gives them."""
    code = f.__code__ if inspect.isfunction(f) else None
    if code is None or code.co_argcount < count:
        return [f"arg{i}" for i in range(count)]
    return ["self_" if name == "self" else name for name in code.co_varnames[:count]]


def _add_inputs(graph: Graph, mode: _Mode, names: list[str], args: tuple[Any, ...]) -> list[Any]:
    """Returns the arguments to call the function with."""
    inputs, seen = [], set()
    for name, argument in zip(names, args, strict=True):
        leaves, spec = pytree.tree_flatten(argument)
        for i, leaf in enumerate(leaves):
            node = graph.placeholder(f"{name}_{i + 1}")
            if not isinstance(leaf, Tensor):
                test = operator.eq if isinstance(leaf, CONSTANT_TYPES) else operator.is_
                message = f"this graph was made for another value of {name}"
                assume(node, Assumption(((test, leaf),), message))
                continue
            if id(leaf) in seen:  # A later call may pass two tensors.
                leaves[i] = leaf = torch.ops.aten.alias(leaf)
            seen.add(id(leaf))
            mode.bind_input(node, leaf)
        is_same = all(map(operator.is_, leaves, pytree.tree_leaves(argument)))
        inputs.append(argument if is_same else spec.unflatten(leaves))
    if not all(map(pytree.tree_is_leaf, args)):
        graph.set_codegen(FlatInputs(names, pytree.tree_structure(args)))
    return inputs


def _spelled(value: Any, graph: Graph, mode: _Mode) -> Any:
    """A result as the argument of a node."""
    if isinstance(value, Tensor):
        return mode.node_for(value)
    if type(value) in (tuple, list):
        return type(value)(_spelled(item, graph, mode) for item in value)
    if type(value) is dict:
        return {key: _spelled(item, graph, mode) for key, item in value.items()}
    if isinstance(value, (*CONSTANT_TYPES, torch.Size)):
        return value
    leaves, spec = pytree.tree_flatten(value)
    if spec.is_leaf():
        raise ExportError(
            f"make_fx cannot return a {type(value).__name__}. Return its tensors, or register its "
            "class with torch.utils._pytree"
        )
    return graph.call_function(spec.unflatten, (_spelled(leaves, graph, mode),))


@contextlib.contextmanager
def _refusing_reads() -> Iterator[None]:
    """These methods read a tensor's memory without an operator, so no mode hears of them."""

    def checked(name: str) -> Function:
        def method(tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
            modes = _get_current_dispatch_mode_stack()
            if any(isinstance(mode, _Mode) and not mode.is_literal(tensor) for mode in modes):
                raise ExportError(
                    f"{name}() would fix the example's values in the graph. Keep them in tensors, "
                    "or pass tracing_mode='symbolic'"
                )
            return getattr(torch._C.TensorBase, name)(tensor, *args, **kwargs)

        return method

    with contextlib.ExitStack() as stack:
        for name in {"tolist", "numpy"} - vars(Tensor).keys():
            setattr(Tensor, name, checked(name))
            stack.callback(delattr, Tensor, name)
        yield
