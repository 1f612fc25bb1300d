"""write a page that shows the graph, with modules that fold and unfold"""

from __future__ import annotations

import itertools
import os
import warnings
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator

from fxx._viewer import graphviz
from fxx._viewer.hierarchy import Box, hierarchy
from fxx._viewer.outline import Outline
from fxx._viewer.page import page
from fxx._viewer.text import file_size, positive, printable
from fxx.cli import _target, _timing
from fxx.cli._outcome import CommandError, Report, describe
from fxx.node import Node

# Graphviz reads escapes and HTML entities inside quotes.
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;", "\n": "\\n"})


def add_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("-o", "--output", required=True, metavar="FILE", help="page.html, or graph.dot for DOT")
    add("--runs", type=positive, metavar="N", help="calls to time (default: a second's worth)")
    add("--no-time", action="store_true", help="do not run the model")


def run(options: Namespace) -> Report:
    _target.check_output(options.output)
    suffix = os.path.splitext(options.output)[1].lower()
    is_page = suffix in (".html", ".htm")
    if not is_page and suffix not in (".dot", ".gv"):
        raise CommandError(f"cannot write {options.output!r}: its name must end in .html or .dot")
    if is_page:
        graphviz.require()
    target = _target.load(options.target, options.draft)
    outline = Outline(target.program)
    times = _times(target, options.runs) if is_page and not options.no_time else None
    contents = (page(outline, times) if is_page else _dot_source(outline)).encode()
    with _target.writing(options.output, target) as file:
        file.write(contents)
    data = {"output": options.output, "bytes": len(contents), "timed": times is not None}
    return Report(data, f"Wrote {options.output} ({file_size(len(contents))})")


def _times(target: _target.Target, runs: int | None) -> dict[Node, float] | None:
    """A program that cannot run here is still worth seeing."""
    try:
        target.require_weights()
        return _timing.time_nodes(target.program, target.inputs, runs)[0]
    except Exception as error:
        warnings.warn(f"the page has no times: {describe(error)}", stacklevel=1)
        return None


def _dot_source(outline: Outline) -> str:
    """With a cluster for each call of a module. The model's names are only in quoted labels."""
    ids = {step: f"n{i}" for i, step in enumerate(outline.steps) if step.kind != "state"}
    clusters = itertools.count()

    def statements(group: Box) -> Iterator[str]:
        yield f"label={_label(group)}"
        for box in group.children:
            if box.kind == "group":
                yield f"subgraph cluster_{next(clusters)} {{"
                yield from (f"  {line}" for line in statements(box))
                yield "}"
            elif box.kind not in ("entry", "exit"):
                yield f"{ids[box.steps[0]]} [label={_label(box, box.steps[0].shape)}]"

    lines = ["labelloc=t", "node [shape=box, style=rounded]", *statements(hierarchy(outline))]
    lines += [f"{ids[v]} -> {name}" for step, name in ids.items() for v in step.inputs if v in ids]
    return "digraph {\n" + "".join(f"  {line}\n" for line in lines) + "}\n"


def _label(box: Box, shape: str = "") -> str:
    title = f"{box.label}: {box.call.type}" if box.call and box.call.type else box.label
    text = f"{title}\n{shape}" if shape else title
    return f'"{printable(text).translate(_ESCAPES)}"'
