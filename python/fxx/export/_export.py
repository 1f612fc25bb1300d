"""The entry point of export."""

from __future__ import annotations

import contextlib
import inspect
import threading
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from fxx import _C
from fxx.export._errors import DroppedEffectWarning, ExportError
from fxx.export.exported_program import ExportedProgram


def export(
    mod: nn.Module,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    strict: bool = False,
    preserve_module_call_signature: tuple[str, ...] = (),
) -> ExportedProgram:
    """Capture `mod(*args, **kwargs)` as a graph, for inputs of the same shapes and dtypes.

    The model runs once, on tensors without data, and is left as it was. The keyword-only
    arguments are those of `torch.export.export`; only their defaults are supported.

    Raises:
        ExportError: if the model does something that a graph cannot repeat.
    """
    if not isinstance(mod, nn.Module):
        raise TypeError(
            f"export needs an nn.Module, but got a {type(mod).__name__}; wrap it in one"
        )
    if not isinstance(args, tuple):
        raise TypeError(f"args must be a tuple such as (x,), but is a {type(args).__name__}")
    kwargs = {} if kwargs is None else kwargs
    if not isinstance(kwargs, Mapping) or not all(isinstance(name, str) for name in kwargs):
        raise TypeError("kwargs must be a dict from the names of arguments to their examples")
    options = {
        "dynamic_shapes": dynamic_shapes,
        "strict": strict,
        "preserve_module_call_signature": preserve_module_call_signature,
    }
    for name, value in options.items():
        if value:
            raise ExportError(f"fxx does not support the option {name}; export without it")

    with exclusive(), compiler_flags():
        program, state_dict, constants, dropped = _C.capture(
            mod, args, dict(kwargs), *_positional_names(mod)
        )
    if dropped:
        shown = ", ".join(map(repr, dropped[:5])) + (" and more" if len(dropped) > 5 else "")
        warnings.warn(
            f"the model changed {shown} in forward, and the exported program will not: each of "
            "its calls behaves like the model's next one. To carry a tensor from call to call, "
            "give it a first value with register_buffer.",
            DroppedEffectWarning,
            stacklevel=2,
        )
    return ExportedProgram(program, state_dict, constants, (args, dict(kwargs)), mod.training)


def _positional_names(mod: nn.Module) -> tuple[list[str], str]:
    """The positional parameters of `forward`, and the name of its `*args`."""
    try:
        parameters = list(inspect.signature(mod.forward).parameters.values())
    except ValueError:  # TorchScript and builtins have no signature.
        parameters = []
    named = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return named, next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), "args")


_lock = threading.RLock()
_running = False


@contextlib.contextmanager
def exclusive() -> Iterator[None]:
    """Exports take turns, since each patches torch and puts fake tensors into its model."""
    global _running
    with _lock:
        if _running:
            raise ExportError("export was called by a model that is itself being exported")
        _running = True
        try:
            yield
        finally:
            _running = False


@contextlib.contextmanager
def compiler_flags() -> Iterator[None]:
    """Make `is_compiling()` and `is_exporting()` true, so that libraries avoid reading data."""
    compiler: Any = torch.compiler
    if hasattr(compiler, "_session_flags"):
        with compiler._session_flags(compiler._IS_COMPILING, compiler._IS_EXPORTING):
            yield
        return
    # Older versions of torch keep them for the whole process.
    saved = compiler._is_compiling_flag, compiler._is_exporting_flag
    compiler._is_compiling_flag = compiler._is_exporting_flag = True
    try:
        yield
    finally:
        compiler._is_compiling_flag, compiler._is_exporting_flag = saved
