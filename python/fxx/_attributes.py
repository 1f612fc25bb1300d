"""The attributes and hooks of modules, by dotted path."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor, nn

Hooks = Mapping[str, Any]

_HOOK_TABLES = (
    "_forward_hooks",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
    "_backward_hooks",
    "_backward_pre_hooks",
)


def attribute_at(root: Any, path: str) -> Any:
    return functools.reduce(getattr, path.split("."), root) if path else root


def has_attribute(root: Any, path: str) -> bool:
    try:
        attribute_at(root, path)
    except AttributeError:
        return False
    return True


def place(owner: nn.Module, name: str, value: Any, source: Any = None) -> None:
    """Set an attribute. A plain tensor becomes a buffer, as persistent as it is in `source`."""
    is_member = isinstance(value, (Tensor, nn.Module))
    if hasattr(type(owner), name):
        if not is_member:
            return
        raise ValueError(
            f"a {type(owner).__name__} cannot hold a tensor or a module named {name!r}, since it "
            "has an attribute of that name itself. Rename it in the model."
        )
    if isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
        transient = name in getattr(source, "_non_persistent_buffers_set", ())
        owner.register_buffer(name, value, persistent=not transient)
    else:
        setattr(owner, name, value)


def place_at(root: nn.Module, path: str, value: Any) -> bool:
    """Place `value`, with empty modules on the way. False if something else is in the way."""
    *steps, name = path.split(".")
    for step in steps:
        if getattr(root, step, None) is None:
            place(root, step, nn.Module().train(root.training))
        root = getattr(root, step)
        if not isinstance(root, nn.Module):
            return False
    place(root, name, value)
    return True


def free_name(root: nn.Module, prefix: str, promised: Collection[str] = ()) -> str:
    names = (f"{prefix}{count}" for count in itertools.count(len(promised)))
    return next(name for name in names if not hasattr(root, name) and name not in promised)


def is_constant_path(path: str) -> bool:
    """Whether the tracer made up this name for a tensor."""
    return path.startswith("_tensor_constant")


def hooks_of(module: nn.Module) -> Hooks:
    tables = {name: table.copy() for name in _HOOK_TABLES if (table := getattr(module, name))}
    return tables and tables | {"_is_full_backward_hook": module._is_full_backward_hook}


def add_hooks(module: nn.Module, hooks: Hooks) -> None:
    for name, value in hooks.items():
        setattr(module, name, value.copy() if name in _HOOK_TABLES else value)
