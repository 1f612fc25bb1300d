"""`compile`, and the objects that it returns."""

from __future__ import annotations

import functools
import os
import sys
import types
import warnings
import weakref
from collections.abc import Callable
from typing import Any, Self, TypedDict, TypeVar, Unpack, overload

from torch import nn

from fxx import _C
from fxx._dynamo import hidden_from_dynamo
from fxx.compiler._backends import Backend, adapt, configure, kernels_of
from fxx.compiler._errors import EagerWarning
from fxx.compiler._views import ModuleView

_F = TypeVar("_F", bound=Callable[..., Any])

_everything: weakref.WeakSet[CompiledFunction] = weakref.WeakSet()


@functools.cache
def _engine_knows(version: tuple[Any, ...]) -> bool:
    """A pre-release loads the same extension as its final release, but has other bytecode."""
    major, minor, micro, level, _ = version
    known = (3, 11) <= (major, minor) <= (3, 14) and (level == "final" or micro > 0)
    if not known:
        message = f"fxx cannot read the bytecode of Python {major}.{minor}.{micro} ({level})"
        warnings.warn(f"{message}, so compiled functions run eagerly", EagerWarning, stacklevel=4)
    return known


class CompiledFunction(_C.Compiled):
    """A callable with a cache of captured calls. Copies and pickles start with an empty one."""

    def __init__(
        self,
        function: Callable[..., Any],
        backend: Backend,
        fullgraph: bool,
        dynamic: bool | None = None,
        recompile_limit: int | None = None,
        name: str | None = None,
    ) -> None:
        label = name or getattr(function, "__qualname__", type(function).__qualname__)
        super().__init__(
            function,
            adapt(backend),
            kernels_of(backend),
            fullgraph=fullgraph,
            dynamic=dynamic,
            capture_limit=recompile_limit,
            name=str(label),
        )
        if not isinstance(function, nn.Module):
            functools.update_wrapper(self, function, updated=())
        self._fxx_function = function
        self._fxx_options = (backend, fullgraph, dynamic, recompile_limit, name)
        _everything.add(self)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        binds = instance is not None and isinstance(self._fxx_function, types.FunctionType)
        return types.MethodType(self, instance) if binds else self

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("_fxx_", "__")):
            raise AttributeError(name)
        return getattr(self._fxx_function, name)

    def __repr__(self) -> str:
        return f"fxx.compile({self._fxx_function!r})"

    def __reduce__(self) -> str | tuple[Any, ...]:
        # As a decorator it has taken the function's name, by which pickle would look for that.
        path = vars(self).get("__qualname__", "")
        home: Any = sys.modules.get(vars(self).get("__module__") or "")
        if functools.reduce(lambda a, name: getattr(a, name, None), path.split("."), home) is self:
            return str(path)
        return CompiledFunction, (self._fxx_function, *self._fxx_options)


class CompiledModule(ModuleView):
    """A compiled module. Its class, attributes and `state_dict` keys are those of the original."""

    def __new__(
        cls,
        module: nn.Module,
        backend: Backend,
        fullgraph: bool,
        dynamic: bool | None = None,
        recompile_limit: int | None = None,
        name: str | None = None,
    ) -> Self:
        return super().__new__(cls, module, backend, fullgraph, dynamic, recompile_limit, name)

    def _fxx_wrap(self, function: Callable[..., Any]) -> Callable[..., Any]:
        if isinstance(function, CompiledFunction):
            function = function._fxx_function
        return CompiledFunction(function, *self._fxx_options)


CompiledFunction.__module__ = CompiledModule.__module__ = "fxx.compiler"


class _Options(TypedDict, total=False):
    backend: Backend
    fullgraph: bool
    dynamic: bool | None
    mode: str | None
    options: dict[str, Any] | None
    name: str | None
    disable: bool
    recompile_limit: int | None
    isolate_recompiles: bool
    dynamic_shapes: Any


@overload
def compile(model: _F, **options: Unpack[_Options]) -> _F: ...
@overload
def compile(model: None = None, **options: Unpack[_Options]) -> Callable[[_F], _F]: ...
@hidden_from_dynamo
def compile(
    model: Any = None,
    *,
    backend: Backend = None,
    fullgraph: bool = False,
    dynamic: bool | None = None,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
    name: str | None = None,
    disable: bool = False,
    recompile_limit: int | None = None,
    isolate_recompiles: bool = False,
    dynamic_shapes: Any = None,
) -> Any:
    """Capture the calls of a function or a module, and repeat them as graphs. Also a decorator.

    Args:
        backend: None for fxx's fused kernels, "exact" for eager's own, a name that PyTorch knows
            such as "inductor", or a callable `(torch.fx.GraphModule, example_inputs) -> callable`.
        fullgraph: Raise `CompileError` for a call that does not fit one graph. Otherwise such a
            call is split into several.
        dynamic: Whether one graph serves all sizes and numbers. With None, each becomes dynamic
            when it first changes. With True, those of the arguments are from the start.
        mode, options: For the backend. fxx's own kernels know only `{"freezing": True}`, which
            lets them keep a packed copy of 4-bit weights.
        name: What the logs call it.
        disable: Return `model` as it is.
        recompile_limit: How often a segment may be captured, if not 32 times.
        isolate_recompiles: Always so, since each compiled object has its own cache.
        dynamic_shapes: Any value stands for `dynamic=True`, since such a graph suits all sizes.
    """
    if dynamic is not None and not isinstance(dynamic, bool):
        raise TypeError(f"dynamic must be None, True or False, but got {dynamic!r}")
    if recompile_limit is not None and (type(recompile_limit) is not int or recompile_limit < 0):
        raise ValueError(f"recompile_limit must be None or a count, but got {recompile_limit!r}")
    settings = (
        configure(backend, mode, options),
        bool(fullgraph),
        dynamic if dynamic_shapes is None else True,
        recompile_limit,
        name,
    )
    is_off = disable or "1" in map(os.getenv, ("TORCH_COMPILE_DISABLE", "TORCHDYNAMO_DISABLE"))
    if model is None:
        return functools.partial(_compile, settings=settings, is_off=is_off)
    return _compile(model, settings, is_off)


@hidden_from_dynamo
def _compile(model: Any, settings: tuple[Any, ...], is_off: bool) -> Any:
    if not callable(model):
        raise TypeError(f"compile needs a function or a module, but got a {type(model).__name__}")
    if is_off:
        return model
    assigned = None
    if isinstance(model, CompiledModule):
        model, assigned = model._orig_mod, model._fxx_assigned
    if isinstance(model, CompiledFunction):
        model = model._fxx_function
    if not _engine_knows(tuple(sys.version_info)):
        return model
    if not isinstance(model, nn.Module):
        return CompiledFunction(model, *settings)
    compiled = CompiledModule(model, *settings)
    if assigned is not None:
        compiled.forward = CompiledFunction(assigned, *settings)
    return compiled


def dynamo_backend(graph: Callable[..., Any], example_inputs: list[Any]) -> Callable[..., Any]:
    """What `torch.compile(backend="fxx")` calls for each graph that Dynamo has captured."""
    return compile(graph)


def reset() -> None:
    """Empty the caches of all compiled functions and modules."""
    for compiled in list(_everything):
        compiled._reset()
