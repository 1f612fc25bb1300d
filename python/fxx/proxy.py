"""`Proxy`, and the part of a tracer that turns what is done to proxies into nodes."""

from __future__ import annotations

import copy
import dataclasses
import enum
import sys
import traceback
import types
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch

from fxx import _C
from fxx._authors import is_users_file
from fxx._C import Attribute, Proxy
from fxx._tracing.errors import TraceError, refusal
from fxx.graph import Graph
from fxx.node import Argument, Node, Target
from fxx.traceback import get_current_meta, has_preserved_node_meta

if TYPE_CHECKING:
    from fxx._tracing.decisions import Decisions

__all__ = [
    "Attribute",
    "GraphAppendingTracer",
    "ParameterProxy",
    "Proxy",
    "Scope",
    "TraceError",
    "TracerBase",
]

_CONSTANTS = (
    *(int, float, complex, str, bytes, range, enum.Enum, types.EllipsisType, Node),
    *(torch.Tensor, torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Size),
    *(torch.SymInt, torch.SymFloat, torch.SymBool, torch._ops.OperatorBase),
)


@dataclasses.dataclass
class Scope:
    """The module whose `forward` is running."""

    module_path: str
    module_type: Any


class TracerBase:
    graph: Graph
    record_stack_traces = False
    """Give each node a `stack_trace`."""
    check_mutable_operations = False
    """Refuse calls that write to their arguments."""
    trace_asserts = False
    """Has no effect: `assert` statements are always traced."""
    proxy_buffer_attributes = False
    """Make reading a buffer give a proxy, as reading a parameter does."""
    traced_func_name = "forward"
    _decisions: Decisions | None = None

    def create_node(
        self,
        kind: str,
        target: Target,
        args: tuple[Argument, ...],
        kwargs: dict[str, Argument],
        name: str | None = None,
        type_expr: Any = None,
    ) -> Node:
        return _C.create_node(self, kind, target, args, kwargs, name, type_expr)

    def proxy(self, node: Node) -> Proxy:
        return Proxy(node, self)

    def create_proxy(
        self,
        kind: str,
        target: Target,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        name: str | None = None,
        type_expr: Any = None,
        proxy_factory_fn: Callable[[Node], Proxy] | None = None,
    ) -> Proxy:
        """Add a node whose arguments may hold proxies, and return a proxy for it."""
        return _C.create_proxy(self, kind, target, args, kwargs, name, type_expr, proxy_factory_fn)

    def create_arg(self, a: Any) -> Argument:
        """What stands for a value of the program in the arguments of a node."""
        return _C.create_arg(self, a)

    def to_bool(self, obj: Proxy) -> bool:
        """The truth of a proxy, which a branch asks for."""
        if self._decisions is None:
            raise refusal("branch")
        return self._decisions.truth(obj)

    def iter(self, obj: Proxy) -> Iterator[Any]:
        if self._decisions is None:
            raise refusal("iterate")
        return self._decisions.iterate(obj)

    def keys(self, obj: Proxy) -> Any:
        return Attribute(obj, "keys")()

    def _settle(self, obj: Proxy, convert: Callable[[Any], Any]) -> Any:
        if self._decisions is None:
            raise refusal("number")
        return self._decisions.settle(obj, convert)

    def _create_rare_arg(self, a: Any) -> Argument:
        if hasattr(a, "__fx_create_arg__"):
            return a.__fx_create_arg__(self)
        if isinstance(a, _CONSTANTS):
            return a
        if type(a).__module__ == "numpy" and getattr(a, "shape", None) == ():
            return a.item()
        if dataclasses.is_dataclass(a) and not isinstance(a, type):
            fields = {f.name: getattr(a, f.name) for f in dataclasses.fields(a) if f.init}
            return self.create_node("call_function", type(a), (), self.create_arg(fields))
        if isinstance(a, tuple) and hasattr(a, "_fields"):
            return self.create_node("call_function", type(a), self.create_arg(tuple(a)), {})
        if isinstance(a, dict) and _C.find_proxy(list(a)) is not None:
            raise refusal("key")
        for plain in (tuple, list, dict):
            if isinstance(a, plain):
                return self.create_arg(plain(a))
        if isinstance(a, (type, types.BuiltinFunctionType)):
            return a
        raise refusal("argument", type(a).__qualname__)

    def _apply_options(self, node: Node) -> None:
        if self.check_mutable_operations and _C.Effects(self.graph, None).writes(node):
            raise refusal("mutation", node.name)
        inherited = get_current_meta() if has_preserved_node_meta() else {}
        node.meta.update({key: copy.copy(inherited[key]) for key in _INHERITED if key in inherited})
        if self.record_stack_traces and "stack_trace" not in inherited:
            frames = traceback.extract_stack()
            names = [frame.name for frame in frames]
            start = len(names) - names[::-1].index("_run_root") if "_run_root" in names else 0
            users = [frame for frame in frames[start:] if is_users_file(frame.filename)]
            node.stack_trace = "".join(traceback.format_list(users)).strip()


def _hash(proxy: Proxy) -> int:
    """A size or a dtype that a program looks up in a dict must hash as its value does."""
    decisions = proxy.tracer._decisions if _C.is_watching() else None
    if decisions is None:
        return id(proxy)
    if _C.unwatched(lambda: decisions.values.type_of(proxy.node)) in _KEYS:
        return hash(_C.unwatched(decisions.settle_constant, proxy))
    is_asked_by_user = is_users_file(sys._getframe(1).f_code.co_filename)
    return _C.unwatched(decisions.address_of, proxy) if is_asked_by_user else id(proxy)


_INHERITED = (
    "custom",
    "from_node",
    "nn_module_stack",
    "source_fn_stack",
    "stack_trace",
    "torch_fn",
)
_KEYS = (int, bool, float, str, torch.dtype, torch.device, torch.Size)
Proxy.__hash__ = _hash  # type: ignore[assignment]


def _text(proxy: Proxy, convert: Callable[[Any], str], spec: str = "") -> str:
    decisions = proxy.tracer._decisions if _C.is_watching() else None
    if decisions is None:
        return f"Proxy({proxy.node.name})"
    return str(_C.unwatched(decisions.show, proxy, convert, spec))


def _format(proxy: Proxy, spec: str) -> str:
    return _text(proxy, lambda value: format(value, spec), spec) if spec else str(proxy)


def _str(proxy: Proxy) -> str:
    has_own_text = type(proxy).__repr__ is not Proxy.__repr__
    return repr(proxy) if has_own_text else _text(proxy, str)


Proxy.__repr__ = lambda self: _text(self, repr)  # type: ignore[method-assign, arg-type]
Proxy.__str__ = _str  # type: ignore[assignment]
Proxy.__format__ = _format  # type: ignore[assignment]


class GraphAppendingTracer(TracerBase):
    """For proxies that add to an existing graph."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph


class ParameterProxy(Proxy):
    """A proxy whose sizes are plain numbers. See `Tracer(param_shapes_constant=True)`."""

    def __init__(self, tracer: TracerBase, node: Node, name: str, param: torch.Tensor) -> None:
        super().__init__(node, tracer)
        self.name, self.param = name, param
        for fact in ("shape", "size", "dim", "ndim", "numel", "nelement"):
            setattr(self, fact, getattr(param, fact))

    def __repr__(self) -> str:
        return f"ParameterProxy({self.name})"
