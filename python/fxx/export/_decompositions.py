"""Tables of decompositions. Composite operators need no Python: their own kernels serve."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch

from fxx._torch_versions import COMPOSITES_FOR_STATIC_SIZES

Table = Mapping[Any, Callable[..., Any]]


def _operator_at(path: str) -> Any:
    return functools.reduce(getattr, path.split("."), torch.ops)


def composites(is_wanted: Callable[[str], bool]) -> Table:
    """Of the namespaces that are wanted."""
    table = {}
    for name in torch._C._dispatch_get_registrations_for_dispatch_key("CompositeImplicitAutograd"):
        space, _, rest = name.partition("::")
        if is_wanted(space):
            op = _operator_at(f"{space}.{rest if '.' in rest else rest + '.default'}")
            if torch.Tag.core not in op.tags:
                table[op] = op.decompose
    return table


@functools.cache
def _aten_defaults() -> Table:
    from torch._decomp import _core_aten_decompositions_post_autograd

    table = {**_core_aten_decompositions_post_autograd(), **composites("aten".__eq__)}
    table.pop(torch.ops.aten.detach.default, None)  # It stands for `no_grad`.
    return table


def _defaults() -> Table:
    return {**_aten_defaults(), **composites(lambda space: space not in ("aten", "fxx"))}


class CustomDecompTable(dict[Any, Callable[..., Any]]):
    """It starts with the defaults. Remove an entry to keep its operator."""

    def __init__(self) -> None:
        super().__init__(_defaults())

    def materialize(self) -> dict[Any, Callable[..., Any]]:
        return dict(self)


def default_decompositions() -> CustomDecompTable:
    """A new table that leaves the core ATen operators."""
    return CustomDecompTable()


def finder(table: Table | None) -> Callable[[str], Callable[..., Any] | bool | None]:
    """For an operator's path: None to keep it, True for its composite kernel, or a function."""
    entries = _defaults() if table is None else table
    if not hasattr(entries, "keys"):
        raise TypeError(f"decomp_table must be a dict, but is a {type(table).__name__}")

    def find(path: str) -> Callable[..., Any] | bool | None:
        op = _operator_at(path)
        function = next((entries[key] for key in (op, op.overloadpacket) if key in entries), None)
        if function is None:
            return None
        inner = getattr(function, "func", function)
        if (
            function == op.decompose
            or getattr(inner, "__name__", "") == "_special_op_to_decompose_cia"
        ):
            return (
                functools.partial(_try, op.decompose)
                if path in COMPOSITES_FOR_STATIC_SIZES
                else True
            )
        if not getattr(inner, "__module__", "").startswith("torch."):
            return function
        return None if op is torch.ops.aten.detach.default else functools.partial(_try, function)

    return find


def _try(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """One of PyTorch's own may need data or sympy. Its operator then stays, which is right too."""
    try:
        return function(*args, **kwargs)
    except Exception:
        return NotImplemented
