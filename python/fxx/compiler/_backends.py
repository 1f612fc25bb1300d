"""Hands captured graphs to backends that were written for `torch.compile`."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import torch
from torch import Tensor, nn

from fxx._conversion import to_torch
from fxx.compiler._errors import NeedsRealTensors, WrongGuess
from fxx.graph import Graph
from fxx.graph_module import GraphModule

if TYPE_CHECKING:
    import torch.fx

_Graph = TypeVar("_Graph")
Compiler: TypeAlias = "Callable[[torch.fx.GraphModule, list[Tensor]], Callable[..., Any]]"
Backend: TypeAlias = "Compiler | str | None"


def adapt(backend: Backend) -> Callable[[Graph, list[Tensor]], Callable[..., Any]] | None:
    """What the engine calls for each graph, or None for its own executor."""
    if backend is None:
        return None
    if isinstance(backend, str):
        return functools.partial(_compile, _look_up(backend))
    if not callable(backend):
        raise TypeError(f"backend must be a name or a callable, but got {backend!r}")
    return functools.partial(_compile, backend)


def _look_up(name: str) -> Compiler:
    from torch._dynamo.backends.registry import list_backends, lookup_backend
    from torch._dynamo.exc import InvalidBackend

    try:
        return lookup_backend(name)
    except InvalidBackend:
        known = ", ".join(list_backends())
        raise ValueError(f"there is no backend named {name!r}. PyTorch knows {known}") from None


def as_torch_module(graph: Graph) -> torch.fx.GraphModule:
    """The graph as Dynamo would spell it, with plain calls for modes and checks."""
    import torch.fx

    from fxx.compiler._support import run_python

    plain_calls = {
        torch.ops.fxx.enter_grad_mode.default: torch._C._set_grad_enabled,
        torch.ops.fxx.enter_autocast.default: set_autocast,
        torch.ops.fxx.expect.default: expect,
        torch.ops.fxx.expect_rank.default: expect_rank,
        torch.ops.fxx.expect_count.default: expect_count,
        torch.ops.aten._assert_tensor_metadata.default: check_result,
    }
    for node in graph.nodes:
        if isinstance(node.target, torch._ops.OpOverload):
            node.target = plain_calls.get(node.target, node.target)
    with_effects: list[Callable[..., Any]] = [
        run_python,
        set_autocast,
        check_result,
        expect,
        expect_rank,
        expect_count,
    ]
    for function in with_effects:
        torch.fx.node.has_side_effect(function)
    return to_torch(GraphModule(nn.Module(), graph))


def set_autocast(device_type: str, dtype: torch.dtype | None) -> None:
    torch.set_autocast_enabled(device_type, dtype is not None)
    if dtype is not None:
        torch.set_autocast_dtype(device_type, dtype)
    torch.clear_autocast_cache()


def expect(holds: bool) -> None:
    if not holds:
        raise WrongGuess("this graph was captured for other sizes")


def expect_rank(tensor: Tensor, rank: int) -> None:
    expect(tensor.dim() == rank)


def expect_count(tensors: list[Tensor], count: int) -> None:
    expect(len(tensors) == count)


def check_result(tensor: Tensor, sizes: list[int], strides: None, dtype: torch.dtype) -> None:
    """ATen's own check cannot be traced on every supported torch."""
    torch._check(tensor.dtype == dtype and tensor.dim() == len(sizes))
    for actual, size in zip(tensor.shape, sizes, strict=True):
        torch._check(actual == size)


def _compile(
    compiler: Compiler, graph: Graph, inputs: list[Tensor], varying: Any
) -> Callable[..., Any]:
    try:
        return _checked(compiler, as_torch_module(graph), inputs)
    except Exception as error:
        if not _was_caused_by(error, NeedsRealTensors):
            raise
    return _compile_around_python(compiler, as_torch_module(graph))


def _checked(
    compiler: Compiler, gm: torch.fx.GraphModule, inputs: list[Tensor]
) -> Callable[..., Any]:
    for node, tensor in zip(gm.graph.nodes, inputs, strict=False):
        if not isinstance(tensor, Tensor):
            continue
        node.meta["example_value"] = torch.empty_strided(
            tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta"
        )
    compiled = compiler(gm, inputs)
    if not callable(compiled):
        raise TypeError(f"a backend must return a callable, but {compiler!r} returned {compiled!r}")
    return compiled


def _was_caused_by(error: BaseException | None, kind: type) -> bool:
    while error is not None and not isinstance(error, kind):
        error = error.__cause__ or error.__context__
    return error is not None


def _compile_around_python(compiler: Compiler, gm: torch.fx.GraphModule) -> Callable[..., Any]:
    """Give the backend the stretches between the nodes that it cannot trace."""
    import torch.fx

    from fxx.compiler._support import run_python

    stay = (run_python, set_autocast, torch._C._set_grad_enabled)
    outer = torch.fx.Graph()
    copies: dict[torch.fx.Node, torch.fx.Node] = {}
    stretch: list[torch.fx.Node] = []
    for node in gm.graph.nodes:
        unpacks = bool(node.args) and getattr(node.args[0], "target", None) is run_python
        if node.op == "call_function" and node.target not in stay and not unpacks:
            stretch.append(node)
            continue
        if stretch:
            piece, inputs, outputs = _cut_out(stretch)
            call = outer.call_function(
                on_first_call(functools.partial(_checked, compiler), piece),
                tuple(copies[n] for n in inputs),
            )
            for i, output in enumerate(outputs):
                copies[output] = outer.call_function(operator.getitem, (call, i))
            stretch = []
        copies[node] = outer.node_copy(node, copies.__getitem__)
    return torch.fx.GraphModule(gm, outer)


def _cut_out(nodes: list[Any]) -> tuple[torch.fx.GraphModule, list[Any], list[Any]]:
    import torch.fx

    inside = set(nodes)
    inputs = list(
        dict.fromkeys(n for node in nodes for n in node.all_input_nodes if n not in inside)
    )
    outputs = [node for node in nodes if not inside.issuperset(node.users)]
    graph = torch.fx.Graph()
    copies = {node: graph.placeholder(node.name) for node in inputs}
    for node in nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(copies[node] for node in outputs))
    return torch.fx.GraphModule(nn.Module(), graph), inputs, outputs


def on_first_call(
    compiler: Callable[[_Graph, list[Tensor]], Callable[..., Any]], graph: _Graph, *more: Any
) -> Callable[..., Any]:
    """Compile a graph only once there are examples of its inputs."""
    compiled: list[Callable[..., Any]] = []

    def run(*inputs: Tensor) -> Any:
        if not compiled:
            compiled.append(compiler(graph, list(inputs), *more))
        return compiled[0](*inputs)

    return run
