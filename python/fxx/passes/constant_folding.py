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
    effects = _C.Effects(gm.graph, gm)
    written = effects.written(True)
    changing = tuple(
        f"{n.target}." for n in gm.graph.find_nodes(op="call_module") if not effects.is_pure(n)
    )
    # An attribute may be read through several nodes.
    written_paths = {node.target for node in written if node.op == "get_attr"}
    constant: dict[Node, None] = {}
    depth = 0  # Of blocks of grad mode and autocast.
    for node in gm.graph.nodes:
        if effects.changes_mode(node):
            depth += 1 if node.users else -1
        if node.op == "get_attr":
            is_constant = node.target not in written_paths and not node.target.startswith(changing)
        else:
            is_constant = (
                node.op.startswith("call")
                and depth == 0
                and effects.is_pure(node)
                and node not in written
            )
        if (
            is_constant
            and all(value in constant for value in node.all_input_nodes)
            and not (skip and skip(node))
        ):
            constant[node] = None
    return [
        n for n in constant if n.op != "get_attr" and any(user not in constant for user in n.users)
    ]


def _ancestry(results: list[Node]) -> list[Node]:
    found, todo = set(results), list(results)
    while todo:
        new = set(todo.pop().all_input_nodes) - found
        found |= new
        todo += new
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
