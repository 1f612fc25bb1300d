"""time each node, module and source line"""

from __future__ import annotations

import statistics
from argparse import ArgumentParser, Namespace
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeVar

import torch

import fxx
from fxx._viewer.outline import Outline, Step
from fxx._viewer.text import counted, duration, paragraphs, positive, table
from fxx.cli import _target, _timing
from fxx.cli._outcome import Report

_Key = TypeVar("_Key", bound=Hashable)


def add_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--runs", type=positive, metavar="N", help="calls to time (default: a second's worth)")
    add("--top", type=positive, default=10, metavar="N", help="rows of a ranking (default: 10)")
    add("--depth", type=positive, default=3, metavar="N", help="levels of modules (default: 3)")


def run(options: Namespace) -> Report:
    target = _target.load(options.target, options.draft)
    target.require_weights()
    outline = Outline(target.program)
    times, runs = _timing.time_nodes(target.program, target.inputs, options.runs)
    steps = outline.of_kind("operator")

    def spent(some: Iterable[Step]) -> float:
        return sum(times.get(step.node, 0.0) for step in some)

    def ranked(key: Callable[[Step], _Key]) -> list[tuple[_Key, dict[str, Any]]]:
        groups = defaultdict(list)
        for step in steps:
            groups[key(step)].append(step)
        sums = [(k, {"nodes": len(group), "seconds": spent(group)}) for k, group in groups.items()]
        return sorted(sums, key=lambda item: -item[1]["seconds"])

    lines, nodes = ranked(lambda step: step.source), ranked(lambda step: step)
    data: dict[str, Any] = {
        "model": outline.type,
        "runs": runs,
        "threads": torch.get_num_threads(),
        "seconds": spent(steps),
        "call_seconds": _time_call(target.program.module(), target, runs),
        "fused": _fused(target, runs),
        "modules": [
            {"path": m.path, "type": m.type, "nodes": len(m.steps), "seconds": spent(m.steps)}
            for m in outline.modules.values()
        ],
        "operators": [{"operator": name} | sums for name, sums in ranked(lambda s: s.operator)],
        "lines": [{"source": source and source._asdict()} | sums for source, sums in lines],
        "nodes": [step.record() | {"seconds": sums["seconds"]} for step, sums in nodes],
    }

    def timings(heads: tuple[str, ...], rows: list[tuple[Any, ...]]) -> str:
        """The first cell of each row has its seconds."""
        whole = data["seconds"] or 1
        cells = [(duration(r["seconds"]), f"{r['seconds'] / whole:.1%}", *c) for r, *c in rows]
        return table((">Time", ">Share", *heads), cells)

    top, modules = options.top, zip(data["modules"], outline.modules.values(), strict=True)
    text = paragraphs(
        f"{outline.type}: {duration(data['seconds'])} in {counted(len(steps), 'node')} "
        f"(medians of {counted(runs, 'run')}, on {counted(data['threads'], 'thread')})\n"
        "Each time includes calling the operator from Python. "
        f"Without that, a whole call takes {duration(data['call_seconds'])}.",
        timings(
            ("Module", "Type"),
            [(row, m.label, m.type) for row, m in modules if m.depth <= options.depth and m.steps],
        ),
        timings(
            (">Nodes", "Operator"),
            [(o, o["nodes"], o["operator"]) for o in data["operators"][:top]],
        ),
        timings(
            (">Nodes", "Line"), [(row, row["nodes"], s or "unknown") for s, row in lines[:top]]
        ),
        timings(
            ("Node", "Shape", "Module"),
            [(row, s.name, s.shape, s.module) for s, row in nodes[:top]],
        ),
        *_fused_text(data["fused"]),
    )
    return Report(data, text)


def _fused(target: _target.Target, runs: int) -> dict[str, Any]:
    """The lowered program's time, its kernels by kind, and the calls that it leaves to ATen."""
    lowered = fxx.lower(target.program)
    seconds = _time_call(lowered, target, runs)
    summary, *lines = lowered.plan().splitlines()
    steps = [line.partition(": ")[2] for line in lines]
    return {
        "seconds": seconds,
        "plan": summary,
        "kernels": Counter(step.split()[0] for step in steps if not step.startswith("call ")),
        "calls": Counter(step.removeprefix("call ") for step in steps if step.startswith("call ")),
    }


def _fused_text(data: dict[str, Any]) -> list[str]:
    parts = [f"After fxx.lower, a call takes {duration(data['seconds'])}: {data['plan']}."]
    for key, head in (("kernels", "Fused kernel"), ("calls", "Left to ATen")):
        if rows := [(count, step) for step, count in data[key].most_common()]:
            parts.append(table((">Steps", head), rows))
    return parts


def _time_call(module: Callable[..., Any], target: _target.Target, runs: int) -> float:
    with _timing.steady():
        calls = [_timing.timed(module, *_timing.fresh(target.inputs))[1] for _ in range(runs + 1)]
    return statistics.median(calls[1:])
