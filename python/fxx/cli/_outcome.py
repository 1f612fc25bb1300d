"""How a command ends: with a report, or with one message."""

from __future__ import annotations

import enum
import traceback
from dataclasses import dataclass
from typing import Any

from fxx._viewer.graphviz import GraphvizError
from fxx._viewer.text import Source
from fxx.export import ExportError


class Exit(enum.IntEnum):
    SUCCESS = 0
    FAILURE = 1
    USAGE = 2
    GRAPHVIZ = 3
    INTERRUPTED = 130  # As a shell reports SIGINT and SIGPIPE.
    CLOSED_PIPE = 141


@dataclass
class Report:
    data: dict[str, Any]
    text: str
    code: Exit = Exit.SUCCESS


class CommandError(Exception):
    """The message says all that the user needs."""

    def __init__(self, message: str, code: Exit = Exit.USAGE) -> None:
        super().__init__(message)
        self.code = code


def describe(error: BaseException) -> str:
    """The cause and the user's own line, in place of a traceback."""
    if isinstance(error, (CommandError, ExportError, GraphvizError)):
        return str(error)
    if isinstance(error, SyntaxError) and error.filename and error.lineno:
        source = Source(error.filename, error.lineno, (error.text or "").strip())
        return f"SyntaxError: {error.msg}\n  {source}"
    message = "".join(traceback.format_exception_only(error)).strip()
    frames = traceback.extract_tb(error.__traceback__)
    sources = (Source(f.filename, f.lineno or 0, f.line or "") for f in reversed(frames))
    return next((f"{message}\n  {s}" for s in sources if s.is_users), message)
