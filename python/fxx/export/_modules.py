"""The two modules of an exported program. Each runs on the C++ executor and makes its graph only
when asked for it. Once recompiled, it is an ordinary graph module."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import nn

from fxx import _C, codegen
from fxx._C import Program
from fxx.graph import Graph
from fxx.graph_module import GraphModule

if TYPE_CHECKING:
    from fxx.export.exported_program import ExportedProgram


def require_mode(program: Program, mode: bool) -> None:
    if program.training() not in (mode, None):
        exported, wanted = ("eval", "train") if mode else ("training", "eval")
        raise RuntimeError(
            f"this module was exported in {exported} mode, which is fixed in its graph. "
            f"Call {wanted}() on the model and export it again."
        )


class _NativeModule(GraphModule):
    def __init__(self, program: Program) -> None:
        nn.Module.__init__(self)
        self._fxx_program = program

    def _add_children(self) -> None:
        """Branches and loop bodies come with the graph, and may be asked for before it."""
        if self._fxx_program.has_subgraphs():
            _ = self._graph

    def _note_original(self, graph: Graph) -> Graph:
        self._fxx_original = versions_of(graph, self)
        return graph

    def _has_edited_subgraph(self) -> bool:
        """As in any graph module, recompiling the child is enough."""
        original = vars(self).get("_fxx_original", ())
        return len(original) > 1 and versions_of(self._graph, self)[1:] != original[1:]


class LiftedModule(_NativeModule):
    """Takes one value for each placeholder of its graph, and returns a tuple of the results."""

    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self._add_children()

    @cached_property
    def _graph(self) -> Graph:  # type: ignore[override]
        return self._note_original(add_subgraphs(self._fxx_program.graph(), self))

    def _is_edited(self) -> bool:
        graph = vars(self).get("_graph")
        if graph is None:
            return False
        versions = versions_of(graph, self)
        if sum(_C.store_annotations(each) for each, _ in versions):
            self._fxx_is_annotated = True
        return "_fxx_is_annotated" in vars(self) or versions != vars(self).get("_fxx_original")

    def forward(self, *inputs: Any) -> Any:
        if self._has_edited_subgraph():
            self.recompile()
            return self.forward(*inputs)
        return self._fxx_program.call_graph(inputs)

    def _class_name(self) -> str:
        return "GraphModule"


class ExportedModule(_NativeModule):
    """Has the model's `state_dict` keys and takes its arguments. Threads may share one."""

    _takes_model_arguments = True

    def __init__(self, exported: ExportedProgram) -> None:
        super().__init__(exported._program)
        self.training = bool(exported._program.training())
        self._fxx_program.populate(self, exported._tensors())
        lifted = vars(exported).get("graph_module")
        if lifted is not None and lifted._is_edited():
            _C.copy_attributes(lifted.graph, lifted, self)
            self._take_edits(lifted, exported._tensors())
        self._add_children()

    def _take_edits(self, lifted: GraphModule, tensors: dict[str, torch.Tensor]) -> None:
        """A graph of operators alone stays on the C++ executor."""
        graph = self._unlift(lifted.graph.__copy__())
        is_plain = not lifted.graph._nodes_with("assumptions")
        edited = is_plain and self._fxx_program.with_edits(
            with_subgraphs(lifted.graph, lifted), tensors
        )
        if edited:
            self._fxx_program, self._graph = edited, self._note_original(graph)
        else:
            self.graph = graph

    @cached_property
    def _graph(self) -> Graph:  # type: ignore[override]
        return self._note_original(self._unlift(self._fxx_program.graph()))

    def _unlift(self, graph: Graph) -> Graph:
        """Make the graph read the state from this module."""
        state, placeholders = self._fxx_program.state(), graph.find_nodes(op="placeholder")
        for (_, path, _), node in zip(state, placeholders, strict=False):
            node.op, node.target = "get_attr", path
        for node in reversed(placeholders[len(state) :]):
            graph._root.append(node)
        output = graph.output_node()
        for (index, in_place), value in zip(
            self._fxx_program.updates(), output.args[0], strict=False
        ):
            if in_place:
                with graph.inserting_before(output):
                    graph.call_function(torch.ops.aten.copy_.default, (placeholders[index], value))
        graph.set_codegen(_ModelCall(self._fxx_program))
        return add_subgraphs(graph, self)

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._has_edited_subgraph():
            self.recompile()
            return self.forward(*args, **kwargs)
        return self._fxx_program.call_module(self, args, kwargs)

    def train(self, mode: bool = True) -> Self:
        require_mode(self._fxx_program, mode)
        self.training = mode
        return self

    __str__ = nn.Module.__repr__


class _ModelCall(codegen.CodeGen):
    """For a graph that takes and gives leaves, in a module that is called like the model."""

    def __init__(self, program: Program) -> None:
        super().__init__()
        self._program = program

    def gen_fn_def(self, free_vars: list[str], maybe_return_annotation: str) -> str:
        head = super().gen_fn_def(["/", "*args", "**kwargs"], "")
        return (
            f"{head}\n    {codegen.unpacking(free_vars)} = _flatten_arguments(self, args, kwargs)"
        )

    def generate_output(self, output_args: Any, *, repr_fn: Callable[[Any], str] = repr) -> str:
        return f"return _finish_call(self, {repr_fn(output_args)})"

    def process_inputs(self, *args: Any) -> Any:
        return self._program.flatten_arguments(None, args, {})

    def finish_call(self, module: nn.Module, results: Any) -> Any:
        return self._program.finish_call(module, tuple(results))

    def additional_globals(self) -> list[tuple[str, Any]]:
        def flatten_arguments(*call: Any) -> list[Any]:
            return self._program.flatten_arguments(*call)

        return [("_flatten_arguments", flatten_arguments), ("_finish_call", self.finish_call)]


Versions = list[tuple[Graph, int]]


def add_subgraphs(graph: Graph, module: nn.Module) -> Graph:
    """Give `module` a child for each branch and loop body that its graph calls."""
    for name, body, is_condition in _C.subgraphs(graph):
        if is_condition:
            body.output_node().args = body.output_node().args[0]
        holder = nn.Module()
        module._modules.setdefault(name, GraphModule(holder, add_subgraphs(body, holder)))
    graph.owning_module = module
    return graph


def _children(graph: Graph, module: nn.Module) -> Iterator[tuple[str, GraphModule]]:
    for node in graph.find_nodes(op="get_attr"):
        if isinstance(child := module._modules.get(node.target), GraphModule):
            yield node.target, child


def versions_of(graph: Graph, module: nn.Module) -> Versions:
    """It changes with each edit. The graph's own comes first, and then those of its subgraphs."""
    inner = [versions_of(child.graph, child) for _, child in _children(graph, module)]
    return sum(inner, [(graph, graph._version)])


def with_subgraphs(graph: Graph, module: nn.Module) -> Graph:
    """A copy that holds its subgraphs as the module's children have them now."""
    whole = graph.__copy__()
    for name, child in _children(graph, module):
        body = with_subgraphs(child.graph, child)
        if not isinstance(body.output_node().args[0], (tuple, list)):
            body.output_node().args = (body.output_node().args,)
        _C.set_subgraph(whole, name, body)
    return whole
