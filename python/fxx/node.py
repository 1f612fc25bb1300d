"""`Node`, one step of a graph. Most of its methods are in C++."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

from torch import nn

from fxx import _C
from fxx import operator_schemas as schemas
from fxx._C import Node, map_aggregate, map_arg

__all__ = ["Argument", "Node", "Target", "has_side_effect", "map_aggregate", "map_arg"]

Target: TypeAlias = Callable[..., Any] | str
Argument: TypeAlias = Any
"""A constant, a `Node`, or a tuple, list, dict or slice of arguments."""

_F = TypeVar("_F", bound=Callable[..., Any])
_side_effectful_functions: set[Callable[..., Any]] = set()


def has_side_effect(fn: _F) -> _F:
    """Mark a function whose calls must stay even if nothing uses their results."""
    _side_effectful_functions.add(fn)
    return fn


def _is_impure(self: Node, impure_random: bool = True) -> bool:
    """Whether the node must stay even if nothing uses its result."""
    return _C.Effects(self.graph, self.graph.owning_module).is_impure(self, impure_random)


def _normalized_arguments(
    self: Node,
    root: nn.Module,
    arg_types: tuple[Any] | None = None,
    kwarg_types: dict[str, Any] | None = None,
    normalize_to_only_use_kwargs: bool = False,
) -> Any:
    """The arguments bound to the signature of the target, or None if that is ambiguous."""
    args, kwargs, by_name = self.args, self.kwargs, normalize_to_only_use_kwargs
    if self.op == "call_function":
        return schemas.normalize_function(
            self.target, args, kwargs, arg_types, kwarg_types, by_name
        )
    if self.op == "call_module":
        return schemas.normalize_module(root, self.target, args, kwargs, by_name)
    return None


def _node_at(graph: _C.GraphBase, position: int) -> Node:
    return list(graph._walk(False))[position]


def _reduce(self: Node) -> tuple[Any, ...]:
    """A copy of a node is the node at its place in a copy of its graph."""
    return _node_at, (self.graph, list(self.graph.nodes).index(self))


for _name, _method in (
    ("is_impure", _is_impure),
    ("normalized_arguments", _normalized_arguments),
    ("__reduce__", _reduce),
):
    setattr(Node, _name, _method)
