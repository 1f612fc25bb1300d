"""The entry point of export."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from fxx import _C
from fxx._dynamo import compiled_code_as_written, hidden_from_dynamo
from fxx.export._draft import DraftExportReport, FailureReport, FailureType
from fxx.export._errors import DroppedEffectWarning, ExportError
from fxx.export._recording import exclusive
from fxx.export.dynamic_shapes import AdditionalInputs, by_argument
from fxx.export.exported_program import ExportedProgram


def export(
    mod: nn.Module,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    strict: bool = False,
    preserve_module_call_signature: tuple[str, ...] = (),
    prefer_deferred_runtime_asserts_over_guards: bool = False,
) -> ExportedProgram:
    """Capture `mod(*args, **kwargs)` as a graph.

    The model runs on tensors without data, and is left as it was.

    Args:
        dynamic_shapes: The sizes that may vary, as a tuple or a dict with an entry such as
            `{0: Dim("batch")}` for each argument, a `ShapesCollection`, or `AdditionalInputs`.
        strict: Also refuse calls whose effects fxx does not know, such as `random.random()`, and
            changes to Python state that the program would not repeat.
        preserve_module_call_signature: Submodules that keep their own arguments in `unflatten`.
        prefer_deferred_runtime_asserts_over_guards: Has no effect, since fxx always does.

    Raises:
        ExportError: if the model does something that a graph cannot repeat.
    """
    return _capture(mod, args, kwargs, dynamic_shapes, strict, preserve_module_call_signature)


def draft_export(
    mod: nn.Module,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    strict: bool = False,
    preserve_module_call_signature: tuple[str, ...] = (),
    prefer_deferred_runtime_asserts_over_guards: bool = False,
) -> ExportedProgram:
    """As `export`, but where the model decides on tensor data, it gets the example's.

    The graph keeps that path, and checks on every call that the data would lead there too. The
    program's `_report` lists these places, and all else that `export` would have refused.
    """
    preserved = preserve_module_call_signature
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()  # type: ignore[no-untyped-call]
    with torch.random.fork_rng(devices=devices):
        return _capture(mod, args, kwargs, dynamic_shapes, strict, preserved, draft=True)


@hidden_from_dynamo
def _capture(
    mod: nn.Module,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any] | None,
    dynamic_shapes: Any,
    strict: bool,
    preserved: tuple[str, ...],
    draft: bool = False,
) -> ExportedProgram:
    if not isinstance(mod, nn.Module):
        raise TypeError(
            f"export needs an nn.Module, but got a {type(mod).__name__}; wrap it in one"
        )
    if not isinstance(args, tuple):
        raise TypeError(f"args must be a tuple such as (x,), but is a {type(args).__name__}")
    kwargs = {} if kwargs is None else kwargs
    if not isinstance(kwargs, Mapping) or not all(isinstance(name, str) for name in kwargs):
        raise TypeError("kwargs must be a dict from the names of arguments to their examples")
    kwargs = dict(kwargs)
    shapes = by_argument(dynamic_shapes, mod, (args, kwargs))
    paths = _first_paths(mod, preserved)

    with exclusive(), compiled_code_as_written():
        program, state_dict, constants, dropped, failed = _C.capture(
            mod, args, kwargs, shapes, paths, draft, _C.call_strictly if strict else None
        )
    if dropped:
        shown = ", ".join(map(repr, dropped[:5])) + (" and more" if len(dropped) > 5 else "")
        message = (
            f"the model changed {shown} in forward, and the exported program will not. Its "
            "results do not depend on that. To keep a tensor from call to call, give it a first "
            "value with register_buffer."
        )
        if strict:
            raise ExportError(message)
        warnings.warn(message, DroppedEffectWarning, stacklevel=3)
    exported = ExportedProgram(program, state_dict, constants, (args, kwargs))
    if draft:
        failures = [FailureReport(FailureType[kind], message) for kind, message in failed]
        exported._report = DraftExportReport(failures)
    if isinstance(dynamic_shapes, AdditionalInputs):
        dynamic_shapes.verify(exported)
    return exported


def _first_paths(mod: nn.Module, paths: tuple[str, ...]) -> set[str]:
    """A module that the model holds in two places goes by the first."""
    if isinstance(paths, str):
        raise TypeError(f"preserve_module_call_signature must be a tuple such as ({paths!r},)")
    modules = dict(mod.named_modules(remove_duplicate=False)) if paths else {}
    if unknown := [path for path in paths if path not in modules]:
        raise ValueError(f"preserve_module_call_signature names {unknown}, which the model lacks")
    return {next(p for p, module in modules.items() if module is modules[path]) for path in paths}


def register_dataclass(cls: type, *, serialized_type_name: str | None = None) -> None:
    """Let a dataclass keep its type in a file, which `torch.export` can then read too."""
    torch.utils._pytree.register_dataclass(cls, serialized_type_name=serialized_type_name)
