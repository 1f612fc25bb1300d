"""Stars on a proxy of unknown length, as in `x.view(*x.shape[:-1], 4)`. The whole list or tuple
becomes a proxy."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from fxx._C import Attribute, Proxy
from fxx._names import describe_function
from fxx._tracing.decisions import Decisions
from fxx.proxy import TracerBase

# These take sizes or dimensions one by one, or all in one list.
_TAKE_LIST = {
    *("view", "reshape", "expand", "repeat", "tile", "permute", "flip", "broadcast_to", "resize_"),
    *("zeros", "ones", "empty", "rand", "randn", "new_zeros", "new_ones", "new_empty"),
}


def _can_iterate(decisions: Decisions, value: Any) -> bool:
    if not isinstance(value, Proxy):
        return True
    return type(value.tracer).iter is not TracerBase.iter or decisions.knows_length(value)


def extend(decisions: Decisions, items: Any, more: Any) -> Proxy | tuple[Any, ...]:
    """The longer list as a proxy, or else the items of `more`."""
    if not isinstance(items, Proxy) and _can_iterate(decisions, more):
        return tuple(iter(more))
    more = decisions.record(list, more) if isinstance(more, Proxy) else list(more)
    joined: Proxy = items + more if isinstance(items, Proxy) or items else more
    return joined


def unpack_star(decisions: Decisions, proxy: Proxy, before: int, after: int) -> Any:
    """The values of the variables without a star, and of the one with it. None if it is known."""
    if _can_iterate(decisions, proxy):
        return None
    ends = tuple(proxy[i] for i in (*range(before), *range(-after, 0)))
    return ends, decisions.record(list, proxy[before : -after or None])


def call_with(function: Callable[..., Any], args: Any, /, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def spread(decisions: Decisions, callee: Any, args: Proxy) -> tuple[Any, tuple[Any, ...]]:
    """A callee and arguments that do what `callee(*args)` does."""
    is_method = isinstance(callee, Attribute) or isinstance(
        getattr(callee, "__self__", None), torch.Tensor
    )
    is_function = (
        not is_method
        and describe_function(callee)[0].startswith("torch.")
        and not isinstance(callee, torch.nn.Module)
    )
    if _can_iterate(decisions, args) or not (is_method or is_function):
        return callee, tuple(iter(args))
    if args.node.target is tuple and not args.node.users:
        # TorchScript has no tuples of unknown length.
        wrapper, args = args.node, args.tracer.proxy(args.node.args[0])
        wrapper.graph.erase_node(wrapper)
    name = callee.attr if isinstance(callee, Attribute) else callee.__name__
    if name in _TAKE_LIST:
        return callee, (args,)
    if is_method and not isinstance(callee, Attribute):
        callee = decisions.record(getattr, callee.__self__, name)
    return lambda **kwargs: decisions.record(call_with, callee, args, **kwargs), ()
