"""What a trace took for granted. It stands in `node.meta`, so the nodes stay those of torch.fx, and
becomes nodes only in the copy of the graph that a module runs."""

from __future__ import annotations

import copy
import functools
import operator
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from fxx.node import Node, has_side_effect

if TYPE_CHECKING:
    from fxx.graph import Graph

Step = tuple[Any, ...]
"""A function, and its arguments after the first."""


class Assumption(NamedTuple):
    """Applying `steps` in turn to the node's value gives something true."""

    steps: tuple[Step, ...]
    message: str
    reads_node: bool = True
    """If not, the first step is a whole call."""
    unless: tuple[tuple[str, Any], ...] = ()
    """It need not hold if each of these inputs has its value."""


class ModeAssumption(NamedTuple):
    """A module is in the mode in which it was traced."""

    modes: tuple[tuple[str, bool], ...]
    """The path and `training` of the module, and of each ancestor up to the root."""
    message: str


def assume(node: Node, assumption: Assumption | ModeAssumption) -> None:
    node.meta["assumptions"] = (*node.meta.get("assumptions", ()), assumption)


def traced_mode(graph: Graph) -> bool | None:
    """The `training` that the graph needs its module to have, if it matters."""
    for node in graph._nodes_with("assumptions"):
        for assumption in node.meta["assumptions"]:
            if isinstance(assumption, ModeAssumption):
                return assumption.modes[-1][1]
    return None


def as_assigned(result: Any, target: Any) -> Any:
    """What `target += ...` gives, from what `target + ...` gave: it keeps the dtype."""
    if isinstance(target, Tensor) and result.dtype is not target.dtype:
        return result.to(target.dtype)
    return result


def _as_assigned_tensor(result: Tensor, target: Tensor) -> Tensor:
    return result.to(target.dtype)


# For TorchScript, which needs one type for each argument.
vars(as_assigned)["__prepare_scriptable__"] = lambda: _as_assigned_tensor


@has_side_effect
def call_if(condition: bool, callee: Any, /, *args: Any, **kwargs: Any) -> Any:
    """For a call that is made in only one grad mode. A string names a method of `args[0]`."""
    if not condition:
        return None
    if isinstance(callee, str):
        callee, args = getattr(args[0], callee), args[1:]
    return callee(*args, **kwargs)


def choose(condition: bool, if_true: Any, if_false: Any) -> Any:
    return if_true if condition else if_false


def check_node(steps: tuple[Step, ...], message: str, *value: Any) -> None:
    if not _apply(steps, value):
        raise AssertionError(message)


def _apply(steps: tuple[Step, ...], value: tuple[Any, ...]) -> Any:
    for function, *rest in steps:
        value = (function(*value, *rest),)
    return value[0]


def check(assumption: Any, value: Any, root: nn.Module, inputs: Mapping[str, Any]) -> None:
    """What the nodes from `with_checks` do, for one who runs a graph without them."""
    if isinstance(assumption, ModeAssumption):
        path, training = next(m for m in assumption.modes if _has_submodule(root, m[0]))
        holds = root.get_submodule(path).training == training
    else:
        result = _apply(assumption.steps, (value,) if assumption.reads_node else ())
        defaults = [_test_for(v)(inputs.get(name, ...), v) for name, v in assumption.unless]
        holds = bool(result) or (bool(defaults) and all(each is True for each in defaults))
    if not holds:
        raise AssertionError(assumption.message)


def _test_for(value: Any) -> Callable[[Any, Any], Any]:
    return operator.is_ if isinstance(value, bool | None) else operator.eq


def with_checks(graph: Graph, root: nn.Module) -> Graph:
    """A copy of `graph` with nodes that enforce its assumptions. Those are marked `check`."""
    checked = copy.copy(graph)
    checked_modes: set[tuple[str, bool]] = set()
    for node in checked._nodes_with("assumptions"):
        after = node
        while after.next.op == "placeholder":
            after = after.next
        with checked.inserting_before(node if node.op == "output" else after.next):
            for assumption in node.meta["assumptions"]:
                if isinstance(assumption, Assumption):
                    subject = (node,) if assumption.reads_node else ()
                    steps = (*assumption.steps, *_excuse(checked, assumption.unless))
                    _add_check(checked, subject, steps, assumption.message)
                else:
                    _add_mode_check(checked, root, assumption, checked_modes)
    for node in checked._nodes_with("augmented"):
        if node.target is node.meta["augmented"]:
            cast = checked.create_node("call_function", as_assigned)
            cast.meta["check"] = True
            node.append(cast)
            node.replace_all_uses_with(cast)
            cast.args = (node, node.args[0])
    return checked


def without_checks(checked: Graph) -> Graph:
    graph = copy.copy(checked)
    for node in reversed(graph._nodes_with("check")):
        if node.target is as_assigned:
            node.replace_all_uses_with(node.args[0])
        graph.erase_node(node)
    return graph


def _add_mode_check(
    graph: Graph, root: nn.Module, assumption: ModeAssumption, done: set[tuple[str, bool]]
) -> None:
    # A traced module has only the submodules that lead to something it uses.
    path, training = mode = next(m for m in assumption.modes if _has_submodule(root, m[0]))
    if mode not in done:
        done.add(mode)
        flag = graph.create_node("get_attr", f"{path}.training".lstrip("."), name="training")
        flag.meta["check"] = True
        _add_check(graph, (flag,), () if training else ((operator.not_,),), assumption.message)


def _has_submodule(root: nn.Module | None, path: str) -> bool:
    for name in path.split(".") if path else ():
        root = root._modules.get(name) if root is not None else None
    return root is not None


def _excuse(graph: Graph, values: tuple[tuple[str, Any], ...]) -> tuple[Step, ...]:
    """The step that lets a check pass if the inputs have these values."""
    inputs = {node.target: node for node in graph.find_nodes(op="placeholder")} if values else {}
    if not values or not all(name in inputs for name, _ in values):
        return ()
    tests = (_call(graph, _test_for(value), inputs[name], value) for name, value in values)
    return (
        (operator.or_, functools.reduce(functools.partial(_call, graph, operator.and_), tests)),
    )


def _add_check(
    graph: Graph, value: tuple[Node, ...], steps: tuple[Step, ...], message: str
) -> None:
    for function, *rest in (*steps, (torch._assert, message)):
        value = (_call(graph, function, *value, *rest),)


def _call(graph: Graph, function: Callable[..., Any], *args: Any) -> Node:
    node = graph.create_node("call_function", function, args, name="check")
    node.meta["check"] = True
    return node
