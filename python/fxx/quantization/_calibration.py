"""Collects what the layers read from the calibration batches, and chooses grids to fit it."""

from __future__ import annotations

import functools
import math
from collections import defaultdict

import torch
from torch import Tensor

from fxx.node import Node
from fxx.quantization._inference import Tap, watcher
from fxx.quantization._layers import Layer, Survey
from fxx.quantization._storage import Storage

_STEPS = 255
_BINS = 1 << 16
# Later inputs will not be just like the calibration data, so a grid is judged on louder ones too.
_LOUDNESS = (1.0, 1.4)


class Histogram:
    """It has a bin for each bfloat16, so it needs no range in advance and is never rebinned."""

    def __init__(self) -> None:
        self._counts = torch.zeros(_BINS, dtype=torch.int64).to_sparse()

    def add(self, values: Tensor) -> None:
        bins = values.bfloat16().view(torch.uint16).int().flatten()
        self._counts = (self._counts + bins.bincount(minlength=_BINS).to_sparse()).coalesce()

    def grid(self, low: float | None = None, high: float | None = None) -> Tensor | None:
        """The scale and the zero point with the least squared error, for values that are known to
        lie within the bounds. None if there was no finite one."""
        values = self._counts.indices()[0].to(torch.uint16).view(torch.bfloat16).double()
        is_finite = values.isfinite()
        if not is_finite.any():
            return None
        values = torch.cat([values[is_finite] * factor for factor in _LOUDNESS])
        values = values.clamp(-math.inf if low is None else low, high)
        counts = self._counts.values()[is_finite].double().repeat(len(_LOUDNESS))

        def error(bottom: Tensor, top: Tensor) -> Tensor:
            bottom, top = bottom.unsqueeze(-1), top.unsqueeze(-1)
            clipping = (values - values.clamp(bottom, top)).square()
            rounding = values.square().minimum(((top - bottom) / _STEPS).square() / 12)
            return (clipping + rounding) @ counts

        fractions = torch.logspace(0, -4, 64, base=2, dtype=torch.float64)
        bottoms, tops = fractions * values.min().clamp(max=0), fractions * values.max().clamp(min=0)
        top = tops[error(bottoms[0], tops).argmin()]
        bottom = bottoms[error(bottoms, top).argmin()]
        scale = float(top - bottom or 1) / _STEPS
        scale = max(scale, torch.finfo(torch.float32).tiny)
        return torch.tensor([scale, round(-float(bottom) / scale)], dtype=torch.float32)


class ChannelMeans:
    def __init__(self, dim: int) -> None:
        self._dim, self._sums, self._count = dim, torch.zeros((), dtype=torch.float64), 0

    def add(self, values: Tensor) -> None:
        rows = values.movedim(self._dim, -1).reshape(-1, values.size(self._dim))
        self._sums = self._sums + rows.nan_to_num(0, 0, 0).sum(0, dtype=torch.float64)
        self._count += len(rows)

    def get(self) -> Tensor:
        return (self._sums / max(self._count, 1)).float()


class Calibration:
    def __init__(self, survey: Survey, storage: Storage) -> None:
        self._storage = storage
        self._histograms: dict[Node, Histogram] = defaultdict(Histogram)
        self.means = {layer: ChannelMeans(layer.channel_dim) for layer in survey.layers}
        taps = []
        for layer in survey.layers:
            reads = [(layer.input, layer.nodes[0])]
            if layer.add is not None and layer.residual in storage.bytes_from:
                reads.append((layer.residual, layer.add))
            taps += [Tap(*read, functools.partial(self._count, read[0])) for read in reads]
            taps.append(Tap(*reads[0], self.means[layer].add))
        self.observe = watcher(survey.model, taps)

    def _count(self, node: Node, values: Tensor) -> None:
        self._histograms[self._storage.grid_owner(node)].add(values)

    def grid(self, value: Node) -> Tensor:
        maker: Layer | None = self._storage.bytes_from.get(value)
        bounds = (maker.min, maker.max) if maker else ()
        grid = self._histograms[self._storage.grid_owner(value)].grid(*bounds)
        if grid is None:
            raise ValueError(
                f"calibration gave no finite number for {value.name!r}, which a layer reads. "
                "Observe a batch that is not empty and leads to no NaN or infinity."
            )
        return grid
