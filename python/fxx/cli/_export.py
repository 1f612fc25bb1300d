"""save the model as a .pt2 file, which PyTorch reads too"""

from __future__ import annotations

import os
from argparse import ArgumentParser, Namespace

import fxx
from fxx._viewer.text import file_size
from fxx.cli import _target
from fxx.cli._outcome import Report
from fxx.cli._show import signature


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("-o", "--output", required=True, metavar="FILE", help="such as model.pt2")


def run(options: Namespace) -> Report:
    _target.check_output(options.output)
    target = _target.load(options.target, options.draft)
    program = target.program
    with _target.writing(options.output, target) as file:
        fxx.export.save(program, file)
    size = os.path.getsize(options.output)
    data = {"output": options.output, "bytes": size, **signature(program)}
    return Report(data, f"Wrote {options.output} ({file_size(size)})")
