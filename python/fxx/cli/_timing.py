"""Wall-clock times of whole calls, and of the nodes of a program."""

from __future__ import annotations

import contextlib
import gc
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from time import perf_counter
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from fxx._viewer.outline import body_of
from fxx.export import ExportedProgram
from fxx.export.exported_program import Examples
from fxx.graph_module import GraphModule
from fxx.interpreter import Interpreter
from fxx.node import Node

_SECONDS, _FEWEST_ROUNDS, _MOST_ROUNDS = 1.0, 3, 200


def fresh(inputs: Examples) -> Examples:
    """A model may write to its inputs."""
    copied: Examples = tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), inputs)
    return copied


def rounds(count: int | None, seconds: float = _SECONDS) -> Iterator[int]:
    """Counts to `count`, or without one for about `seconds`."""
    end = perf_counter() + seconds
    for number in range(count or _MOST_ROUNDS):
        if count is None and number >= _FEWEST_ROUNDS and perf_counter() > end:
            return
        yield number


def _wait_for_device() -> None:
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        torch.cuda.synchronize()


def timed(
    function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Any, float]:
    _wait_for_device()
    start = perf_counter()
    result = function(*args, **kwargs)
    _wait_for_device()
    return result, perf_counter() - start


@contextlib.contextmanager
def steady() -> Iterator[None]:
    """Without gradients, and without the collector, whose pauses would land on any node."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        with torch.no_grad():
            yield
    finally:
        if was_enabled:
            gc.enable()


def time_nodes(
    program: ExportedProgram, inputs: Examples, runs: int | None
) -> tuple[dict[Node, float], int]:
    """The median seconds that each node takes in a call, and the number of calls."""
    tensors = program.constants | program.state_dict
    state = [tensors[spec.target] for spec in program.graph_signature.input_specs if spec.target]
    spent: defaultdict[Node, float] = defaultdict(float)
    stopwatch = _Stopwatch(program.graph_module, spent)

    def call() -> dict[Node, float]:
        spent.clear()
        stopwatch.run(*state, *program._program.flatten_arguments(None, *fresh(inputs)))
        return dict(spent)

    with steady():
        call()
        calls = [call() for _ in rounds(runs)]
    nodes = {node for each in calls for node in each}
    return {n: statistics.median(each.get(n, 0) for each in calls) for n in nodes}, len(calls)


class _Stopwatch(Interpreter):
    """Reads the clock around each operator alone, once its arguments are at hand."""

    def __init__(self, module: GraphModule, spent: defaultdict[Node, float]) -> None:
        super().__init__(module)
        self._spent = spent
        self._on_gpu = torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
        self._bodies = {
            node: _Stopwatch(body, spent).run
            for node in self.graph.find_nodes(op="get_attr")
            if (body := body_of(node)) is not None
        }

    def run_node(self, n: Node) -> Any:
        if n.op != "call_function":
            return self._bodies.get(n) or super().run_node(n)
        args, kwargs = self.fetch_args_kwargs_from_env(n)
        function = n.target
        if isinstance(function, torch._ops.HigherOrderOperator):
            return _CONTROL_FLOW[function.__name__](*args)  # Its time is that of the nodes inside.
        if isinstance(function, torch._ops.OpOverload):
            function = function._op  # The C function, without the Python method around it.
        start = perf_counter()
        result = function(*args, **kwargs)
        if self._on_gpu:
            torch.cuda.synchronize()
        seconds = perf_counter() - start
        self._spent[n] += seconds
        return result


def _cond(test: Any, if_true: Any, if_false: Any, operands: Any) -> Any:
    return (if_true if test else if_false)(*operands)


def _while_loop(test: Any, body: Any, carried: Any, operands: Any) -> Any:
    while test(*carried, *operands):
        carried = body(*carried, *operands)
    return carried


def _map(body: Any, tensors: Any, operands: Any) -> Any:
    rows = [body(*row, *operands) for row in zip(*tensors, strict=True)]
    return [torch.stack(column) for column in zip(*rows, strict=True)]


_CONTROL_FLOW: dict[str, Callable[..., Any]] = {
    "cond": _cond,
    "while_loop": _while_loop,
    "map_impl": _map,
}
