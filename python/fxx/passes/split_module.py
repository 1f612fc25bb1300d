"""Splits a graph module into submodules."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from fxx import _C
from fxx._attributes import attribute_at, hooks_of
from fxx.graph import Graph
from fxx.graph_module import GraphModule
from fxx.node import Node, map_arg
from fxx.passes.tools_common import CALLABLE_NODE_OPS
from fxx.passes.utils.fuser_utils import ONLY_AT_THE_SOURCE

__all__ = ["split_module"]


@dataclass(eq=False)
class _Part:
    name: str
    nodes: list[Node] = field(default_factory=list)
    inputs: dict[Node, None] = field(default_factory=dict)
    outputs: dict[Node, None] = field(default_factory=dict)
    after: set[_Part] = field(default_factory=set)


def split_module(
    m: GraphModule,
    root_m: nn.Module | None,
    split_callback: Callable[[Node], Any],
    qualname_map: dict[str, str] | None = None,
    keep_original_order: bool = False,
    keep_original_node_name: bool = False,
    keep_original_input_name: bool = True,
    *,
    partition_affix: str | None = None,
    tuple_return: bool = False,
) -> GraphModule:
    """A module that calls one `submod_<key>` for each key that `split_callback` gives a call.

    The parts run in the order of their first nodes, as far as their inputs and effects allow.

    Args:
        root_m, keep_original_order: ignored.
        qualname_map: gets the old path of each submodule, under its new one.
        tuple_return: make a part with one result return a tuple too.
    """
    parts: dict[str, _Part] = {}
    part_of: dict[Node, _Part] = {}
    for node in m.graph.nodes:
        if node.op in CALLABLE_NODE_OPS:
            name = "_".join(filter(None, ("submod", partition_affix, str(split_callback(node)))))
            part_of[node] = parts.setdefault(name, _Part(name))
            part_of[node].nodes.append(node)
    _connect(m, part_of)

    graph = m.graph._empty_like()
    graph._root_hooks = hooks_of(m)
    values = {
        node: graph.node_copy(node)
        for node in m.graph.nodes
        if node.op in ("placeholder", "get_attr")
    }
    attributes = {
        node.target: attribute_at(m, node.target) for node in graph.find_nodes(op="get_attr")
    }
    for part in _in_order(list(parts.values())):
        is_bare = len(part.outputs) == 1 and not tuple_return
        attributes[part.name], paths = _build(
            m, part, is_bare, keep_original_node_name, keep_original_input_name
        )
        if qualname_map is not None:
            qualname_map.update({f"{part.name}.{new}": old for new, old in paths.items()})
        call = graph.call_module(part.name, tuple(values[node] for node in part.inputs))
        for index, node in enumerate(part.outputs):
            values[node] = call if is_bare else graph.call_function(operator.getitem, (call, index))
    graph.node_copy(m.graph.output_node(), values.__getitem__)
    result = GraphModule(attributes, graph)
    for holder in (result, *(attributes[name] for name in parts)):
        holder.training = m.training
    return result


def _connect(m: GraphModule, part_of: dict[Node, _Part]) -> None:
    for node in m.graph.nodes:
        for value in node.all_input_nodes:
            source, user = part_of.get(value), part_of.get(node)
            if source is not None and source is not user:
                source.outputs[value] = None
            if user is not None and source is not user:
                user.inputs[value] = None
                user.after.update(filter(None, [source]))
    for earlier, later in _C.Effects(m.graph, m).ordered_pairs():
        if part_of[earlier] is not part_of[later]:
            part_of[later].after.add(part_of[earlier])


def _in_order(waiting: list[_Part]) -> Iterator[_Part]:
    done: set[_Part] = set()
    while waiting:
        part = next((part for part in waiting if part.after <= done), None)
        if part is None:
            raise RuntimeError(
                f"cycle exists between partitions! "
                f"Each of {[p.name for p in waiting]} needs another to run first."
            )
        waiting.remove(part)
        done.add(part)
        yield part


def _build(
    m: GraphModule, part: _Part, is_bare: bool, keep_names: bool, keep_input_names: bool
) -> tuple[GraphModule, dict[str, str]]:
    """The part's module, and the old path of each of its submodules."""
    graph = Graph()
    values: dict[Node, Node] = {}
    for index, node in enumerate(part.inputs):
        values[node] = graph.placeholder(
            node.name if keep_input_names else f"arg_{index}", node.type
        )
        values[node].meta = {k: v for k, v in node.meta.items() if k not in ONLY_AT_THE_SOURCE}
    paths: dict[str, str] = {}
    for node in part.nodes:
        target = node.target
        if node.op == "call_module":
            target = target.replace(".", "_")
            while paths.setdefault(target, node.target) != node.target:
                target += "_"
        args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
        values[node] = graph.create_node(
            node.op, target, args, kwargs, node.name if keep_names else None, node.type
        )
        values[node].meta = node.meta.copy()
    results = tuple(values[node] for node in part.outputs)
    graph.output(results[0] if is_bare else results)
    return GraphModule({new: attribute_at(m, old) for new, old in paths.items()}, graph), paths
