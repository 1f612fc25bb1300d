"""say what compile and export capture, where they stop, and why"""

from __future__ import annotations

import textwrap
from argparse import ArgumentParser, Namespace
from typing import Any

import torch
from torch import nn

import fxx
from fxx._viewer.outline import Outline
from fxx._viewer.text import counted, paragraphs
from fxx.cli import _target
from fxx.cli._outcome import Exit, Report, describe
from fxx.cli._show import range_lines, signature
from fxx.cli._timing import fresh


def add_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--verbose", action="store_true", help="print the graphs, kernels and guards too")
    add("--check", action="store_true", help="exit with 1 unless the model is captured whole")


def run(options: Namespace) -> Report:
    target = _target.load(options.target, options.draft)
    exported = _exported(target)  # First, since it leaves the model as it was.
    compiled = _compiled(target.subject, target) if isinstance(target.subject, nn.Module) else None
    text = paragraphs(
        *_compile_text(compiled, options.verbose), *_export_text(exported, options.verbose)
    )
    is_whole = exported["refusal"] is None and not (compiled and compiled["reasons"])
    code = Exit.FAILURE if options.check and not is_whole else Exit.SUCCESS
    return Report({"whole": is_whole, "compile": compiled, "export": exported}, text, code)


def _compiled(model: nn.Module, target: _target.Target) -> dict[str, Any]:
    """A second call shows whether the first one's graphs are used again."""
    explain = fxx.explain(model)
    with torch.no_grad():
        for args, kwargs in (fresh(target.inputs), fresh(target.inputs)):
            explanation = explain(*args, **kwargs)
    return {
        "graphs": [module.code for module in explanation.graphs],
        "nodes": explanation.op_count,
        "breaks": explanation.breaks,
        "reasons": explanation.reasons,
        "recompiles": explanation.recompiles,
        "guards": explanation.guards,
        "plans": explanation.plans,
    }


def _exported(target: _target.Target) -> dict[str, Any]:
    try:
        program = target.program
    except Exception as error:  # If the model itself is at fault, the compiled call will say so.
        return {"refusal": describe(error)}
    steps, given = Outline(program).of_kind("operator"), signature(program)
    conditions = [f"{value['name']} is {value['shape'] or None}" for value in given["inputs"]]
    conditions += range_lines(given["ranges"])
    checks = (step for step in steps if step.operator in ("_assert_scalar", "_assert_async"))
    conditions += dict.fromkeys(
        f"the condition at {step.source}" if step.source else str(step.node.args[-1])
        for step in checks
    )
    graph = program.graph_module.print_readable(print_output=False)
    return {"refusal": None, "nodes": len(steps), "conditions": conditions, "graph": graph}


def _section(title: str, body: str) -> str:
    return f"{title}\n{textwrap.indent(body.strip(), '  ')}".rstrip()


def _compile_text(data: dict[str, Any] | None, verbose: bool) -> list[str]:
    if data is None:
        return ["compile: the target is a program already, and has no Python left to capture"]
    counts = [(len(data["graphs"]), "graph"), (data["nodes"], "node")]
    counts += [(len(data["breaks"]), "break"), (sum(map(len, data["guards"])), "guard")]
    parts = [f"compile: {', '.join(counted(*each) for each in counts)}"]
    for reason in data["reasons"]:
        parts.append(_section("Break:" if reason in data["breaks"] else "Runs eagerly:", reason))
    parts += [_section("Captured again, because this guard failed:", g) for g in data["recompiles"]]
    if verbose:
        parts += [_section(f"Graph {n}:", code) for n, code in enumerate(data["graphs"], 1)]
        parts += [
            _section(f"Kernels {n}:", plan) for n, plan in enumerate(data["plans"], 1) if plan
        ]
        parts += [_section(f"Guards {n}:", "\n".join(g)) for n, g in enumerate(data["guards"], 1)]
    return parts


def _export_text(data: dict[str, Any], verbose: bool) -> list[str]:
    if data["refusal"] is not None:
        return [_section("export: refused", data["refusal"])]
    title = f"export: 1 graph, {counted(data['nodes'], 'node')}. Each call checks:"
    graph = _section("Exported graph:", data["graph"])
    return [_section(title, "\n".join(data["conditions"])), graph * verbose]
