"""An `lru_cache` around arithmetic, as libraries use one to work out shapes.

Looking into the cache would fix the sizes that it is given. So a capture follows the function
itself, and each call then asks the cache too, which fills it and shows that it agrees.
"""

from __future__ import annotations

import builtins
import dis
import itertools
import types
from collections.abc import Callable
from typing import Any

from fxx.compiler._errors import CompileError

_BUILTINS = (
    *(abs, all, any, bool, dict, divmod, enumerate, float, int, isinstance, len, list, max, min),
    *(range, reversed, round, sorted, sum, tuple, type, zip),
)
_READING_METHODS = ("count", "get", "index", "items", "keys", "values")
_CHANGING_METHODS = ("append", "extend", "insert", "pop")
_FORBIDDEN = ("STORE_ATTR", "STORE_GLOBAL", "DELETE_ATTR", "DELETE_GLOBAL", "IMPORT_NAME")


def only_calculates(function: Any, depth: int = 3) -> bool:
    """Whether its code shows that one more call of it would go unnoticed."""
    if any(function is each for each in _BUILTINS):
        return True
    if isinstance(function, type):
        return issubclass(function, Exception)
    if not isinstance(function, types.FunctionType) or function.__closure__ or depth == 0:
        return False
    names = vars(builtins) | function.__globals__
    return _code_calculates(function.__code__, lambda n: only_calculates(names.get(n), depth - 1))


def _code_calculates(code: types.CodeType, is_harmless_global: Callable[[str], bool]) -> bool:
    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    for before, step in itertools.pairwise(dis.get_instructions(code)):
        is_method = step.opname == "LOAD_METHOD" or "NULL" in step.argrepr
        on_own_list = before.opname.startswith("LOAD_FAST") and before.argval not in parameters
        if step.opname == "LOAD_GLOBAL":
            is_harmless = is_harmless_global(step.argval)
        elif isinstance(step.argval, types.CodeType):
            is_harmless = _code_calculates(step.argval, is_harmless_global)
        elif is_method and step.opname in ("LOAD_METHOD", "LOAD_ATTR"):
            is_harmless = step.argval in _READING_METHODS + _CHANGING_METHODS * on_own_list
        else:
            is_harmless = step.opname not in _FORBIDDEN
        if not is_harmless:
            return False
    return True


def _holds_only_numbers(value: object) -> bool:
    if type(value) in (list, tuple, dict):
        items: Any = value.items() if isinstance(value, dict) else value
        return all(map(_holds_only_numbers, items))
    return value is None or type(value) in (bool, int, float, str)


def cache_agrees(result: object, cached: Callable[..., Any], /, *args: Any, **kwargs: Any) -> bool:
    return _holds_only_numbers(result) and bool(cached(*args, **kwargs) == result)


def confirm_cache(result: object, cached: Any, /, *args: Any, **kwargs: Any) -> None:
    if cached(*args, **kwargs) != result:
        raise CompileError(
            f"the cache of {cached.__qualname__} holds another result than the function now gives, "
            "and the graph has used the new one.\nClear that cache when its inputs change, or mark "
            "the caller with fxx.disable."
        )
