"""What must hold in the process while a graph is recorded."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator

from torch._subclasses.fake_tensor import unset_fake_temporarily

from fxx._torch_versions import compiler_flags
from fxx.export._errors import ExportError

_lock = threading.RLock()
_running = False
# A child would be left with the fake tensors of an export that no thread of its own will finish.
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)


@contextlib.contextmanager
def exclusive() -> Iterator[None]:
    """Exports take turns, since each patches torch and puts fake tensors into its model."""
    global _running
    # In CPython 3.14, Ctrl-C can come between the `__enter__` of a lock and its `with` block.
    try:
        _lock.acquire()
        if _running:
            raise ExportError("export was called by a model that is itself being exported")
        _running = True
        try:
            with compiler_flags(), unset_fake_temporarily():
                yield
        finally:
            _running = False
    finally:
        try:  # noqa: SIM105  # Ctrl-C can come inside `suppress`, too.
            _lock.release()
        except RuntimeError:  # The wait for it was interrupted.
            pass
