"""What must hold in the process while a graph is recorded."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator
from typing import Any

import torch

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
            yield
        finally:
            _running = False
    finally:
        try:  # noqa: SIM105  # Ctrl-C can come inside `suppress`, too.
            _lock.release()
        except RuntimeError:  # The wait for it was interrupted.
            pass


@contextlib.contextmanager
def compiler_flags() -> Iterator[None]:
    """Make `is_compiling()` and `is_exporting()` true, so that libraries avoid reading data."""
    compiler: Any = torch.compiler
    if hasattr(compiler, "_session_flags"):
        flags = compiler._IS_COMPILING, compiler._IS_EXPORTING
        unset = [flag for flag in flags if not compiler._IS_KEY_IN_TLS(flag)]
        try:
            with compiler._session_flags(*flags):
                yield
        finally:
            # Ctrl-C can come while torch clears them one by one.
            for flag in filter(compiler._IS_KEY_IN_TLS, unset):
                compiler._REMOVE_OBJ_FROM_TLS(flag)
        return
    # Older versions of torch keep them for the whole process.
    saved = compiler._is_compiling_flag, compiler._is_exporting_flag
    compiler._is_compiling_flag = compiler._is_exporting_flag = True
    try:
        yield
    finally:
        compiler._is_compiling_flag, compiler._is_exporting_flag = saved
