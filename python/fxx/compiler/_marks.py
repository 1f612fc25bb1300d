"""What a program can tell the engine, and ask it."""

from __future__ import annotations

import functools
import operator
import weakref
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast, overload

from torch import Tensor, nn

from fxx.compiler._views import ModuleView

_F = TypeVar("_F", bound=Callable[..., Any])

# By id. Each value is a weak reference, or else the callable itself, so an id is never reused.
ALLOWED_IN_GRAPH: dict[int, object] = {}


def is_compiling() -> bool:
    """Whether this code is being captured. The graph keeps what it does with the answer."""
    return False  # The engine answers in its place.


def mark_dynamic(
    t: Tensor, index: int | Iterable[int], *, min: int | None = None, max: int | None = None
) -> None:
    """Let these dimensions of a tensor vary from the first call that is given it.

    `min` and `max` are accepted as Dynamo accepts them. A graph is right for any size.
    """
    _mark(t, index, "_dynamo_dynamic_indices", "_dynamo_static_indices")


def mark_static(t: Tensor, index: int | Iterable[int] | None = None) -> None:
    """Give each size in these dimensions of a tensor, or in all, a graph of its own."""
    _mark(t, index, "_dynamo_static_indices", "_dynamo_dynamic_indices")


def _mark(tensor: Tensor, index: int | Iterable[int] | None, mark: str, opposite: str) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"only a tensor can be marked, but got a {type(tensor).__name__}")
    rank = tensor.dim()
    given = range(rank) if index is None else [index] if isinstance(index, int) else list(index)
    for dim in given:
        if not -rank <= operator.index(dim) < rank:
            raise IndexError(
                f"there is no dimension {dim} in a tensor of size {list(tensor.shape)}"
            )
    dims = {dim % rank for dim in given}
    vars(tensor)[mark] = {*vars(tensor).get(mark, ()), *dims}
    vars(tensor).get(opposite, set()).difference_update(dims)


def allow_in_graph(fn: _F) -> _F:
    """Make each call of `fn`, or of each function in a list, a single node of the graph.

    `fn` then runs on every call. The sizes of its results must follow from those of its arguments.
    """
    if isinstance(fn, (list, tuple)):
        return cast(_F, [allow_in_graph(each) for each in fn])
    if not callable(fn):
        raise TypeError(f"allow_in_graph needs a callable, but got a {type(fn).__name__}")
    key = id(fn)
    try:
        ALLOWED_IN_GRAPH[key] = weakref.ref(fn, lambda _: ALLOWED_IN_GRAPH.pop(key, None))
    except TypeError:
        ALLOWED_IN_GRAPH[key] = fn
    return fn


@overload
def disable(fn: _F, recursive: bool = True, *, reason: str | None = None) -> _F: ...
@overload
def disable(
    fn: None = None, recursive: bool = True, *, reason: str | None = None
) -> Callable[[_F], _F]: ...
def disable(fn: Any = None, recursive: bool = True, *, reason: str | None = None) -> Any:
    """A version of a function or a module that is never captured. Also a decorator."""
    if fn is None:
        return functools.partial(disable, recursive=recursive, reason=reason)
    if not callable(fn) or isinstance(fn, type):
        raise TypeError(f"disable needs a function or a module, but got {fn!r}")
    if isinstance(fn, nn.Module):
        return _DisabledModule(fn)

    @functools.wraps(fn, updated=())
    def disabled(*args: Any, **kwargs: Any) -> Any:
        return fn(*args, **kwargs)

    # PyTorch's own mark, so that Dynamo honours it too.
    vars(disabled)["_torchdynamo_disable"] = True
    return disabled


class _DisabledModule(ModuleView):
    """Pickles name this class."""

    def _fxx_wrap(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return disable(function)

    @disable
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Its hooks are not captured either."""
        return super().__call__(*args, **kwargs)
