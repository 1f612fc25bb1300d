"""A module that is another module in all but its `forward`.

A view is an instance of a subclass of the module's class, and has the very same `__dict__`. So any
library takes it for the module, and its methods call the view's `forward`.
"""

from __future__ import annotations

import functools
import types
from collections.abc import Callable
from typing import Any, ClassVar, Self

from torch import nn

from fxx._dynamo import hidden_only_from_dynamo

_SLOTS = ("_orig_mod", "_fxx_options", "_fxx_latest", "_fxx_assigned")
_TORCH_PREFIX = "_orig_mod."


class ModuleView(nn.Module):
    """A subclass says with `_fxx_wrap` what the view calls in the place of the original's."""

    forward: Callable[..., Any]
    _orig_mod: nn.Module
    _fxx_options: tuple[Any, ...]
    _fxx_latest: tuple[Any, Any]
    """What the original ran at the last call, and what `_fxx_wrap` has made of that."""
    _fxx_assigned: Any
    """A `forward` that was assigned to the view. It may call the view's own."""
    _fxx_kind: ClassVar[type[ModuleView]]
    _fxx_base: ClassVar[type[nn.Module]]

    # `copy` then goes by `__reduce_ex__`, whatever the module's class does.
    __copy__ = __deepcopy__ = None

    @hidden_only_from_dynamo
    def __new__(cls, module: nn.Module, *options: Any) -> Self:
        view: Self = object.__new__(_view_class(cls, type(module)))  # type: ignore[assignment]
        object.__setattr__(view, "__dict__", vars(module))
        for name, value in zip(_SLOTS, (module, options, (None, None), None), strict=True):
            object.__setattr__(view, name, value)
        view._fxx_target()
        return view

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """The module's own `__init__` has run already."""

    def __init_subclass__(cls) -> None:
        """Neither must the module's class register its view, as libraries do with subclasses."""

    def _fxx_wrap(self, function: Callable[..., Any]) -> Callable[..., Any]:
        raise NotImplementedError

    @hidden_only_from_dynamo
    def _fxx_target(self) -> Any:
        module = self._orig_mod
        if type(module) is not self._fxx_base:  # A lazy layer and sharding change it.
            _set_class(self, _view_class(self._fxx_kind, type(module)))
        seen, target = self._fxx_latest
        if module.forward != seen and (function := _entry_of(module)) != seen:
            target = self._fxx_wrap(function)
            object.__setattr__(self, "_fxx_latest", (function, target))
        return target

    @property
    def __class__(self) -> type:
        """Libraries name a model by its class, and derive from that to change it."""
        return type(self._orig_mod)

    @__class__.setter
    def __class__(self, cls: type) -> None:
        self._orig_mod.__class__ = cls
        _set_class(self, _view_class(self._fxx_kind, cls))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._orig_mod, name)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return self._fxx_kind, (self._orig_mod, *self._fxx_options), self._fxx_assigned

    def __setstate__(self, forward: Any) -> None:
        _assign_forward(self, forward)

    def __eq__(self, other: object) -> bool:
        """Libraries keep tables by module, as FSDP does for its state."""
        return self._orig_mod == (other._orig_mod if isinstance(other, ModuleView) else other)

    def __hash__(self) -> int:
        return hash(self._orig_mod)

    def _replicate_for_data_parallel(self) -> Any:
        return self._orig_mod._replicate_for_data_parallel()  # type: ignore[no-untyped-call]

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        """It also takes the keys of a checkpoint of `torch.compile(module)`."""
        for key in [key for key in state if key.startswith(prefix + _TORCH_PREFIX)]:
            state[prefix + key.removeprefix(prefix + _TORCH_PREFIX)] = state.pop(key)
        super()._load_from_state_dict(state, prefix, *rest)


_set_class = vars(object)["__class__"].__set__


def _entry_of(module: nn.Module) -> Callable[..., Any]:
    """What a call of the module runs, as an object that is equal each time."""
    if "forward" not in vars(module) and _class_forward(type(module)) is nn.Module.forward:
        return module.__call__
    forward, again = module.forward, module.forward  # A descriptor may make one for each use.
    return forward if forward == again else types.MethodType(_look_up_and_call, module)


def _look_up_and_call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return module.forward(*args, **kwargs)


def _class_forward(cls: type) -> Any:
    return next(vars(base)["forward"] for base in cls.__mro__ if "forward" in vars(base))


def _assign_forward(view: ModuleView, forward: Any) -> None:
    object.__setattr__(view, "_fxx_assigned", forward)


def _call(self: ModuleView, /, *args: Any, **kwargs: Any) -> Any:
    return self._fxx_target()(*args, **kwargs)


class _Forward:
    """It keeps an assigned `forward` out of the shared `__dict__`, where it would call itself."""

    def __init__(self, original: Any) -> None:
        self._function = types.FunctionType(_call.__code__, globals(), "forward")
        if isinstance(original, types.FunctionType):
            functools.update_wrapper(self._function, original, updated=())

    def __get__(self, view: ModuleView | None, owner: type | None = None) -> Any:
        if view is None:
            return self._function
        assigned = view._fxx_assigned
        return types.MethodType(self._function, view) if assigned is None else assigned

    def __set__(self, view: ModuleView, forward: Any) -> None:
        _assign_forward(view, forward)

    def __delete__(self, view: ModuleView) -> None:
        _assign_forward(view, None)


def _view_class(kind: type[ModuleView], base: type[nn.Module]) -> type[ModuleView]:
    for known in type.__subclasses__(kind if base is nn.Module else base):
        if vars(known).get("_fxx_kind") is kind and vars(known)["_fxx_base"] is base:
            return known  # type: ignore[return-value]
    forward = _class_forward(base)
    members = {
        **{name: getattr(base, name) for name in ("__module__", "__qualname__", "__doc__")},
        "__slots__": _SLOTS,
        "__new__": lambda _, /, *args, **kwargs: base(*args, **kwargs),  # For class methods.
        "_fxx_kind": kind,
        "_fxx_base": base,
        "forward": _Forward(forward),
    }
    if forward is nn.Module.forward and base.__call__ is not nn.Module.__call__:
        members["__call__"] = _call
    bases = (kind,) if base is nn.Module else (kind, base)
    return type.__new__(type(base), base.__name__, bases, members)  # type: ignore[return-value]
