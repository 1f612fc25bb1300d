"""Run a script with fxx in the place of torch.compile."""

from __future__ import annotations

import argparse
import os
import runpy
import sys

from fxx.compiler import install


def add_options(command: argparse.ArgumentParser) -> None:
    command.add_argument("-m", dest="is_module", action="store_true", help="SCRIPT is a module")
    command.add_argument("script", metavar="SCRIPT")
    command.add_argument("arguments", metavar="ARGS", nargs=argparse.REMAINDER)


def run(script: str, arguments: list[str], *, is_module: bool) -> None:
    """As `python` would. The script's exceptions and its exit code are the command's."""
    install()
    sys.argv[:] = script, *arguments
    sys.path.insert(0, os.getcwd() if is_module else os.path.dirname(os.path.realpath(script)))
    if is_module:
        runpy.run_module(script, run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(script, run_name="__main__")
