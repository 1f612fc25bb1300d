"""The lists and dicts in a node's arguments. They are copies, so a change to one would be lost."""

from __future__ import annotations

from typing import Any, NoReturn

from torch.utils import _pytree as pytree

__all__ = ["immutable_dict", "immutable_list"]


def _refuse(self: object, *args: Any, **kwargs: Any) -> NoReturn:
    raise TypeError(
        f"{type(self).__name__!r} object does not support mutation. To change the arguments of a "
        "Node, assign new ones to node.args or node.kwargs."
    )


class immutable_list(list[Any]):
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse
    append = clear = extend = insert = pop = remove = reverse = sort = _refuse

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(tuple(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (list(self),)


class immutable_dict(dict[Any, Any]):
    __setitem__ = __delitem__ = __ior__ = _refuse
    clear = pop = popitem = setdefault = update = _refuse

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (dict(self),)


def _register_like(frozen: type, plain: type) -> None:
    like = pytree.SUPPORTED_NODES[plain]
    pytree._private_register_pytree_node(
        frozen,
        like.flatten_fn,
        lambda values, context: frozen(like.unflatten_fn(values, context)),
        flatten_with_keys_fn=like.flatten_with_keys_fn,
    )


_register_like(immutable_list, list)
_register_like(immutable_dict, dict)
