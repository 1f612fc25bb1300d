"""What export records for a higher-order operator that gets no subgraph of its own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

Function = Callable[..., Any]


def kernel_of_higher_order(op: Any) -> Function | None:
    """PyTorch's eager kernel, which calls the functions in line."""
    kernel: Function | None = op.py_kernels.get(torch._C.DispatchKey.CompositeExplicitAutograd)
    ours: dict[str, Function] = {"scan": _scan, "flex_attention": _flex_attention}
    return ours.get(op.name(), kernel)


def _flex_attention(query: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
    """PyTorch's kernel reads the query's strides for its result, which would fix them."""
    from torch._higher_order_ops.flex_attention import math_attention

    out, *statistics = math_attention(query, *args, **kwargs)
    is_alike = out.shape[-1] == query.shape[-1]
    return torch.empty_like(query).copy_(out) if is_alike else out, *statistics


def _scan(
    combine: Function,
    init: Sequence[Tensor],
    xs: Sequence[Tensor],
    additional_inputs: Sequence[Any],
    mutated_arg_indices: str = "",
) -> Any:
    """It is unrolled, unless its length is dynamic."""

    def step(carry: Sequence[Tensor], at: Any) -> tuple[list[Tensor], list[Any], pytree.TreeSpec]:
        rows = (x.select(0, at) for x in xs)
        leaves, spec = pytree.tree_flatten(combine(*carry, *rows, *additional_inputs))
        return leaves[: len(init)], leaves[len(init) :], spec

    def turn(at: Tensor, carry: Sequence[Tensor], outs: list[Tensor]) -> tuple[Any, ...]:
        row: Any = at.item()
        carry, ys, _ = step(carry, row)
        ys = [y for y in ys if y is not None]
        outs = [out.select_scatter(y, 0, row) for out, y in zip(outs, ys, strict=True)]
        return at + 1, carry, outs

    length: Any = xs[0].shape[0]
    carry, first, spec = step(init, 0)
    if isinstance(length, torch.SymInt):
        outs = [y.expand(length, *y.shape).contiguous() for y in first if y is not None]
        start = torch.ones((), dtype=torch.int64), carry, outs
        _, carry, outs = torch.while_loop(lambda at, *_: at < length, turn, start)  # type: ignore[no-untyped-call]
    else:
        rows = [first]
        for at in range(1, length):
            carry, ys, _ = step(carry, at)
            rows.append(ys)
        outs = [torch.stack(ys) for ys in zip(*rows, strict=True) if ys[0] is not None]
    stacked = iter(outs)
    return spec.unflatten([*carry, *(None if y is None else next(stacked) for y in first)])
