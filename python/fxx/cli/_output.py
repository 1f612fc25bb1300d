"""The file that a command writes."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import IO

from fxx._atomic import replacing
from fxx.cli._outcome import CommandError
from fxx.cli._target import Target


def check(path: str) -> None:
    """Comes before the work, which may take long."""
    folder = os.path.dirname(path)
    if os.path.isdir(path) or not os.path.basename(path):
        raise CommandError(f"{path!r} is a folder. Give -o the name of a file")
    if folder and not os.path.isdir(folder):
        raise CommandError(f"cannot write {path!r}: there is no folder {folder!r}")


@contextlib.contextmanager
def writing(path: str, target: Target) -> Iterator[IO[bytes]]:
    """The path is replaced only once the new file is whole."""
    if target.file and os.path.exists(path) and os.path.samefile(path, target.file):
        raise CommandError(f"{path!r} is the target itself. Give -o another name")
    try:
        with replacing(path) as file:
            yield file
    except OSError as error:
        raise CommandError(f"cannot write {path!r}: {error.strerror}") from error
