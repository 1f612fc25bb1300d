"""What the program reads and changes on the model's Python objects. A graph cannot repeat such a
change, so it is refused if the results depend on it, and warned of otherwise."""

from __future__ import annotations

import copy
import itertools
import warnings
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from fxx._assumptions import ModeAssumption, assume
from fxx._attributes import attribute_at
from fxx._C import Proxy, session
from fxx._tracing.errors import refusal, users_line
from fxx.export import DroppedEffectWarning
from fxx.graph import Graph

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
