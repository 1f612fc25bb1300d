"""A pattern that gives names to some of its nodes."""

from __future__ import annotations

import copy
from typing import Any

from torch.utils import _pytree as pytree

from fxx.graph import Graph
from fxx.graph_module import GraphModule
from fxx.node import Node
from fxx.passes.utils.matcher_utils import InternalMatch, SubgraphMatcher

__all__ = ["SubgraphMatcherWithNameNodeMap"]


class SubgraphMatcherWithNameNodeMap(SubgraphMatcher):
    """The pattern returns its results and then a dict, as in `return relu, {"conv": conv}`.

    Each match then has the nodes of the graph under those names, in its `name_node_map`.
    """

    def __init__(
        self,
        pattern_gm: GraphModule,
        match_output: bool = False,
        match_placeholder: bool = False,
        remove_overlapping_matches: bool = True,
        ignore_literals: bool = False,
    ) -> None:
        graph = copy.copy(pattern_gm.graph)
        graph.owning_module = pattern_gm
        returned = graph.process_outputs(graph.output_node().args[0])
        if (
            not isinstance(returned, tuple)
            or len(returned) < 2
            or not isinstance(returned[-1], dict)
        ):
            raise ValueError("the pattern must return its results, and then a dict of named nodes")
        graph.output_node().args = (tuple(pytree.tree_leaves(returned[:-1])),)
        self.name_node_map: dict[str, Node] = dict(returned[-1])
        options: Any = match_output, match_placeholder, remove_overlapping_matches, ignore_literals
        super().__init__(graph, *options)

    def match(self, graph: Graph, node_name_match: str = "") -> list[InternalMatch]:
        matches = super().match(graph, node_name_match)
        for found in matches:
            found.name_node_map = {k: found.nodes_map[n] for k, n in self.name_node_map.items()}
        return matches
