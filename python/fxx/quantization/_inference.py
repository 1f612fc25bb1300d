"""Private copies of a model: a simply spelled one in eval mode, and ones that show values."""

from __future__ import annotations

import copy
import operator
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from fxx import _C
from fxx._assumptions import ModeAssumption
from fxx._attributes import has_attribute, hooks_of, place_at
from fxx.graph import Graph
from fxx.graph_module import GraphModule
from fxx.node import Node
from fxx.quantization._calls import Call, read

aten = torch.ops.aten

# Arguments that models derive from `self.training`, and their values in eval mode.
_IN_EVAL_MODE = {"train": False, "training": False, "use_input_stats": False, "dropout_p": 0.0}
_DROPOUTS = (
    *("dropout", "dropout1d", "dropout2d", "dropout3d", "feature_dropout"),
    *("alpha_dropout", "feature_alpha_dropout", "stochastic_depth"),
)


def with_graph(model: GraphModule, graph: Graph) -> GraphModule:
    """A module that is called like `model`, and shares with it what `graph` uses."""
    graph._root_hooks = hooks_of(model)
    module = GraphModule(model, graph, model._class_name())
    program: _C.Program | None = vars(model).get("_fxx_program")
    if program is not None and getattr(model, "_takes_model_arguments", False):
        vars(module).update(_fxx_program=program, _takes_model_arguments=True)
        # To store new state, a program looks up every module that had any.
        for _, path, _ in program.state() if program.updates() else ():
            if not has_attribute(module, owner := path.rpartition(".")[0]):
                place_at(module, owner, nn.Module())
    return module


def independent(module: GraphModule, share_parameters: bool = False) -> GraphModule:
    memo: dict[int, Any] = {id(p): p for p in module.parameters() if share_parameters}
    # Hooks such as `weight_norm` keep results of autograd, which refuse to be copied.
    for layer in module.modules():
        for value in (*vars(layer).values(), *layer._buffers.values()):
            if isinstance(value, Tensor) and not value.is_leaf:
                memo[id(value)] = value.detach().clone()
    return copy.deepcopy(module, memo)


def erase(graph: Graph, root: nn.Module, nodes: list[Node]) -> None:
    """Also erases the pure nodes that served only these."""
    effects = _C.Effects(graph, root)
    doomed, orphans = set(nodes), set()
    for node in reversed(graph.nodes):
        is_idle = node in orphans and not node.users and node.op != "placeholder"
        if node in doomed or (is_idle and effects.is_pure(node)):
            orphans.update(node.all_input_nodes)
            graph.erase_node(node)


def inference_copy(source: GraphModule) -> GraphModule:
    graph = copy.copy(source.graph)
    program: _C.Program | None = vars(source).get("_fxx_program")
    saw_training = _forget_modes(graph) or (program is not None and bool(program.training()))
    model = independent(with_graph(source, graph)).eval()
    effects = _C.Effects(model.graph, model)

    def calls() -> Iterator[Call]:
        return (read(node, model) for node in model.graph.nodes if node.op.startswith("call"))

    if saw_training:
        for call in calls():
            _leave_training(call)
        erase(model.graph, model, [node for call in calls() for node in _bypass_mask(call, model)])
    for call in calls():
        _take_first_result(call)
    for call in calls():
        if _gives_its_input(call, effects) and "assumptions" not in call.node.meta:
            _replace(call.node, call.get("input"))
    if saw_training and (draws := [c.node for c in calls() if _draws_in_any_mode(c)]):
        warnings.warn(
            f"the model was captured in training mode, and its node {draws[0].name!r} still draws "
            "random numbers. If it should not, call eval() and capture the model again.",
            stacklevel=3,
        )
    model.recompile()
    return model


def _forget_modes(graph: Graph) -> bool:
    """Says whether the trace found that some module was training."""
    saw_training = False
    for node in graph._nodes_with("assumptions"):
        assumptions = node.meta.pop("assumptions")
        saw_training |= any(isinstance(a, ModeAssumption) and a.modes[0][1] for a in assumptions)
        if others := tuple(a for a in assumptions if not isinstance(a, ModeAssumption)):
            node.meta["assumptions"] = others
    return saw_training


def _leave_training(call: Call) -> None:
    if call.layer is not None or not call.name:
        return
    if "running_mean" in call.parameters and call.get("running_mean") is None:
        return
    for name, value in _IN_EVAL_MODE.items():
        if name in call.parameters:
            call.set(name, value)


def _bypass_mask(product: Call, model: GraphModule) -> list[Node]:
    """Dropout and stochastic depth may be spelled out, as `x * empty.bernoulli_(p).div_(p)`.

    Returns the nodes that are no longer needed.
    """
    value, mask = product.get("input"), product.get("other")
    if not (product.is_of("mul") and isinstance(value, Node) and isinstance(mask, Node)):
        return []
    # As a statement, `div_` stands beside the product and not before it.
    divisions = [call for n in (mask, *mask.users) if (call := read(n, model)).is_of("div")]
    if not divisions or not isinstance(source := divisions[0].get("input"), Node):
        return []
    draw, nodes = read(source, model), [source, divisions[0].node, product.node]
    # Functionalization keeps the layout of `empty` in these ways.
    if draw.is_of("copy") or draw.is_of("permute"):
        nodes.insert(0, source := draw.get("src" if draw.is_of("copy") else "input"))
        draw = read(source, model)
    chance = source.args[1] if len(source.args) > 1 else draw.get("p", 0.5)
    is_private = all(user in nodes for node in nodes[:-1] for user in node.users)
    if not (draw.is_of("bernoulli") and is_private and divisions[0].get("other") == chance):
        return []
    product.node.replace_all_uses_with(value)
    return nodes


def _replace(node: Node, value: Node) -> None:
    node.replace_all_uses_with(value)
    node.graph.erase_node(node)


def _take_first_result(call: Call) -> None:
    """Decomposed programs call operators with several results, and use only the first."""
    node, get = call.node, call.get
    unchanged: dict[int, Node] = {}
    arguments: tuple[Any, ...]
    if node.target is aten._native_batch_norm_legit_no_training.default or (
        node.target is aten._native_batch_norm_legit_functional.default and not get("training")
    ):
        unchanged = {3: get("running_mean"), 4: get("running_var")}
        target, arguments = aten.batch_norm.default, (*node.args[:5], False, 0.0, get("eps"), False)
    elif node.target is aten.max_pool2d_with_indices.default:
        target, arguments = aten.max_pool2d.default, node.args
    elif node.target is aten.native_dropout.default and get("train") is False:
        target, arguments = aten.dropout.default, node.args
    else:
        return
    picks = {u: u.args[1] if u.target is operator.getitem else -1 for u in node.users}
    if any(user.users and index != 0 and index not in unchanged for user, index in picks.items()):
        return
    node.target, node.args = target, arguments
    for user, index in picks.items():
        _replace(user, unchanged.get(index, node))


def _gives_its_input(call: Call, effects: _C.Effects) -> bool:
    source = call.get("input")
    if not isinstance(source, Node):
        return False
    if source.op == "get_attr" and source.target.endswith("num_batches_tracked"):
        return effects.writes(call.node)
    if call.is_of("clone"):  # What is left of a dropout in a decomposed program.
        is_private = source.op.startswith("call") and not effects.may_alias(source)
        return is_private and len(source.users) == 1 and call.get("memory_format") is None
    return (
        call.is_of("identity")
        or (call.is_of(*_DROPOUTS) and call.get("training", call.get("train")) is False)
        or (call.is_of("copy") and call.get("src") is source)
    )


def _draws_in_any_mode(call: Call) -> bool:
    _, is_random, _ = _C.operation_effects(call.name)
    return is_random and call.layer is None and not _IN_EVAL_MODE.keys() & call.parameters


class Batch(NamedTuple):
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]

    def clone(self) -> Batch:
        """A model may write to its inputs."""
        return Batch(*tree_map_only(Tensor, _cloned, (self.args, dict(self.kwargs))))


def _cloned(tensor: Tensor) -> Tensor:
    return tensor.detach().clone()


class Tap(NamedTuple):
    value: Node
    before: Node
    """The value is shown just before this node runs, since it may be written to at other times."""
    show: Callable[[Any], object]


def watcher(model: GraphModule, taps: list[Tap]) -> Callable[[Batch], None]:
    """It has state of its own, which starts as the model's."""

    def show(index: int, value: Any) -> None:
        taps[index].show(value)

    graph = copy.copy(model.graph)
    copies = dict(zip(model.graph.nodes, graph.nodes, strict=True))
    for index, tap in enumerate(taps):
        with graph.inserting_before(copies[tap.before]):
            graph.call_function(show, (index, copies[tap.value]))
    module = independent(with_graph(model, graph), share_parameters=True)

    def run(batch: Batch) -> None:
        args, kwargs = batch.clone()
        with torch.no_grad():
            module(*args, **kwargs)

    return run
