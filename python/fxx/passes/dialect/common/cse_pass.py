"""Common subexpression elimination."""

from __future__ import annotations

import copy
from collections.abc import Collection
from typing import Any

from fxx import _C
from fxx.graph_module import GraphModule
from fxx.node import Node
from fxx.passes.infra.pass_base import PassBase, PassResult

__all__ = ["CSEPass", "eliminate_common_subexpressions", "get_CSE_banned_ops"]


def eliminate_common_subexpressions(gm: GraphModule, banned_ops: Collection[Any] = ()) -> bool:
    """Let the first of equal calls serve for all, in place. Says whether anything changed.

    Calls that write, draw random numbers or are not PyTorch's own stay, as do `banned_ops`.
    """

    def is_banned(node: Node) -> bool:
        return (
            node.target in banned_ops or getattr(node.target, "overloadpacket", None) in banned_ops
        )

    changed = _C.eliminate_common_subexpressions(gm.graph, is_banned if banned_ops else None)
    if changed:
        gm.recompile()
    return changed


def get_CSE_banned_ops() -> set[Any]:
    """Empty, as random and in-place operators are never merged."""
    return set()


class CSEPass(PassBase):
    """Gives a new module, and leaves its argument as it was."""

    def __init__(self, banned_ops: Collection[Any] | None = None) -> None:
        self.banned_ops = banned_ops or set()

    def call(self, graph_module: GraphModule) -> PassResult:
        result = copy.copy(graph_module)
        result.graph = copy.copy(graph_module.graph)
        return PassResult(result, eliminate_common_subexpressions(result, self.banned_ops))
