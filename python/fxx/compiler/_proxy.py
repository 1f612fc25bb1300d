"""A module that is another module in all but how it is called."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

_OWN = frozenset(
    [
        "_orig_mod",
        "_fxx_call",
        "_fxx_forward",
        "_fxx_options",
        "forward",
        "__call__",
        "__class__",
        "__reduce_ex__",
        "__reduce__",
        "__deepcopy__",
        "__copy__",
    ]
)
# They return the module, which must stay the wrapped one.
_CHAINING = frozenset(
    [
        "train",
        "eval",
        "to",
        "to_empty",
        "cpu",
        "cuda",
        "xpu",
        "mtia",
        "ipu",
        "type",
        "float",
        "double",
        "half",
        "bfloat16",
        "requires_grad_",
        "apply",
        "share_memory",
        "_apply",
    ]
)


class ModuleProxy(nn.Module):
    """It has no state of its own: attributes, methods and `state_dict` keys are the original's."""

    __slots__ = ("_fxx_call", "_fxx_forward", "_fxx_options", "_orig_mod")
    _orig_mod: Any
    _fxx_call: Callable[..., Any]
    _fxx_forward: Callable[..., Any]
    _fxx_options: tuple[Any, ...]

    def __init__(
        self,
        module: nn.Module,
        call: Callable[..., Any],
        forward: Callable[..., Any],
        options: tuple[Any, ...] = (),
    ) -> None:
        for name, value in zip(
            ModuleProxy.__slots__, (call, forward, options, module), strict=True
        ):
            object.__setattr__(self, name, value)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._fxx_call(*args, **kwargs)

    @property
    def forward(self) -> Callable[..., Any]:  # type: ignore[override]
        return self._fxx_forward

    def __getattribute__(self, name: str) -> Any:
        if name in _OWN:
            return object.__getattribute__(self, name)
        module = object.__getattribute__(self, "_orig_mod")
        value = getattr(module, name)
        if name not in _CHAINING or not callable(value) or isinstance(value, nn.Module):
            return value

        @functools.wraps(value)
        def chained(*args: Any, **kwargs: Any) -> Any:
            result = value(*args, **kwargs)
            return self if result is module else result

        return chained

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"'{type(self._orig_mod).__name__}' object has no attribute '{name}'")

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._orig_mod, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._orig_mod, name)

    def __dir__(self) -> list[str]:
        return dir(self._orig_mod)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._orig_mod!r})"

    def __bool__(self) -> bool:
        return bool(self._orig_mod)

    def __len__(self) -> int:
        return len(self._orig_mod)

    def __iter__(self) -> Iterator[Any]:
        items: Iterator[Any] = iter(self._orig_mod)
        return items

    def __getitem__(self, key: Any) -> Any:
        return self._orig_mod[key]

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return type(self), (self._orig_mod, *self._fxx_options)
