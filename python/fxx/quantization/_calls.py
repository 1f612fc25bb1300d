"""Reads a call in the same way whether it is of a layer, a function, a method or an operator."""

from __future__ import annotations

import functools
import inspect
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from fxx._attributes import attribute_at, hooks_of
from fxx.node import Node

# The attributes of these layers are named like the arguments of their operators.
_LAYERS: dict[type[nn.Module], str] = {
    nn.Conv1d: "conv1d",
    nn.Conv2d: "conv2d",
    nn.Conv3d: "conv3d",
    nn.ConvTranspose1d: "conv_transpose1d",
    nn.ConvTranspose2d: "conv_transpose2d",
    nn.ConvTranspose3d: "conv_transpose3d",
    nn.Linear: "linear",
    nn.BatchNorm1d: "batch_norm",
    nn.BatchNorm2d: "batch_norm",
    nn.BatchNorm3d: "batch_norm",
    nn.SyncBatchNorm: "batch_norm",
    nn.ReLU: "relu",
    nn.Hardtanh: "hardtanh",
    nn.MaxPool1d: "max_pool1d",
    nn.MaxPool2d: "max_pool2d",
    nn.MaxPool3d: "max_pool3d",
    nn.Identity: "identity",
    nn.Dropout: "dropout",
    nn.Dropout1d: "dropout",
    nn.Dropout2d: "dropout",
    nn.Dropout3d: "dropout",
}
_SYNONYMS = {"iadd": "add", "clip": "clamp"}


@dataclass(frozen=True)
class Call:
    node: Node
    name: str
    """That of the ATen operator, without the underscore of one in place. Empty if unknown."""
    parameters: tuple[str, ...] = ()
    """The first is always `input`."""
    layer: nn.Module | None = None
    is_plain: bool = True
    """Whether it does nothing else, as a layer with hooks might."""

    def get(self, name: str, default: Any = None) -> Any:
        """An argument, or an attribute of the layer."""
        args, kwargs = self.node.args, self.node.kwargs
        if name in self.parameters[: len(args)]:
            return args[self.parameters.index(name)]
        return kwargs[name] if name in kwargs else getattr(self.layer, name, default)

    def set(self, name: str, value: Any) -> None:
        if name in self.parameters[: len(self.node.args)]:
            self.node.update_arg(self.parameters.index(name), value)
        else:
            self.node.update_kwarg(name, value)

    def is_of(self, *names: str) -> bool:
        return self.name in names and self.is_plain

    def numbers(self, name: str, count: int, default: Any) -> list[int] | None:
        """An argument with a number for each dimension. None if the graph computes it."""
        value = self.get(name)
        value = default if value is None or value in ((), []) else value
        values = list(value) if isinstance(value, (tuple, list)) else [value]
        if not all(isinstance(number, int) for number in values):
            return None
        return values * count if len(values) == 1 else values


def read(node: Node, root: nn.Module) -> Call:
    if node.op == "call_module":
        return _read_layer(node, attribute_at(root, node.target))
    name, parameters = _describe(node.target) if node.op.startswith("call") else ("", ())
    if name == "add" and len(node.args) > 2:  # An old signature has `alpha` in the middle.
        name = ""
    return Call(node, name, parameters, is_plain=node.kwargs.get("out") is None)


def _read_layer(node: Node, layer: nn.Module) -> Call:
    base = next((base for base in type(layer).__mro__ if base in _LAYERS), None)
    if base is None:
        return Call(node, "", ("input",), layer, is_plain=not hooks_of(layer))
    is_overridden = any(
        name in vars(layer) or getattr(type(layer), name, None) is not getattr(base, name, None)
        for name in ("forward", "_conv_forward")
    )
    return Call(node, _LAYERS[base], ("input",), layer, not (is_overridden or hooks_of(layer)))


def _describe(target: Any) -> tuple[str, tuple[str, ...]]:
    if isinstance(target, torch._ops.OpOverload):
        name = target._opname if target.namespace == "aten" else ""
        parameters = [argument.name for argument in target._schema.arguments]
    else:
        name = target if isinstance(target, str) else _library_name(target)
        parameters = _python_parameters(target) or _schema_parameters(_bare(name))
    return _bare(name), ("input", *parameters[1:])


def _library_name(function: Any) -> str:
    """A user's function may do anything, whatever its name."""
    package = (getattr(function, "__module__", None) or "").partition(".")[0]
    is_known = package in ("torch", "torchvision", "_operator")
    return getattr(function, "__name__", "") if is_known else ""


def _bare(name: str) -> str:
    name = name.strip("_") if name.startswith("__") else name.removesuffix("_")
    return _SYNONYMS.get(name, name)


def _python_parameters(function: Any) -> list[str]:
    if not inspect.isfunction(function):
        return []
    return list(function.__code__.co_varnames[: function.__code__.co_argcount])


@functools.cache
def _schema_parameters(name: str) -> list[str]:
    schemas = {s.overload_name: s for s in torch._C._jit_get_schemas_for_operator(f"aten::{name}")}
    schema = next((schemas[key] for key in ("Tensor", "input", "") if key in schemas), None)
    return [argument.name for argument in schema.arguments] if schema else []
