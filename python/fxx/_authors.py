"""Whose code a file is. Whatever is not Python's, NumPy's, PyTorch's or fxx's is the user's."""

import enum
import os
import sys

import torch


class Author(enum.IntEnum):
    """As in convert/source_locator.h. What machinery does for itself concerns no graph."""

    USER = 0
    PYTORCH = 1
    PYTORCH_MACHINERY = 2
    PYTHON = 3
    PYTHON_MACHINERY = 4


_TORCH, _FXX, _STANDARD = (
    os.path.dirname(file) + os.sep for file in (torch.__file__, __file__, os.__file__)
)
_NUMPY = [sys.modules["numpy"].__path__[0] + os.sep] if sys.modules.get("numpy") else []
_MACHINERY = "logging warnings _py_warnings threading contextlib weakref inspect uuid ctypes"

# By the start of a file's name. The first row that fits counts.
AUTHORS: tuple[tuple[str | tuple[str, ...], Author], ...] = (
    ((_TORCH + "nn" + os.sep, _FXX), Author.PYTORCH),
    (_TORCH, Author.PYTORCH_MACHINERY),
    ((*_NUMPY, *(_STANDARD + name for name in _MACHINERY.split())), Author.PYTHON_MACHINERY),
    ((_STANDARD + "site-packages", _STANDARD + "dist-packages"), Author.USER),
    ((_STANDARD, "<frozen "), Author.PYTHON),
    ("", Author.USER),
)


def author_of(file: str) -> Author:
    return next(author for start, author in AUTHORS if file.startswith(start))


def is_users_file(file: str) -> bool:
    return author_of(file) is Author.USER


def is_pytorchs_file(file: str) -> bool:
    return author_of(file) in (Author.PYTORCH, Author.PYTORCH_MACHINERY)
