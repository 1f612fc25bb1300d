"""Runs a graph, and notes the shape and dtype of each node's result."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from fxx.interpreter import Interpreter
from fxx.node import Node, map_aggregate

__all__ = ["ShapeProp", "TensorMetadata"]

_FORMATS = (torch.contiguous_format, torch.channels_last, torch.channels_last_3d)


class TensorMetadata(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype
    requires_grad: bool
    stride: tuple[int, ...]
    memory_format: torch.memory_format | None
    is_quantized: bool
    qparams: dict[str, Any]


def _extract_tensor_metadata(tensor: torch.Tensor) -> TensorMetadata:
    is_strided = tensor.layout is torch.strided
    formats = (f for f in _FORMATS if is_strided and tensor.is_contiguous(memory_format=f))
    return TensorMetadata(
        tensor.shape,
        tensor.dtype,
        tensor.requires_grad,
        tensor.stride() if is_strided else (),
        next(formats, None),
        tensor.is_quantized,
        _quantization(tensor) if tensor.is_quantized else {},
    )


def _quantization(tensor: torch.Tensor) -> dict[str, Any]:
    scheme = tensor.qscheme()
    if scheme in (torch.per_tensor_affine, torch.per_tensor_symmetric):
        return {"qscheme": scheme, "scale": tensor.q_scale(), "zero_point": tensor.q_zero_point()}
    return {
        "qscheme": scheme,
        "scale": tensor.q_per_channel_scales().tolist(),
        "zero_point": tensor.q_per_channel_zero_points().tolist(),
        "axis": tensor.q_per_channel_axis(),
    }


class ShapeProp(Interpreter):
    """Sets `meta["type"]`, and `meta["tensor_meta"]` where the result holds tensors."""

    def run_node(self, n: Node) -> Any:
        result = super().run_node(n)
        described: list[TensorMetadata] = []

        def describe(value: Any) -> Any:
            if not isinstance(value, torch.Tensor):
                return value
            described.append(_extract_tensor_metadata(value))
            return described[-1]

        # The results of `max` and the like are tuples of a kind that is a constant in arguments.
        is_record = type(result).__module__ == "torch.return_types"
        summary = map_aggregate(tuple(result) if is_record else result, describe)
        if described:
            n.meta["tensor_meta"] = type(result)(summary) if is_record else summary
        n.meta["type"] = type(result)
        return result

    def propagate(self, *args: Any) -> Any:
        return self.run(*args)
