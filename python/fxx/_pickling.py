"""The stored form of a graph. Pickles name `restore_graph`, `load` and `NodeAt`, so those stay."""

from __future__ import annotations

import importlib
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from fxx import _C
from fxx._names import Location, locate
from fxx.node import Node, map_aggregate

if TYPE_CHECKING:
    from fxx.graph import Graph

FORMAT = 1
# The rest of `meta` may hold anything, and the module's results do not depend on it.
_KEPT_META = ("assumptions", "augmented", "keyword_only", "is_wrapped", "stack_trace")


@dataclass
class NodeAt:
    position: int


def load(module: str, path: str) -> Any:
    importlib.import_module(module)
    return Location(module, path).resolve()


@dataclass
class _ByName:
    """Many of torch's functions and operators cannot be pickled themselves."""

    place: Location

    def __reduce__(self) -> tuple[Any, ...]:
        return load, tuple(self.place)


def reduce_graph(graph: Graph) -> tuple[Any, ...]:
    graph.lint()
    positions = {node: NodeAt(position) for position, node in enumerate(graph.nodes)}

    def store(value: Any) -> Any:
        if isinstance(value, Node):
            return positions[value]
        place = locate(value) if callable(value) else None
        return _ByName(place) if place else value

    records = []
    for node in positions:
        args, kwargs = map_aggregate((node.args, node.kwargs), store)
        meta = {key: node.meta[key] for key in _KEPT_META if key in node.meta}
        records.append((node.op, store(node.target), args, kwargs, node.name, node.type, meta))
    modules = {name: module.__name__ for name, module in graph._extra_globals.items()}
    return restore_graph, (FORMAT, type(graph), records, graph._codegen, modules)


def restore_graph(version: int, *parts: Any) -> _C.GraphBase:
    if version > FORMAT:
        raise ValueError(f"this graph was stored in format {version}; upgrade fxx to read it")
    cls, records, codegen, modules = parts
    graph: Graph = cls()
    graph.set_codegen(codegen)
    graph._extra_globals = {name: importlib.import_module(path) for name, path in modules.items()}
    nodes: list[Node] = []
    for op, target, args, kwargs, name, annotation, meta in records:
        arguments = map_aggregate(
            (args, kwargs), lambda x: nodes[x.position] if isinstance(x, NodeAt) else x
        )
        nodes.append(graph.create_node(op, target, arguments[0], arguments[1], name, annotation))
        nodes[-1].meta.update(meta)
    return graph
