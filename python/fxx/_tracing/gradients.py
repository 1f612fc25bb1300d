"""Lets a module that was traced in one grad mode run in the other, where that is right.

Code often asks about gradients and then makes the same calls either way. A second trace, in the
other mode, shows whether it does. If not, the answers stay checked.
"""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING, Any

import torch

from fxx._attributes import attribute_at, is_constant_path
from fxx.graph import Graph
from fxx.node import Node, map_arg

if TYPE_CHECKING:
    from fxx._symbolic_trace import Tracer


def is_about_grad_mode(assumption: Any) -> bool:
    return assumption[0][0] == (torch.is_grad_enabled,)


def allow_other_mode(first: Tracer, second: Tracer) -> None:
    """`first` has traced the program in the present grad mode, and `second` in the other."""
    graph = first.graph
    if _calls(first) != _calls(second) or not _assumptions(second.graph) <= _assumptions(graph):
        return
    for node in graph._nodes_with("assumptions"):
        kept = tuple(a for a in node.meta.pop("assumptions") if not is_about_grad_mode(a))
        if kept:
            node.meta["assumptions"] = kept
    in_both = {check.args[1] for check in second._grad_checks}
    for check in first._grad_checks:
        if check.args[1] not in in_both:
            with graph.inserting_before(check):
                mode = graph.call_function(torch.is_grad_enabled)
                is_other = graph.call_function(operator.ne, (mode, torch.is_grad_enabled()))
                check.update_arg(0, graph.call_function(operator.or_, (check.args[0], is_other)))


def _assumptions(graph: Graph) -> set[str]:
    found = (a for node in graph._nodes_with("assumptions") for a in node.meta["assumptions"])
    return {assumption.message for assumption in found if not is_about_grad_mode(assumption)}


def _calls(tracer: Tracer) -> list[tuple[Any, ...]]:
    """The nodes without their names, and without those that only check `requires_grad`."""
    checks = set(tracer._grad_checks)
    for node in reversed(tracer.graph.nodes):
        if node.target in (getattr, operator.not_) and node.users and checks >= set(node.users):
            checks.add(node)
    nodes = [node for node in tracer.graph.nodes if node not in checks]
    names = {node: f"%{position}" for position, node in enumerate(nodes)}
    return [
        (node.op, _target(node, tracer), repr(map_arg((node.args, node.kwargs), names.get)))
        for node in nodes
    ]


def _target(node: Node, tracer: Tracer) -> Any:
    if node.op != "get_attr" or not is_constant_path(node.target):
        return node.target
    constant = attribute_at(tracer.root, node.target)
    return constant.dtype, constant.shape, constant.tolist()
