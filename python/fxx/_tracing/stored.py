"""Tells state from a cache, when the program replaces something that it has read."""

from __future__ import annotations

import sys
import types
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fxx import _C
from fxx._attributes import attribute_at
from fxx._authors import is_users_file
from fxx._tracing.errors import users_line
from fxx._tracing.values import leaves_of
from fxx.node import Node

if TYPE_CHECKING:
    from fxx._symbolic_trace import Tracer

_FACTS = {"size", "dim", "numel", "stride", "len", "shape", "ndim", "dtype", "device"}
# These take only sizes, a dtype or a device from their first argument.
_FACTORIES = {
    *(f"new_{fill}" for fill in ("zeros", "ones", "full", "empty")),
    *(f"{fill}_like" for fill in ("zeros", "ones", "full", "empty")),
}
# Making one of these twice is the same as making it once.
_CASTS = {"to", "type", "type_as", "float", "half", "bfloat16", "double", "cpu", "cuda"}


def line_of_change(is_instruction: bool) -> str | None:
    """None for what happens once, in an import, and for Python's and PyTorch's own bookkeeping."""
    frame: types.FrameType | None = sys._getframe(1)
    if is_instruction and not is_users_file(sys._getframe(1).f_code.co_filename):
        return None
    while frame is not None and frame.f_code.co_qualname != "Tracer._run_root":
        if frame.f_code.co_filename == "<frozen importlib._bootstrap>":
            return None
        frame = frame.f_back
    return users_line()


def varies(tracer: Tracer, value: Any, old: Any) -> bool:
    """Whether `value` depends on the data of the inputs, on chance, or on the value it replaces."""
    earlier = leaves_of(old, Tensor)

    def is_part_of_old(tensor: Any) -> bool:
        return isinstance(tensor, Tensor) and any(torch._C._is_alias_of(tensor, e) for e in earlier)  # type: ignore[attr-defined]

    if any(
        is_part_of_old(t) and all(t is not e for e in earlier) for t in leaves_of(value, Tensor)
    ):
        return True
    waiting = [(proxy.node, True) for proxy in leaves_of(value, _C.Proxy)]
    seen = set(waiting)
    while waiting:
        node, is_cast = waiting.pop()
        name = _name(node)
        if node.op == "get_attr":
            if not is_cast and is_part_of_old(attribute_at(tracer.root, node.target)):
                return True
        elif node.op == "placeholder" or _C.operation_effects(name)[1]:
            return True
        elif name not in _FACTS:
            sources = node.all_input_nodes
            sources = sources[:1] if name in _CASTS else sources[name in _FACTORIES :]
            new = {(source, is_cast and name in _CASTS) for source in sources} - seen
            waiting += new
            seen |= new
    return False


def _name(node: Node) -> str:
    if node.target is getattr:
        return str(node.args[1])
    return str(node.target if node.op == "call_method" else getattr(node.target, "__name__", ""))
