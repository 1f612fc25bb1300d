"""The branches and loop bodies of a graph, as children of its module."""

from __future__ import annotations

from collections.abc import Iterator

from torch import nn

from fxx import _C
from fxx.graph import Graph
from fxx.graph_module import GraphModule

Versions = list[tuple[Graph, int]]


def add_subgraphs(graph: Graph, module: nn.Module) -> Graph:
    """Give `module` a child for each branch and loop body that its graph calls."""
    for name, body, is_condition in _C.subgraphs(graph):
        if is_condition:
            body.output_node().args = body.output_node().args[0]
        holder = nn.Module()
        module._modules.setdefault(name, GraphModule(holder, add_subgraphs(body, holder)))
    graph.owning_module = module
    return graph


def _children(graph: Graph, module: nn.Module) -> Iterator[tuple[str, GraphModule]]:
    for node in graph.find_nodes(op="get_attr"):
        if isinstance(child := module._modules.get(node.target), GraphModule):
            yield node.target, child


def versions_of(graph: Graph, module: nn.Module) -> Versions:
    """It changes with each edit. The graph's own comes first, and then those of its subgraphs."""
    inner = [versions_of(child.graph, child) for _, child in _children(graph, module)]
    return sum(inner, [(graph, graph._version)])


def with_subgraphs(graph: Graph, module: nn.Module) -> Graph:
    """A copy that holds its subgraphs as the module's children have them now."""
    whole = graph.__copy__()
    for name, child in _children(graph, module):
        body = with_subgraphs(child.graph, child)
        if not isinstance(body.output_node().args[0], (tuple, list)):
            body.output_node().args = (body.output_node().args,)
        _C.set_subgraph(whole, name, body)
    return whole
