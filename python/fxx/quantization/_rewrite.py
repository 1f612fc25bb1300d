"""Builds the quantized module."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxx import _C
from fxx._assumptions import ModeAssumption, assume
from fxx.graph_module import GraphModule
from fxx.node import Node
from fxx.passes.conv_batch_norm import assume_batched
from fxx.quantization._calibration import Calibration
from fxx.quantization._inference import erase, independent, with_graph
from fxx.quantization._layers import Layer, Survey
from fxx.quantization._storage import Storage

int8 = torch.ops.fxx_int8

# Without VNNI, x86 adds two products of a byte and a weight in 16 bits, and 2 * 255 * 64 just fits.
_LARGEST_WEIGHT = 64


class Filter(NamedTuple):
    weight: Tensor
    scale: Tensor
    bias: Tensor


def quantize_filter(layer: Layer, input_means: Tensor) -> Filter:
    """A batch norm goes into the scale, so the calls of a shared layer have equal weights."""
    rows = layer.weight.flatten(1)
    step = (rows.abs().amax(1, keepdim=True) / _LARGEST_WEIGHT).clamp(
        min=torch.finfo(rows.dtype).tiny
    )
    codes = (rows / step).round()
    # Rounding shifts the mean of each output, and the bias can shift it back.
    means = input_means.view(layer.groups, -1, 1)
    errors = (codes * step - rows).view(layer.groups, len(rows) // layer.groups, means.size(1), -1)
    shift = (errors.sum(-1) @ means).flatten()
    weight = codes.view(layer.weight.shape).to(torch.int8, memory_format=torch.contiguous_format)
    weight = weight._lazy_clone()  # The kernel can then tell whether anyone has touched it.
    return Filter(weight, step.flatten() * layer.gain, layer.bias - shift * layer.gain)


def layer_call(
    layer: Layer, operands: tuple[Any, ...], **epilogue: Any
) -> tuple[Callable[..., Tensor], tuple[Any, ...], dict[str, Any]]:
    """`operands` are the input, its grid and the filter, as tensors or as nodes."""
    epilogue |= {"min": layer.min, "max": layer.max}
    kwargs = {name: value for name, value in epilogue.items() if value is not None}
    if layer.window is None:
        return int8.linear, operands, kwargs
    return int8.conv, (*operands, *layer.window, layer.groups), kwargs


def run_alone(
    layer: Layer, value: Tensor, grid: Tensor, means: Tensor, residual: Tensor | None = None
) -> Tensor:
    """What the int8 layer makes of floats, as floats."""
    operands = int8.quantize(layer.padded(value), grid), grid, *quantize_filter(layer, means)
    operator, args, kwargs = layer_call(layer, operands, residual=residual)
    return operator(*args, **kwargs)


class Rewriter:
    def __init__(self, survey: Survey, storage: Storage, calibration: Calibration) -> None:
        self._storage, self._calibration = storage, calibration
        self._holder = copy.copy(survey.model)
        self._graph = copy.copy(survey.model.graph)
        self._now = dict(zip(survey.model.graph.nodes, self._graph.nodes, strict=True))
        """What stands in the new graph for each node of the old."""
        self._buffers: dict[Any, Node] = {}
        self._quantized: dict[Node, Node] = {}
        self._rewrite(survey)
        self.module = self._finish()

    def result_name(self, layer: Layer) -> str:
        return self._now[layer.result].name

    def _rewrite(self, survey: Survey) -> None:
        effects = _C.Effects(survey.model.graph, survey.model)
        starts = {layer.nodes[0]: layer for layer in survey.layers}
        # A layer reads its input where its first call did, and runs once its residual is there.
        runs = {layer.add or layer.nodes[0]: layer for layer in survey.layers}
        fused = {node for layer in survey.layers for node in layer.nodes}
        inputs: dict[Layer, Node] = {}
        replaced = []
        for node, twin in list(self._now.items()):
            with self._graph.inserting_before(twin):
                if node in starts:
                    inputs[starts[node]] = self._input(starts[node])
                if node in runs:
                    self._run(runs[node], inputs[runs[node]])
                if node in self._storage.pools:
                    kernel, window = self._storage.pools[node]
                    source = twin.all_input_nodes[0]
                    self._replace(node, self._call(int8.max_pool, source, kernel, *window))
            if node in fused or node in self._storage.pools:
                replaced.append(twin)
            elif not effects.is_repeatable(node):
                self._quantized.clear()
        erase(self._graph, self._holder, replaced)

    def _input(self, layer: Layer) -> Node:
        value = self._now[layer.input]
        if layer.input in self._storage.bytes_from:
            return value
        if layer.pad is not None:
            value = self._call(torch.ops.aten.pad, value, *layer.pad)
        if value not in self._quantized:
            grid = self._grid(layer.input)
            self._quantized[value] = self._call(int8.quantize, value, grid, finite=True)
        return self._quantized[value]

    def _run(self, layer: Layer, codes: Node) -> None:
        name, floats = layer.nodes[0].name, layer.weight
        weight, scale, bias = quantize_filter(layer, self._calibration.means[layer].get())
        identity = floats.data_ptr(), floats.shape, floats.stride()
        operands = (
            *(codes, self._grid(layer.input)),
            self._buffer(f"{name}_weight", identity, lambda: weight),
            self._buffer(f"{name}_scale", (layer, "scale"), lambda: scale),
            self._buffer(f"{name}_bias", (layer, "bias"), lambda: bias),
        )
        operator, args, kwargs = layer_call(
            layer,
            operands,
            residual=layer.residual and self._now[layer.residual],
            residual_grid=self._grid_of_bytes(layer.residual),
            output_grid=self._grid_of_bytes(layer.result),
        )
        result = self._call(operator, *args, name=f"{name}_int8", **kwargs)
        first = layer.nodes[0].meta
        result.meta.update({k: first[k] for k in ("stack_trace", "nn_module_stack") if k in first})
        if self._storage.must_be_contiguous(layer):
            result = self._call(torch.ops.aten.contiguous, result)
        self._replace(layer.result, result)
        if "batch_norm" in layer.fused and "_fxx_program" not in vars(self._holder):
            assume_batched(codes, layer.weight.dim())

    def _call(self, operator: Any, *args: Any, name: str | None = None, **kwargs: Any) -> Node:
        # Programs name the overload, which TorchScript would not understand.
        target = operator.default if "_fxx_program" in vars(self._holder) else operator
        return self._graph.call_function(target, args, kwargs, name=name)

    def _grid(self, value: Node) -> Node:
        owner = self._storage.grid_owner(value)
        return self._buffer(f"{owner.name}_grid", owner, lambda: self._calibration.grid(value))

    def _grid_of_bytes(self, value: Node | None) -> Node | None:
        return self._grid(value) if value in self._storage.bytes_from else None

    def _buffer(self, name: str, key: Any, make: Callable[[], Tensor]) -> Node:
        if key not in self._buffers:
            while hasattr(self._holder, name):
                name += "_"
            self._holder.register_buffer(name, make())
            self._buffers[key] = self._graph.create_node("get_attr", name)
        return self._buffers[key]

    def _replace(self, node: Node, value: Node) -> None:
        self._now[node].replace_all_uses_with(value)
        if "assumptions" in node.meta:
            value.meta["assumptions"] = node.meta["assumptions"]
        self._now[node] = value

    def _finish(self) -> GraphModule:
        message = "this module was quantized for inference, so it cannot be trained; call eval()"
        assume(self._graph._root.next, ModeAssumption((("", False),), message))
        self._graph.lint()
        return independent(with_graph(self._holder, self._graph))
