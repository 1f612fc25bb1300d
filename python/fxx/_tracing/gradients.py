"""Lets a module that was traced in one grad mode run in the other.

Code often asks about gradients to pick a faster way for inference. A second trace, in the other
mode, shows what it does there. The calls that both make stay as they are, and any other runs only
in its own mode.
"""

from __future__ import annotations

import difflib
import operator
from typing import TYPE_CHECKING, Any

import torch

from fxx._assumptions import Assumption, as_assigned, assume, call_if, check_node, choose
from fxx._attributes import attribute_at, free_name, is_constant_path
from fxx._tracing.values import leaves_of
from fxx.node import Node, map_arg

if TYPE_CHECKING:
    from fxx._symbolic_trace import Tracer


def add_other_mode(first: Tracer, second: Tracer) -> None:
    """`first` has traced the program in the present grad mode, and `second` in the other."""
    twins = _align(first, second)
    if twins.get(second.graph.output_node()) is first.graph.output_node():
        _Merger(first, second, twins).run()


def _align(first: Tracer, second: Tracer) -> dict[Node, Node]:
    """For nodes of the second graph, one of the first that differs at most in its input nodes."""
    ours, theirs = list(first.graph.nodes), list(second.graph.nodes)
    keys = [_key(node, first) for node in ours], [_key(node, second) for node in theirs]
    if keys[0] == keys[1]:
        return dict(zip(theirs, ours, strict=True))
    blocks = difflib.SequenceMatcher(None, *keys, autojunk=False).get_matching_blocks()
    return {theirs[b + i]: ours[a + i] for a, b, size in blocks for i in range(size)}


def _key(node: Node, tracer: Tracer) -> tuple[Any, ...]:
    if node.op == "get_attr" and is_constant_path(node.target):
        constant = attribute_at(tracer.root, node.target)
        return constant.dtype, constant.shape, repr(constant.tolist())
    arguments = repr(map_arg((node.args, node.kwargs), lambda _: ...))
    return node.op, node.target, arguments, "augmented" in node.meta


def _assumptions(node: Node) -> list[Any]:
    """Without those about the grad mode, which each trace has answered for itself."""
    every = node.meta.get("assumptions", ())
    return [a for a in every if a[0][0] != (torch.is_grad_enabled,)]


def _only_checked(nodes: list[Node]) -> set[Node]:
    """Those among `nodes` that nothing but their checks depends on."""
    found: set[Node] = set()
    for node in reversed(nodes):
        if node.target is torch._assert or (found >= set(node.users) and not node.is_impure()):
            found.add(node)
    return found


class _Merger:
    """Walks both graphs in step, and edits the first."""

    def __init__(self, first: Tracer, second: Tracer, twins: dict[Node, Node]) -> None:
        self._first, self._second, self._graph = first, second, first.graph
        self._twins, self._copies = twins, dict(twins)
        self._modes: dict[bool, Node] = {}
        self._optional: set[Node] = set()
        """Their value is None in one of the modes."""

    def run(self) -> None:
        shared = set(self._twins.values())
        own = [node for node in self._graph.nodes if node not in shared]
        has_effect = {node for node in own if node.is_impure()}
        other = [node for node in self._second.graph.nodes if node not in self._twins]
        cheap = _only_checked(other)
        for node in own:
            self._restrict(node, True, is_harmless=node not in has_effect)
        waiting: list[Node] = []
        for node in self._second.graph.nodes:
            if node not in self._twins:
                waiting.append(node)
                continue
            for earlier in waiting:
                with self._graph.inserting_before(self._twins[node]):
                    copy = self._copies[earlier] = self._copy(earlier)
                self._restrict(copy, False, is_harmless=earlier in cheap)
            waiting.clear()
            self._join(self._twins[node], node)

    def _mode(self, is_first: bool) -> Node:
        """Whether the call began in the mode of the first trace, or of the second."""
        if not self._modes:
            start = next(node for node in self._graph.nodes if node.op != "placeholder")
            with self._graph.inserting_before(start):
                enabled = self._graph.call_function(torch.is_grad_enabled)
                disabled = self._graph.call_function(operator.not_, (enabled,))
            self._modes = {torch.is_grad_enabled(): enabled, not torch.is_grad_enabled(): disabled}
        return self._modes[is_first]

    def _copy(self, node: Node) -> Node:
        copy = self._graph.node_copy(node, self._copies.__getitem__)
        if node.op == "get_attr" and is_constant_path(node.target):
            constant = attribute_at(self._second.root, node.target)
            copy.target = free_name(self._first.root, "_tensor_constant")
            setattr(self._first.root, copy.target, constant)
            self._first.tensor_attrs[constant] = copy.target
        return copy

    def _restrict(self, node: Node, is_first: bool, is_harmless: bool) -> None:
        """Makes a node of one trace do nothing that shows in the mode of the other."""
        assumptions = _assumptions(node)
        node.meta.pop("assumptions", None)
        self._check(node, assumptions, is_first)
        lacks_input = not self._optional.isdisjoint(node.all_input_nodes)
        with self._graph.inserting_before(node):
            if node.target is torch._assert and not lacks_input:
                holds = self._graph.call_function(bool, node.args[:1])
                excused = self._graph.call_function(operator.or_, (holds, self._mode(not is_first)))
                node.update_arg(0, excused)
            elif node.op != "get_attr" and (lacks_input or not is_harmless):
                self._make_optional(node, is_first)

    def _make_optional(self, node: Node, is_first: bool) -> None:
        callee = self._graph.get_attr(node.target) if node.op == "call_module" else node.target
        if node.meta.pop("augmented", None) is callee:
            plain = self._graph.call_function(call_if, (self._mode(is_first), callee, *node.args))
            callee, node.args = as_assigned, (plain, node.args[0])
        node.op, node.target = "call_function", call_if
        node.args = (self._mode(is_first), callee, *node.args)
        self._optional.add(node)

    def _check(self, node: Node, assumptions: list[Any], is_first: bool) -> None:
        for assumption in assumptions:
            if not isinstance(assumption, Assumption) or node.op == "placeholder":
                assume(node, assumption)
                continue
            with self._graph.inserting_after(node):
                arguments = (self._mode(is_first), check_node, assumption.steps, assumption.message)
                self._graph.call_function(call_if, (*arguments, *[node][: assumption.reads_node]))

    def _join(self, node: Node, twin: Node) -> None:
        """For a call that both traces make, perhaps on other values."""
        ours, theirs = _assumptions(node), _assumptions(twin)
        node.meta.pop("assumptions", None)
        common = {a.message for a in ours} & {a.message for a in theirs}
        for assumption in ours:
            if assumption.message in common:
                assume(node, assumption)
        for each, is_first in ((ours, True), (theirs, False)):
            self._check(node, [a for a in each if a.message not in common], is_first)
        others = iter([self._copies[value] for value in leaves_of((twin.args, twin.kwargs), Node)])

        def either(value: Node) -> Node:
            other = next(others)
            if other is value:
                return value
            return self._graph.call_function(choose, (self._mode(True), value, other))

        with self._graph.inserting_before(node):
            node.args, node.kwargs = map_arg((node.args, node.kwargs), either)
