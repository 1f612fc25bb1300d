"""A graph as a module."""

from __future__ import annotations

import textwrap
from functools import cached_property
from typing import Any

from torch import nn

from fxx._C import Graph, Program


class GraphModule(nn.Module):
    """Takes one value for each placeholder of its graph, and returns a tuple of the results."""

    def __init__(self, program: Program) -> None:
        super().__init__()
        self._program = program

    @cached_property
    def graph(self) -> Graph:
        return self._program.graph()

    @property
    def code(self) -> str:
        """The graph as Python source. It is for reading: the C++ executor runs the graph."""
        return self.graph._python_code(False)

    def forward(self, *inputs: Any) -> tuple[Any, ...]:
        return self._program.call_graph(inputs)

    def print_readable(self, print_output: bool = True) -> str:
        """The code with each value's dtype and shape, and the source lines it came from."""
        body = textwrap.indent(self.graph._python_code(True), "    ")
        text = f"class GraphModule(torch.nn.Module):\n{body}"
        if print_output:
            print(text)
        return text

    def __str__(self) -> str:
        return f"GraphModule()\n\n{self.code}"

    def __getstate__(self) -> dict[str, Any]:
        """A copy makes its own view of the graph."""
        return {name: value for name, value in vars(self).items() if name != "graph"}
