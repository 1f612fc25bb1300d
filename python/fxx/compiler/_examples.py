"""The example inputs for a backend, where the user's own tensors will not do."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from fxx.compiler import _floats
from fxx.compiler._calls import in_trial, is_wrapper
from fxx.compiler._marks import ALLOWED_IN_GRAPH


@contextlib.contextmanager
def trial(gm: fx.GraphModule) -> Iterator[None]:
    """Whatever the backend runs in this block draws no numbers for good, and calls no Python."""
    own = [value for value in vars(gm).values() if isinstance(value, torch.Generator)]
    states = [(each, each.get_state()) for each in (torch.default_generator, *own)]
    token = in_trial.set(True)
    try:
        with torch.random.fork_rng(enabled=torch.cuda.is_initialized()):  # type: ignore[no-untyped-call]
            yield
    finally:
        in_trial.reset(token)
        for generator, state in states:
            generator.set_state(state)


def may_write(gm: fx.GraphModule) -> bool:
    return any(map(_may_write, gm.graph.nodes))


def _may_write(node: fx.Node) -> bool:
    if node.target in (_floats.with_float, _floats.add_multiple):
        return str(node.args[0]).endswith("_")
    if not isinstance(node.target, torch._ops.OpOverload):
        return id(node.target) in ALLOWED_IN_GRAPH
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


def overlaps(inputs: Sequence[Any]) -> tuple[Any, ...]:
    """All that a backend may assume about inputs that share their memory."""
    return tuple(
        (i, first, is_same, _place(inputs[i]), _place(inputs[first]))
        for i, first, is_same in sharing(inputs)
    )


def _place(tensor: Tensor) -> tuple[Any, ...]:
    base = tensor._base
    return tensor.storage_offset(), None if base is None else (base.shape, base.stride())


def stand_ins(inputs: Sequence[Any], writes: bool, private: bool = False) -> list[Any]:
    """Inputs that are no views and share no memory, unless writes could show the difference.

    With `private`, nothing that happens to the originals shows in them, or the reverse.
    """
    shared = {i for i, _, _ in sharing(inputs)}
    if writes and shared:
        return _copies(inputs) if private else list(inputs)
    return [
        _stand_in(x, copy.copy(x.untyped_storage()) if private or i in shared else None)
        if _is_strided(x) and (private or i in shared or x._is_view())
        else x
        for i, x in enumerate(inputs)
    ]


def _is_strided(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided and not is_wrapper(value)


def _copies(inputs: Sequence[Any]) -> list[Any]:
    """They share memory and bases as the originals do."""
    storages: dict[int, torch.UntypedStorage] = {}
    copies: dict[int, Tensor] = {}

    def make_copy(tensor: Tensor) -> Tensor:
        base, storage = tensor._base, tensor.untyped_storage()
        if base is None or (base.dtype, base.requires_grad) != (tensor.dtype, tensor.requires_grad):
            if storage._cdata not in storages:
                storages[storage._cdata] = copy.copy(storage)
            return _stand_in(tensor, storages[storage._cdata])
        with torch.enable_grad():
            return copy_of(base).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def copy_of(tensor: Tensor) -> Tensor:
        if tensor._cdata not in copies:
            copies[tensor._cdata] = make_copy(tensor)
        return copies[tensor._cdata]

    return [copy_of(x) if _is_strided(x) else x for x in inputs]


def _stand_in(tensor: Tensor, storage: torch.UntypedStorage | None) -> Tensor:
    data = tensor.detach()
    if storage is not None:
        data = data.new_empty(0).set_(storage, data.storage_offset(), data.shape, data.stride())
    if tensor.is_leaf:
        return data.requires_grad_(tensor.requires_grad)
    # A graph may write to it only if it is not a leaf.
    with torch.enable_grad():
        result = data.new_empty(0).requires_grad_().clone()
    result.data = data
    return result
