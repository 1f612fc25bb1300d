"""Finds the convolutions and linear layers of a model, and the calls that fuse into each."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fxx import _C
from fxx.graph_module import GraphModule
from fxx.node import Node
from fxx.passes.constant_folding import constant_results, extract
from fxx.quantization._calls import Call, read
from fxx.quantization._inference import Batch, Tap, watcher

_CONVOLUTIONS = ("conv1d", "conv2d", "conv3d", "convolution")
_TRANSPOSED = ("conv_transpose1d", "conv_transpose2d", "conv_transpose3d")
# The names of the left factor, the right one and the addend.
_PRODUCTS = {
    "addmm": ("mat1", "mat2", "input"),
    "mm": ("input", "mat2", ""),
    "matmul": ("input", "other", ""),
}


class Example(NamedTuple):
    """What a tensor was like in the first batch."""

    shape: torch.Size
    is_float32_on_cpu: bool
    is_contiguous: bool


class Window(NamedTuple):
    stride: list[int]
    padding: list[int]
    dilation: list[int]


@dataclass(eq=False)
class Layer:
    """It computes `clamp(product(input, weight) * gain + bias + residual, min, max)`."""

    name: str
    nodes: list[Node]
    """The calls that it stands for. Each but the last is read only by the next."""
    input: Node
    weight: Tensor
    gain: Tensor
    bias: Tensor
    window: Window | None = None
    groups: int = 1
    pad: tuple[list[int], str] | None = None
    """The arguments of `pad`, for padding that a window cannot express."""
    residual: Node | None = None
    add: Node | None = None
    min: float | None = None
    max: float | None = None
    fused: list[str] = field(default_factory=list)

    @property
    def result(self) -> Node:
        return self.nodes[-1]

    @property
    def channel_dim(self) -> int:
        return 1 - self.weight.dim()

    def padded(self, value: Tensor) -> Tensor:
        return nn.functional.pad(value, *self.pad) if self.pad else value

    def product(self, value: Tensor) -> Tensor:
        """Its float result before the residual and the clamp."""
        weight = (self.weight.movedim(0, -1) * self.gain).movedim(-1, 0)
        if self.window is None:
            return nn.functional.linear(value, weight, self.bias)
        convolve: Callable[..., Tensor] = getattr(torch, f"conv{weight.dim() - 2}d")
        return convolve(self.padded(value), weight, self.bias, *self.window, self.groups)


class _StaysFloatError(Exception):
    """Its text says why."""


class Survey:
    def __init__(self, model: GraphModule, batch: Batch) -> None:
        self.model = model
        self.examples = _examples(model, batch)
        self.layers: list[Layer] = []
        self.float_layers: dict[Node, str] = {}
        """Why each stays as it is."""
        self._effects = _C.Effects(model.graph, model)
        self._written = {n.target for n in self._effects.written(True) if n.op == "get_attr"}
        self._computed_ahead = set(constant_results(model, None))
        for node in reversed(model.graph.nodes):
            if node in self._computed_ahead:
                self._computed_ahead.update(node.all_input_nodes)
        self._taken: set[Node] = set()
        for node in model.graph.nodes:
            try:
                layer = self._start(read(node, model))
            except _StaysFloatError as reason:
                self.float_layers[node] = str(reason)
                continue
            if layer is not None:
                self._extend(layer)
                self.layers.append(layer)
                self._taken.update(layer.nodes)

    def without(self, reasons: Mapping[Layer, str]) -> Survey:
        """The same, but these layers stay float."""
        survey = copy.copy(self)
        survey.layers = [layer for layer in self.layers if layer not in reasons]
        survey.float_layers = self.float_layers | {it.nodes[0]: why for it, why in reasons.items()}
        return survey

    def _is_constant(self, value: Any) -> bool:
        if not isinstance(value, Node):
            return True
        if value.op == "get_attr":
            return value.target not in self._written
        return value in self._computed_ahead

    def _constants(self, call: Call, *names: str) -> list[Any] | None:
        values = [call.get(name) if name else None for name in names]
        is_changed = call.layer is not None and any(
            path.startswith(f"{call.node.target}.") for path in self._written
        )
        if is_changed or not all(map(self._is_constant, values)):
            return None
        return [extract(self.model, [v])()[0] if isinstance(v, Node) else v for v in values]

    def _start(self, call: Call) -> Layer | None:
        if call.node in self._computed_ahead:  # It may be what makes another layer's weight.
            return None
        if call.name in _PRODUCTS:
            return self._start_product(call)
        if call.name not in ("linear", *_CONVOLUTIONS, *_TRANSPOSED):
            return None
        if call.name in _TRANSPOSED or call.get("transposed"):
            raise _StaysFloatError("it is transposed")
        if not call.is_plain:
            raise _StaysFloatError("it has hooks, a forward of its own or an out argument")
        constants = self._constants(call, "weight", "bias")
        if constants is None:
            raise _StaysFloatError("its weight or its bias is not constant")
        layer = self._layer(call, call.get("input"), *constants)
        if call.name != "linear":
            _set_window(layer, call)
        return layer

    def _start_product(self, call: Call) -> Layer | None:
        left, *names = _PRODUCTS[call.name]
        constants = self._constants(call, *names)
        is_scaled = call.get("alpha", 1) != 1 or call.get("beta", 1) != 1
        if constants is None or is_scaled or not call.is_plain or self._effects.writes(call.node):
            return None
        right, bias = constants
        is_matrix = isinstance(right, Tensor) and right.dim() == 2
        return self._layer(call, call.get(left), right.T, bias) if is_matrix else None

    def _layer(self, call: Call, source: Any, weight: Tensor, bias: Tensor | None) -> Layer:
        node, channels = call.node, weight.shape[:1]
        if not (self._is_float(source) and self._is_float(node)):
            raise _StaysFloatError("it does not compute in float32 on the CPU")
        bias = weight.new_zeros(channels) if bias is None else bias
        if weight.dim() < 2 or weight.numel() == 0 or bias.shape != channels:
            raise _StaysFloatError("its weight or its bias has an unusual shape")
        if not (weight.isfinite().all() and bias.isfinite().all()):
            raise _StaysFloatError("its weight or its bias is not finite")
        gain = weight.new_ones(channels)
        return Layer(name_of(node), [node], source, weight.detach(), gain, bias.detach())

    def _is_float(self, value: Any) -> bool:
        example = self.examples.get(value) if isinstance(value, Node) else None
        return example is not None and example.is_float32_on_cpu

    def _extend(self, layer: Layer) -> None:
        for fuse in (self._fuse_norm, self._fuse_add, _fuse_clamp):
            user, *others = layer.result.users or (None,)
            if user is None or others or user in self._taken or "assumptions" in layer.result.meta:
                return
            call = read(user, self.model)
            if self._is_float(user) and fuse(layer, call):
                layer.nodes.append(user)
                layer.fused.append(call.name)

    def _fuse_norm(self, layer: Layer, call: Call) -> bool:
        is_batched = len(self.examples[layer.result].shape) == layer.weight.dim()
        if not (call.is_of("batch_norm") and is_batched and call.get("input") is layer.result):
            return False
        constants = self._constants(call, "weight", "bias", "running_mean", "running_var")
        eps = call.get("eps", 1e-5)
        if constants is None or call.get("training") or isinstance(eps, Node):
            return False
        if constants[2] is None:
            return False
        gain, bias = _C.fold_norm(layer.bias, tuple(constants), eps)
        if not bias.isfinite().all():
            return False
        layer.gain, layer.bias = gain, bias
        return True

    def _fuse_add(self, layer: Layer, call: Call) -> bool:
        if not call.is_of("add") or call.get("alpha", 1) != 1:
            return False
        first, second = call.get("input"), call.get("other")
        other = second if first is layer.result else first
        if other is layer.result or not self._is_float(other):
            return False
        own = self.examples[layer.result]
        if self.examples[other].shape != own.shape or self.examples[call.node] != own:
            return False
        if (
            other is first
            and self._effects.writes(call.node)
            and not self._ends_at(other, call.node)
        ):
            return False
        layer.residual, layer.add = other, call.node
        return True

    def _ends_at(self, value: Node, writer: Node) -> bool:
        """Whether nothing but the result of `writer` would show that it wrote to `value`."""
        readers = (user for user in value.users if user is not writer)
        if not value.op.startswith("call") or any(
            reader > writer or self._effects.may_alias(reader) for reader in readers
        ):
            return False
        if not self._effects.may_alias(value):
            return True
        call = read(value, self.model)
        return call.is_of("relu", "add") and self._ends_at(call.get("input"), value)


def name_of(node: Node) -> str:
    """The path of the layer that a node calls or lies in, if it has one."""
    if node.op == "call_module":
        return str(node.target)
    path, kind = [("", ""), *node.meta.get("nn_module_stack", {}).values()][-1]
    return path if path and "torch.nn." in str(kind) else node.name


def _examples(model: GraphModule, batch: Batch) -> dict[Node, Example]:
    examples = {}

    def note(node: Node, value: Any) -> None:
        if isinstance(value, Tensor) and value.layout == torch.strided and not value.is_nested:
            is_float = value.dtype == torch.float32 and value.is_cpu
            examples[node] = Example(value.shape, is_float, value.is_contiguous())

    *values, _ = nodes = list(model.graph.nodes)
    body = next(node for node in nodes if node.op != "placeholder")
    taps = [Tap(node, max(node.next, body), functools.partial(note, node)) for node in values]
    watcher(model, taps)(batch)
    return examples


def _set_window(layer: Layer, call: Call) -> None:
    kernel = layer.weight.shape[2:]
    stride, dilation = (call.numbers(name, len(kernel), 1) for name in ("stride", "dilation"))
    style, groups = call.get("padding"), call.get("groups", 1)
    before = (
        [0] * len(kernel) if isinstance(style, str) else call.numbers("padding", len(kernel), 0)
    )
    if stride is None or dilation is None or before is None or not isinstance(groups, int):
        raise _StaysFloatError("the graph computes its stride, padding, dilation or groups")
    after = before
    if style == "same":
        spans = [step * (size - 1) for step, size in zip(dilation, kernel, strict=True)]
        before, after = [span // 2 for span in spans], [span - span // 2 for span in spans]
    mode = call.get("padding_mode", "zeros")
    if before != after or (mode != "zeros" and any(before)):
        sides = [side for pair in reversed([*zip(before, after, strict=True)]) for side in pair]
        layer.pad, before = (sides, "constant" if mode == "zeros" else mode), [0] * len(kernel)
    layer.window, layer.groups = Window(stride, before, dilation), groups


def _fuse_clamp(layer: Layer, call: Call) -> bool:
    bounds = {
        "relu": (0, None),
        "relu6": (0, 6),
        "hardtanh": (call.get("min_val", -1), call.get("max_val", 1)),
        "clamp": (call.get("min"), call.get("max")),
        "clamp_min": (call.get("min"), None),
    }
    if not call.is_of(*bounds) or call.node.all_input_nodes != [layer.result]:
        return False
    if not all(b is None or (isinstance(b, (int, float)) and b == b) for b in bounds[call.name]):
        return False
    layer.min, layer.max = (None if b is None else float(b) for b in bounds[call.name])
    return True
