"""Replacing the parts of a graph that match a pattern."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from fxx import _C
from fxx._attributes import attribute_at, free_name, has_attribute, is_constant_path, place_at
from fxx._symbolic_trace import symbolic_trace
from fxx.graph import Graph
from fxx.graph_module import GraphModule
from fxx.node import Node
from fxx.passes.utils.matcher_utils import InternalMatch, SubgraphMatcher

__all__ = ["Match", "ReplacedPatterns", "replace_pattern", "replace_pattern_with_filters"]

Program = Callable[..., Any] | Graph | GraphModule


class Match(NamedTuple):
    anchor: Node
    """The result of the pattern from which the match was found."""
    nodes_map: dict[Node, Any]
    """From the nodes of the pattern to what they matched."""


@dataclass
class ReplacedPatterns:
    anchor: Node
    nodes_map: dict[Node, Any]
    replacements: list[Node]


def replace_pattern(
    gm: GraphModule, pattern: Program, replacement: Program, *, any_spelling: bool = False
) -> list[Match]:
    """Replace each match of `pattern` in `gm`, and recompile it.

    A match is left alone if it overlaps an earlier one, if something outside it uses more than its
    results, or if a write or a change of grad mode comes between its nodes.

    Args:
        pattern, replacement: functions, modules or graphs with equal numbers of inputs and results.
        any_spelling: let `a @ b`, `torch.matmul`, `a.matmul` and the ATen operator all match.
    """
    matcher = SubgraphMatcher(_graph_of(pattern), any_spelling=any_spelling)
    return _replace(gm, matcher, replacement, lambda anchor, found, _: Match(anchor, found))


def replace_pattern_with_filters(
    gm: GraphModule,
    pattern: Program,
    replacement: Program | None = None,
    match_filters: Sequence[Callable[[InternalMatch, Graph, Graph], bool]] | None = None,
    ignore_literals: bool = False,
    replacement_callback: Callable[[InternalMatch, Graph, Graph], Graph] | None = None,
    node_name_match: str = "",
    *,
    any_spelling: bool = False,
) -> list[ReplacedPatterns]:
    """As `replace_pattern`. Filters and the callback take a match, the graph and the pattern.

    Args:
        match_filters: all of them must accept a match.
        ignore_literals: let the constants of the pattern match anything.
        replacement_callback: gives the replacement for each match.
    """
    if replacement is None and replacement_callback is None:
        raise TypeError("give a replacement or a replacement_callback")
    matcher = SubgraphMatcher(
        _graph_of(pattern), ignore_literals=ignore_literals, any_spelling=any_spelling
    )
    graphs = gm.graph, matcher.pattern

    def accept(match: InternalMatch) -> bool:
        return all(allows(match, *graphs) for allows in match_filters or ())

    def choose(match: InternalMatch) -> Graph:
        return replacement_callback(match, *graphs)  # type: ignore[misc]

    callbacks = accept if match_filters else None, choose if replacement_callback else None
    return _replace(gm, matcher, replacement, ReplacedPatterns, *callbacks, node_name_match)


def _graph_of(program: Program) -> Graph:
    if isinstance(program, Graph):
        return program
    return (program if isinstance(program, GraphModule) else symbolic_trace(program)).graph


def _replace(
    gm: GraphModule,
    matcher: SubgraphMatcher,
    replacement: Program | None,
    report: Callable[[Node, dict[Node, Any], list[Node]], Any],
    accept: Callable[[InternalMatch], bool] | None = None,
    choose: Callable[[InternalMatch], Graph] | None = None,
    name_part: str = "",
) -> list[Any]:
    needed: dict[str, Any] = {}
    common = None if replacement is None or choose else _adopt(_graph_of(replacement), gm, needed)
    chooser = choose and (lambda match: _adopt(_graph_of(choose(match)), gm, needed))
    matches = _C.replace_matches(matcher, gm.graph, name_part, common, chooser, accept, report)
    if matches:
        for path, value in needed.items():
            place_at(gm, path, copy.deepcopy(value))
        if not isinstance(replacement, Graph) and hasattr(replacement, "_modules"):
            gm.delete_all_unused_submodules()
    gm.recompile()
    return matches


def _adopt(replacement: Graph, gm: GraphModule, needed: dict[str, Any]) -> Graph:
    """A copy whose constants have names that are free in `gm`. Adds what `gm` lacks to `needed`."""
    owner, graph = replacement.owning_module, copy.copy(replacement)
    for node in graph.find_nodes(op="get_attr") + graph.find_nodes(op="call_module"):
        path = node.target
        if owner is not None and owner is not gm and is_constant_path(path):
            node.target = free_name(gm, "_tensor_constant", needed)
        if not has_attribute(gm, node.target):
            if not has_attribute(owner, path):
                raise RuntimeError(
                    f"the replacement uses {path!r}, which neither it nor the module has"
                )
            needed[node.target] = attribute_at(owner, path)
    return graph
