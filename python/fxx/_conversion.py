"""Graph modules and exported programs to and from PyTorch's."""

from __future__ import annotations

import copy
import functools
import importlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar, overload

from torch import Tensor, nn

from fxx._assumptions import as_assigned, with_checks
from fxx._attributes import attribute_at, free_name
from fxx._names import describe_function
from fxx._tracing.values import guess_type
from fxx.codegen import CodeGen, is_standard
from fxx.export import ExportedProgram
from fxx.export._files import program_from_torch
from fxx.graph import Graph
from fxx.graph_module import GraphModule
from fxx.node import Node, map_aggregate
from fxx.quantization._qdq import to_torch_program

if TYPE_CHECKING:
    import torch.export
    import torch.fx

_Module = TypeVar("_Module", bound=nn.Module)

# What either kind of module keeps about its own graph and code.
_PRIVATE = ("_graph", "_code", "_lineno_map", "_prologue_start", "_tracer_", "_fxx_", "shape_env")
_EDIT_HOOKS = ("_replace_hooks", "_create_node_hooks", "_erase_node_hooks", "_deepcopy_hooks")


class _Named(functools.partial[Any]):
    """For a target that torch.fx cannot name, such as the `apply` of an autograd function."""

    def __init__(self, target: Callable[..., Any]) -> None:
        self.__module__, _, self.__name__ = describe_function(target)[0].rpartition(".")


def _lacks_name(target: Any) -> bool:
    name = getattr(target, "__name__", "<")
    is_class_method = isinstance(getattr(target, "__self__", None), type)
    return callable(target) and (name.startswith("<") or (is_class_method and name == "apply"))


@overload
def to_torch(gm: GraphModule) -> torch.fx.GraphModule: ...
@overload
def to_torch(gm: ExportedProgram) -> torch.export.ExportedProgram: ...
def to_torch(gm: Any) -> Any:
    """PyTorch's kind of graph module or exported program, with the same tensors and layers.

    What the trace assumed is checked by further nodes, which `from_torch` takes out again.
    """
    import torch.fx

    if isinstance(gm, ExportedProgram):
        return to_torch_program(gm)
    if not isinstance(gm, GraphModule):
        raise TypeError(
            f"to_torch needs an fxx.GraphModule or ExportedProgram, but got a {type(gm).__name__}"
        )
    holder, graph = _copy_state(gm, nn.Module(), to_torch, GraphModule), torch.fx.Graph()
    copies: dict[Node, Any] = {}

    def convert(value: Any) -> Any:
        if isinstance(value, Node):
            return copies[value]
        # torch.fx can print neither a class, a function nor a generator as an argument.
        is_code = callable(value) and not isinstance(value, torch._ops.OperatorBase)
        if not is_code and not isinstance(value, torch.Generator):
            return value
        vars(holder)[name := free_name(holder, "_constant")] = value
        node = graph.get_attr(name)
        node.meta["is_constant"] = True
        return node

    for node in with_checks(gm.graph, gm).nodes:
        if node.target is as_assigned:
            if not issubclass(guess_type(node.args[1]), Tensor):
                copies[node] = copies[node.args[0]]
                continue
            node.meta["is_wrapped"] = True  # Unpickling traces the code again.
        args, kwargs = map_aggregate((node.args, node.kwargs), convert, mutable=True)
        target = _Named(node.target) if _lacks_name(node.target) else node.target
        copies[node] = graph.create_node(node.op, target, args, kwargs, node.name, node.type)
        copies[node].name, copies[node].meta = node.name, node.meta.copy()
    if not is_standard(gm.graph._codegen):
        graph.set_codegen(_torch_codegen(gm.graph._codegen))
    return _copy_state(holder, torch.fx.GraphModule(holder, graph, type(gm).__name__), None, ())


@overload
def from_torch(gm: torch.fx.GraphModule) -> GraphModule: ...
@overload
def from_torch(gm: torch.export.ExportedProgram) -> ExportedProgram: ...
def from_torch(gm: Any) -> Any:
    """fxx's kind of graph module or exported program, with the same tensors and layers."""
    import torch.export
    import torch.fx

    if isinstance(gm, torch.export.ExportedProgram):
        return program_from_torch(gm)
    if not isinstance(gm, torch.fx.GraphModule):
        raise TypeError(
            f"from_torch needs PyTorch's GraphModule or ExportedProgram, not a {type(gm).__name__}"
        )
    holder, graph = _copy_state(gm, nn.Module(), from_torch, torch.fx.GraphModule), Graph()
    copies: dict[Any, Any] = {}
    for node in gm.graph.nodes:
        if node.meta.get("is_constant") is True:
            copies[node] = vars(holder).pop(str(node.target))
        elif node.target is as_assigned:
            copies[node] = copies[node.args[0]]
            copies[node].meta["augmented"] = copies[node].target
        elif node.meta.get("check") is not True:
            args, kwargs = torch.fx.map_arg((node.args, node.kwargs), copies.__getitem__)
            target = node.target.func if isinstance(node.target, _Named) else node.target
            copies[node] = graph.create_node(node.op, target, args, kwargs, node.name, node.type)
            copies[node].name, copies[node].meta = node.name, node.meta.copy()
    theirs: Any = gm.graph._codegen
    if type(theirs) is not torch.fx.graph.CodeGen or theirs._body_transformer is not None:
        graph.set_codegen(getattr(theirs, "ours", None) or copy.copy(theirs))
        modules = {"pytree": "torch.utils._pytree", "fx_pytree": "torch.fx._pytree"}
        graph._extra_globals = {
            name: importlib.import_module(path) for name, path in modules.items()
        }
    return _copy_state(holder, GraphModule(holder, graph, type(gm).__name__), None, ())


def _copy_state(
    source: nn.Module, target: _Module, convert: Callable[[Any], nn.Module] | None, kind: Any
) -> _Module:
    """Also what no node uses. Children of `kind` are converted."""
    for name, value in vars(source).items():
        if not name.startswith(_PRIVATE) and name not in (*_EDIT_HOOKS, "_compiled_call_impl"):
            vars(target)[name] = value.copy() if isinstance(value, (dict, set)) else value
            target._buffers.pop(name, None)
    for name, child in target._modules.items():
        if convert is not None and isinstance(child, kind):
            target._modules[name] = convert(child)
    return target


def _torch_codegen(ours: CodeGen) -> Any:
    import torch.fx

    if isinstance(ours, torch.fx.graph.CodeGen):
        return copy.copy(ours)

    class Adapter(torch.fx.graph.CodeGen):
        def gen_fn_def(self, free_vars: list[str], annotation: str, **_: Any) -> str:  # type: ignore[override]
            return ours.gen_fn_def(free_vars, annotation)

        def generate_output(self, output_args: Any, **_: Any) -> str:
            return ours.generate_output(output_args)

    adapter: Any = Adapter()
    shared = ("process_inputs", "process_outputs", "additional_globals", "_body_transformer")
    vars(adapter).update({name: attribute_at(ours, name) for name in shared}, ours=ours)
    return adapter
