"""`fuse`, as torch.fx has it. See `fxx.passes.fold_batch_norm`."""

from __future__ import annotations

import copy

from torch import nn

from fxx._symbolic_trace import symbolic_trace
from fxx.graph_module import GraphModule
from fxx.passes.conv_batch_norm import fold_batch_norm

__all__ = ["fuse"]


def fuse(model: nn.Module, inplace: bool = False, no_trace: bool = False) -> GraphModule:
    """A graph module with batch norms folded into convolutions. A graph module is not traced again.

    Args:
        inplace: share the model's other layers, and do not copy them.
    """
    model = model if inplace else copy.deepcopy(model)
    gm = model if isinstance(model, GraphModule) else symbolic_trace(model)
    fold_batch_norm(gm)
    return gm
