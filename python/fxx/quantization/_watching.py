"""Runs a module as its user would, and shows the values of chosen nodes."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from fxx.graph_module import GraphModule
from fxx.node import Node
from fxx.quantization._inference import independent, with_graph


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
