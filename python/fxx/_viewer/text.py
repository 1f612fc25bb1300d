"""Tables, figures and lines of source, for people."""

from __future__ import annotations

import argparse
import functools
import os
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from fxx._authors import is_users_file

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Names come from models and files, and must not steer the terminal."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def table(heads: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """A head that starts with `>` aligns its column to the right."""
    cells = [[head.lstrip(">") for head in heads], *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    pads = [str.rjust if head.startswith(">") else str.ljust for head in heads]
    return "\n".join(
        "  ".join(pad(c, w) for pad, c, w in zip(pads, row, widths, strict=True)).rstrip()
        for row in cells
    )


def paragraphs(*parts: str) -> str:
    return "\n\n".join(filter(None, parts))


def _scaled(value: float, units: Sequence[str]) -> str:
    while value >= 999.5 and len(units) > 1:
        value, units = value / 1000, units[1:]
    return f"{value:.{3 if value < 999.5 else 6}g} {units[0]}".rstrip()


def amount(count: int | None) -> str:
    return "?" if count is None else _scaled(count, ("", "k", "M", "G", "T", "P"))


def file_size(count: int) -> str:
    return _scaled(count, ("bytes", "kB", "MB", "GB"))


def duration(seconds: float) -> str:
    return _scaled(seconds * 1e9, ("ns", "µs", "ms", "s"))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def positive(text: str) -> int:
    """The type of an option that counts."""
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


_FRAME = re.compile(r'File "(.+)", line (\d+), in .+(?:\n {4}(.*))?')
_INSTALLED = re.compile(r".*/(?:site|dist)-packages/")


class Source(NamedTuple):
    file: str
    line: int
    code: str

    @property
    def is_users(self) -> bool:
        installed = _INSTALLED.match(self.file)  # Perhaps on the machine that saved a file.
        if installed and self.file.startswith(("torch/", "fxx/"), installed.end()):
            return False
        return is_users_file(self.file) and not self.file.startswith("<")

    @property
    def place(self) -> str:
        """Short, and without the folders of this machine, since pages get shared."""
        path = _INSTALLED.sub("", self.file).removeprefix(f"{os.getcwd()}/")
        return f"{os.path.basename(path) if os.path.isabs(path) else path}:{self.line}"

    def __str__(self) -> str:
        return f"{self.place}:  {self.code}" if self.code else self.place


@functools.lru_cache(maxsize=4096)
def source_of(stack_trace: str) -> Source | None:
    """The innermost line of the user's, or else the innermost."""
    frames = [Source(f, int(n), code.strip()) for f, n, code in _FRAME.findall(stack_trace)]
    return next((s for s in reversed(frames) if s.is_users), frames[-1] if frames else None)
