"""Replaces sets of nodes by calls of submodules."""

from __future__ import annotations

import copy
import operator
from collections.abc import Collection, Iterable

from fxx import _C
from fxx._attributes import free_name
from fxx.graph import Graph
from fxx.graph_module import GraphModule
from fxx.node import Node

__all__ = [
    "erase_nodes",
    "fuse_as_graphmodule",
    "fuse_by_partitions",
    "insert_subgm",
    "topo_sort",
    "validate_partition",
]

Nodes = tuple[Node, ...]

# These make a module check or convert a value, which the node that computes it has seen to.
ONLY_AT_THE_SOURCE = ("assumptions", "augmented", "keyword_only")


def topo_sort(nodes: Iterable[Node]) -> list[Node]:
    return sorted(nodes)


def validate_partition(partition: Collection[Node]) -> bool:
    """Whether the nodes can run as one call."""
    graph = next(iter(partition)).graph
    scratch = copy.copy(graph)
    twins = dict(zip(graph.nodes, scratch.nodes, strict=True))
    try:
        _C.Effects(scratch, graph.owning_module).gather([[twins[node] for node in partition]])
    except ValueError:
        return False
    return True


def fuse_as_graphmodule(
    gm: GraphModule,
    nodes: Iterable[Node],
    module_name: str,
    partition_lookup_table: object = None,
    *,
    always_return_tuple: bool = False,
) -> tuple[GraphModule, Nodes, Nodes]:
    """A module with copies of the nodes, and the nodes of `gm` that it takes and that it gives."""
    members = dict.fromkeys(nodes)
    inputs = {value: None for n in members for value in n.all_input_nodes if value not in members}
    outputs = tuple(node for node in members if any(user not in members for user in node.users))
    graph, copies = Graph(), {}
    for node in inputs:
        copies[node] = graph.placeholder(node.name, node.type)
        copies[node].meta = {k: v for k, v in node.meta.items() if k not in ONLY_AT_THE_SOURCE}
    for node in members:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    results = tuple(copies[node] for node in outputs)
    graph.output(results[0] if len(results) == 1 and not always_return_tuple else results)
    return GraphModule(gm, graph, module_name), tuple(inputs), outputs


def insert_subgm(
    gm: GraphModule,
    sub_gm: GraphModule,
    orig_inputs: Nodes,
    orig_outputs: Nodes,
    insertion_point: Node | None = None,
) -> GraphModule:
    """Call `sub_gm` after `insertion_point`, and use its results in the place of `orig_outputs`."""
    name = type(sub_gm).__name__
    name = free_name(gm, f"{name}_") if hasattr(gm, name) else name
    gm.add_submodule(name, sub_gm)
    is_bare = isinstance(sub_gm.graph.output_node().args[0], Node)
    with gm.graph.inserting_before((insertion_point or max(orig_outputs)).next):
        call = gm.graph.call_module(name, orig_inputs)
        for index, old in enumerate(orig_outputs):
            new = call if is_bare else gm.graph.call_function(operator.getitem, (call, index))
            new.meta = {k: v for k, v in old.meta.items() if k not in ONLY_AT_THE_SOURCE}
            old.replace_all_uses_with(new)
    if not is_bare:
        call.meta["val"] = tuple(node.meta.get("val") for node in orig_outputs)
    return gm


def erase_nodes(gm: GraphModule, nodes: list[Node]) -> None:
    for node in reversed(nodes):
        gm.graph.erase_node(node)


def fuse_by_partitions(
    gm: GraphModule,
    partitions: Iterable[Collection[Node]],
    prefix: str = "fused_",
    always_return_tuple: bool = False,
) -> GraphModule:
    """`gm` gets a submodule `<prefix><n>` for each partition, and is recompiled."""
    groups = [sorted(partition) for partition in partitions]
    if any(node.op in ("placeholder", "output") for group in groups for node in group):
        raise ValueError("the inputs and the output of a graph cannot be in a partition")
    _C.Effects(gm.graph, gm).gather(groups)
    for number, group in enumerate(groups):
        if not group:
            continue
        fused, inputs, outputs = fuse_as_graphmodule(
            gm, group, f"{prefix}{number}", always_return_tuple=always_return_tuple
        )
        insert_subgm(gm, fused, inputs, outputs, group[-1])
        erase_nodes(gm, group)
    gm.recompile()
    return gm
