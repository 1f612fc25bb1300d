"""What export knows of libraries and objects, so that it can call a model again unnoticed."""

from __future__ import annotations

import collections
import contextlib
import functools
import os
import pickle
import random
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from datetime import date, timedelta
from types import MemberDescriptorType
from typing import Any

from torch import nn

from fxx.export._support import holds_model_state

_HARMLESS_PACKAGES = (
    "torch fxx numpy builtins math _operator _functools functools itertools collections _abc abc "
    "copy contextlib dataclasses enum inspect re types typing _bisect random _random time datetime"
)
# By role and package, the names of its functions and methods. A star stands for all.
_ROLES = {
    "output": {
        "builtins": "print input breakpoint",
        "logging": "debug info warning warn error critical exception log",
        "_warnings": "*",
        "_py_warnings": "warn warn_explicit",
        "pprint": "pp pprint",
        "_io": "write writelines truncate",
        "_csv": "writerow writerows",
        "csv": "writerow writerows writeheader",
        "json": "dump",
        "_pickle": "dump",
        "pathlib": "write_text write_bytes mkdir touch rename replace unlink rmdir",
        "posix": "write mkdir rmdir remove unlink rename replace system kill _exit",
        "os": "makedirs",
        "shutil": "copy copy2 copyfile copytree move rmtree",
        "subprocess": "run call check_call",
        "_socket": "send sendall sendto",
        **dict.fromkeys(("queue", "_queue", "asyncio"), "put put_nowait"),
        "multiprocessing": "put put_nowait send send_bytes _callmethod",
        "time": "sleep",
        "sys": "exit",
        "numpy": "save savez savez_compressed savetxt tofile",
        "torch": "save add_scalar add_scalars add_text add_histogram add_image",
    },
    "open": {"_io": "open", "io": "open", "pathlib": "open"},
    "message": {
        "builtins": "append",
        "torch": "_assert _assert_async _check _check_with _check_value record_function",
    },
    "text": {"builtins": "str repr format join strip upper lower replace center ljust rjust zfill"},
    "harmless": dict.fromkeys(_HARMLESS_PACKAGES.split(), "*"),
}
_ROLE_BY_NAME = {
    (package, name): role
    for role, table in _ROLES.items()
    for package, names in table.items()
    for name in names.split()
}


def role_in_replay(function: Any) -> str:
    """For any callee but a function of the user's. Code that export can follow counts as theirs."""
    if isinstance(function, type) and issubclass(function, BaseException):
        return "message"
    self = getattr(function, "__self__", None)
    owner = getattr(function, "__objclass__", None) or type(function if self is None else self)
    package = str(getattr(function, "__module__", None) or owner.__module__).partition(".")[0]
    for name in (getattr(function, "__name__", ""), "*"):
        if role := _ROLE_BY_NAME.get((package, name)):
            return role
    runs_python = isinstance(function, nn.Module) or (
        package not in sys.stdlib_module_names
        and holds_model_state(function if isinstance(function, type) else type(function))
    )
    return "user" if runs_python else "unknown"


def do_nothing(*args: Any, **kwargs: Any) -> None:
    return None


def open_unwritten(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
    if set(mode) & set("wax+"):
        file, mode = os.devnull, mode.replace("x", "w")
    return open(file, mode, *args, **kwargs)


def much_later(moment: Any) -> Any:
    """For what a clock gave: another second, minute, hour, day, month and year."""
    gap = timedelta(days=402, hours=13, minutes=31, seconds=31)
    if isinstance(moment, date):
        return moment + gap
    if isinstance(moment, str):
        return moment + "0"
    if isinstance(moment, tuple):
        return type(moment)(map(much_later, moment))
    if type(moment) is int:  # Nanoseconds, or a field such as the hour.
        return moment + (int(gap.total_seconds()) * 10**9 if moment > 10**4 else 1)
    return moment + gap.total_seconds()


def keys_to_try(table: Any) -> list[Any]:
    """One for each distinct item of a container."""
    is_array = type(table).__name__ == "ndarray" and table.ndim > 0
    if not (is_array or isinstance(table, (dict, list, tuple, str, collections.deque))):
        return []
    keys: dict[Any, Any] = {}
    for key, item in table.items() if isinstance(table, dict) else enumerate(table):
        keys.setdefault(_identity(item), key)
    return list(keys.values())


def _identity(value: Any, other: Callable[[Any], Any] = id) -> Any:
    if isinstance(value, (list, tuple)):
        return tuple(_identity(item, other) for item in value)
    if type(value).__module__ == "numpy" and hasattr(value, "shape"):
        return value.tobytes()
    return repr(value) if type(value) in (bool, int, float, str) else other(value)


def have_varied(inputs: list[Any]) -> bool:
    """After the first call. Tensors and other objects are new in each, and do not count."""
    return len({_identity(each, type) for each in inputs[1:]}) > 1


class _EqualToAll:
    __hash__ = object.__hash__

    def __eq__(self, other: object) -> bool:
        return True


def results_to_try(results: list[Any], is_draw: bool, population: Any) -> list[Any]:
    """Others for an instruction, if it has always given the same result."""
    result = results[0]
    if result is None or len(set(map(_identity, results))) > 1:
        return []
    if isinstance(result, bool):
        return [not result]
    if isinstance(result, list):
        others = results_to_try(result[:1], is_draw, population) if result else []
        return [[other] * len(result) for other in others]
    if type(result) in (int, float):
        return [result + step for step in ((1, 10**6, -(10**6)) if is_draw else (1,))]
    if (kind := getattr(getattr(result, "dtype", None), "kind", "O")) in "biuf":
        return [~result if kind == "b" else result + 1]
    return [*(population[key] for key in keys_to_try(population)), _EqualToAll(), None]


@functools.lru_cache(maxsize=1024)
def holds_state(cls: type) -> bool:
    """PyTorch's own objects fill caches as they are used, and only its modules are a model's."""
    is_torchs = str(cls.__module__).partition(".")[0] in ("torch", "fxx")
    return issubclass(cls, nn.Module) or (holds_model_state(cls) and not is_torchs)


def _state_of(owner: Any) -> tuple[Callable[[Any], None], Any] | None:
    """How to set the state of a random generator, and what it is now."""
    bits: Any = getattr(owner, "bit_generator", None)
    if hasattr(bits, "state"):
        return functools.partial(setattr, bits, "state"), bits.state
    for read, write in (("getstate", "setstate"), ("get_state", "set_state")):
        if hasattr(owner, read) and not isinstance(owner, random.SystemRandom):
            return getattr(owner, write), getattr(owner, read)()
    return None


def position_of(source: Any) -> Any:
    """Two draws repeat each other if this is equal. An iterator has none, and stands as it is."""
    if isinstance(source, Iterator):
        return source
    return pickle.dumps(state[1]) if (state := _state_of(source)) else object()


class RandomStates:
    """Those of Python's and NumPy's global generators, and of any among `sources`."""

    def __init__(self, sources: Iterable[Any]) -> None:
        owners = [getattr(source, "__self__", source) for source in sources]
        self._states = [*map(_state_of, (random, sys.modules.get("numpy.random"), *owners))]

    def restore(self) -> None:
        for write, state in filter(None, self._states):
            write(state)


# Hidden items are state that is in no dict or list: slots, those of a thread, and small arrays.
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


def restore_hidden_items(value: Any, items: dict[Any, Any]) -> None:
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
