"""What a graph knows of its values."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils._dtype_abbrs import dtype_abbrs


def example_size(size: int | torch.SymInt) -> int | None:
    """None if data decides it."""
    if isinstance(size, int):
        return size
    node: Any = size.node
    return int(node.hint) if node.has_hint() else None


def shape_text(value: Any) -> str:
    """Such as `f32[batch, 64]`. A number gives its value or its expression."""
    if isinstance(getattr(value, "dtype", None), torch.dtype):
        return f"{dtype_abbrs.get(value.dtype, value.dtype)}{list(value.shape)}"
    if isinstance(value, (tuple, list)):
        return f"({', '.join(map(shape_text, value))})"
    return "" if value is None else repr(value)
