"""What the program does to real tensors.

A tensor that it makes from literals is computed now and becomes a constant, as in torch.fx. What
would go stale that way becomes a node: random numbers, whatever is computed from buffers or other
tensors that outlive the call, and writes to those.
"""

from __future__ import annotations

import functools
import operator
import sys
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fxx import _C
from fxx._attributes import attribute_at
from fxx._authors import is_users_file
from fxx._tracing.values import leaves_of
from fxx.node import Node

if TYPE_CHECKING:
    from fxx._symbolic_trace import Tracer

# Python insists on real results from these.
_CONVERSIONS: dict[str, Callable[[Any], Any]] = {
    "__bool__": bool,
    "__int__": int,
    "__float__": float,
    "__index__": operator.index,
}
_DATA_READS = {"item", "tolist", "is_nonzero", "__contains__"}
_READ_REQUIRES_GRAD = vars(torch._C.TensorBase)["requires_grad"].__get__
_OVERWRITES = {"copy_", "zero_", "fill_"}
_ACCUMULATIONS = {"add_", "sub_", "mul_", "div_", "__iadd__", "__isub__", "__imul__", "__idiv__"}
_LAYOUT_READS = {"element_size", "result_type", "storage_offset", "dense_dim", "sparse_dim"}


@functools.cache
def _effects(name: str) -> tuple[bool, bool, bool]:
    """Whether a function writes, draws random numbers, and computes something from the data."""
    writes, random, fresh = _C.operation_effects(name)
    is_query = name.startswith("is_") or name in _LAYOUT_READS
    is_initializer = name.endswith(("uniform_", "normal_"))
    return writes, random or is_initializer, name in _DATA_READS or (fresh and not is_query)


def _memory(tensor: Tensor) -> Any:
    return tensor.untyped_storage() if tensor.layout is torch.strided else tensor


class RealTensors(TorchFunctionMode):
    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self._tracer = tracer
        self._made: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        """The memory of the tensors that were made from literals."""
        self._read_by: dict[int, list[Node]] = {}
        """The nodes that bring each such memory into the graph."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not _C.is_watching():
            return func(*args, **kwargs or {})
        if func == _READ_REQUIRES_GRAD and is_users_file(sys._getframe(1).f_code.co_filename):
            return _C.unwatched(self._requires_grad, args[0])
        return _C.unwatched(self.call, func, tuple(args), kwargs or {})

    def _requires_grad(self, tensor: Tensor) -> bool:
        """The model's own tensors may be frozen later, so the answer is checked."""
        if _C.session.path_of(self._tracer, tensor) is None:
            return tensor.requires_grad
        return bool(self._tracer.proxy(self._tracer.create_arg(tensor)).requires_grad)

    def note_made(self, result: Any) -> None:
        for memory in map(_memory, leaves_of(result, Tensor)):
            self._made[id(memory)] = memory

    def note_read(self, tensor: Tensor, node: Node) -> None:
        if id(memory := _memory(tensor)) in self._made:
            self._read_by.setdefault(id(memory), []).append(node)

    def call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = getattr(function, "__name__", "")
        writes, random, computes = _effects(name)
        written = kwargs.get("out", args[0] if args and (writes or kwargs.get("inplace")) else None)
        proxy = _C.find_proxy((args, kwargs))
        if name == "__set__" and (proxy is not None or not self._are_literal(args, args[0])):
            self._record(setattr, (args[0], function.__self__.__name__, args[1]), {})
            return None
        if isinstance(written, Tensor):
            self._note_write(written, name, is_literal=proxy is None and not random)
        if proxy is None and not random:
            if self._are_literal((args, kwargs), written):
                _C.session.note_use(self._tracer, (args, kwargs))
                self.note_made(result := function(*args, **kwargs))
                return result
            if name in _CONVERSIONS:
                return _CONVERSIONS[name](self._tracer.proxy(self._tracer.create_arg(args[0])))
            if written is None and not computes:
                _C.session.note_use(self._tracer, (args, kwargs))
                result = function(*args, **kwargs)
                if name == "__get__" or self._only_views(result, (args, kwargs)):
                    return result
        if proxy is None:
            result = self._record(function, args, kwargs)
        else:
            result = _C.record_torch_call(proxy, function, args, kwargs)
        # The program goes on with the tensor itself, so `self.count += 1` assigns nothing new.
        return written if isinstance(written, Tensor) and name != "__setitem__" else result

    def _note_write(self, tensor: Tensor, name: str, is_literal: bool) -> None:
        """A tensor that was stored on first use may be a cache, scratch memory or state."""
        if name in _OVERWRITES:
            _C.session.note_write(self._tracer, tensor, id(_memory(tensor)) in self._read_by)
        elif name in _ACCUMULATIONS or not is_literal:
            _C.session.note_write(self._tracer, tensor, True)

    def _record(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        stand_in = _C.Proxy(self._tracer.graph._root, self._tracer)
        return _C.record_torch_call(stand_in, function, args, kwargs)

    def _are_literal(self, arguments: Any, written: Any) -> bool:
        """Whether a call gives the same on every run, and changes nothing that the graph reads."""
        memories = {id(_memory(tensor)) for tensor in leaves_of(arguments, Tensor)}
        if not all(memory in self._made for memory in memories):
            return False
        if memories.isdisjoint(self._read_by):
            return True
        changes_read = any(id(_memory(t)) in self._read_by for t in leaves_of(written, Tensor))
        return not changes_read and memories.isdisjoint(self._written_memories())

    def _written_memories(self) -> list[int]:
        written = _C.Effects(self._tracer.graph, self._tracer.root).written(False)
        return [memory for memory, nodes in self._read_by.items() if not written.isdisjoint(nodes)]

    @staticmethod
    def _only_views(result: Any, arguments: Any) -> bool:
        """A view stays current by itself. One that needs a gradient must be made on each call."""
        sources = {id(_memory(tensor)) for tensor in leaves_of(arguments, Tensor)}
        return all(
            id(_memory(t)) in sources and t.grad_fn is None for t in leaves_of(result, Tensor)
        )

    def copy_written_constants(self) -> None:
        """Let each call write to a copy of its own of the tensors that were made in `forward`."""
        graph, root = self._tracer.graph, self._tracer.root
        for memory in self._written_memories() if self._read_by else ():
            views = {node: attribute_at(root, node.target) for node in self._read_by[memory]}
            first, tensor = next(iter(views.items()))
            is_whole = all(view is tensor for view in views.values())
            with graph.inserting_before(first):
                whole = tensor if is_whole else tensor.new_empty(0).set_(tensor.untyped_storage())
                own = graph.call_method("clone", (self._tracer.create_arg(whole),))
            for node, view in views.items():
                geometry = (tuple(view.shape), view.stride(), view.storage_offset())
                with graph.inserting_before(node):
                    new = own if is_whole else graph.call_method("as_strided", (own, *geometry))
                node.replace_all_uses_with(new)
                graph.erase_node(node)
