"""What the program reads and changes on the model's Python objects. A graph cannot repeat such a
change, so it is refused if the results depend on it, and warned of otherwise."""

from __future__ import annotations

import copy
import itertools
import sys
import types
import warnings
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from fxx import _C
from fxx._assumptions import ModeAssumption, assume
from fxx._attributes import attribute_at
from fxx._authors import is_users_file
from fxx._C import Proxy, session
from fxx._tracing.errors import refusal, users_line
from fxx._tracing.values import leaves_of
from fxx.export import DroppedEffectWarning
from fxx.graph import Graph
from fxx.node import Node

if TYPE_CHECKING:
    from fxx._symbolic_trace import Tracer


class ModelState:
    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._modes: list[ModeAssumption] = []
        self._dropped: list[str] = []
        self._replaced: list[str] = []

    def note_mode(self, module: nn.Module) -> None:
        path = session.path_of(self._tracer, module)
        steps = itertools.accumulate(path.split("."), "{}.{}".format) if path else ()
        modes = [(way, attribute_at(self._tracer.root, way).training) for way in ("", *steps)]
        traced, other = ("training", "eval") if module.training else ("eval", "train")
        message = (
            f"{repr(path) if path else 'this module'} was traced in {traced} mode, and the graph "
            f"depends on that:\n  {users_line()}\nCall {other}() on the model and trace it again."
        )
        self._modes.append(ModeAssumption(tuple(reversed(modes)), message))

    def before_store(self, module: nn.Module, name: str, value: Any) -> None:
        old = getattr(module, name, None)
        if value is old or (type(value) is type(old) and _is_number(old) and value == old):
            return
        path = session.path_of(self._tracer, module) or ""
        subject = repr(f"{path}.{name}".lstrip("."))
        if path and self._tracer.is_leaf_module(module, path):
            raise refusal("leaf", subject)
        is_read = session.reads(self._tracer, module, name) > 0
        if _is_number(old) and _is_number(value) and not isinstance(old, bool):
            return  # The session follows counters.
        if (
            name in module._buffers
            or name in module._parameters
            or name == "training"
            or (is_read and (old is not None or isinstance(value, Proxy)))
        ):
            raise refusal("state", subject)

    def finish(self) -> dict[str, Any]:
        """Returns the attributes that the tracer has given the model for the graph's sake."""
        graph = self._tracer.graph
        for assumption in self._modes:
            assume(graph._root.next, assumption)
        changes = session.changes(self._tracer)
        nodes = (
            graph.find_nodes(op="get_attr") + graph.find_nodes(op="call_module") if changes else []
        )
        targets = {node.target for node in nodes}
        added = {}
        for path, before, after in changes:
            if before is None and path in targets:
                added[path] = after
            elif isinstance(before, Tensor) and path in targets and _is_needed(graph, path):
                self._replaced.append(repr(path))
            elif isinstance(after, Proxy) or (
                _is_number(before) and _is_number(after) and before != after
            ):
                self._dropped.append(repr(path))
        return added

    def refuse_replaced_tensors(self) -> None:
        """For those that the session has not refused already, with their line."""
        if self._replaced:
            raise refusal("state", self._replaced[0])

    def warn_of_dropped_effects(self) -> None:
        if self._dropped:
            shown = ", ".join(self._dropped[:5])
            message = f"the model changed {shown} in forward, and the traced module will not"
            warnings.warn(message, DroppedEffectWarning, stacklevel=2)


def _is_needed(graph: Graph, path: str) -> bool:
    graph = copy.copy(graph)
    graph.eliminate_dead_code()
    return bool(graph.find_nodes(op="get_attr", target=path))


def _is_number(value: Any) -> bool:
    return type(value) in (int, float, bool)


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
