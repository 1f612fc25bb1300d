"""How to say which sizes of the inputs may vary."""

from __future__ import annotations

import copy
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from fxx import _C
from fxx.export._errors import InputError
from fxx.export._support import parameters_of, positional_names

if TYPE_CHECKING:
    from fxx.export._trees import Tree
    from fxx.export.exported_program import ExportedProgram

__all__ = [
    "AdditionalInputs",
    "Dim",
    "ShapesCollection",
    "ValueRange",
    "dims",
    "refine_dynamic_shapes_from_suggested_fixes",
]

Call = tuple[tuple[Any, ...], Mapping[str, Any]]


class ValueRange(NamedTuple):
    """Inclusive bounds. One that is missing is infinite."""

    lower: int | float
    upper: int | float

    def __repr__(self) -> str:
        return f"VR[{self.lower}, {self.upper}]"


def _check_bounds(low: int | None, high: int | None) -> None:
    if any(b is not None and (type(b) is not int or not 0 <= b < 2**63) for b in (low, high)):
        raise ValueError(f"min and max must be sizes, but got min={low!r} and max={high!r}")
    if high is not None and (low or 0) > high:
        raise ValueError(f"min={low} is larger than max={high}")


@dataclass(frozen=True)
class _Hint:
    """`Dim.AUTO`, `Dim.DYNAMIC` or `Dim.STATIC`. Calling it adds bounds."""

    kind: str
    min: int | None = None
    max: int | None = None

    def __call__(self, min: int | None = None, max: int | None = None) -> _Hint:
        _check_bounds(min, max)
        return replace(self, min=min, max=max)

    def __repr__(self) -> str:
        return f"Dim.{self.kind}"


class Dim:
    """A size that may vary between `min` and `max`. Sizes with the same `Dim` must be equal.

    `2 * dim + 1` is a size that follows from it. `Dim.DYNAMIC` is one without a name, `Dim.AUTO`
    one that the model may fix, and `Dim.STATIC` one that is fixed.
    """

    AUTO: ClassVar[_Hint] = _Hint("AUTO")
    DYNAMIC: ClassVar[_Hint] = _Hint("DYNAMIC")
    STATIC: ClassVar[_Hint] = _Hint("STATIC")

    def __init__(self, name: str, *, min: int | None = None, max: int | None = None) -> None:
        if not isinstance(name, str) or not name.isidentifier():
            raise ValueError(f"the name of a Dim must be an identifier, but got {name!r}")
        _check_bounds(min, max)
        self._name, self._min, self._max, self._scale, self._offset = name, min, max, 1, 0

    @property
    def __name__(self) -> str:
        scaled = self._name if self._scale == 1 else f"{self._scale}*{self._name}"
        sign = "+" if self._offset > 0 else "-"
        return f"{scaled} {sign} {abs(self._offset)}" if self._offset else scaled

    @property
    def min(self) -> int:
        return (self._min or 0) * self._scale + self._offset

    @property
    def max(self) -> int | float:
        return math.inf if self._max is None else self._max * self._scale + self._offset

    def _derive(self, scale: object, offset: object) -> Dim:
        if type(scale) is not int or type(offset) is not int or scale <= 0:
            raise NotImplementedError(
                f"a size that follows from {self.__name__} must be a * {self.__name__} + b, with "
                "integers a and b and a positive a. Use Dim.AUTO for any other"
            )
        derived = copy.copy(self)
        derived._scale, derived._offset = self._scale * scale, self._offset * scale + offset
        return derived

    def __add__(self, other: int) -> Dim:
        return self._derive(1, other)

    def __sub__(self, other: int) -> Dim:
        return self._derive(1, -other if type(other) is int else other)

    def __rsub__(self, other: int) -> Dim:
        return self._derive(-1, other)

    def __mul__(self, other: int) -> Dim:
        return self._derive(other, 0)

    __radd__ = __add__
    __rmul__ = __mul__

    def __repr__(self) -> str:
        if self.__name__ != self._name:
            return self.__name__
        bounds = {"min": self._min, "max": self._max}
        given = "".join(f", {key}={value}" for key, value in bounds.items() if value is not None)
        return f"Dim({self._name!r}{given})"


def dims(*names: str, min: int | None = None, max: int | None = None) -> tuple[Dim, ...]:
    """A `Dim` for each name, all with the same bounds."""
    return tuple(Dim(name, min=min, max=max) for name in names)


def refine_dynamic_shapes_from_suggested_fixes(msg: str, dynamic_shapes: Any) -> Any:
    """A copy of `dynamic_shapes` with the fixes that end the message of an `ExportError`."""
    fixes: dict[str, Dim | int] = {}
    for name, fix in re.findall(r"^ *(\w+) = (.+)$", msg.partition("Suggested fixes:")[2], re.M):
        bounds = {key: int(value) for key, value in re.findall(r"(min|max)=(\d+)", fix)}
        if not fix.isdigit() and not fix.startswith("Dim("):
            raise ValueError(f"the fix {name} = {fix} is neither a size nor a Dim")
        fixes[name] = int(fix) if fix.isdigit() else Dim(name, **bounds)
    if not fixes:
        raise ValueError("this message suggests no fixes. Only a Dim with a name can get one")

    def refine(dim: Dim) -> Dim | int:
        return fixes[dim._name] * dim._scale + dim._offset if dim._name in fixes else dim

    return tree_map_only(Dim, refine, dynamic_shapes)


def _annotate(module: nn.Module, call: Call, annotations: Iterator[Any]) -> dict[str, Any]:
    """`dynamic_shapes` for a call, given an annotation for each of its leaves."""

    def build(tree: Tree) -> Any:
        if tree is None:
            return next(annotations)
        children = [build(child) for child in tree[2]]
        return dict(zip(tree[1], children, strict=True)) if tree[0] is dict else children

    values = (*call[0], *call[1].values())
    names = _argument_names(module, call)
    return {name: build(_C.flatten(value)[1]) for name, value in zip(names, values, strict=True)}


def _leaves(call: Call) -> list[Any]:
    return _C.flatten((call[0], list(call[1].values())))[0]


class ShapesCollection:
    """`shapes[tensor] = {0: dim}` annotates a tensor wherever it is among the inputs."""

    def __init__(self) -> None:
        self._shapes: dict[int, tuple[Tensor, Any]] = {}

    def __setitem__(self, tensor: Tensor, shape: Any) -> None:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"only a tensor has a shape, but got a {type(tensor).__name__}")
        if self._shapes.setdefault(id(tensor), (tensor, shape))[1] != shape:
            raise ValueError(f"this tensor has the shape {self[tensor]} already")

    def __getitem__(self, tensor: Tensor) -> Any:
        return self._shapes.setdefault(id(tensor), (tensor, {}))[1]

    def __len__(self) -> int:
        return len(self._shapes)

    def dynamic_shapes(
        self, m: nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any] | None = None
    ) -> dict[str, Any]:
        leaves = _leaves(call := (args, kwargs or {}))
        if self._shapes.keys() - map(id, leaves):
            raise InputError("the ShapesCollection has a tensor that is not among the inputs")
        return _annotate(m, call, (self._shapes.get(id(x), (x, None))[1] for x in leaves))


class AdditionalInputs:
    """More examples. The sizes and integers in which they differ from the first are dynamic."""

    def __init__(self) -> None:
        self._calls: list[Call] = []

    def add(self, args: tuple[Any, ...], kwargs: Mapping[str, Any] | None = None) -> None:
        if not isinstance(args, tuple):
            raise TypeError(f"args must be a tuple such as (x,), but is a {type(args).__name__}")
        self._calls.append((args, kwargs or {}))

    def dynamic_shapes(
        self, m: nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any] | None = None
    ) -> dict[str, Any]:
        def annotation(values: tuple[Any, ...]) -> Any:
            if all(isinstance(value, Tensor) for value in values):
                return [annotation(sizes) for sizes in zip(*(v.shape for v in values), strict=True)]
            varies = all(type(value) is int for value in values) and len(set(values)) > 1
            return Dim.DYNAMIC if varies else None

        call = (args, kwargs or {})
        try:
            others = [(a, {name: k[name] for name in call[1]}) for a, k in self._calls]
            columns = zip(*map(_leaves, [call, *others]), strict=True)
            annotations = [annotation(column) for column in columns]
        except (KeyError, ValueError):
            raise InputError("the AdditionalInputs differ in more than their sizes") from None
        return _annotate(m, call, iter(annotations))

    def verify(self, ep: ExportedProgram) -> None:
        """Raise `InputError` unless the program takes all the examples."""
        for args, kwargs in self._calls:
            ep._program.flatten_arguments(None, args, dict(kwargs))


def _argument_names(module: nn.Module, call: Call) -> list[str]:
    named, rest = positional_names(module)
    count = len(call[0])
    return [*named[:count], *(f"{rest}[{i}]" for i in range(count - len(named))), *call[1]]


def by_argument(dynamic_shapes: Any, module: nn.Module, call: Call) -> list[Any]:
    """An annotation for each argument of the call, the positional ones first."""
    if hasattr(dynamic_shapes, "dynamic_shapes"):
        dynamic_shapes = dynamic_shapes.dynamic_shapes(module, *call)
    if not isinstance(dynamic_shapes, (Mapping, list, tuple, type(None))):
        raise InputError(
            f"dynamic_shapes must be a dict or a tuple with an entry for each argument, as in "
            f"({{0: dim}},), but is {dynamic_shapes!r}"
        )
    if not dynamic_shapes:
        return [None] * (len(call[0]) + len(call[1]))

    # `*args` and `**kwargs` may each have one entry, or one for each of their values.
    names, parameters = _argument_names(module, call), parameters_of(module)
    order = {p.name: i for i, p in enumerate(parameters)}
    count, rest = len(call[0]), positional_names(module)[1]
    starred = [name for name in names[:count] if name.startswith(f"{rest}[")]
    if isinstance(dynamic_shapes, Mapping):
        given = dict(dynamic_shapes)
    else:
        keys = names[:count] + sorted(names[count:], key=lambda n: order.get(n, len(order)))
        first = count - len(starred)
        if starred and _is_group(next(iter(dynamic_shapes[first:]), None), call[0][first:]):
            keys[first:count] = [rest]
        if len(keys) != len(dynamic_shapes):
            raise InputError(
                f"dynamic_shapes has {len(dynamic_shapes)} entries, but the arguments are {keys}"
            )
        given = dict(zip(keys, dynamic_shapes, strict=True))
    if rest not in names and _is_group(given.get(rest), call[0][count - len(starred) :]):
        given |= zip(starred, given.pop(rest), strict=True)
    for p in parameters:
        if p.kind is p.VAR_KEYWORD and p.name not in names and p.name in given:
            given |= given.pop(p.name) or {}
    if unknown := [name for name in given if name not in names and given[name] is not None]:
        raise InputError(f"dynamic_shapes names {unknown}, but the arguments are {names}")
    return [given.get(name) for name in names]


def _is_group(entry: Any, values: tuple[Any, ...]) -> bool:
    """Whether an entry annotates all of `*args`, rather than the first of them."""
    if not isinstance(entry, (list, tuple)) or len(entry) != len(values):
        return False
    parts = [part for part in entry if part is not None]
    is_nested = all(isinstance(part, (Mapping, list, tuple)) for part in parts)
    return bool(parts) and is_nested and isinstance(values[0], Tensor)


Axis = tuple[str, int | None, int | None, int, int, bool]
"""A name or "", the bounds, the scale and the offset, and whether it must stay dynamic."""


def axes_of(annotation: Any, leaf: Any, path: str) -> dict[int, Axis]:
    """The dynamic dimensions of a tensor. An integer has the one dimension 0."""

    def misfit(why: str) -> InputError:
        return InputError(f"dynamic_shapes does not fit '{path}': {why}")

    if isinstance(leaf, Tensor):
        shape, rank = tuple(leaf.shape), leaf.dim()
        if isinstance(annotation, (list, tuple)) and len(annotation) == rank:
            annotation = dict(enumerate(annotation))
        if not isinstance(annotation, Mapping):
            raise misfit(f"give a dict such as {{0: dim}} or {rank} entries, not {annotation!r}")
    elif type(leaf) is int:
        shape, rank, annotation = (leaf,), 1, {0: annotation}
    else:
        raise misfit(f"only tensors and integers can vary, and this is {leaf!r}")

    axes = {}
    for index, dim in annotation.items():
        if type(index) is not int or not -rank <= index < rank:
            raise misfit(f"a tensor of shape {shape} has no dimension {index!r}")
        dim = _own(dim)
        if isinstance(dim, Dim):
            axes[index % rank] = dim._name, dim._min, dim._max, dim._scale, dim._offset, True
        elif isinstance(dim, _Hint) and dim.kind != "STATIC":
            axes[index % rank] = "", dim.min, dim.max, 1, 0, dim.kind == "DYNAMIC"
        elif not (dim is None or isinstance(dim, _Hint) or dim == shape[index]):
            raise misfit(f"dimension {index} is {shape[index]}, and {dim!r} is no Dim or that size")
    return dict(sorted(axes.items()))


def _own(dim: Any) -> Any:
    """One of `torch.export`'s as one of fxx's."""
    if type(dim).__module__ != "torch.export.dynamic_shapes":
        return dim
    if hasattr(dim, "type"):
        return _Hint(dim.type.name, dim.min, dim.max)
    if hasattr(dim, "root"):
        return _own(dim.root) * int(dim.fn(1) - dim.fn(0)) + int(dim.fn(0))
    return Dim(dim.__name__, min=dim.min or None, max=dim.max if type(dim.max) is int else None)
