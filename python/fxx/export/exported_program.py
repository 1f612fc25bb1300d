"""The result of an export."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from torch import Tensor

from fxx._C import Program
from fxx.export._modules import ExportedModule, LiftedModule
from fxx.export.graph_signature import ExportGraphSignature, signature_of
from fxx.graph import Graph
from fxx.graph_module import GraphModule

__all__ = ["ExportedModule", "ExportedProgram"]


class ExportedProgram:
    """A graph of ATen operators, and the tensors that feed its first inputs.

    The tensors are the model's own, not copies.
    """

    def __init__(
        self,
        program: Program,
        state_dict: dict[str, Tensor],
        constants: dict[str, Tensor],
        example_inputs: tuple[tuple[Any, ...], dict[str, Any]],
        training: bool,
    ) -> None:
        self._program = program
        self._training = training
        self.state_dict = state_dict
        """Parameters and persistent buffers, by name."""
        self.constants = constants
        """Buffers that are not persistent, and other tensors that the model read."""
        self.example_inputs = example_inputs
        self.range_constraints: dict[Any, Any] = {}

    @cached_property
    def graph_module(self) -> GraphModule:
        """It takes the state as inputs. `module()` follows what has been done to its graph."""
        return LiftedModule(self._program)

    @property
    def graph(self) -> Graph:
        return self.graph_module.graph

    @cached_property
    def graph_signature(self) -> ExportGraphSignature:
        return signature_of(self._program, self._program.graph())

    def module(self) -> ExportedModule:
        """A module that is called like the model, and runs the graph on the C++ executor."""
        return ExportedModule(self)

    def named_parameters(self) -> Iterator[tuple[str, Tensor]]:
        return ((name, self.state_dict[name]) for name in self.graph_signature.parameters)

    def parameters(self) -> Iterator[Tensor]:
        return (tensor for _, tensor in self.named_parameters())

    def named_buffers(self) -> Iterator[tuple[str, Tensor]]:
        tensors = self.state_dict | self.constants
        return ((name, tensors[name]) for name in self.graph_signature.buffers)

    def buffers(self) -> Iterator[Tensor]:
        return (tensor for _, tensor in self.named_buffers())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise TypeError("an ExportedProgram is not callable; call program.module() instead")

    def __str__(self) -> str:
        code = textwrap.indent(self.graph_module.print_readable(print_output=False), "    ")
        return (
            f"ExportedProgram:\n{code}\nGraph signature: {self.graph_signature}\n"
            f"Range constraints: {self.range_constraints}\n"
        )
