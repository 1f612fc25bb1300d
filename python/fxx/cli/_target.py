"""The model and the output file that the command line names."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import inspect
import os
import sys
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import IO, Any

import torch
from torch import nn
from torch.utils._pytree import tree_unflatten

import fxx
from fxx._atomic import replacing
from fxx._viewer.flops import example_size
from fxx.cli._outcome import CommandError, Exit, describe
from fxx.export import ArchiveError, ExportedProgram, ExportError
from fxx.export.exported_program import Examples

_FORMS = "A target is model.pt2, file.py:name or package.module:name"
_RETURNS = (
    "It must return (model, args), (model, args, kwargs), (model, args, kwargs, dynamic_shapes) "
    "or an exported program"
)


@dataclass
class Target:
    name: str
    file: str | None
    """What it was read from, which no command may overwrite."""
    subject: nn.Module | ExportedProgram
    examples: Examples | None = None
    dynamic_shapes: Any = None
    draft: bool = False

    def export(self, model: nn.Module) -> ExportedProgram:
        capture = fxx.export.draft_export if self.draft else fxx.export.export
        try:
            return capture(model, *self.inputs, dynamic_shapes=self.dynamic_shapes)
        except ExportError as error:
            if not error._is_branch_on_data:
                raise
            raise ExportError(f"{error}\nHere, --draft selects draft_export.") from error

    @cached_property
    def program(self) -> ExportedProgram:
        subject = self.subject
        return self.export(subject) if isinstance(subject, nn.Module) else subject

    @cached_property
    def inputs(self) -> Examples:
        return self.examples or self.program.example_inputs or _made_up_inputs(self.program)

    def require_weights(self) -> None:
        """The meta device would run, and give times that mean nothing."""
        if any(parameter.is_meta for parameter in self.subject.parameters()):
            raise CommandError(f"{self.name} is on the meta device, so it cannot be timed")


def load(name: str, draft: bool) -> Target:
    where, colon, attribute = name.rpartition(":")
    if os.path.exists(name) or not colon or name.endswith(".pt2"):
        return Target(name, name, _read_archive(name))
    arguments, sys.argv = sys.argv, [where]  # A script may parse them as it is imported.
    try:
        module = _import_file(where) if _is_path(where) else _import_module(where)
        returned = _call(module, where, attribute)
    except (CommandError, BrokenPipeError):
        raise
    except (Exception, SystemExit) as error:
        raise CommandError(f"{name} raised {describe(error)}", Exit.FAILURE) from error
    finally:
        sys.argv = arguments
    return Target(name, getattr(module, "__file__", None), *_unpack(name, returned), draft)


def _require_file(path: str) -> None:
    if os.path.isdir(path):
        raise CommandError(f"{path!r} is a folder. {_FORMS}")
    if not os.path.exists(path):
        raise CommandError(f"there is no file {path!r}. {_FORMS}")


def _read_archive(path: str) -> ExportedProgram:
    _require_file(path)
    if path.endswith(".py"):
        raise CommandError(f"name the function that returns the model, as in {path}:build")
    try:
        return fxx.export.load(path)
    except ArchiveError as error:
        raise CommandError(str(error)) from error
    except OSError as error:
        raise CommandError(f"cannot read {path!r}: {error.strerror}") from error


def _is_path(where: str) -> bool:
    is_dotted = all(part.isidentifier() for part in where.split("."))
    return not is_dotted or where.endswith(".py") or os.path.isfile(where)


def _import_file(where: str) -> ModuleType:
    """Its siblings can be imported, by their own names or as parts of its package."""
    _require_file(where)
    path = Path(where).resolve()
    root = next(folder for folder in path.parents if not (folder / "__init__.py").exists())
    name = ".".join(path.relative_to(root).with_suffix("").parts)
    while name in sys.modules:
        name += "_"
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise CommandError(f"{where!r} is not a Python file. {_FORMS}")
    sys.path[:0] = dict.fromkeys(map(str, (root, path.parent)))
    sys.path.append(os.getcwd())
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _import_module(name: str) -> ModuleType:
    sys.path.insert(0, os.getcwd())  # As `python -m fxx` has it.
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise CommandError(f"there is no module {name!r}. {_FORMS}") from error


def _call(module: ModuleType, where: str, name: str) -> Any:
    found: Any = module
    for part in name.split("."):
        if not hasattr(found, part):
            functions = inspect.getmembers(module, inspect.isfunction)
            own = [n for n, f in functions if f.__module__ == module.__name__ and n[0] != "_"]
            hint = f". Its functions are {', '.join(own)}" if own else ""
            raise CommandError(f"{where} has no {name!r}{hint}")
        found = getattr(found, part)
    if isinstance(found, (nn.Module, ExportedProgram)) or not callable(found):
        return found
    try:
        inspect.signature(found).bind()
    except TypeError as error:
        raise CommandError(f"{where}:{name} must take no arguments ({error}). {_RETURNS}") from None
    return found()


class _Function(nn.Module):
    """Export takes only modules."""

    def __init__(self, function: Any) -> None:
        super().__init__()
        self.forward = function


def _unpack(name: str, returned: Any) -> tuple[nn.Module | ExportedProgram, Examples | None, Any]:
    model, *rest = returned if isinstance(returned, (tuple, list)) and returned else [returned]
    theirs = sys.modules.get("torch.export")
    if theirs is not None and isinstance(model, theirs.ExportedProgram):
        model = fxx.from_torch(model)
    if isinstance(model, ExportedProgram) and not rest:
        return model, None, None
    if isinstance(model, nn.Module) and not rest:
        raise CommandError(f"{name} gave a model without example inputs. {_RETURNS}")
    if inspect.isfunction(model):
        model = _Function(model)

    args, kwargs, dynamic_shapes = [*rest, None, None, None][:3]
    if isinstance(args, Mapping) and kwargs is None:
        args, kwargs = (), args
    is_model = isinstance(model, (nn.Module, ExportedProgram))
    if not (is_model and 1 <= len(rest) <= 3 and isinstance(kwargs, Mapping | None)):
        kinds = ", ".join(type(part).__name__ for part in (model, *rest))
        raise CommandError(f"{name} gave ({kinds}). {_RETURNS}")
    if isinstance(model, nn.Module) and any(map(_is_training, model.modules())):
        warnings.warn("the model is in training mode. For inference, call eval()", stacklevel=1)
    args = () if args is None else tuple(args) if isinstance(args, (tuple, list)) else (args,)
    return model, (args, dict(kwargs or {})), dynamic_shapes


def _is_training(module: nn.Module) -> bool:
    cares = isinstance(module, (nn.modules.dropout._DropoutNd, nn.modules.batchnorm._BatchNorm))
    return cares and module.training


def _made_up_inputs(program: ExportedProgram) -> Examples:
    """Random floats, and otherwise zeros, which index anything."""

    def make(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return example_size(value) if isinstance(value, torch.SymInt) else value
        sizes = [2 if size is None else size for size in map(example_size, value.shape)]
        tensor = torch.zeros(sizes, dtype=value.dtype, device=value.device)
        return tensor.uniform_() if tensor.is_floating_point() else tensor

    warnings.warn("the program has no example inputs, so it runs on made-up ones", stacklevel=1)
    nodes = program.graph.find_nodes(op="placeholder")
    specs = program.graph_signature.input_specs
    leaves = [make(n.meta.get("val")) for n, s in zip(nodes, specs, strict=True) if not s.target]
    args, kwargs = tree_unflatten(leaves, program.call_spec.in_spec)
    return args, kwargs


def check_output(path: str) -> None:
    """Comes before the work, which may take long."""
    folder = os.path.dirname(path)
    if os.path.isdir(path) or not os.path.basename(path):
        raise CommandError(f"{path!r} is a folder. Give -o the name of a file")
    if folder and not os.path.isdir(folder):
        raise CommandError(f"cannot write {path!r}: there is no folder {folder!r}")


@contextlib.contextmanager
def writing(path: str, target: Target) -> Iterator[IO[bytes]]:
    """The path is replaced only once the new file is whole."""
    if target.file and os.path.exists(path) and os.path.samefile(path, target.file):
        raise CommandError(f"{path!r} is the target itself. Give -o another name")
    try:
        with replacing(path) as file:
            yield file
    except OSError as error:
        raise CommandError(f"cannot write {path!r}: {error.strerror}") from error
