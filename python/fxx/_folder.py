"""Writes a graph module as a Python package."""

from __future__ import annotations

import contextlib
import textwrap
from pathlib import Path

import torch
from torch import nn

from fxx._atomic import replacing
from fxx._attributes import hooks_of
from fxx._names import is_identifier
from fxx.codegen import PythonCode

_MODULE = """\
{imports}


class {name}(torch.nn.Module):
    def __init__(self):
        super().__init__()
        import pathlib

        # Submodules, parameters and buffers.
        file = pathlib.Path(__file__).with_name("attributes.pt")
        vars(self).update(torch.load(file, weights_only=False))

{forward}
"""


def write_folder(
    module: nn.Module, code: PythonCode, paths: set[str], folder: Path, name: str
) -> None:
    """`paths` are the attributes that `code` reads. Nothing is written unless all of it can be."""
    if not is_identifier(name):
        raise ValueError(f"module_name must be a Python identifier, but is {name!r}")
    if code.unnamed:
        raise ValueError(
            f"the graph uses {code.unnamed[0]!r}, which its code cannot import. Define it at the "
            "top level of a module."
        )
    shelves = {"training", "_modules", "_parameters", "_buffers", "_non_persistent_buffers_set"}
    wanted = shelves | paths | set(hooks_of(module))
    source = _MODULE.format(
        imports="\n".join(["import torch", *code.imports]),
        name=name,
        forward=textwrap.indent(code.definition.rstrip(), "    "),
    )
    folder.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        files = attributes, definition, package = [
            stack.enter_context(replacing(folder / file, "" if folder.exists() else folder.parent))
            for file in ("attributes.pt", "module.py", "__init__.py")
        ]
        torch.save({k: v for k, v in vars(module).items() if k in wanted}, attributes)
        definition.write(source.encode())
        package.write(f"from .module import {name}\n".encode())
        for file in files:
            file.flush()
        folder.mkdir(exist_ok=True)
