"""Parses the command line, runs one command, and turns what happens into an exit code."""

from __future__ import annotations

import argparse
import contextlib
import importlib.metadata
import json
import os
import sys
import traceback
import warnings
from collections.abc import Iterator, Sequence

import torch

from fxx._viewer.graphviz import GraphvizError
from fxx._viewer.text import positive, printable
from fxx.cli import _bench, _explain, _export, _profile, _run, _show, _view
from fxx.cli._outcome import CommandError, Exit, Report, describe

_COMMANDS = {
    "show": _show,
    "export": _export,
    "explain": _explain,
    "profile": _profile,
    "bench": _bench,
    "view": _view,
}
_EPILOG = """\
TARGET is model.pt2, file.py:name or package.module:name, where name is a function such as

  def build():
      return Net().eval(), (torch.randn(1, 3, 224, 224),)

exit codes:
  0  success
  1  the model raised, was refused, or failed a check
  2  a wrong argument, path or file
  3  Graphviz is missing or failed
"""


def main(argv: Sequence[str] | None = None) -> int:
    """Runs `fxx` with these arguments, and returns its exit code."""
    try:
        options = _parser().parse_args(argv)
    except SystemExit as stop:
        return Exit.USAGE if stop.code else Exit.SUCCESS
    if options.command == "run":
        return _run_script(options)
    try:
        with _chatter_on_stderr():
            if options.threads:
                torch.set_num_threads(options.threads)
            report: Report = _COMMANDS[options.command].run(options)
        _print(json.dumps(report.data, indent=2) if options.json else printable(report.text))
    except KeyboardInterrupt:
        return Exit.INTERRUPTED
    except BrokenPipeError:
        # Python flushes once more as it ends, and would complain of the same pipe.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return Exit.CLOSED_PIPE
    except (Exception, SystemExit) as error:
        if options.traceback:
            traceback.print_exc()
        print(f"fxx: error: {printable(describe(error))}", file=sys.stderr)
        if isinstance(error, GraphvizError):
            return Exit.GRAPHVIZ
        return error.code if isinstance(error, CommandError) else Exit.FAILURE
    return report.code


def _run_script(options: argparse.Namespace) -> int:
    if not options.is_module and not os.path.exists(options.script):
        print(f"fxx: error: there is no file {printable(options.script)}", file=sys.stderr)
        return Exit.USAGE
    _run.run(options.script, options.arguments, is_module=options.is_module)
    return Exit.SUCCESS


def _parser() -> argparse.ArgumentParser:
    style = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(
        "fxx", description="See inside a PyTorch model.", epilog=_EPILOG, formatter_class=style
    )
    version = f"fxx {importlib.metadata.version('fxx')} (torch {torch.__version__})"
    parser.add_argument("--version", action="version", version=version)
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, module in _COMMANDS.items():
        summary = module.__doc__
        command = commands.add_parser(
            name, help=summary, description=summary, epilog=_EPILOG, formatter_class=style
        )
        add = command.add_argument
        add("target", metavar="TARGET", help="model.pt2, file.py:name or package.module:name")
        module.add_options(command)
        add("--json", action="store_true", help="print the whole result as JSON")
        add("--draft", action="store_true", help="where data decides, keep the example's branch")
        add("--threads", type=positive, metavar="N", help="the threads that torch may use")
        add("--traceback", action="store_true", help="print the traceback of an error")
    _run.add_options(commands.add_parser("run", help=_run.__doc__, description=_run.__doc__))
    return parser


@contextlib.contextmanager
def _chatter_on_stderr() -> Iterator[None]:
    """Keeps stdout for the report, whatever the target, its C code or its children print."""

    def show(message: Warning | str, *_: object) -> None:
        print(f"fxx: warning: {message}", file=sys.stderr)

    stdout = sys.stdout
    stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr), warnings.catch_warnings():
            warnings.showwarning = show  # type: ignore[assignment]
            yield
    finally:
        stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


def _print(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
