"""Computes ahead of time what does not depend on a module's inputs."""

from __future__ import annotations

from collections.abc import Callable

import torch

from fxx import _C
from fxx._attributes import free_name, place
from fxx.graph import Graph
from fxx.graph_module import GraphModule
from fxx.node import Node

__all__ = ["fold_constants"]

Skip = Callable[[Node], bool] | None


def fold_constants(gm: GraphModule, skip_folding_node_fn: Skip = None) -> bool:
    """Replace what `gm` computes from its own tensors by buffers, in place. Says if it did.

    The results no longer follow the parameters, so this is for inference.
    """
    results = constant_results(gm, skip_folding_node_fn)
    if results:
        with torch.no_grad():
            values = extract(gm, results)()
        for name, value in zip(detach(gm, results), values, strict=True):
            place(gm, name, value)
        gm.recompile()
    return bool(results)


def constant_results(gm: GraphModule, skip: Skip) -> list[Node]:
    """The calls that give the same on every run, and that something else reads."""
    return _C.Effects(gm.graph, gm).constant_results(skip)


def _ancestry(results: list[Node]) -> list[Node]:
    found, pending = set(results), list(results)
    while pending:
        new = set(pending.pop().all_input_nodes) - found
        found |= new
        pending += new
    return sorted(found)


def extract(gm: GraphModule, results: list[Node]) -> GraphModule:
    """A module without inputs that computes `results`."""
    graph = Graph()
    copies: dict[Node, Node] = {}
    for node in _ancestry(results):
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(copies[node] for node in results))
    return GraphModule(gm, graph)


def detach(gm: GraphModule, results: list[Node]) -> list[str]:
    """Make the graph read `results` from new attributes, and return their names."""
    names: dict[str, None] = {}
    ancestry = _ancestry(results)
    for node in results:
        names[name := free_name(gm, "_folded", names)] = None
        with gm.graph.inserting_before(node):
            read = gm.graph.create_node("get_attr", name, type_expr=node.type)
        node.replace_all_uses_with(read, propagate_meta=True)
    for node in reversed(ancestry):
        if not node.users:
            gm.graph.erase_node(node)
    return list(names)
