"""What a compiled function captured, and why not more."""

from __future__ import annotations

import textwrap
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from fxx._C import Compiled
from fxx.compiler._compile import CompiledFunction, CompiledModule, compile
from fxx.graph_module import GraphModule

_SHOWN = 3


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
    subgraphs: list[Explanation] = field(default_factory=list)
    """A report on each checkpointed block, branch and loop body that a graph calls."""
    joint_graphs: list[GraphModule] = field(default_factory=list)
    """For each planned node of autograd, its forward and its backward pass as one graph."""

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
        """A summary of one screen."""
        lines = [self._counts()]
        for title, texts, where in (
            ("Runs outside the graphs", self.reasons, "reasons"),
            ("Captured again, because this guard failed", self.recompiles, "recompiles"),
        ):
            for text in texts[:_SHOWN]:
                lines += _section(title, text)
            if len(texts) > _SHOWN:
                lines += ["", f"... and {len(texts) - _SHOWN} more in .{where}"]
        steps = [line for plan in self.plans for line in plan.splitlines()]
        planned = sum(" steps on " in line for line in steps)
        unplanned = dict.fromkeys(s.partition(": ")[2] for s in steps if ": no plan" in s)
        kernels = [f"regions with a plan: {planned}"] * bool(planned) + [*unplanned][:_SHOWN]
        if kernels:
            lines += _section("Kernels", "\n".join(kernels))
        return "\n".join(
            [*lines, "", "For each graph, its kernels and its guards, print .details()."]
        )

    def details(self) -> str:
        """The whole report."""
        lines = [self._counts()]
        for reason in self.reasons:
            lines += _section("Break" if reason in self.breaks else "Runs eagerly", reason)
        for guard in self.recompiles:
            lines += _section("Captured again, because this guard failed", guard)
        for number, gm in enumerate(self.graphs, start=1):
            lines += _section(f"Graph {number}", gm.code)
        for number, gm in enumerate(self.joint_graphs, start=1):
            lines += _section(f"Joint graph {number}", gm.code)
        for number, plan in enumerate(self.plans, start=1):
            lines += _section(f"Kernels of graph {number}", plan) if plan else []
        for number, guards in enumerate(self.guards, start=1):
            lines += _section(f"Guards of capture {number}", "\n".join(guards))
        for number, subgraph in enumerate(self.subgraphs, start=1):
            lines += _section(f"Subgraph {number}", subgraph.details())
        return "\n".join(lines)

    def _counts(self) -> str:
        return (
            f"Graphs: {self.graph_count}, with {self.op_count} operators. "
            f"Breaks: {self.graph_break_count}. Calls from the cache: {self.cached_calls}."
        )


def _section(title: str, body: str) -> list[str]:
    return ["", f"{title}:", textwrap.indent(body.strip(), "  ")]


def _function_of(target: Any) -> Any:
    return target._fxx_target() if isinstance(target, CompiledModule) else target


def explain(fn: Callable[..., Any]) -> Callable[..., Explanation]:
    """A function that calls `fn` compiled, and reports on all its calls so far.

    If `fn` is compiled already, the report covers its earlier calls too.
    """
    target: Any = fn if isinstance(fn, (CompiledFunction, CompiledModule)) else compile(fn)
    if not isinstance(_function_of(target), CompiledFunction):
        raise RuntimeError("nothing is captured on this version of Python, so nothing is explained")

    def call(*args: Any, **kwargs: Any) -> Explanation:
        result = target(*args, **kwargs)
        return _report_on(_function_of(target), result)

    return call


def _report_on(compiled: Compiled, result: Any = None) -> Explanation:
    entries, eager_runs, late_breaks, recompiles = compiled._report()
    graphs, guards, refusals, breaks, plans, inner = ([row[i] for row in entries] for i in range(6))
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
        subgraphs=[_report_on(subgraph) for subgraphs in inner for subgraph in subgraphs],
        joint_graphs=[GraphModule(nn.Module(), graph) for row in entries for graph in row[6]],
    )
