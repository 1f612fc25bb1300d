"""Guards for tensors with a `__torch_dispatch__`, whose metadata decides what operators give."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import Tensor


def _describe(part: Any) -> Any:
    if not isinstance(part, Tensor):
        return part
    layout = type(part), part.shape, part.stride(), part.dtype, part.device, part.requires_grad
    return (layout, _flatten(part)) if hasattr(part, "__tensor_flatten__") else layout


def _flatten(wrapper: Any) -> tuple[dict[str, Any], Any]:
    names, context = wrapper.__tensor_flatten__()
    return {name: _describe(getattr(wrapper, name)) for name in names}, context


def has_metadata(wrapper: Tensor, metadata: object) -> bool:
    with torch._C.DisableTorchFunction():
        return _flatten(wrapper) == metadata


def wrapper_metadata(wrapper: Tensor) -> object:
    """None if its class does not tell it, or if it cannot be kept and compared."""
    try:
        parts, context = _flatten(wrapper)
        metadata = parts, copy.deepcopy(context)
        return metadata if has_metadata(wrapper, metadata) else None
    except Exception:
        return None
