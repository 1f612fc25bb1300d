"""The example inputs for a backend, where the user's own tensors will not do."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from fxx.compiler import _floats


def may_write(gm: fx.GraphModule) -> bool:
    return any(map(_may_write, gm.graph.nodes))


def _may_write(node: fx.Node) -> bool:
    if node.target in (_floats.with_float, _floats.add_multiple):
        return str(node.args[0]).endswith("_")
    if not isinstance(node.target, torch._ops.OpOverload):
        return False
    # The schemas of these do not tell that they update their running statistics.
    name = node.target._schema.name
    return node.target._schema.is_mutable or "batch_norm" in name or "instance_norm" in name


def may_reshape(gm: fx.GraphModule) -> bool:
    return any(torch.Tag.inplace_view in getattr(n.target, "tags", ()) for n in gm.graph.nodes)


def sharing(inputs: Sequence[Any]) -> tuple[tuple[int, int, bool], ...]:
    """Each input that uses the memory of an earlier one, that one, and whether it is that."""
    first_users: dict[int, int] = {}
    pairs = (
        (i, first_users.setdefault(x.untyped_storage()._cdata, i))
        for i, x in enumerate(inputs)
        if isinstance(x, Tensor) and x.layout == torch.strided
    )
    return tuple((i, first, inputs[i] is inputs[first]) for i, first in pairs if i != first)


def stand_ins(inputs: Sequence[Any], writes: bool, private: bool = False) -> list[Any]:
    """Inputs that are no views and share no memory, unless writes could show the difference.

    With `private`, nothing that happens to the originals shows in them, or the reverse.
    """
    shared = {i for i, _, _ in sharing(inputs)}
    if writes and shared:
        return list(inputs)
    return [
        _stand_in(x, copies=private or i in shared)
        if isinstance(x, Tensor)
        and x.layout == torch.strided
        and (private or i in shared or x._is_view())
        else x
        for i, x in enumerate(inputs)
    ]


def _stand_in(tensor: Tensor, copies: bool) -> Tensor:
    data = tensor.detach()
    if copies:
        storage = copy.copy(data.untyped_storage())
        data = data.new_empty(0).set_(storage, data.storage_offset(), data.shape, data.stride())
    if tensor.is_leaf:
        return data.requires_grad_(tensor.requires_grad)
    # A graph may write to it only if it is not a leaf.
    with torch.enable_grad():
        result = data.new_empty(0).requires_grad_().clone()
    result.data = data
    return result
