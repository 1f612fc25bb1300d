"""How generated code and pickles name functions, types and constants, and their signatures."""

from __future__ import annotations

import enum
import functools
import inspect
import keyword
import math
import re
import sys
import types
import typing
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch._ops import OpOverload, OpOverloadPacket

_OPERATION_MODULES = re.compile(
    r"operator|math|builtins|torch(\.(_C.*|_tensor|functional|random|nn\.functional|nn\.init))?"
)
# These may return an argument, unlike ATen's operators of the same names.
_NO_OPERATIONS = (min, max, sum, any, all)


class Location(NamedTuple):
    module: str
    path: str

    def resolve(self) -> Any:
        return functools.reduce(getattr, self.path.split("."), sys.modules[self.module])

    def leads_to(self, thing: Any) -> bool:
        try:
            found = self.resolve()
        except (AttributeError, KeyError):
            return False
        return found is thing or (_is_bound(found) and found == thing)


def _is_bound(thing: Any) -> bool:
    """Such a method is a new object each time."""
    if isinstance(thing, types.BuiltinMethodType):
        return isinstance(thing.__self__, type)
    return isinstance(thing, types.MethodType)


def locate(thing: Any) -> Location | None:
    """Where an import finds `thing`, if one does."""
    if isinstance(thing, (OpOverload, OpOverloadPacket)):
        return Location("torch", f"ops.{thing}")
    for guess in _guesses(thing):
        if guess.leads_to(thing) and all(map(is_identifier, ".".join(guess).split("."))):
            return guess
    return None


def _guesses(thing: Any) -> Iterator[Location]:
    name = str(getattr(thing, "__name__", None))
    if _is_bound(thing):
        if owner := locate(thing.__self__):
            yield Location(owner.module, f"{owner.path}.{name}")
        return
    module = str(getattr(thing, "__module__", "torch"))
    module = "operator" if module == "_operator" else module
    yield Location(module, name)
    yield Location(module, getattr(thing, "__qualname__", name))
    yield Location("torch", f"Tensor.{name}")
    yield Location("torch", f"_{name}")


def is_identifier(text: str) -> bool:
    return text.isidentifier() and not keyword.iskeyword(text)


def describe_function(function: Any) -> tuple[str, str]:
    """The dotted name of a target, and its bare name if passes may go by that."""
    name = getattr(function, "__name__", type(function).__name__)
    place = locate(function)
    if place is None:
        owner = getattr(function, "__self__", None)
        if isinstance(owner, type):
            return f"{owner.__module__}.{owner.__qualname__}.{name}", ""
        return f"{getattr(function, '__module__', None)}.{name}", ""
    if isinstance(function, OpOverloadPacket):
        if any(schema.is_mutable for schema in function._schemas.values()) and name[-1] != "_":
            name = name if place.path.startswith("ops.aten.") else f"{name}_"
        is_known = place.path.startswith(("ops.aten.", "ops.profiler.")) or name.endswith("_")
    else:
        is_known = bool(_OPERATION_MODULES.fullmatch(place.module))
    return ".".join(place), name if is_known and function not in _NO_OPERATIONS else ""


def tensor_method_name(function: Any) -> str | None:
    """The name of `function` as a method of tensors, if it is one."""
    name = getattr(function, "__name__", "")
    if isinstance(function, types.FunctionType) and function.__module__ != "torch._tensor":
        return name if name.startswith("__") and hasattr(torch.Tensor, name) else None
    is_method = isinstance(
        function, (types.FunctionType, types.MethodDescriptorType, types.WrapperDescriptorType)
    )
    return name if is_method and hasattr(torch.Tensor, name) else None


def type_name(annotation: Any) -> str:
    if not isinstance(annotation, type) or isinstance(annotation, types.GenericAlias):
        return repr(annotation)
    return f"{annotation.__module__}.{annotation.__qualname__}".removeprefix("builtins.")


class Globals:
    """The globals of one generated function, and the imports that define them."""

    def __init__(self, is_local: Callable[[str], bool]) -> None:
        self._is_local = is_local
        self.values: dict[str, Any] = {"torch": torch}
        self.imports: dict[str, None] = {}
        """The statements that the code needs besides `import torch`."""
        self.unnamed: list[Any] = []
        """What the code uses and no import can give."""

    def spell(self, thing: Any) -> str:
        """An expression for a function, a type or a constant."""
        if type(thing) is float:
            word = self._import_as("math", "nan" if math.isnan(thing) else "inf")
            return repr(thing) if math.isfinite(thing) else "-" * (thing < 0) + word
        if type(thing) is complex:
            return f"{self.spell(complex)}({self.spell(thing.real)}, {self.spell(thing.imag)})"
        if type(thing) is range:
            return f"{self.spell(range)}({thing.start}, {thing.stop}, {thing.step})"
        if type(thing) in (int, str, bytes, torch.Size) or thing is ...:
            return repr(thing)
        if isinstance(thing, torch.device):
            return self._import_as("torch", "device") + repr(thing).removeprefix("device")
        if isinstance(thing, enum.Enum) and is_identifier(str(thing.name)):
            return f"{self.spell(type(thing))}.{thing.name}"
        place = locate(thing)
        if place is None:
            self.unnamed.append(thing)
            return self._define(str(getattr(thing, "__name__", "constant")), thing)
        return self._import(place, thing)

    def spell_type(self, annotation: Any) -> str:
        if annotation is None or annotation is types.NoneType:
            return "None"
        if annotation is ...:
            return "..."
        if isinstance(annotation, list):
            return f"[{', '.join(map(self.spell_type, annotation))}]"
        origin, parts = typing.get_origin(annotation), typing.get_args(annotation)
        if origin is None or not parts:
            return self.spell(annotation)
        name = (
            "Union"
            if origin in (typing.Union, types.UnionType)
            else getattr(annotation, "_name", None)
        )
        # TorchScript does not look into the module `typing`.
        base = (
            self._import_as("typing", name) if hasattr(typing, name or "") else self.spell(origin)
        )
        return f"{base}[{', '.join(map(self.spell_type, parts))}]"

    def _import(self, place: Location, thing: Any) -> str:
        module, path = place
        package = module.partition(".")[0]
        if path.startswith("ops.fxx."):
            self.imports["import fxx"] = None
            return f"torch.{path}".removesuffix(".default")  # TorchScript knows no overloads.
        if package == "torch" or (module == "builtins" and not self._is_local(path)):
            return ".".join(place).removeprefix("builtins.")
        # A package may put a function in the place of the submodule that defines it.
        for home in (module, module.rpartition(".")[0]):
            dotted = f"{home}.{path}"
            is_reached = Location(package, dotted.partition(".")[2]).leads_to(thing)
            if is_reached and self._is_free(package, sys.modules[package]):
                self.values[package] = sys.modules[package]
                self.imports[f"import {home}"] = None
                return dotted
        first, dot, rest = path.partition(".")
        return self._import_as(module, first, f"{module}_{first}") + dot + rest

    def _import_as(self, module: str, name: Any, hint: str = "") -> str:
        alias = self._define(hint or name, getattr(sys.modules[module], name))
        self.imports[f"from {module} import {name}" + f" as {alias}" * (alias != name)] = None
        return alias

    def _is_free(self, name: str, value: Any) -> bool:
        return not self._is_local(name) and self.values.get(name, value) is value

    def _define(self, hint: str, value: Any) -> str:
        stem = re.sub(r"\W+|^(?=\d)|^_+|^$", "_", hint, flags=re.ASCII)
        name, count = stem, 0
        while not (self._is_free(name, value) and is_identifier(name)) or name in _TAKEN:
            count += 1
            name = f"{stem}_{count}"
        self.values[name] = value
        return name


_TAKEN = {"self", "forward", *vars(sys.modules["builtins"])}


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    """Python 3.14 evaluates annotations here, which may name what only type checkers import."""
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        return inspect.signature(function, annotation_format=Format.FORWARDREF)
    return inspect.signature(function)
