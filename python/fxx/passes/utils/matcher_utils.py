"""Finding the parts of a graph that match a pattern."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch

from fxx import _C
from fxx._attributes import attribute_at, is_constant_path
from fxx.graph import Graph
from fxx.node import Node

__all__ = ["InternalMatch", "SubgraphMatcher"]


@dataclass
class InternalMatch:
    anchors: list[Node]
    """The results of the pattern from which the search started."""
    nodes_map: dict[Node, Any] = field(default_factory=dict)
    """From the nodes of the pattern to what they matched."""
    placeholder_nodes: list[Any] = field(default_factory=list)
    returning_nodes: list[Node] = field(default_factory=list)
    name_node_map: dict[str, Node] = field(default_factory=dict)
    """Filled in by `SubgraphMatcherWithNameNodeMap`."""


@dataclass
class SubgraphMatcher:
    """A placeholder of the pattern matches any argument, and another node one with its target."""

    pattern: Graph
    match_output: bool = False
    """The pattern's results must be those of the graph."""
    match_placeholder: bool = False
    """The pattern's inputs must be those of the graph."""
    remove_overlapping_matches: bool = True
    ignore_literals: bool = False
    any_spelling: bool = field(default=False, kw_only=True)

    def match(self, graph: Graph, node_name_match: str = "") -> list[InternalMatch]:
        return _C.find_matches(self, graph, node_name_match)

    def _describe(self, found: dict[Node, Any]) -> InternalMatch:
        output = self.pattern.output_node()
        results = output.all_input_nodes
        return InternalMatch(
            [output] if self.match_output else [node for node in results if len(node.users) == 1],
            found,
            [found[node] for node in self.pattern.find_nodes(op="placeholder")],
            [found[node] for node in results],
        )

    def _match_attributes(self, wanted: Node, found: Node) -> bool:
        """A constant matches an equal tensor, and a parameter or buffer any other of its class."""
        if wanted.graph.owning_module is None or found.graph.owning_module is None:
            return bool(wanted.target == found.target)
        a, b = (attribute_at(node.graph.owning_module, node.target) for node in (wanted, found))
        if type(a) is not type(b) or not isinstance(a, torch.Tensor):
            return a is b
        if self.ignore_literals or not is_constant_path(wanted.target):
            return True
        return (a.dtype, a.device) == (b.dtype, b.device) and torch.equal(a, b)
