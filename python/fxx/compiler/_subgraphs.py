"""Checkpointed blocks, branches and loop bodies. Each is captured as a function of its own, with a
cache that belongs to the node which calls it."""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor

from fxx import _C

Function = Callable[..., Any]

_CHECKPOINT: Any = torch.utils.checkpoint.checkpoint
_OPTIONS = tuple(inspect.signature(_CHECKPOINT).parameters)[2:-1]


def _call(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


class Subgraph(_C.Compiled):
    """Takes a function and its arguments, as `operator.call` does, and gives the same."""

    def __init__(self, kernels: _C.Kernels) -> None:
        super().__init__(_call, None, kernels, name="a subgraph", is_subgraph=True)
        self._fxx_function = _call


def new_subgraph() -> Function:
    """The engine answers in its place, with a `Subgraph` that its graph keeps."""
    return operator.call


def checkpoint(function: Function | None = None, *args: Any, **kwargs: Any) -> Any:
    options = {name: kwargs.pop(name) for name in _OPTIONS if name in kwargs}
    if function is not None and not torch.is_grad_enabled() and options == {"use_reentrant": False}:
        return function(*args, **kwargs)  # Nothing is saved, so the block joins this graph.
    return _checkpoint(new_subgraph(), function, args, kwargs, options)


def _checkpoint_impl(
    function: Function, args: tuple[Any, ...], kwargs: dict[str, Any], **options: Any
) -> Any:
    """For `checkpoint` as a decorator, where a keyword may have the name of an option."""
    if any(name in kwargs for name in ("function", *_OPTIONS)):
        function, kwargs = functools.partial(function, **kwargs), {}
    return _checkpoint(new_subgraph(), function, args, kwargs, options)


def _checkpoint(
    subgraph: Function,
    function: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    options: dict[str, Any],
) -> Any:
    def block(*args: Any, **kwargs: Any) -> Any:
        # The recomputation is eager, like the rest of backward: it stops at the last saved tensor,
        # and only Python has then done all that comes before.
        nonlocal subgraph
        call, subgraph = subgraph, _call
        return call(function, *args, **kwargs)

    return _CHECKPOINT(None if function is None else block, *args, **kwargs, **options)


def hold_saves(run: Callable[[], bool]) -> None:
    """Run a graph that may be taken back. `run` says whether it was not.

    A checkpoint finds saved tensors by counting them, so it hears of them only afterwards.
    """
    pack, unpack = vars(torch._C._autograd)["_top_saved_tensors_default_hooks"](False)
    if getattr(pack, "__module__", None) not in (_CHECKPOINT.__module__, __name__):
        run()
        return
    saves: list[list[Any]] = []

    def hold(tensor: Tensor) -> list[Any]:
        saves.append([Tensor.detach, tensor.detach()])
        return saves[-1]

    with torch.autograd.graph.saved_tensors_hooks(hold, lambda save: save[0](save[1])):
        is_done = run()
    for save in saves if is_done else ():
        save[:] = unpack, pack(save[1])
    saves.clear()


def cond(pred: Any, true_fn: Function, false_fn: Function, operands: Sequence[Any] = ()) -> Any:
    if isinstance(pred, Tensor):
        return _branch(new_subgraph(), pred, true_fn, false_fn, operands)
    return (true_fn if pred else false_fn)(*operands)


def _branch(
    subgraph: Function, pred: Tensor, true_fn: Function, false_fn: Function, operands: Sequence[Any]
) -> Any:
    return subgraph(true_fn if pred else false_fn, *operands)


def while_loop(cond_fn: Function, body_fn: Function, carried_inputs: Sequence[Any]) -> Any:
    return _loop(new_subgraph(), new_subgraph(), cond_fn, body_fn, carried_inputs)


def _loop(
    test: Function, step: Function, cond_fn: Function, body_fn: Function, carried: Sequence[Any]
) -> Any:
    if not test(cond_fn, *carried):  # The results must be new tensors on every call.
        return tuple(each.clone() if isinstance(each, Tensor) else each for each in carried)
    carried = step(body_fn, *carried)
    while test(cond_fn, *carried):
        carried = step(body_fn, *carried)
    return carried
