"""Inference modules on the native runtime."""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import io
import pickle
import sys
import textwrap
import warnings
from collections.abc import Mapping
from itertools import takewhile
from types import MappingProxyType
from typing import Any, Self

from torch import nn

from fxx import _C, export
from fxx._dynamo import hidden_from_dynamo
from fxx._names import signature_of
from fxx.export import ExportedProgram, _files
from fxx.export._recording import exclusive
from fxx.export._support import CONSTANT_TYPES

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


class LoweredModule(nn.Module):
    """What `lower` returns. It is called like the model, and threads may share it."""

    _defaults: Mapping[str, Any] = MappingProxyType({})
    """Of the model's arguments that the example left out. Those that can follow it come first."""
    _positions = (sys.maxsize, 0)
    """How many positional arguments the example had, and how many defaults can follow them."""

    def __init__(self, program: ExportedProgram) -> None:
        super().__init__()
        _watch_assignments()
        self.training = False
        program = program._as_edited()
        with exclusive():
            self._lowered = _C.Lowered(program._program, program._tensors())

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) > self._positions[0]:
            args, kwargs = self._without_defaults(args, kwargs)
        return self._lowered.call(args, kwargs)

    def _without_defaults(self, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        defaults, (given, optional) = self._defaults, self._positions
        if len(args) - given <= optional and all(map(_is_same, args[given:], defaults.values())):
            args = args[:given]
        kept = {
            k: v for k, v in kwargs.items() if k not in defaults or not _is_same(v, defaults[k])
        }
        return args, kept

    def _stand_for(self, model: nn.Module, count: int, keywords: Mapping[str, Any]) -> None:
        """Answers as `model` does what pipelines ask. The example had `count` and `keywords`."""
        weight = next(model.parameters(), None)
        for name in ("config", "dtype", "device"):
            if (value := getattr(model, name, getattr(weight, name, None))) is not None:
                vars(self)[name] = value
        try:
            parameters = [*signature_of(model.forward).parameters.values()]
        except ValueError:  # It is written in C++.
            return
        left_out = [
            p
            for i, p in enumerate(parameters)
            if (i >= count or p.kind is p.KEYWORD_ONLY)
            and p.name not in keywords
            and (p.default is None or isinstance(p.default, CONSTANT_TYPES))
        ]
        follow = zip(parameters[count:], left_out, strict=False)
        optional = takewhile(lambda two: two[0] is two[1] and two[0].kind in _POSITIONAL, follow)
        self._defaults = {p.name: p.default for p in left_out}
        self._positions = count, len([*optional])

    def program(self) -> ExportedProgram:
        """The frozen graph, on a copy of its tensors."""
        program, state = self._lowered.frozen()
        return _files.with_state(program, [tensor.clone() for tensor in state], None)

    def _shared_program(self) -> ExportedProgram:
        return _files.with_state(*self._lowered.frozen(), None)

    def plan(self) -> str:
        """The steps for the sizes of the latest call, one to a line."""
        return self._lowered.describe()

    def train(self, mode: bool = True) -> Self:
        if mode:
            raise RuntimeError("a lowered module is for inference. Train the model, then lower it")
        return self

    def __repr__(self) -> str:
        return f"LoweredModule({self.plan().partition(chr(10))[0]})"

    def __str__(self) -> str:
        return f"LoweredModule(\n{textwrap.indent(self.plan(), '  ')}\n)"

    def __copy__(self) -> LoweredModule:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> LoweredModule:
        twin = memo[id(self)] = LoweredModule(self._shared_program())
        vars(twin).update(copy.deepcopy(self._attributes(), memo))
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        program, archive = self._shared_program(), io.BytesIO()
        export.save(program, archive)
        # An archive only names the classes of containers, and a pickle can hold them.
        arguments = archive.getvalue(), program._program.signatures()[None]
        attributes = self._attributes()
        try:
            pickle.dumps(attributes.get("config"))
        except (pickle.PicklingError, AttributeError, TypeError):  # The module runs without it.
            del attributes["config"]
        return _unpickle, arguments, attributes

    def _attributes(self) -> dict[str, Any]:
        """Its hooks, and whatever else has been put on it."""
        state: dict[str, Any] = nn.Module.__getstate__(self)  # type: ignore[no-untyped-call]
        del state["_lowered"]
        return state


def _is_same(value: Any, default: Any) -> bool:
    return type(value) is type(default) and bool(value == default)


@functools.cache
def _watch_assignments() -> None:
    """`model.forward = lowered` would add a child of that name, which nothing ever calls."""

    def assign(model: nn.Module, name: str, child: nn.Module | None) -> None:
        if name == "forward" and isinstance(child, LoweredModule):
            object.__setattr__(model, name, child)
            # A hook cannot call the registration off, so that goes into a dict that is dropped.
            vars(model)["_modules"] = model._modules.copy()

    nn.modules.module.register_module_module_registration_hook(assign)


def _unpickle(archive: bytes, signature: Any) -> LoweredModule:
    """Pickles name this function, so it keeps its name and its arguments."""
    package = _C.Package.parse(archive)
    program = package.program({None: signature})
    return LoweredModule(_files.with_state(program, package.state(), None))


@hidden_from_dynamo
def lower(
    module: nn.Module | ExportedProgram,
    args: tuple[Any, ...] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
) -> LoweredModule:
    """An inference module with a frozen copy of the weights, which runs on fused native kernels.

    A module is exported first, with these arguments. An exported program, fxx's or PyTorch's,
    needs none. The results never require a gradient, and are the caller's own.
    """
    theirs = sys.modules.get("torch.export")
    if theirs is not None and isinstance(module, theirs.ExportedProgram):
        module = _files.program_from_torch(module)
    if isinstance(module, ExportedProgram):
        if dynamic_shapes is not None:
            raise TypeError("a program's dynamic shapes are set when it is exported, not in lower")
        program = module
    elif not isinstance(module, nn.Module):
        raise TypeError(
            f"lower needs an nn.Module or an exported program, but got a {type(module).__name__}"
        )
    elif args is None and kwargs is None:
        raise TypeError("lower needs example inputs for a module, as in lower(model, (x,))")
    else:
        _warn_of_training(module)
        args = () if args is None else args
        program = export.export(module, args, kwargs, dynamic_shapes=dynamic_shapes)

    lowered = LoweredModule(program)
    if isinstance(module, nn.Module):
        lowered._stand_for(module, len(args or ()), kwargs or {})
    if args is not None or kwargs is not None:
        lowered._lowered.prepare(tuple(args or ()), dict(kwargs or {}))
    elif program.example_inputs is not None:
        with contextlib.suppress(export.InputError):  # They only spare the first call its planning.
            lowered._lowered.prepare(*program.example_inputs)
    return lowered


def _warn_of_training(model: nn.Module) -> None:
    for path, module in model.named_modules():
        if module.training and isinstance(
            module, (nn.modules.dropout._DropoutNd, nn.modules.batchnorm._BatchNorm)
        ):
            warnings.warn(
                f"{path or 'the model'!r} is in training mode, and the lowered module will keep "
                "that behaviour. Call eval() on the model first, unless that is what you want.",
                stacklevel=3,
            )
            return
