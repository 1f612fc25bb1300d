"""State that is in no dict or list: slots, the attributes of a thread, and small arrays."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable
from types import MemberDescriptorType
from typing import Any

_MOST_BYTES = 1 << 16


def _find_slots(cls: type) -> list[MemberDescriptorType]:
    if str(cls.__module__).partition(".")[0] in ("torch", "fxx", "pathlib", "typing"):
        return []  # They fill caches as they are used.
    bases = (base for base in cls.__mro__ if "__slots__" in vars(base))
    return [v for base in bases for v in vars(base).values() if type(v) is MemberDescriptorType]


_slots: Callable[[type], list[MemberDescriptorType]] = functools.lru_cache(1024)(_find_slots)


def _memory(value: Any) -> memoryview | None:
    with contextlib.suppress(TypeError, ValueError):
        view = memoryview(value)
        if not view.readonly and view.nbytes <= _MOST_BYTES and "O" not in view.format:
            return view.cast("B")
    return None


def has_hidden_items(value: Any) -> bool:
    cls = type(value)
    return issubclass(cls, threading.local) or bool(_slots(cls)) or _memory(value) is not None


def hidden_items(value: Any) -> dict[Any, Any]:
    if isinstance(value, threading.local):
        return vars(value)
    if (memory := _memory(value)) is not None:
        return {"bytes": bytes(memory)}
    items = {}
    for slot in _slots(type(value)):
        with contextlib.suppress(AttributeError):
            items[slot.__name__] = slot.__get__(value)
    return items


def restore(value: Any, items: dict[Any, Any]) -> None:
    if isinstance(value, threading.local):
        vars(value).clear()
        vars(value).update(items)
    elif isinstance(value, bytearray):
        value[:] = items["bytes"]
    elif (memory := _memory(value)) is not None:
        memory[:] = items["bytes"]
    for slot in _slots(type(value)):
        with contextlib.suppress(AttributeError):
            if slot.__name__ in items:
                slot.__set__(value, items[slot.__name__])
            else:
                slot.__delete__(value)
