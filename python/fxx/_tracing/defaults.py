"""Lets a traced module be called with its defaults, where that is right.

A trace takes `mask is not None` to be true, as torch.fx does. Often the other path makes the same
calls, with None in the mask's place. A second trace, with the defaults, shows whether it does.
"""

from __future__ import annotations

import copy
import operator
from typing import Any

import torch

from fxx._assumptions import Assumption
from fxx._attributes import attribute_at, is_constant_path
from fxx.codegen import write
from fxx.graph import Graph
from fxx.node import Node


def defaults_in_doubt(graph: Graph) -> dict[Node, Any]:
    """The defaults of all the inputs, if the graph assumes that one of them is not None."""
    defaults = {node: node.args[0] for node in graph.find_nodes(op="placeholder") if node.args}
    doubted = (
        node.meta.get("assumptions", ()) for node, value in defaults.items() if value is None
    )
    is_refused = any(a[0] == ((operator.is_not, None),) for each in doubted for a in each)
    return defaults if is_refused else {}


def _is_alike(graph: Graph, other: Graph, roots: list[torch.nn.Module]) -> bool:
    """Whether `graph`, given its defaults, makes the calls of `other` and assumes no less."""
    graph = copy.copy(graph)
    for node in graph.find_nodes(op="placeholder"):
        if node.args:
            node.replace_all_uses_with(node.args[0])
            graph.erase_node(node)
    for node, twin in zip(*(g.find_nodes(op="get_attr") for g in (graph, other)), strict=True):
        if is_constant_path(node.target):
            a, b = map(attribute_at, roots, (node.target, twin.target))
            if a.dtype is not b.dtype or not torch.equal(a, b):
                return False
            node.name, node.target = twin.name, twin.target
    ours, theirs = (
        [
            (node.name, a[0])
            for node in g._nodes_with("assumptions")
            for a in node.meta["assumptions"]
        ]
        for g in (graph, other)
    )
    return all(fact in ours for fact in theirs) and write(graph).src == write(other).src


def allow_defaults(
    graph: Graph, defaults: dict[Node, Any], other: Graph, roots: list[torch.nn.Module]
) -> None:
    """`other` was traced without those inputs."""
    if _is_alike(graph, other, roots):
        unless = tuple((node.target, value) for node, value in defaults.items())
        for node in defaults:
            if assumptions := node.meta.get("assumptions"):
                node.meta["assumptions"] = tuple(
                    a._replace(unless=unless) if isinstance(a, Assumption) else a
                    for a in assumptions
                )
