"""Turns a graph's float inputs into tensors, since a backend that traces would bake them in."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch
import torch.fx
from torch import Tensor

from fxx.compiler._calls import MEASURES, is_arithmetic

_ARITHMETIC = ("add", "sub", "rsub", "mul", "div")
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
# The argument by which each multiplies what it adds.
_FACTORS = {"add": "alpha", "sub": "alpha", "addcmul": "value", "addcdiv": "value"}


def as_tensor(number: Any) -> Any:
    if not isinstance(number, float):
        return number
    return torch.scalar_tensor(number, dtype=torch.float64, device="cpu")


def respell(
    node: torch.fx.Node, numbers: Collection[torch.fx.Node], floats: Collection[torch.fx.Node]
) -> Any:
    """The target and arguments that do the node's work with a tensor for its float, or None."""
    if not isinstance(node.target, torch._ops.OpOverload) or node.target.namespace != "aten":
        return None
    name = node.target.overloadpacket.__name__
    stem = name.removesuffix("_")
    given = dict(zip((a.name for a in node.target._schema.arguments), node.args, strict=False))
    given.update(node.kwargs)

    def is_float(value: Any) -> bool:
        return isinstance(value, torch.fx.Node) and value in floats

    def is_tensor(value: Any) -> bool:
        if not isinstance(value, torch.fx.Node):
            return False
        return not (value in numbers or value.target in MEASURES or is_arithmetic(value))

    factor = given.pop(_FACTORS.get(stem, "alpha"), 1)
    operands = list(given.values())
    if (
        stem in _FACTORS
        and is_float(factor)
        and all(map(is_tensor, operands))
        and "out" not in given
    ):
        return add_multiple, (name, factor, *operands)
    is_plain = type(factor) is int and factor == 1 and len(operands) == 2
    if is_plain and stem in _ARITHMETIC + _COMPARISONS and is_tensor(operands[0]):
        return (with_float, (name, *operands)) if is_float(operands[1]) else None
    return None


def with_float(name: str, tensor: Tensor, number: Tensor) -> Tensor:
    """`aten.<name>(tensor, number.item())`, with the dtypes that a Python float would give."""
    stem = name.removesuffix("_")
    dtype = torch.result_type(tensor, 0.0)
    result: Tensor
    if stem in _COMPARISONS:
        result = getattr(torch, stem)(tensor.to(dtype), number.to(dtype))
    else:
        wide = torch.promote_types(dtype, torch.float32)
        result = getattr(torch, stem)(tensor.to(wide), number.to(wide)).to(dtype)
    return result if stem == name else tensor.copy_(result)


def add_multiple(name: str, factor: Tensor, tensor: Tensor, *others: Tensor) -> Tensor:
    """Likewise for the factor of `add`, `sub`, `addcmul` and `addcdiv`."""
    stem = name.removesuffix("_")
    dtype = torch.result_type(tensor, others[0])
    if len(others) == 2:
        dtype = (tensor + others[0] * others[1]).dtype
    wide = torch.promote_types(dtype, torch.float32)
    term = others[0].to(wide) * factor.to(wide)
    if len(others) == 2:
        term = term * others[1].to(wide) if stem == "addcmul" else term / others[1].to(wide)
    result = (tensor.to(wide) - term if stem == "sub" else tensor.to(wide) + term).to(dtype)
    return result if stem == name else tensor.copy_(result)
