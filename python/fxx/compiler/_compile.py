"""`compile`, and the objects that it returns."""

from __future__ import annotations

import functools
import sys
import types
import warnings
import weakref
from collections.abc import Callable
from typing import Any, TypeVar, overload

from torch import nn

from fxx import _C
from fxx._dynamo import hidden_from_dynamo
from fxx._names import signature_of
from fxx.compiler._backends import Backend, adapt
from fxx.compiler._errors import EagerWarning
from fxx.compiler._proxy import ModuleProxy

_F = TypeVar("_F", bound=Callable[..., Any])

_everything: weakref.WeakSet[CompiledFunction] = weakref.WeakSet()


@functools.cache
def _engine_knows(version: tuple[Any, ...]) -> bool:
    """A pre-release loads the same extension as its final release, but has other bytecode."""
    major, minor, micro, level, _ = version
    known = (3, 11) <= (major, minor) <= (3, 14) and (level == "final" or micro > 0)
    if not known:
        message = f"fxx cannot read the bytecode of Python {major}.{minor}.{micro} ({level})"
        warnings.warn(f"{message}, so compiled functions run eagerly", EagerWarning, stacklevel=3)
    return known


class CompiledFunction(_C.Compiled):
    """A callable with a cache of captured calls. Copies and pickles start with an empty one."""

    def __init__(
        self,
        function: Callable[..., Any],
        backend: Backend,
        fullgraph: bool,
        dynamic: bool | None = None,
    ) -> None:
        super().__init__(function, adapt(backend), backend in (None, "fxx"), fullgraph, dynamic)
        if not isinstance(function, nn.Module):
            functools.update_wrapper(self, function, updated=())
        self._fxx_function = function
        self._fxx_options = (backend, fullgraph, dynamic)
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


class CompiledModule(ModuleProxy):
    """A compiled module. Its attributes and `state_dict` keys are those of the original."""

    __slots__ = ()

    def __init__(
        self, module: nn.Module, backend: Backend, fullgraph: bool, dynamic: bool | None = None
    ) -> None:
        options = (backend, fullgraph, dynamic)
        forward = CompiledFunction(_Forward(module), *options)
        super().__init__(module, CompiledFunction(module, *options), forward, options)


class _Forward:
    """A module's `forward`, whatever that is at the time of the call."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.module.forward(*args, **kwargs)

    @property
    def __signature__(self) -> object:
        return signature_of(self.module.forward)


CompiledFunction.__module__ = CompiledModule.__module__ = "fxx.compiler"


@overload
def compile(
    model: _F, *, backend: Backend = None, fullgraph: bool = False, dynamic: bool | None = None
) -> _F: ...
@overload
def compile(
    model: None = None,
    *,
    backend: Backend = None,
    fullgraph: bool = False,
    dynamic: bool | None = None,
) -> Callable[[_F], _F]: ...
@hidden_from_dynamo
def compile(
    model: Any = None,
    *,
    backend: Backend = None,
    fullgraph: bool = False,
    dynamic: bool | None = None,
) -> Any:
    """Capture the calls of a function or a module, and repeat them as graphs. Also a decorator.

    Args:
        backend: None for fxx's fused kernels, "exact" for eager's own, a name that PyTorch knows
            such as "inductor", or a callable `(torch.fx.GraphModule, example_inputs) -> callable`.
        fullgraph: Raise `CompileError` for a call that does not fit one graph. Otherwise such a
            call is split into several.
        dynamic: Whether one graph serves all sizes and numbers. With None, each becomes dynamic
            when it first changes. With True, those of the arguments are from the start.
    """
    if dynamic is not None and not isinstance(dynamic, bool):
        raise TypeError(f"dynamic must be None, True or False, but got {dynamic!r}")
    if model is None:
        return functools.partial(compile, backend=backend, fullgraph=fullgraph, dynamic=dynamic)
    if not callable(model):
        raise TypeError(f"compile needs a function or a module, but got a {type(model).__name__}")
    if isinstance(model, CompiledModule):
        model = model._orig_mod
    if isinstance(model, CompiledFunction):
        model = model._fxx_function
    if not _engine_knows(tuple(sys.version_info)):
        return model
    kind = CompiledModule if isinstance(model, nn.Module) else CompiledFunction
    return kind(model, backend, bool(fullgraph), dynamic)


def dynamo_backend(graph: Callable[..., Any], example_inputs: list[Any]) -> Callable[..., Any]:
    """What `torch.compile(backend="fxx")` calls for each graph that Dynamo has captured."""
    return compile(graph)


def reset() -> None:
    """Empty the caches of all compiled functions and modules."""
    for compiled in list(_everything):
        compiled._reset()
