"""One HTML file that draws a graph, for the command and for notebooks.

Graphviz lays out the children of each group once, as if all of them were folded. The page's script
stretches those layouts to make room for what the reader unfolds, and so needs no layout engine.
"""

from __future__ import annotations

import base64
import hashlib
import html
import json
import unicodedata
from collections.abc import Mapping
from importlib import resources
from string import Template
from typing import Any

from fxx._viewer import graphviz
from fxx._viewer.hierarchy import Box, hierarchy, thin_out
from fxx._viewer.outline import Outline, Step
from fxx._viewer.text import amount, duration, printable
from fxx.export import ExportedProgram
from fxx.graph import Graph
from fxx.node import Node

# In pixels, for the monospace font of page.css.
_COLUMN, _LINE, _MARGIN = 7.3, 16, 10
_MOST_COLUMNS, _TIME_COLUMNS = 44, 9

_Times = Mapping[Node, float] | None


def page(outline: Outline, times: _Times = None) -> str:
    data = {"timed": times is not None, **_boxes_and_layouts(outline, times)}
    script = _asset("page.js")
    return Template(_asset("page.html")).substitute(
        title=html.escape(printable(outline.type)),
        style=_asset("page.css"),
        script=script,
        digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        # Without a `<`, no name can end the element that holds it.
        data=json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
    )


def notebook_html(subject: ExportedProgram | Graph) -> str:
    """The page in a frame of its own. Without Graphviz, the text and how to get the picture."""
    try:
        document = html.escape(page(Outline(subject)))
    except graphviz.GraphvizError as error:
        return f"<pre>{html.escape(str(subject))}</pre><p>fxx: {html.escape(str(error))}</p>"
    style = "width:100%;height:560px;border:1px solid #8884"
    return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{document}"></iframe>'


def _asset(name: str) -> str:
    return (resources.files("fxx._viewer") / name).read_text(encoding="utf-8")


def _boxes_and_layouts(outline: Outline, times: _Times) -> dict[str, Any]:
    boxes = list(hierarchy(outline).walk())
    ids = {box: number for number, box in enumerate(boxes)}
    leaves = {b.steps[0]: ids[b] for b in boxes if b.kind in ("input", "operator", "output")}
    groups = [box for box in boxes if box.kind == "group"]
    for group in groups:
        thin_out(group)
    records = {box: _record(box, outline, leaves, times) for box in boxes}

    diagrams: dict[graphviz.Diagram, int] = {}  # Layers that are alike share one.
    for group in groups:
        children = {child: place for place, child in enumerate(group.children)}
        diagram = graphviz.Diagram(
            tuple(_size(records[child], times is not None) for child in children),
            tuple((children[tail], children[head]) for tail, head in group.arrows),
            tuple(place for child, place in children.items() if child.kind in ("entry", "input")),
            tuple(place for child, place in children.items() if child.kind in ("exit", "output")),
        )
        records[group]["layout"] = diagrams.setdefault(diagram, len(diagrams))
        records[group]["children"] = [ids[child] for child in children]
    return {"boxes": list(records.values()), "layouts": graphviz.lay_out(list(diagrams))}


def _record(box: Box, outline: Outline, leaves: dict[Step, int], times: _Times) -> dict[str, Any]:
    """`lines` are drawn in the box, and `facts` are listed when it is chosen."""
    if box.kind in ("entry", "exit"):
        value = box.steps[0]
        text = f"{box.label} {value.shape}" if box.kind == "entry" else value.shape or box.label
        return {"kind": box.kind, "lines": [_clipped(text)], "value": leaves[value]}

    operators = [step for step in box.steps if step.kind == "operator"]
    seconds = sum(times.get(step.node, 0.0) for step in operators) if times else 0
    flops = sum(step.flops or 0 for step in operators)
    step = None if box.kind == "group" else box.steps[0]
    exits = [child.steps[0].shape for child in box.children if child.kind == "exit"]
    shape = step.shape if step else ", ".join(dict.fromkeys(filter(None, exits)))
    path = box.call.path if box.call else step.module if step else ""
    type_name = box.call.type if box.call else ""
    is_module = bool(type_name) or box.parent is None
    parameters = outline.modules[path].parameters if is_module else 0
    facts = {
        "Module": path,
        "Type": type_name,
        "Node": step and step.name,
        "Operator": step and step.operator and str(_full_operator(step)),
        "Shape": shape,
        "Time": seconds and duration(seconds),
        "FLOPs": amount(step.flops) if step and step.flops is None else flops and amount(flops),
        "Parameters": parameters and f"{parameters:,}",
        "Nodes": not step and f"{len(operators):,}",
        "State": step and "\n".join(f"{s.name} {s.shape}" for s in step.inputs if s not in leaves),
        "Source": step and step.source and step.source.place,
        "Code": step and step.source and step.source.code,
    }
    lines = [f"{box.label}  {type_name}".rstrip()]
    if shape or times is not None:
        lines.append(shape)
    if box.also_reads:
        lines.append("← " + ", ".join(dict.fromkeys(other.label for other in box.also_reads)))
    return {
        "kind": box.kind,
        "name": path if type_name else step.name if step else box.label,
        "lines": list(map(_clipped, lines)),
        "seconds": seconds,
        "facts": {name: fact for name, fact in facts.items() if fact},
        "inputs": [leaves[value] for value in step.inputs if value in leaves] if step else [],
    }


def _full_operator(step: Step) -> object:
    """With its overload, if it has one."""
    return step.node.target if hasattr(step.node.target, "overloadpacket") else step.operator


def _clipped(text: str) -> str:
    text = printable(text)
    return text if len(text) <= _MOST_COLUMNS else f"{text[: _MOST_COLUMNS - 1]}…"


def _size(record: dict[str, Any], is_timed: bool) -> tuple[int, int]:
    """The first line of a group has room for its mark, and the second of any box for a time."""
    columns = [
        sum(1 + (unicodedata.east_asian_width(letter) in "WF") for letter in line)
        for line in record["lines"]
    ]
    columns[0] += 2 * (record["kind"] == "group")
    if is_timed and record["kind"] in ("group", "operator"):
        columns[1] += _TIME_COLUMNS
    height = _LINE * len(columns) + (4 if record["kind"] in ("entry", "exit") else _MARGIN)
    return 2 * round(max(columns) * _COLUMN / 2) + 2 * _MARGIN, height
