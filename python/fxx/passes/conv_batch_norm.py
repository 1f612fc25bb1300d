"""Folds batch normalization into the convolution before it."""

from __future__ import annotations

import copy
import operator
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from fxx import _C
from fxx._assumptions import Assumption, ModeAssumption, assume
from fxx._attributes import attribute_at, free_name, hooks_of, place_at
from fxx.graph_module import GraphModule
from fxx.node import Node
from fxx.passes.constant_folding import fold_constants
from fxx.proxy import GraphAppendingTracer, Proxy

__all__ = ["fold_batch_norm"]

_LAYERS = {nn.Conv1d: nn.BatchNorm1d, nn.Conv2d: nn.BatchNorm2d, nn.Conv3d: nn.BatchNorm3d}


def fold_batch_norm(gm: GraphModule) -> bool:
    """Fold each batch norm in eval mode whose convolution has no other reader. Says if any was.

    It edits `gm`, but none of the layers and tensors that `gm` may share with a model.
    """
    changed = _fold_layers(gm) | _fold_operators(gm)
    if changed:
        gm.recompile()
    return changed


def _folded(weight: Any, bias: Any, rank: int, norm: Sequence[Any], eps: float) -> tuple[Any, Any]:
    """Nodes for the new weight and bias, since a program's weights may be inputs of its graph."""
    gain, shift, mean, variance = norm
    aten = torch.ops.aten
    scale = aten.rsqrt.default(aten.add.Tensor(variance, eps))
    if gain is not None:
        scale = aten.mul.Tensor(scale, gain)
    centred = aten.neg.default(mean) if bias is None else aten.sub.Tensor(bias, mean)
    bias = aten.mul.Tensor(centred, scale)
    if shift is not None:
        bias = aten.add.Tensor(bias, shift)
    scaled = aten.mul.Tensor(weight, aten.reshape.default(scale, [-1] + [1] * (rank - 1)))
    return aten.type_as.default(scaled, weight), aten.type_as.default(bias, weight)


def assume_batched(node: Node, rank: int) -> None:
    """A norm scales dimension 1, which has a layer's channels only at the rank of its weight."""
    message = (
        "batch normalization was folded into a layer of this module, so that layer's input must "
        f"have {rank} dimensions. Add a batch dimension, or use the original model"
    )
    assume(node, Assumption(((getattr, "ndim"), (operator.eq, rank)), message))


def _rank(node: Node) -> int | None:
    """If the graph has been exported, or its shapes have been propagated."""
    shape = getattr(node.meta.get("val", node.meta.get("tensor_meta")), "shape", None)
    return None if shape is None else len(shape)


def _only_input(node: Node) -> Node | None:
    source = node.args[0] if node.args else None
    return source if isinstance(source, Node) and len(source.users) == 1 else None


def _fold_layers(gm: GraphModule) -> bool:
    graph, changed = gm.graph, False
    calls = graph.find_nodes(op="call_module")
    readers = Counter(n.target for n in calls)
    readers.update(n.target.rpartition(".")[0] for n in graph.find_nodes(op="get_attr"))
    for node in calls:
        source = _only_input(node)
        if source is None or source.op != "call_module":
            continue
        conv, norm = attribute_at(gm, source.target), attribute_at(gm, node.target)
        if _LAYERS.get(type(conv)) is not type(norm) or norm.training or norm.running_mean is None:
            continue
        if hooks_of(conv) or hooks_of(norm) or len(norm.running_mean) != len(conv.weight):
            continue
        if _rank(source) not in (None, conv.weight.dim()):
            continue
        if isinstance(norm, nn.BatchNorm1d):  # The others reject an input without a batch.
            assume_batched(source, conv.weight.dim())
        # Its parent is the model's own if the graph also uses that as a whole.
        parent = attribute_at(gm, source.target.rpartition(".")[0])
        if readers[source.target] > 1 or (parent is not gm and type(parent) is not nn.Module):
            source.target = free_name(gm, "folded_conv")
        place_at(gm, source.target, _fold_layer(conv, norm))
        node.replace_all_uses_with(source)
        graph.erase_node(node)
        changed = True
    if changed:
        gm.delete_all_unused_submodules()
        if not gm.training:
            message = "batch normalization was folded into this module, so it cannot be trained"
            assume(graph._root.next, ModeAssumption((("", False),), message))
    return changed


@torch.no_grad()
def _fold_layer(conv: Any, norm: Any) -> nn.Module:
    statistics = norm.weight, norm.bias, norm.running_mean, norm.running_var
    scale, bias = _C.fold_norm(conv.bias, statistics, norm.eps)
    weight = conv.weight * scale.reshape(-1, *[1] * (conv.weight.dim() - 1))
    values = weight.type_as(conv.weight), bias.type_as(conv.weight)
    folded: nn.Module = copy.deepcopy(conv, {id(conv.weight): None})
    folded.weight, folded.bias = (nn.Parameter(v, conv.weight.requires_grad) for v in values)
    return folded


def _fold_operators(gm: GraphModule) -> bool:
    graph, aten = gm.graph, torch.ops.aten
    ranks = {aten.conv1d.default: 3, aten.conv2d.default: 4, aten.conv3d.default: 5}
    old, tracer = set(graph.nodes), GraphAppendingTracer(graph)
    for node in graph.find_nodes(op="call_function", target=aten.batch_norm.default):
        conv = _only_input(node)
        _, *statistics, training, _, eps, _ = node.args
        if conv is None or conv.target not in ranks or training or statistics[2] is None:
            continue
        if _rank(conv) not in (None, ranks[conv.target]):
            continue
        x, weight, bias, *options = (*conv.args, None)[: max(len(conv.args), 3)]
        if any(value and value.op not in ("placeholder", "get_attr") for value in statistics):
            continue
        for value in filter(None, statistics):
            if value.op == "get_attr" and value > conv:
                conv.prepend(value)
        with graph.inserting_before(conv):
            weight, bias, *norm = (
                value and Proxy(value, tracer) for value in (weight, bias, *statistics)
            )
            weight, bias = _folded(weight, bias, ranks[conv.target], norm, eps)
        conv.args = (x, weight.node, bias.node, *options)
        if "val" not in conv.meta:
            assume_batched(conv, ranks[conv.target])
        node.replace_all_uses_with(conv)
        graph.erase_node(node)
    changed = any(node._erased for node in old)
    if changed:
        fold_constants(gm, lambda node: node in old and node.op != "get_attr")
    return changed
