"""Constant folding on first use, as torch.fx has it. See `fxx.passes.fold_constants`."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import nn

from fxx._attributes import hooks_of, place
from fxx._symbolic_trace import symbolic_trace
from fxx.graph_module import GraphModule
from fxx.passes.constant_folding import Skip, constant_results, detach, extract

__all__ = ["FoldedGraphModule", "split_const_subgraphs"]


class FoldedGraphModule(GraphModule):
    const_subgraph_module: GraphModule | None
    """Computes the constants. None if there are none."""
    has_folding_been_run = False
    _folded_names: list[str]

    def run_folding(self) -> None:
        """Compute the constants from the parameters as they are now. The first call does this."""
        with torch.no_grad():
            values = self.const_subgraph_module() if self.const_subgraph_module else ()
        for name, value in zip(self._folded_names, values, strict=True):
            delattr(self, name)
            place(self, name, value)
        self.has_folding_been_run = True

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self.has_folding_been_run:
            self.run_folding()
        return super().__call__(*args, **kwargs)


def split_const_subgraphs(
    module: nn.Module, skip_folding_node_fn: Skip = None, device_for_folded_attrs: str = "cpu"
) -> FoldedGraphModule:
    """A new module that computes only once what does not depend on its inputs.

    The constants stay on the device of what they are computed from.
    """
    gm = module if isinstance(module, GraphModule) else symbolic_trace(module)
    graph = copy.copy(gm.graph)
    graph._root_hooks = hooks_of(gm)
    folded = FoldedGraphModule(gm, graph)
    original = dict(zip(graph.nodes, gm.graph.nodes, strict=True))
    skip = skip_folding_node_fn and (lambda node: skip_folding_node_fn(original[node]))
    results = constant_results(folded, skip)
    folded.const_subgraph_module = extract(folded, results) if results else None
    folded._folded_names = detach(folded, results)
    for name in folded._folded_names:
        folded.register_buffer(name, None)
    folded.recompile()
    return folded
