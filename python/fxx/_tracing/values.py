"""What can be found out about the value that a node will have."""

from __future__ import annotations

import functools
import operator
import types
import typing
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from fxx import _C
from fxx._attributes import attribute_at
from fxx._settings import change_setting
from fxx.export._recording import exclusive
from fxx.graph import Graph
from fxx.node import Node, map_aggregate, map_arg

UNKNOWN: Any = object()


def leaves_of(tree: Any, kind: type) -> list[Any]:
    found: list[Any] = []
    map_aggregate(tree, lambda leaf: found.append(leaf) if isinstance(leaf, kind) else None)
    return found


class Values:
    """Runs a growing graph on fakes of the examples, only as far as the questions need."""

    def __init__(self, graph: Graph, root: nn.Module) -> None:
        self._graph, self._root = graph, root
        self.examples: dict[Node, Any] = {}
        """For the placeholders at first, and then for each node that could be run."""
        self.failure: Exception | None = None
        """Of the first node that could not."""
        self._last_run = graph._root

    def of(self, node: Node, question: Callable[[Any], Any]) -> Any:
        """`question` of the node's value, or UNKNOWN."""
        answer = self._ask_example(node, question) if self.examples else UNKNOWN
        return self._ask_state(node, question) if answer is UNKNOWN else answer

    @functools.cached_property
    def _fake_run(self) -> _C.FakeRun:
        return _C.FakeRun()

    def _ask_example(self, node: Node, question: Callable[[Any], Any]) -> Any:
        with exclusive(), self._fake_run:
            while node not in self.examples and self._last_run.next.op != "root":
                self._last_run = self._last_run.next
                self._try_to_run(self._last_run)
            try:
                return question(self.examples[node])
            except Exception:  # It could not be run, or the answer depends on data.
                return UNKNOWN

    def _try_to_run(self, node: Node) -> None:
        if node.op == "placeholder" or node.target is change_setting:  # The program has set it.
            return
        if all(n in self.examples for n in node.all_input_nodes):
            try:
                self.examples[node] = self._run(node, self.examples)
            except Exception as error:
                self.failure = self.failure or error

    def _ask_state(self, node: Node, question: Callable[[Any], Any]) -> Any:
        """What depends only on the module's tensors can be computed for real."""
        effects = _C.Effects(self._graph, self._root)
        needed, pending = set[Node](), [node]
        while pending:
            if (next_node := pending.pop()).op == "placeholder" or not effects.is_repeatable(
                next_node
            ):
                return UNKNOWN
            needed.add(next_node)
            pending += set(next_node.all_input_nodes) - needed
        values: dict[Node, Any] = {}
        with torch.no_grad():
            for each in sorted(needed):
                values[each] = self._run(each, values)
            return question(values[node])

    def _run(self, node: Node, values: dict[Node, Any]) -> Any:
        if node.op == "get_attr":
            return attribute_at(self._root, node.target)
        args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__, mutable=True)
        if node.op == "call_method":
            return getattr(args[0], node.target)(*args[1:], **kwargs)
        callee = attribute_at(self._root, node.target) if node.op == "call_module" else node.target
        return callee(*args, **kwargs)

    def type_of(self, node: Node) -> type:
        """The example's, or else a guess."""
        known = self.of(node, type) if self.examples or node.op == "get_attr" else UNKNOWN
        return guess_type(node) if known is UNKNOWN else _PLAIN_TYPES.get(known, known)


_PLAIN_TYPES: dict[type, type] = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
_RESULT_TYPES: dict[Any, type] = {
    **dict.fromkeys(("size", "dim", "ndim", "numel", "stride", len), int),
    **{cls: cls for cls in (int, float, bool, str, list, tuple, torch.Size)},
    "shape": torch.Size,
    "dtype": torch.dtype,
    "device": torch.device,
    "type": str,
    **dict.fromkeys(("split", "chunk", "unbind", torch.split, torch.chunk, torch.unbind), tuple),
}


def guess_type(node: Node, depth: int = 8) -> type:
    if node.op == "placeholder":
        return _declared_type(node)
    if node.target == "size" and len(node.args) + len(node.kwargs) == 1:
        return torch.Size
    if node.op == "call_module" or depth == 0 or node.target == "type":
        return torch.Tensor
    if getattr(node.target, "__module__", None) != "_operator":
        return _RESULT_TYPES.get(
            node.args[1] if node.target is getattr else node.target, torch.Tensor
        )
    kinds = [guess_type(a, depth - 1) if isinstance(a, Node) else type(a) for a in node.args]
    if node.target is operator.getitem and kinds[0] in (torch.Size, tuple, list):
        item = int if kinds[0] is torch.Size else torch.Tensor
        return kinds[0] if kinds[1] is slice else item
    if node.target is operator.getitem or torch.Tensor in kinds:
        return torch.Tensor
    return float if node.target is operator.truediv or float in kinds else kinds[0]


def _declared_type(placeholder: Node) -> type:
    if placeholder.target.startswith("*"):
        return dict if placeholder.target.startswith("**") else tuple
    annotation = placeholder.type
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    options = typing.get_args(annotation) if is_union else (annotation,)
    for option in (*options, *map(type, placeholder.args)):
        cls = typing.get_origin(option) or option
        if isinstance(cls, type) and cls not in (types.NoneType, object, Any):
            # Models annotate with the legacy types, such as LongTensor, and take any tensor.
            return torch.Tensor if isinstance(cls, type(torch.LongTensor)) else cls
    return torch.Tensor
