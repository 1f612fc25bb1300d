"""The result of an export."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

from torch import Tensor
from torch.utils._pytree import TreeSpec

from fxx._C import Program
from fxx._dynamo import hidden_from_dynamo
from fxx.export import _trees
from fxx.export._decompositions import finder
from fxx.export._draft import DraftExportReport
from fxx.export._modules import ExportedModule, LiftedModule, with_subgraphs
from fxx.export._recording import exclusive
from fxx.export.dynamic_shapes import ValueRange
from fxx.export.graph_signature import (
    ExportGraphSignature,
    ModuleCallEntry,
    module_calls_of,
    signature_of,
)
from fxx.graph import Graph
from fxx.graph_module import GraphModule

__all__ = ["ExportedModule", "ExportedProgram"]

Examples = tuple[tuple[Any, ...], dict[str, Any]]


class CallSpec(NamedTuple):
    in_spec: TreeSpec
    out_spec: TreeSpec


class ExportedProgram:
    """A graph of ATen operators, and the tensors that feed its first inputs.

    The tensors are the model's own, not copies.
    """

    _repr_html_: ClassVar[Callable[[Any], str]]
    """Notebooks draw the graph. The viewer sets this."""
    _report: DraftExportReport
    """Only a program from `draft_export` has one."""

    def __init__(
        self,
        program: Program,
        state_dict: dict[str, Tensor],
        constants: dict[str, Tensor],
        example_inputs: Examples | Callable[[], Examples | None] | None,
    ) -> None:
        self._program = program
        self._examples = example_inputs
        self.state_dict = state_dict
        """Parameters and persistent buffers, by name."""
        self.constants = constants
        """Buffers that are not persistent, and other tensors that the model read."""

    @cached_property
    def example_inputs(self) -> Examples | None:
        """None if the program was loaded from a file that has none, or has them pickled."""
        return self._examples() if callable(self._examples) else self._examples

    @cached_property
    def range_constraints(self) -> dict[str, ValueRange]:
        """The bounds of each dynamic size, by its text."""
        return {
            text: ValueRange(*(bound if math.isinf(bound) else int(bound) for bound in bounds))
            for text, bounds in self._program.ranges().items()
        }

    @cached_property
    def call_spec(self) -> CallSpec:
        """The containers around the inputs, as `(args, kwargs)`, and around the results."""
        signature = self._program.signatures()[None]
        return CallSpec(*map(_trees.to_spec, (_trees.arguments_tree(signature), signature[3])))

    @cached_property
    def module_call_graph(self) -> list[ModuleCallEntry]:
        return module_calls_of(self._program)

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

    def module(self, check_guards: bool = True) -> ExportedModule:
        """A module that is called like the model, and runs the graph on the C++ executor.

        It checks its inputs whatever `check_guards` is.
        """
        return ExportedModule(self)

    @hidden_from_dynamo
    def run_decompositions(
        self,
        decomp_table: Mapping[Any, Callable[..., Any]] | None = None,
        decompose_custom_triton_ops: bool = False,
    ) -> ExportedProgram:
        """A program whose graph writes to nothing, and returns what the model wrote instead.

        Each operator in `decomp_table` is replaced by what its function calls. The default is
        `default_decompositions()`, which leaves the core ATen operators.
        """
        find, current = finder(decomp_table), self._as_edited()
        with exclusive():
            return current._with(*current._program.decomposed(current._tensors(), find))

    def validate(self) -> None:
        """Raise if edits have left a graph that is not this program's, or cannot run."""
        self._as_edited()

    def _tensors(self) -> dict[str, Tensor]:
        return self.constants | self.state_dict

    def _with(self, program: Program, constants: dict[str, Tensor]) -> ExportedProgram:
        examples = vars(self).get("example_inputs", self._examples)
        return ExportedProgram(program, dict(self.state_dict), self.constants | constants, examples)

    def _as_edited(self, portable: bool = False) -> ExportedProgram:
        """With the edits to `graph`. A portable one also calls no `autograd.Function`."""
        lifted = vars(self).get("graph_module")
        edited = with_subgraphs(lifted.graph, lifted) if lifted and lifted._is_edited() else None
        if edited is None and not (portable and self._program.calls_python()):
            return self
        with exclusive():
            return self._with(*self._program.retraced(edited))

    def named_parameters(self) -> Iterator[tuple[str, Tensor]]:
        return ((name, self.state_dict[name]) for name in self.graph_signature.parameters)

    def parameters(self) -> Iterator[Tensor]:
        return (tensor for _, tensor in self.named_parameters())

    def named_buffers(self) -> Iterator[tuple[str, Tensor]]:
        tensors = self._tensors()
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
