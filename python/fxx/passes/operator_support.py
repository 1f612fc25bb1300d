"""How a backend says which nodes it can run."""

from __future__ import annotations

import abc
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import nn

from fxx.node import Node
from fxx.passes.tools_common import CALLABLE_NODE_OPS, get_node_target

__all__ = [
    "OpSupports",
    "OperatorSupport",
    "OperatorSupportBase",
    "SupportDict",
    "any_chain",
    "chain",
    "create_op_support",
]

Submodules: TypeAlias = Mapping[str, nn.Module]
_Dtypes: TypeAlias = Collection[torch.dtype]
SupportDict: TypeAlias = Mapping[str, tuple[Sequence[_Dtypes | None], Mapping[str, _Dtypes]] | None]
"""For each name from `get_node_target`: None, or the dtypes by position and by keyword."""


class OperatorSupportBase(abc.ABC):
    @abc.abstractmethod
    def is_node_supported(self, submodules: Submodules, node: Node) -> bool: ...


class OperatorSupport(OperatorSupportBase):
    """Supports the calls in a table, and all nodes that are no calls."""

    def __init__(self, support_dict: SupportDict | None = None) -> None:
        self._support_dict = support_dict or {}

    def is_node_supported(self, submodules: Submodules, node: Node) -> bool:
        if node.op not in CALLABLE_NODE_OPS:
            return True
        name = get_node_target(submodules, node)
        by_position, by_keyword = self._support_dict.get(name) or ((), {})
        limits = [*zip(node.args, by_position, strict=False)]
        limits += [(value, by_keyword.get(key)) for key, value in node.kwargs.items()]
        return name in self._support_dict and all(
            _dtype_of(value) in dtypes
            for value, dtypes in limits
            if isinstance(value, Node) and dtypes is not None
        )


def _dtype_of(node: Node) -> Any:
    """For a result that is no tensor, its class."""
    meta = node.meta
    if not meta.keys() & {"tensor_meta", "val", "type"}:
        raise ValueError(f"the dtype of {node} is not known. Run ShapeProp on the module first")
    value = meta.get("tensor_meta", meta.get("val"))
    return getattr(value, "dtype", meta.get("type", type(value)))


class _FunctionalSupport(OperatorSupportBase):
    def __init__(self, test: Callable[[Submodules, Node], bool]) -> None:
        self._test = test

    def is_node_supported(self, submodules: Submodules, node: Node) -> bool:
        return self._test(submodules, node)


def create_op_support(is_node_supported: Callable[[Submodules, Node], bool]) -> OperatorSupportBase:
    return _FunctionalSupport(is_node_supported)


def chain(*op_support: OperatorSupportBase) -> OperatorSupportBase:
    """Supports what all of them do."""
    return create_op_support(lambda *ask: all(each.is_node_supported(*ask) for each in op_support))


def any_chain(*op_support: OperatorSupportBase) -> OperatorSupportBase:
    """Supports what any of them does."""
    return create_op_support(lambda *ask: any(each.is_node_supported(*ask) for each in op_support))


class OpSupports:
    """Restrictions to `chain` with a backend's own support."""

    @classmethod
    def decline_if_input_dtype(cls, dtype: torch.dtype) -> OperatorSupportBase:
        return create_op_support(lambda _, node: dtype not in map(_dtype_of, node.all_input_nodes))

    @classmethod
    def decline_if_node_in_names(cls, disallow_set: set[str]) -> OperatorSupportBase:
        return create_op_support(lambda _, node: node.name not in disallow_set)
