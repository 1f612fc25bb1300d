"""A tensor subclass among the arguments or results is a container of the tensors inside it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from fxx.export._errors import ExportError, InputError
from fxx.export._record import Record

Size = int | list[tuple[int, int]]
"""A number, or the parts and the dimensions that have it."""


def qualified(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def _subclasses(base: type = Tensor) -> Iterator[type]:
    children: list[type] = type.__subclasses__(base)
    for cls in reversed(children):  # The latest of one name comes first.
        yield cls
        yield from _subclasses(cls)


def _strides(tensor: Tensor) -> tuple[Any, ...]:
    """Export would take a call of the method for the model's, and record a check."""
    return tuple(torch.ops.aten.sym_stride.default(tensor))


def _is_known_equal(a: Any, b: Any) -> bool:
    same = a == b
    return same if isinstance(same, bool) else same.node.known() is True


def _find_size(size: Any, dim: int, parts: list[Tensor]) -> Size | None:
    """A plain number may be in another dimension by chance."""
    is_plain = isinstance(size, int)
    places = [
        (i, d)
        for i, part in enumerate(parts)
        for d, other in enumerate(part.shape)
        if (d == dim or not is_plain) and _is_known_equal(size, other)
    ]
    return places or (size if is_plain else None)


def _find_strides(wrapper: Tensor, parts: list[Tensor]) -> int | list[int] | None:
    shape, strides = wrapper.shape, _strides(wrapper)

    def agrees(others: Sequence[Any]) -> bool:
        triples = zip(shape, strides, others, strict=True)
        return all(_is_known_equal(size, 1) or _is_known_equal(a, b) for size, a, b in triples)

    for i, part in enumerate(parts):
        is_alike = part.dim() == len(shape) and all(map(_is_known_equal, part.shape, shape))
        if is_alike and agrees(_strides(part)):
            return i
    order = list(range(len(shape)))
    if all(isinstance(stride, int) for stride in strides):
        order.sort(key=lambda dim: -strides[dim])
    # PyTorch's strides take an empty dimension for one of size 1.
    spellings = shape, [torch.sym_max(size, 1) for size in shape]
    return order if any(agrees(_dense_strides(each, order)) for each in spellings) else None


def _dense_strides(sizes: Sequence[Any], order: list[int]) -> list[Any]:
    strides, step = [1] * len(sizes), 1
    for dim in reversed(order):
        strides[dim], step = step, step * sizes[dim]
    return strides


class _WithoutGradient(torch.autograd.Function):
    """A subclass decides what its gradient is, and the graph has only what it did going forward."""

    @staticmethod
    def forward(ctx: Any, build: Callable[[list[Tensor]], Tensor], *parts: Tensor) -> Tensor:
        return build([part.detach() for part in parts])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> NoReturn:
        raise RuntimeError(
            "no gradient flows back through a tensor subclass that an exported program returned. "
            "Return an ordinary tensor, or train with fxx.compile"
        )


class SubclassSpec(NamedTuple):
    """All of a subclass but its parts. Its sizes and strides follow from theirs."""

    names: list[str]
    type_name: str
    metadata: Any
    sizes: list[Size]
    strides: int | list[int]
    """The part that has them, or else the order in which the dimensions are dense."""

    @classmethod
    def of(cls, wrapper: Any, path: str) -> SubclassSpec:
        names, metadata = wrapper.__tensor_flatten__()
        parts = [getattr(wrapper, name) for name in names]
        if not all(isinstance(part, Tensor) for part in parts):
            raise ExportError(f"'{path}' has parts that are no tensors. Pass the tensors inside it")
        sizes: list[Any] = [_find_size(size, d, parts) for d, size in enumerate(wrapper.shape)]
        layout = _find_strides(wrapper, parts)
        if layout is None or any(size is None for size in sizes):
            raise ExportError(
                f"the sizes or strides of '{path}', a {type(wrapper).__name__}, are not those of "
                "a tensor inside it. Pass or return the tensors inside it instead"
            )
        return cls(list(names), qualified(type(wrapper)), metadata, sizes, layout)

    def require_consistent(self, count: int) -> None:
        """For one from a file, which has `count` parts."""
        places = [place for size in self.sizes if not isinstance(size, int) for place in size]
        parts = [part for part, _ in places] + [self.strides] * isinstance(self.strides, int)
        is_order = isinstance(self.strides, int) or sorted(self.strides) == [
            *range(len(self.sizes))
        ]
        if len(self.names) != count or not is_order or any(p not in range(count) for p in parts):
            raise ValueError(self)

    def _layout(self, parts: list[Tensor]) -> tuple[list[Any], Sequence[Any]]:
        sizes = [n if isinstance(n, int) else parts[n[0][0]].shape[n[0][1]] for n in self.sizes]
        if isinstance(self.strides, int):
            return sizes, _strides(parts[self.strides])
        return sizes, _dense_strides(sizes, self.strides)

    def parts_of(self, wrapper: Tensor) -> list[Tensor]:
        return [getattr(wrapper, name) for name in self.names]

    def check(self, wrapper: Any, path: str) -> None:
        def misfit(given: object, exported: object) -> InputError:
            return InputError(f"'{path}' {given}, but the program was exported with {exported}")

        if qualified(type(wrapper)) != self.type_name:
            raise misfit(f"is a {type(wrapper).__name__}", f"a {self.type_name}")
        if wrapper.requires_grad:
            raise InputError(
                f"'{path}' requires a gradient, but an exported program takes only the tensors "
                "inside a subclass. Detach it"
            )
        names, metadata = wrapper.__tensor_flatten__()
        if (list(names), metadata) != (self.names, self.metadata):
            raise misfit(f"holds {names} and {metadata!r}", f"{self.names} and {self.metadata!r}")
        try:
            sizes, strides = self._layout(self.parts_of(wrapper))
        except IndexError:
            raise misfit("has parts of one rank", "another") from None
        if list(wrapper.shape) != sizes:
            raise misfit(f"has shape {list(wrapper.shape)}", f"shape {sizes} for such parts")
        triples = zip(sizes, _strides(wrapper), strides, strict=True)
        if any(a != b and size > 1 and 0 not in sizes for size, a, b in triples):
            raise misfit(f"has strides {_strides(wrapper)}", f"strides {tuple(strides)}")

    def build(self, parts: list[Tensor], is_recorded: bool) -> Any:
        """A record of the parts, if this process has not defined the class."""
        found = (cls for cls in _subclasses() if qualified(cls) == self.type_name)
        cls: Any = next(found, None)
        if not hasattr(cls, "__tensor_unflatten__"):
            return Record.of(self.names, parts)
        build = functools.partial(self._build, cls)
        if is_recorded or not any(part.requires_grad for part in parts):
            return build(parts)
        return _WithoutGradient.apply(build, *parts)

    def _build(self, cls: Any, parts: list[Tensor]) -> Any:
        sizes, strides = self._layout(parts)
        by_name = dict(zip(self.names, parts, strict=True))
        return cls.__tensor_unflatten__(by_name, self.metadata, torch.Size(sizes), tuple(strides))

    def annotate_parts(self, annotation: Any, path: str) -> Any:
        """A dimension varies in each part that has it. Parts may also be annotated by name."""
        dims = dict(enumerate(annotation)) if isinstance(annotation, (list, tuple)) else annotation
        rank = len(self.sizes)
        if not isinstance(dims, Mapping) or any(isinstance(key, str) for key in dims):
            return annotation
        parts: list[dict[int, Any]] = [{} for _ in self.names]
        for index, dim in dims.items():
            places = self.sizes[index] if index in range(-rank, rank) else 0
            if not isinstance(places, int):
                for part, d in places:
                    parts[part][d] = dim
            elif dim is not None and dim != places and getattr(dim, "kind", "DYNAMIC") == "DYNAMIC":
                raise InputError(
                    f"dynamic_shapes does not fit '{path}': no tensor inside it has its "
                    f"dimension {index!r}"
                )
        return parts
