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
    """For each captured segment, what must hold for it to be reused."""
    reasons: list[str]
    """Why code runs outside the graphs: each has the cause, the line and a remedy."""
    recompiles: list[str]
    """For each capture after the first, the guard that failed."""
    cached_calls: int
    """How many calls have run from the cache, in all their segments."""
    breaks: list[str] = field(default_factory=list)
    """Those of `reasons` after which capture resumes at once."""
    plans: list[str] = field(default_factory=list)
    """For each graph, how it ran last: what was fused, what was left to ATen, and why."""

    @property
    def graph_count(self) -> int:
        return len(self.graphs)

    @property
    def graph_break_count(self) -> int:
        return len(self.breaks)

    @property
    def op_count(self) -> int:
        return sum(node.op == "call_function" for gm in self.graphs for node in gm.graph.nodes)

    def __str__(self) -> str:
        lines = [
            f"Graphs: {self.graph_count}, with {self.op_count} operators. "
            f"Breaks: {self.graph_break_count}. "
            f"Calls from the cache: {self.cached_calls}."
        ]

        def section(title: str, body: str) -> None:
            lines.extend(("", title, textwrap.indent(body.strip(), "  ")))

        for reason in self.reasons:
            section("Break:" if reason in self.breaks else "Runs eagerly:", reason)
        for guard in self.recompiles:
            section("Captured again, because this guard failed:", guard)
        for number, gm in enumerate(self.graphs, start=1):
            section(f"Graph {number}:", gm.code)
        for number, plan in enumerate(self.plans, start=1):
            if plan:
                section(f"Kernels of graph {number}:", plan)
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
        entries, eager_runs, late_breaks, recompiles = compiled._report()
        graphs, guards, refusals, breaks, plans = ([row[i] for row in entries] for i in range(5))
        breaks = list(dict.fromkeys(filter(None, breaks + late_breaks)))
        return Explanation(
            result,
            graphs=[GraphModule(nn.Module(), graph) for graph in graphs if graph is not None],
            guards=[each for each, refusal in zip(guards, refusals, strict=True) if not refusal],
            reasons=list(dict.fromkeys(filter(None, breaks + refusals + eager_runs))),
            breaks=breaks,
            plans=[plan for plan, graph in zip(plans, graphs, strict=True) if graph is not None],
            recompiles=recompiles,
            cached_calls=compiled._hits(),
        )

    return call
