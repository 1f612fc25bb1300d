"""print the signature, the operators, and the shapes, parameters and FLOPs of each module"""

from __future__ import annotations

import math
from argparse import ArgumentParser, Namespace
from collections import defaultdict
from typing import Any

from fxx._viewer.outline import Module, Outline, Step, shape_text
from fxx._viewer.text import amount, counted, paragraphs, positive, table
from fxx.cli import _target
from fxx.cli._outcome import Report
from fxx.export import ExportedProgram, ExportError, _files


def add_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--depth", type=positive, default=3, metavar="N", help="levels of modules (default: 3)")
    add("--nodes", action="store_true", help="list each node too")


def run(options: Namespace) -> Report:
    program = _target.load(options.target, options.draft).program
    outline = Outline(program)
    model, readers = outline.modules[""], _readers(outline)
    data = {
        "model": outline.type,
        **signature(program),
        "parameters": model.parameters,
        "flops": model.flops,
        "notes": _notes(program, outline),
        "operators": _operators(model.steps),
        "modules": [_module(module, readers) for module in outline.modules.values()],
        "nodes": [step.record() for step in model.steps],
    }
    return Report(data, _render(data, outline, options))


def signature(program: ExportedProgram) -> dict[str, Any]:
    """The inputs and results that a caller sees, and the ranges of their dynamic sizes."""
    values = {node.name: node.meta.get("val") for node in program.graph.nodes}

    def listed(names: list[str], specs: list[Any]) -> list[dict[str, str]]:
        args = [spec.arg for spec in specs if spec.target is None]
        return [
            {"name": name, "shape": shape_text(getattr(arg, "value", values.get(arg.name)))}
            for name, arg in zip(names or [arg.name for arg in args], args, strict=True)
        ]

    try:
        inputs, outputs = _files.leaf_names(program)
    except ExportError:  # No file can hold its containers, so `fxx-run` will never see them.
        inputs = outputs = []
    return {
        "inputs": listed(inputs, program.graph_signature.input_specs),
        "outputs": listed(outputs, program.graph_signature.output_specs),
        "ranges": {
            size: [None if math.isinf(end) else end for end in (bounds.lower, bounds.upper)]
            for size, bounds in program.range_constraints.items()
        },
    }


def range_lines(ranges: dict[str, list[int | None]]) -> list[str]:
    return [
        " <= ".join(str(part) for part in (low, size, high) if part is not None)
        for size, (low, high) in ranges.items()
        if (low, high) != (None, None)
    ]


def _readers(outline: Outline) -> dict[Step, list[Step]]:
    readers = defaultdict(list)
    for step in outline.steps:
        for value in step.inputs:
            readers[value].append(step)
    return readers


def _module(module: Module, readers: dict[Step, list[Step]]) -> dict[str, Any]:
    inside = set(module.steps)
    results = [step.shape for step in module.steps if not inside.issuperset(readers[step])]
    return {
        "path": module.path,
        "type": module.type,
        "parameters": module.parameters,
        "flops": module.flops,
        "nodes": len(module.steps),
        "outputs": list(dict.fromkeys(filter(None, results))),
    }


def _operators(steps: list[Step]) -> list[dict[str, Any]]:
    calls = defaultdict(list)
    for step in steps:
        calls[step.operator].append(step.flops or 0)
    ranked = sorted(calls.items(), key=lambda item: (-sum(item[1]), -len(item[1]), item[0]))
    return [{"operator": name, "count": len(flops), "flops": sum(flops)} for name, flops in ranked]


def _notes(program: ExportedProgram, outline: Outline) -> list[str]:
    notes = []
    if program.range_constraints:
        notes.append("FLOPs are for the sizes of the example.")
    if unknown := sum(step.flops is None for step in outline.steps):
        notes.append(f"FLOPs leave out {counted(unknown, 'node')} whose sizes depend on data.")
    if outline.has_bodies:
        notes.append("FLOPs count each branch and each loop body once.")
    return notes


def _render(data: dict[str, Any], outline: Outline, options: Namespace) -> str:
    def some(shapes: list[str]) -> str:
        return ", ".join(shapes[:2] + ["..."] * (len(shapes) > 2))

    totals = (
        f"{data['model']}: {counted(data['parameters'], 'parameter')}, "
        f"{counted(len(data['nodes']), 'node')}, {amount(data['flops'])} FLOPs"
    )
    values = [("input", v["name"], v["shape"]) for v in data["inputs"]]
    values += [("output", v["name"], v["shape"] or "None") for v in data["outputs"]]
    values += [("size", "", line) for line in range_lines(data["ranges"])]
    operators = [(o["operator"], o["count"], amount(o["flops"])) for o in data["operators"]]
    modules = [
        (m.label, m.type, f"{m.parameters:,}", amount(m.flops), some(record["outputs"]))
        for m, record in zip(outline.modules.values(), data["modules"], strict=True)
        if m.depth <= options.depth
    ]
    hidden = len(data["modules"]) - len(modules)
    nodes = [
        (s.name, s.operator, s.shape, amount(s.flops), s.module, s.source.place if s.source else "")
        for s in outline.of_kind("operator")
    ]
    return paragraphs(
        "\n".join([totals, *data["notes"]]),
        table(("Signature", "Name", "Shape"), values),
        table(("Operator", ">Nodes", ">FLOPs"), operators),
        table(("Module", "Type", ">Parameters", ">FLOPs", "Output"), modules),
        f"{counted(hidden, 'deeper module')} not shown; see --depth." * bool(hidden),
        table(("Node", "Operator", "Shape", ">FLOPs", "Module", "Source"), nodes) * options.nodes,
    )
