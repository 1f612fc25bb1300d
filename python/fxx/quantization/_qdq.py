"""The int8 operators as PyTorch and ONNX spell them: float ones between quantize and dequantize."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fxx.export import ExportedProgram, ExportError
from fxx.export._files import program_to_torch
from fxx.graph import Graph
from fxx.node import Node

aten = torch.ops.aten
decomposed = torch.ops.quantized_decomposed

Grid = tuple[float, int]
_UNIT: Grid = (1.0, 0)


class _Speller:
    """Each operator has a method of its name, which adds the nodes that take its place."""

    def __init__(self, graph: Graph, state: dict[Node, Tensor]) -> None:
        self._graph, self._state = graph, state

    def _call(self, op: Callable[..., Any], *args: Any) -> Node:
        return self._graph.call_function(op, args)

    def _numbers(self, grid: Node) -> Grid:
        if grid not in self._state:
            raise ExportError(f"the grid {grid.name!r} must be a buffer for PyTorch to read it")
        scale, zero_point = self._state[grid].tolist()
        return scale, int(zero_point)

    def _to_bytes(self, floats: Node, grid: Grid) -> Node:
        op = decomposed.quantize_per_tensor.default
        return self._call(op, floats, *grid, 0, 255, torch.uint8)

    def _to_floats(self, codes: Node, grid: Grid) -> Node:
        op = decomposed.dequantize_per_tensor.default
        return self._call(op, codes, *grid, 0, 255, torch.uint8)

    def _layer(
        self,
        op: Callable[..., Any],
        input: Node,
        grid: Node,
        weight: Node,
        scale: Node,
        *more: Any,
        residual: Node | None = None,
        residual_grid: Node | None = None,
        min: float | None = None,
        max: float | None = None,
        output_grid: Node | None = None,
    ) -> Node:
        per_channel = decomposed.dequantize_per_channel.default
        weight = self._call(per_channel, weight, scale, None, 0, -128, 127, torch.int8)
        result = self._call(op, self._to_floats(input, self._numbers(grid)), weight, *more)
        if residual is not None:
            if residual_grid is not None:
                residual = self._to_floats(residual, self._numbers(residual_grid))
            result = self._call(aten.add.Tensor, result, residual)
        if (min, max) == (0, None):
            result = self._call(aten.relu.default, result)
        elif (min, max) != (None, None):
            result = self._call(aten.clamp.default, result, min, max)
        return result if output_grid is None else self._to_bytes(result, self._numbers(output_grid))

    def quantize(self, input: Node, grid: Node, finite: bool = False) -> Node:
        return self._to_bytes(input, self._numbers(grid))

    def linear(self, *args: Any, **epilogue: Any) -> Node:
        return self._layer(aten.linear.default, *args, **epilogue)

    def conv(self, *args: Any, **epilogue: Any) -> Node:
        return self._layer(getattr(aten, f"conv{len(args[5])}d").default, *args, **epilogue)

    def max_pool(self, input: Node, *window: list[int]) -> Node:
        op = getattr(aten, f"max_pool{len(window[0])}d").default
        return self._to_bytes(self._call(op, self._to_floats(input, _UNIT), *window), _UNIT)


def _drop_size_checks(graph: Any, namespace: str) -> None:
    """Those of its operators guard a guessed shape rule, and torch 2.11 cannot trace them."""
    for node in graph.find_nodes(op="call_function", target=aten._assert_tensor_metadata.default):
        if getattr(node.args[0].target, "namespace", "") == namespace:
            graph.erase_node(node)


def to_torch_program(program: ExportedProgram) -> torch.export.ExportedProgram:
    """PyTorch's kind of program, with its operators in the place of any int8 layers."""
    current = program._as_edited()
    copy = current._with(current._program, {})
    graph, tensors = copy.graph, copy._tensors()
    calls = [node for node in graph.nodes if getattr(node.target, "namespace", "") == "fxx_int8"]
    if not calls:
        return program_to_torch(current)
    _drop_size_checks(graph, "fxx_int8")
    importlib.import_module("torch.ao.quantization.fx._decomposed")  # It defines the operators.
    state = (tensors[path] for _, path, _ in copy._program.state())
    speller = _Speller(graph, dict(zip(graph.nodes, state, strict=False)))
    for node in calls:
        with graph.inserting_before(node):
            spell = getattr(speller, node.target.overloadpacket.__name__)
            node.replace_all_uses_with(spell(*node.args, **node.kwargs))
        graph.erase_node(node)
    theirs = program_to_torch(copy)
    _drop_size_checks(theirs.graph, "quantized_decomposed")
    theirs.graph_module.recompile()
    return theirs
