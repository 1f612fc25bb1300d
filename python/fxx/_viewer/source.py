"""Lines of source, and which of them are the user's."""

from __future__ import annotations

import functools
import os
import re
from typing import NamedTuple

from fxx._authors import is_users_file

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
