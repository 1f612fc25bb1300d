"""The module hierarchy of an exported program."""

from __future__ import annotations

import abc
import collections
import copy
from functools import cached_property
from typing import Any, Self

from torch import Tensor, nn
from torch.utils import _pytree as pytree

from fxx._C import Unit
from fxx.export._errors import InputError, add_context
from fxx.export._modules import add_subgraphs, require_mode, versions_of, with_subgraphs
from fxx.export._support import Holder
from fxx.export.exported_program import ExportedProgram
from fxx.graph import Graph

_HOOKS = ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks")
# With any of these, a parent calls its child through Python.
OWN_DETOURS = (*(f"_{name}" for name in _HOOKS), "forward", "graph", "_compiled_call_impl")


class InterpreterModule(Holder):
    """A submodule. `name@1` has the graph of a later call, and uses the state of `name`."""

    __module__ = "fxx.export"
    _fxx_unit: Unit

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        if "_fxx_unit" not in vars(self):
            raise NotImplementedError("the model did not call this submodule when it was exported")
        if "graph" in vars(self):
            self.finalize()
        return self._fxx_unit.call(self, args, kwargs)

    @cached_property
    def graph(self) -> Graph:
        """Edits take effect on the next call."""
        graph = add_subgraphs(self._fxx_unit.graph(), self)
        self._fxx_running = versions_of(graph, self)
        return graph

    def finalize(self) -> None:
        """Follow the edits to `graph` now."""
        if "graph" in vars(self) and vars(self).get("_fxx_running") != versions_of(
            self.graph, self
        ):
            self._fxx_unit = self._fxx_unit.with_graph(with_subgraphs(self.graph, self))
            self._fxx_running = versions_of(self.graph, self)

    def print_readable(self, print_output: bool = True) -> str:
        """The code of this module, and of each one in it that the model called."""
        graphs = {
            path or self._get_name(): module._fxx_unit.graph()
            for path, module in self.named_modules()
            if isinstance(module, InterpreterModule) and "_fxx_unit" in vars(module)
        }
        text = "\n".join(
            f"# {path}\n{g.python_code('self').definition}" for path, g in graphs.items()
        )
        if print_output:
            print(text)
        return text

    def __getattr__(self, name: str) -> Any:
        owner = vars(self).get("_fxx_owner")
        if owner is None or name.startswith("_") or name in self._modules:
            return super().__getattr__(name)
        return getattr(owner, name)

    def __getitem__(self, key: int | str) -> nn.Module:
        """For one that was a `Sequential`, a `ModuleList` or a `ModuleDict`."""
        names = [name for name in self._modules if "@" not in name]
        return self.get_submodule(names[key] if isinstance(key, int) else key)

    def _get_name(self) -> str:
        return type(self).__name__


def require_unchanged(module: nn.Module, path: str) -> None:
    """For a submodule whose operators stand in a branch or a loop of another's graph."""
    changes = (*(f"_{name}" for name in _HOOKS), "forward")
    if not isinstance(module, InterpreterModule) or any(map(vars(module).get, changes)):
        raise InputError(
            f"{path.removeprefix('_fxx_root.')!r} is called inside a cond or a loop, where a "
            "replacement or a hook would have no effect. Change the model itself and export it "
            "again, or edit the graph of the branch"
        )


def _with_own_buffers(exported: ExportedProgram) -> dict[str, Tensor]:
    """Whatever shares a buffer's memory shares the copy's, but parameters are never copied."""
    tensors = exported._tensors()
    memory: dict[str, set[int]] = collections.defaultdict(set)
    for kind, path, _ in exported._program.state():
        kept = kind == "PARAMETER" or tensors[path].requires_grad
        memory["kept" if kept else kind].add(tensors[path].untyped_storage()._cdata)
    own = memory["BUFFER"] - memory["kept"]
    shared = {path: t for path, t in tensors.items() if t.untyped_storage()._cdata in own}
    return tensors | copy.deepcopy(shared)


class FlatArgsAdapter(abc.ABC):
    """Turns the leaves of a call into those that the program takes."""

    @abc.abstractmethod
    def adapt(
        self,
        target_spec: pytree.TreeSpec,
        input_spec: pytree.TreeSpec,
        input_args: list[Any],
        metadata: dict[str, Any] | None = None,
        obj: Any | None = None,
    ) -> list[Any]: ...

    def get_flat_arg_paths(self) -> list[str]:
        """What errors should call the leaves that `adapt` gives. Empty for the model's names."""
        return []


class UnflattenedModule(InterpreterModule):
    """Has the model's submodules and `state_dict` keys, and takes its arguments."""

    __module__ = "fxx.export"
    _takes_model_arguments = True

    def __init__(
        self, export_module: ExportedProgram, flat_args_adapter: FlatArgsAdapter | None = None
    ) -> None:
        if not isinstance(export_module, ExportedProgram):
            raise TypeError(
                f"unflatten needs an fxx.export.ExportedProgram, but got a "
                f"{type(export_module).__name__}"
            )
        super().__init__()
        exported = export_module._as_edited()
        self._fxx_program = exported._program
        self._fxx_in_spec = exported.call_spec.in_spec if flat_args_adapter else None
        self.flat_args_adapter = flat_args_adapter
        self.adapted = False
        """Whether the adapter has been used."""
        self.meta: dict[str, Any] = {}
        """The adapter gets it as its `metadata`."""
        self.training = bool(exported._program.training())
        exported._program.unflatten(self, _with_own_buffers(exported))

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        adapter, wanted = self.flat_args_adapter, self._fxx_in_spec
        if adapter is None or wanted is None:
            return super().forward(*args, **kwargs)
        leaves, spec = pytree.tree_flatten((args, kwargs))
        if spec == wanted:
            return super().forward(*args, **kwargs)
        leaves = adapter.adapt(wanted, spec, leaves, metadata=self.meta, obj=args)
        if len(leaves) != wanted.num_leaves:
            raise InputError(f"the adapter gave {len(leaves)} leaves, which do not fit")
        self.adapted = True
        args, kwargs = pytree.tree_unflatten(leaves, wanted)
        try:
            return super().forward(*args, **kwargs)
        except InputError as error:
            if paths := adapter.get_flat_arg_paths():
                add_context(error, f"The adapter took the arguments from {', '.join(paths)}.")
            raise

    def train(self, mode: bool = True) -> Self:
        require_mode(self._fxx_program, mode)
        return super().train(mode)


def unflatten(
    module: ExportedProgram, flat_args_adapter: FlatArgsAdapter | None = None
) -> UnflattenedModule:
    """A module with the model's hierarchy, whose submodules can be called, hooked and replaced."""
    return UnflattenedModule(module, flat_args_adapter)
