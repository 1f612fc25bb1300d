"""Cuts a graph into the pieces that a backend can trace, and runs the rest in Python."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor, fx
from torch._subclasses.fake_tensor import FakeTensorMode

from fxx.compiler import _calls, _floats

# Takes a piece and the nodes of the whole graph that are its inputs.
PieceCompiler: TypeAlias = Callable[[fx.GraphModule, list[fx.Node]], Callable[..., Any]]

_MODES = (_calls.set_autocast, torch._C._set_grad_enabled)


def _inputs_of_type(gm: fx.GraphModule, inputs: Sequence[Any], kind: Any) -> set[fx.Node]:
    return {n for n, value in zip(gm.graph.nodes, inputs, strict=False) if isinstance(value, kind)}


def known_obstacles(gm: fx.GraphModule, inputs: Sequence[Any]) -> set[fx.Node]:
    """The nodes that call Python, read data, or need the value of a float input."""
    numbers = _inputs_of_type(gm, inputs, (int, float))
    floats = _inputs_of_type(gm, inputs, float)
    always = (
        _calls.run_python,
        _calls.calculate,
        _calls.set_requires_grad,
        _calls.push_setting,
        _calls.pop_setting,
        torch.ops.aten.item.default,
        torch.ops.aten.is_nonzero.default,
    )
    return {
        node
        for node in gm.graph.nodes
        if node.op == "call_function"
        and (
            node.target in always
            or (
                not floats.isdisjoint(node.all_input_nodes)
                and not _floats.respell(node, numbers, floats)
            )
        )
    }


def may_return_float(gm: fx.GraphModule, inputs: Sequence[Any]) -> bool:
    """Inductor cannot return a float that turns out to be constant. No piece returns any."""
    floats = _inputs_of_type(gm, inputs, float)
    results = gm.graph.output_node().all_input_nodes
    return any(node in floats or _calls.is_arithmetic(node) for node in results)


def first_obstacle(gm: fx.GraphModule, inputs: Sequence[Any]) -> set[fx.Node]:
    """The node, if any, at which tensors without data fail, such as an index by a mask."""
    reached: list[fx.Node] = []

    class Probe(fx.Interpreter):
        def run_node(self, n: fx.Node) -> Any:
            reached.append(n)
            return super().run_node(n)

    mode = FakeTensorMode(allow_non_fake_inputs=True)
    fakes = [mode.from_tensor(x) if isinstance(x, Tensor) else x for x in inputs]
    try:
        with mode:
            Probe(gm).run(*fakes)
    except Exception:
        return {reached[-1]}
    return set()


def without_floats(gm: fx.GraphModule, inputs: Sequence[Any]) -> fx.GraphModule:
    """A copy that takes a tensor for each float. The graph must have no known obstacles."""
    gm = copy_of(gm)
    numbers = _inputs_of_type(gm, inputs, (int, float))
    floats = _inputs_of_type(gm, inputs, float)
    for node in list(gm.graph.nodes):
        if not floats.isdisjoint(node.all_input_nodes):
            node.target, node.args = _floats.respell(node, numbers, floats)
            node.kwargs = {}
    gm.recompile()
    return gm


def copy_of(gm: fx.GraphModule) -> fx.GraphModule:
    """With the same constants. A backend may do as it likes with the graph that it is given."""
    graph = fx.Graph()
    graph.output(graph.graph_copy(gm.graph, {}))
    return fx.GraphModule(gm, graph)


def around(
    obstacles: set[fx.Node], gm: fx.GraphModule, compile_piece: PieceCompiler
) -> fx.GraphModule:
    """A graph that runs the obstacles itself, and calls a piece for each stretch between them."""
    outer = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    stretch: list[fx.Node] = []
    outside = set(obstacles)

    def keep(node: fx.Node) -> None:
        copies[node] = outer.node_copy(node, copies.__getitem__)

    def end_stretch() -> None:
        kept = stretch
        if not all(map(_is_bookkeeping, stretch)):
            piece, inputs, outputs, kept = _cut_out(gm, stretch)
            call = outer.call_function(
                compile_piece(piece, inputs), tuple(copies[n] for n in inputs)
            )
            for i, output in enumerate(outputs):
                copies[output] = outer.call_function(operator.getitem, (call, i))
        for node in kept:
            keep(node)
        stretch.clear()

    for node in gm.graph.nodes:
        operands = node.all_input_nodes
        unpacks = node.target in (operator.getitem, _calls.expect_count)
        if (unpacks or _calls.is_arithmetic(node)) and not outside.isdisjoint(operands):
            outside.add(node)
        if (
            node.op in ("call_function", "get_attr")
            and node not in outside
            and node.target not in _MODES
        ):
            stretch.append(node)
            continue
        # Arithmetic that needs nothing from the stretch can go before it, and leave it whole.
        if not (_calls.is_arithmetic(node) and all(n in copies for n in operands)):
            end_stretch()
        keep(node)
    return fx.GraphModule(gm, outer)


def _is_bookkeeping(node: fx.Node) -> bool:
    checks = (*_calls.MEASURES, *_calls.SPECULATIONS, _calls.check_result)
    return node.op == "get_attr" or node.target in checks or _calls.is_arithmetic(node)


def _cut_out(
    gm: fx.GraphModule, nodes: list[fx.Node]
) -> tuple[fx.GraphModule, list[fx.Node], list[fx.Node], list[fx.Node]]:
    """The piece, its inputs, its outputs, and the arithmetic that its caller must repeat."""
    inside = set(nodes)
    repeated: set[fx.Node] = set()
    outputs: list[fx.Node] = []
    for node in reversed(nodes):
        if any(user not in inside or user in repeated for user in node.users):
            if _calls.is_arithmetic(node):
                repeated.add(node)
            else:
                outputs.insert(0, node)
    inputs = list(
        dict.fromkeys(n for node in nodes for n in node.all_input_nodes if n not in inside)
    )
    graph = fx.Graph()
    copies = {node: graph.placeholder(node.name) for node in inputs}
    for node in nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(copies[node] for node in outputs))
    return fx.GraphModule(gm, graph), inputs, outputs, [n for n in nodes if n in repeated]
