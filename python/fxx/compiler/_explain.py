"""What a compiled function captured, and why not more."""

from __future__ import annotations

import textwrap
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from fxx.compiler._compile import CompiledFunction, CompiledModule, compile
from fxx.graph_module import GraphModule

_GUARDS_SHOWN = 40


@dataclass
class Explanation:
    """The state of a compiled function's cache after a call."""

    result: Any = field(repr=False)
    """What the call returned."""
    graphs: list[GraphModule]
    guards: list[list[str]]
    """For each captured call, what must hold for it to be reused."""
    reasons: list[str]
    """Why calls run eagerly: each has the cause, the line and a remedy."""
    recompiles: list[str]
    """For each capture after the first, the guard that failed."""
    cached_calls: int
    """How many calls have run from the cache."""

    @property
    def graph_count(self) -> int:
        return len(self.graphs)

    @property
    def op_count(self) -> int:
        return sum(node.op == "call_function" for gm in self.graphs for node in gm.graph.nodes)

    def __str__(self) -> str:
        lines = [
            f"Graphs: {self.graph_count}, with {self.op_count} operators. "
            f"Calls from the cache: {self.cached_calls}."
        ]

        def section(title: str, body: str) -> None:
            lines.extend(("", title, textwrap.indent(body.strip(), "  ")))

        for reason in self.reasons:
            section("Runs eagerly:", reason)
        for guard in self.recompiles:
            section("Captured again, because this guard failed:", guard)
        for number, gm in enumerate(self.graphs, start=1):
            section(f"Graph {number}:", gm.code)
        for number, guards in enumerate(self.guards, start=1):
            hidden = len(guards) - _GUARDS_SHOWN
            rest = [f"... and {hidden} more in .guards"] if hidden > 0 else []
            section(f"Guards of capture {number}:", "\n".join(guards[:_GUARDS_SHOWN] + rest))
        return "\n".join(lines)


def explain(fn: Callable[..., Any]) -> Callable[..., Explanation]:
    """A function that calls `fn` compiled, and reports on all its calls so far.

    If `fn` is compiled already, the report covers its earlier calls too.
    """
    target: Any = fn if isinstance(fn, (CompiledFunction, CompiledModule)) else compile(fn)
    compiled: Any = target._fxx_call if isinstance(target, CompiledModule) else target
    if not isinstance(compiled, CompiledFunction):
        raise RuntimeError("nothing is captured on this version of Python, so nothing is explained")

    def call(*args: Any, **kwargs: Any) -> Explanation:
        result = compiled(*args, **kwargs)
        entries, other_reasons, recompiles = compiled._report()
        return Explanation(
            result,
            graphs=[
                GraphModule(nn.Module(), graph) for graph, _, _ in entries if graph is not None
            ],
            guards=[guards for _, guards, reason in entries if reason is None],
            reasons=list(
                dict.fromkeys([r for _, _, r in entries if r is not None] + other_reasons)
            ),
            recompiles=recompiles,
            cached_calls=compiled._hits(),
        )

    return call
