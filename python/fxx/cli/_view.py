"""write a page that shows the graph, with modules that fold and unfold"""

from __future__ import annotations

import os
import warnings
from argparse import ArgumentParser, Namespace

from fxx._viewer import graphviz
from fxx._viewer.outline import Outline
from fxx._viewer.page import page
from fxx._viewer.text import file_size, positive
from fxx.cli import _output, _target, _timing
from fxx.cli._dot import dot_source
from fxx.cli._outcome import CommandError, Report, describe
from fxx.node import Node


def add_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("-o", "--output", required=True, metavar="FILE", help="page.html, or graph.dot for DOT")
    add("--runs", type=positive, metavar="N", help="calls to time (default: a second's worth)")
    add("--no-time", action="store_true", help="do not run the model")


def run(options: Namespace) -> Report:
    _output.check(options.output)
    suffix = os.path.splitext(options.output)[1].lower()
    is_page = suffix in (".html", ".htm")
    if not is_page and suffix not in (".dot", ".gv"):
        raise CommandError(f"cannot write {options.output!r}: its name must end in .html or .dot")
    if is_page:
        graphviz.require()
    target = _target.load(options.target, options.draft)
    outline = Outline(target.program)
    times = _times(target, options.runs) if is_page and not options.no_time else None
    contents = (page(outline, times) if is_page else dot_source(outline)).encode()
    with _output.writing(options.output, target) as file:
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
