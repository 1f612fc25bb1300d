"""Files that take the place of others only once they are whole."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import IO

from fxx._C import AtomicFile

Path = str | os.PathLike[str]


@contextlib.contextmanager
def replacing(path: Path, folder: Path = "") -> Iterator[IO[bytes]]:
    """The file is made in `folder`, if the one of `path` does not exist until the block ends."""
    with contextlib.closing(AtomicFile(os.fsencode(path), os.fsencode(folder))) as atomic:
        try:
            with open(atomic.fileno(), "wb", closefd=False) as file:
                yield file
        except OSError as error:
            error.filename = error.filename or os.fspath(path)
            raise
        atomic.commit()
