"""Measures how far each int8 layer is from the float one."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from fxx.node import Node
from fxx.quantization._calibration import Calibration
from fxx.quantization._inference import Batch, Tap, watcher
from fxx.quantization._layers import Layer, Survey, name_of
from fxx.quantization._rewrite import Rewriter, run_alone
from fxx.quantization._storage import Storage


class LayerReport(NamedTuple):
    """An error is the norm of the difference from the float result, over the norm of that."""

    name: str
    error: float | None
    """Of this layer alone, given the float model's values. None if it stays float."""
    total_error: float | None
    """Of its result in the quantized model, with the errors of all the layers before it."""
    note: str
    """What is fused into it, or why it stays float."""


class Report(tuple[LayerReport, ...]):
    """A row for each convolution and linear layer, in the order of the graph."""

    def __str__(self) -> str:
        def shown(error: float | None) -> str:
            return f"{'float' if error is None else f'{error:.2%}':>9}"

        width = max(len(name) for name in ("layer", *(row.name for row in self)))
        lines = [f"{'layer':{width}}{'error':>9}{'total':>9}"]
        for name, error, total, note in self:
            lines.append(f"{name:{width}}{shown(error)}{shown(total)}  {note}".rstrip())
        return "\n".join(lines)


def measure(survey: Survey, storage: Storage, calibration: Calibration, batch: Batch) -> Report:
    seen: dict[tuple[Layer, str], Tensor] = {}
    alone: dict[Layer, float] = {}
    total: dict[Layer, float] = {}

    def keep(layer: Layer, role: str, value: Tensor) -> None:
        seen[layer, role] = value.clone()

    def try_alone(layer: Layer, expected: Tensor) -> None:
        value, residual = seen.pop((layer, "input")), seen.pop((layer, "residual"), None)
        grid, means = calibration.grid(layer.input), calibration.means[layer].get()
        alone[layer] = _error(run_alone(layer, value, grid, means, residual), expected)
        keep(layer, "result", expected)

    def compare(layer: Layer, actual: Tensor) -> None:
        if layer.result in storage.bytes_from:
            scale, zero_point = calibration.grid(layer.result)
            actual = (actual - zero_point) * scale
        total[layer] = _error(actual, seen.pop((layer, "result")))

    taps = [_after(layer.result, try_alone, layer) for layer in survey.layers]
    for layer in survey.layers:
        taps.append(Tap(layer.input, layer.nodes[0], functools.partial(keep, layer, "input")))
        if layer.residual is not None and layer.add is not None:
            taps.append(Tap(layer.residual, layer.add, functools.partial(keep, layer, "residual")))
    watcher(survey.model, taps)(batch)

    rewriter = Rewriter(survey, storage, calibration)
    nodes = {node.name: node for node in rewriter.module.graph.nodes}
    taps = [_after(nodes[rewriter.result_name(layer)], compare, layer) for layer in survey.layers]
    watcher(rewriter.module, taps)(batch)

    rows = {n: LayerReport(name_of(n), None, None, why) for n, why in survey.float_layers.items()}
    for layer in survey.layers:
        row = LayerReport(layer.name, alone[layer], total[layer], ", ".join(layer.fused))
        rows[layer.nodes[0]] = row
    return Report(rows[node] for node in sorted(rows))


def _after(node: Node, show: Callable[[Layer, Tensor], None], layer: Layer) -> Tap:
    return Tap(node, node.next, functools.partial(show, layer))


def _error(actual: Tensor, expected: Tensor) -> float:
    """Where the float result is not finite, there is nothing to compare with."""
    if actual.shape != expected.shape:  # The data decided a size.
        return torch.nan
    is_finite = expected.isfinite()
    actual, expected = actual[is_finite].double(), expected[is_finite].double()
    difference = (actual - expected).norm()
    return float(difference and difference / expected.norm())
