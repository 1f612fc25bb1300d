"""Decides how values travel between int8 layers: as bytes or floats, and in which layout."""

from __future__ import annotations

import functools
from typing import Any

import torch

from fxx.node import Node
from fxx.quantization._calls import Call, read
from fxx.quantization._layers import Layer, Survey, Window

_POOLS = {"max_pool1d": 1, "max_pool2d": 2, "max_pool3d": 3}
# Besides the pointwise operators, these take any layout and show nothing of it.
_ANY_LAYOUT = (
    *("relu6", "hardtanh", "hardswish", "hardsigmoid", "leaky_relu", "elu", "prelu", "truediv"),
    *("imul", "cat", "mean", "pad", "batch_norm", "interpolate", "size", "sym_size", *_POOLS),
    *("avg_pool1d", "avg_pool2d", "avg_pool3d", "adaptive_avg_pool2d", "upsample_nearest2d"),
)
_ANY_LAYOUT_MODULES = tuple(
    f"torch.nn.modules.{name}" for name in ("activation", "pooling", "padding", "upsampling")
)


class Storage:
    def __init__(self, survey: Survey) -> None:
        self._survey = survey
        self._by_first = {layer.nodes[0]: layer for layer in survey.layers}
        self._by_add = {layer.add: layer for layer in survey.layers}
        self.bytes_from: dict[Node, Layer] = {}
        """For each value that exists only as bytes, the layer that made them."""
        self.pools: dict[Node, tuple[list[int], Window]] = {}
        for layer in survey.layers:
            if self._is_read_as_bytes(layer.result):
                self._keep_as_bytes(layer.result, layer)
        self._any_layout: set[Node] = set()
        for node in reversed(survey.model.graph.nodes):
            if all(self._takes_any_layout(user) for user in node.users):
                self._any_layout.add(node)

    def grid_owner(self, value: Node) -> Node:
        """Pooling keeps the grid of its input."""
        return self.bytes_from[value].result if value in self.bytes_from else value

    def must_be_contiguous(self, layer: Layer) -> bool:
        """The kernels put channels last, on which a `view` that suited the model would fail."""
        was_contiguous = self._survey.examples[layer.result].is_contiguous
        is_seen = layer.result not in self._any_layout and layer.result not in self.bytes_from
        return layer.window is not None and was_contiguous and is_seen

    def _is_read_as_bytes(self, value: Node) -> bool:
        """A value that is only a residual stays float, which is as fast and more exact."""
        readers = [user for user in value.users if user not in self._by_add]
        if not readers or "assumptions" in value.meta:
            return False
        return all(
            self._by_first[reader].pad is None
            if reader in self._by_first
            else self._pool(reader) is not None and self._is_read_as_bytes(reader)
            for reader in readers
        )

    def _keep_as_bytes(self, value: Node, layer: Layer) -> None:
        self.bytes_from[value] = layer
        for user in value.users:
            if pool := self._pool(user):
                self.pools[user] = pool
                self._keep_as_bytes(user, layer)

    def _pool(self, node: Node) -> tuple[list[int], Window] | None:
        call = read(node, self._survey.model)
        if not call.is_of(*_POOLS) or call.get("ceil_mode") or call.get("return_indices"):
            return None
        defaults = {
            "kernel_size": 1,
            "stride": call.get("kernel_size"),
            "padding": 0,
            "dilation": 1,
        }
        lists = [call.numbers(name, _POOLS[call.name], value) for name, value in defaults.items()]
        kernel, *window = known = [numbers for numbers in lists if numbers is not None]
        return (kernel, Window(*window)) if known == lists else None

    def _takes_any_layout(self, user: Node) -> bool:
        if user in self._by_first or user in self._by_add:
            return True
        return user in self._any_layout and _ignores_layout(read(user, self._survey.model))


def _ignores_layout(call: Call) -> bool:
    if call.layer is not None and not call.name:
        return call.is_plain and type(call.layer).__module__ in _ANY_LAYOUT_MODULES
    return call.is_plain and (call.name in _ANY_LAYOUT or _is_pointwise(call.name))


@functools.cache
def _is_pointwise(name: str) -> bool:
    packet: Any = getattr(torch.ops.aten, name, None) if name else None
    overloads = packet.overloads() if hasattr(packet, "overloads") else ()
    return any(torch.Tag.pointwise in getattr(packet, overload).tags for overload in overloads)
