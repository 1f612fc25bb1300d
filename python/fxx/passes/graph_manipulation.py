"""Small edits of whole graphs."""

from __future__ import annotations

from fxx.graph_module import GraphModule
from fxx.node import Target

__all__ = ["replace_target_nodes_with"]


def replace_target_nodes_with(
    fx_module: GraphModule, old_op: str, old_target: Target, new_op: str, new_target: Target
) -> None:
    """Give each node with the old opcode and target the new ones, and recompile."""
    if callable(new_target) != (new_op == "call_function"):
        raise ValueError(f"{new_target!r} cannot be the target of a {new_op} node")
    for node in fx_module.graph.find_nodes(op=old_op, target=old_target):
        node.op, node.target = new_op, new_target
    fx_module.recompile()
