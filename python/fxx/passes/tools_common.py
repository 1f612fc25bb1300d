"""The names by which backends list what they support."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeAlias

from torch import Tensor, nn

from fxx.node import Node

__all__ = ["CALLABLE_NODE_OPS", "NodeList", "NodeSet", "get_node_target", "is_node_output_tensor"]

CALLABLE_NODE_OPS = frozenset({"call_function", "call_method", "call_module"})
NodeList: TypeAlias = list[Node]
NodeSet: TypeAlias = set[Node]


def get_node_target(submodules: Mapping[str, nn.Module], node: Node) -> str:
    """Such as `torch.ops.aten.add.Tensor`, `_operator.add`, `relu` or a layer's full class name."""
    from torch.fx.node import _get_qualified_name  # Backends' tables have these very spellings.

    if node.op not in CALLABLE_NODE_OPS:
        raise ValueError(f"only a call has such a name, but {node} is a {node.op} node")
    if node.op == "call_module":
        kind: Any = type(submodules[node.target])
        return f"{kind.__module__}.{kind.__name__}"
    return _get_qualified_name(node.target) if node.op == "call_function" else str(node.target)


def is_node_output_tensor(node: Node) -> bool:
    """It needs an exported graph, or one that `ShapeProp` has run."""
    return issubclass(node.meta.get("type") or type(node.meta.get("val")), Tensor)
