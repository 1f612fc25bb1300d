"""Chooses the layers that stay float: those that the user names, and those that lose too much."""

from __future__ import annotations

import dataclasses
import fnmatch
import functools
from collections.abc import Sequence

from torch import Tensor

from fxx.quantization._calibration import Calibration
from fxx.quantization._inference import Batch, Tap, watcher
from fxx.quantization._layers import Layer, Survey, name_of
from fxx.quantization._rewrite import run_alone


def named_layers(survey: Survey, patterns: Sequence[str]) -> dict[Layer, str]:
    """A pattern names a layer as the report does, or a module around it."""

    def matches(pattern: str, layer: Layer) -> bool:
        stack = layer.nodes[0].meta.get("nn_module_stack", {}).values()
        names = [layer.name, *(path for path, _ in stack)]
        return any(fnmatch.fnmatchcase(f"{name}.", f"{pattern}.*") for name in names)

    floats = [name_of(node) for node in survey.float_layers]
    for pattern in patterns:
        is_float = any(fnmatch.fnmatchcase(f"{name}.", f"{pattern}.*") for name in floats)
        if not is_float and not any(matches(pattern, layer) for layer in survey.layers):
            some = ", ".join(repr(layer.name) for layer in survey.layers[:4]) or "none"
            raise ValueError(
                f"keep_float has {pattern!r}, which names no layer. The first are {some}"
            )
    chosen = (layer for layer in survey.layers if any(matches(p, layer) for p in patterns))
    return dict.fromkeys(chosen, "keep_float names it")


def lossy_layers(
    survey: Survey, calibration: Calibration, batch: Batch, max_error: float
) -> dict[Layer, str]:
    errors: dict[Layer, float] = {}

    def measure(layer: Layer, value: Tensor) -> None:
        bare = dataclasses.replace(layer, min=None, max=None)
        actual = run_alone(
            bare, value, calibration.grid(layer.input), calibration.means[layer].get()
        )
        errors[layer] = _error_by_position(actual, layer.product(value), layer.channel_dim)

    taps = [Tap(it.input, it.nodes[0], functools.partial(measure, it)) for it in survey.layers]
    watcher(survey.model, taps)(batch)
    return {
        layer: f"its error would be {error:.1%}"
        for layer, error in errors.items()
        if error > max_error
    }


def _error_by_position(actual: Tensor, expected: Tensor, channel_dim: int) -> float:
    """That of the median token or pixel. In a sum, a few huge ones would hide all the others."""
    errors = (actual - expected).norm(dim=channel_dim) / expected.norm(dim=channel_dim)
    return float(errors.nanmedian())
