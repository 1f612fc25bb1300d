"""Lets a traced module be called with its defaults, where that is right.

A trace takes `mask is not None` to be true, as torch.fx does. Often the other path makes the same
calls, with None in the mask's place. A second trace, with the defaults, shows whether it does.
"""

from __future__ import annotations

import operator
from typing import Any

import torch

from fxx._assumptions import Assumption
from fxx._attributes import attribute_at, is_constant_path
from fxx.graph import Graph
from fxx.node import Node, map_arg


def defaults_in_doubt(graph: Graph) -> dict[Node, Any]:
    """The defaults of all the inputs, if the graph assumes that one of them is not None."""
    defaults = {node: node.args[0] for node in graph.find_nodes(op="placeholder") if node.args}
    doubted = (
        node.meta.get("assumptions", ()) for node, value in defaults.items() if value is None
    )
    is_refused = any(a[0] == ((operator.is_not, None),) for each in doubted for a in each)
    return defaults if is_refused else {}


def allow_defaults(
    graph: Graph, defaults: dict[Node, Any], other: Graph, roots: list[torch.nn.Module]
) -> None:
    """`other` was traced without those inputs."""
    ours = [node for node in graph.nodes if node not in defaults]
    counterparts = defaults | dict(zip(ours, other.nodes, strict=False))

    def is_same(node: Node) -> bool:
        twin = counterparts[node]
        if node.op == twin.op == "get_attr":
            a, b = map(attribute_at, roots, (node.target, twin.target))
            return a is b or (
                a.dtype is b.dtype and is_constant_path(node.target) and torch.equal(a, b)
            )
        arguments = map_arg((node.args, node.kwargs), counterparts.__getitem__)
        assumed = [a[0] for a in node.meta.get("assumptions", ())]
        return (node.op, node.target, repr(arguments)) == (
            twin.op,
            twin.target,
            repr((twin.args, twin.kwargs)),
        ) and all(a[0] in assumed for a in twin.meta.get("assumptions", ()))

    if len(ours) == len(other.nodes) and all(map(is_same, ours)):
        unless = tuple((node.target, value) for node, value in defaults.items())
        for node in defaults:
            if assumptions := node.meta.get("assumptions"):
                node.meta["assumptions"] = tuple(
                    a._replace(unless=unless) if isinstance(a, Assumption) else a
                    for a in assumptions
                )
