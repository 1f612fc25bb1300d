"""`GraphModule`, a module whose `forward` is generated from a graph."""

from __future__ import annotations

import itertools
import os
import textwrap
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from torch import nn

from fxx import _C, codegen
from fxx._assumptions import traced_mode, with_checks, without_checks
from fxx._attributes import add_hooks, attribute_at, has_attribute, place_at
from fxx._folder import write_folder
from fxx._settings import change_setting, restored_on_failure
from fxx.graph import Graph

__all__ = ["GraphModule"]


class GraphModule(nn.Module):
    """Shares with `root` the submodules and tensors that `graph` uses.

    `root` is a module, or a dict from the targets of the nodes to their values.
    """

    __jit_unused_properties__ = ("graph", "code")
    if TYPE_CHECKING:  # TorchScript would try to understand these.
        _graph: Graph

    def __init__(
        self, root: nn.Module | Mapping[str, Any], graph: Graph, class_name: str = "GraphModule"
    ) -> None:
        super().__init__()
        if not isinstance(graph, Graph):
            raise TypeError(f"graph must be an fxx.Graph, but is a {type(graph).__name__}")
        if not isinstance(root, (nn.Module, Mapping)):
            raise TypeError(f"root must be a module or a dict, but is a {type(root).__name__}")
        # A root that only holds things has no mode that means anything.
        mode = traced_mode(graph) if isinstance(root, Mapping) or type(root) is nn.Module else None
        self.training = getattr(root, "training", True) if mode is None else mode
        if isinstance(root, nn.Module):
            _C.copy_attributes(graph, root, self)
        else:
            for path in sorted(_attribute_paths(graph), key=lambda path: path.count(".")):
                if path not in root:
                    raise RuntimeError(f"the graph references target {path!r}, which root lacks")
                place_at(self, path, root[path])
        add_hooks(self, graph._root_hooks)
        self._graph, graph.owning_module = graph, self
        self._compile(class_name)

    @cached_property
    def meta(self) -> dict[str, Any]:
        return {}

    @property
    def graph(self) -> Graph:
        """Assigning to it recompiles."""
        return self._graph

    @graph.setter
    def graph(self, graph: Graph) -> None:
        if not isinstance(graph, Graph):
            raise TypeError(f"graph must be an fxx.Graph, but is a {type(graph).__name__}")
        self._graph = graph
        graph.owning_module = self
        self.recompile()

    @property
    def code(self) -> str:
        """The source of `forward`, without the checks of what the trace assumed."""
        compiled = getattr(type(self), "_fxx_forward", None)
        return codegen.write(without_checks(compiled.graph) if compiled else self._graph).src

    def recompile(self) -> codegen.Forward:
        """Make `forward` and `code` follow the graph again, after it was edited."""
        return self._compile(type(self).__name__)

    def _compile(self, class_name: str) -> codegen.Forward:
        forward = codegen.Forward(with_checks(self._graph, self))
        members = {"forward": forward.function, "_fxx_forward": forward}
        if forward.graph.find_nodes(op="call_function", target=change_setting):
            members["_call_impl"] = _call_restoring_settings
        elif _C.changes_modes(forward.graph):
            members["_call_impl"] = _call_restoring_modes
        self._take_own_class(class_name, members)
        for child in self._modules.values():
            if isinstance(child, GraphModule):
                child.recompile()
        return forward

    def __prepare_scriptable__(self) -> Self:
        """TorchScript reads the globals that the source needs before it asks for the source."""
        getattr(getattr(type(self), "_fxx_forward", None), "src", None)
        return self

    def _take_own_class(self, name: str, methods: Mapping[str, Any] = {}) -> None:
        """Tools look for `forward` on the class, and TorchScript remembers what it found there."""
        base = vars(type(self)).get("_fxx_base", type(self))
        own = vars(type(self)) if base is not type(self) else {}
        namespace = {**own, "__module__": base.__module__, "_fxx_base": base, **methods}
        object.__setattr__(self, "__class__", type(base)(name, (base,), namespace))

    def add_submodule(self, target: str, m: nn.Module) -> bool:
        """Add `m` at a dotted path. False if something on the way is no module."""
        if not isinstance(m, nn.Module):
            raise TypeError(f"add_submodule needs a module, but got a {type(m).__name__}")
        return place_at(self, target, m)

    def delete_submodule(self, target: str) -> bool:
        """False if there is no module at that path."""
        path, _, name = target.rpartition(".")
        owner = attribute_at(self, path) if has_attribute(self, path) else None
        if not isinstance(owner, nn.Module) or owner._modules.get(name) is None:
            return False
        delattr(owner, name)
        return True

    def delete_all_unused_submodules(self) -> None:
        used = _attribute_paths(self.graph)
        on_the_way = {way for path in used for way in itertools.accumulate(path.split("."), _join)}
        pending: list[tuple[str, nn.Module]] = [("", self)]
        for prefix, module in pending:
            for name, child in list(module._modules.items()):
                path = _join(prefix, name)
                if path not in on_the_way:
                    delattr(module, name)
                elif path not in used and child is not None:
                    pending.append((path, child))
        if traced_mode(self.graph) is not None:
            self.recompile()  # The checks of modes name submodules.

    def to_folder(self, folder: str | os.PathLike[str], module_name: str = "FxModule") -> None:
        """Write a package from which `module_name` can be imported."""
        code = codegen.write(with_checks(self.graph, self))
        write_folder(self, code, set(_attribute_paths(self.graph)), Path(folder), module_name)

    def print_readable(
        self,
        print_output: bool = True,
        include_stride: bool = False,
        include_device: bool = False,
        colored: bool = False,
    ) -> str:
        """The code with the shapes and source lines that are known, and that of graph children."""
        text = self._readable(self._class_name(), include_stride, include_device)
        if print_output:
            print(text)
        return text

    def _class_name(self) -> str:
        return type(self).__name__

    def _readable(self, name: str, stride: bool, device: bool) -> str:
        code = self.graph.python_code(
            "self", verbose=True, include_stride=stride, include_device=device
        )
        parts = [code.definition.rstrip() + "\n"]
        for child_name, child in self.named_children():
            if isinstance(child, GraphModule):
                parts.append(child._readable(child_name, stride, device))
        return f"class {name}(torch.nn.Module):\n" + textwrap.indent("\n".join(parts), "    ")

    def __str__(self) -> str:
        hint = "# To see more debug info, please use `graph_module.print_readable()`"
        return f"{super().__str__()}\n{self.code}\n{hint}"

    def _repr_html_(self) -> str:
        return self.graph._repr_html_()

    def __reduce__(self) -> tuple[Any, ...]:
        cls = type(self)
        state = self.__getstate__()  # type: ignore[no-untyped-call]
        if "_fxx_base" not in vars(cls):
            return restore_module, (cls, None), state
        return restore_module, (vars(cls)["_fxx_base"], cls.__name__), state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        if "_graph" in state and state["_graph"].owning_module is None:
            self._graph.owning_module = self
        if "_fxx_base" in vars(type(self)):
            self.recompile()

    def __copy__(self) -> GraphModule:
        """It shares the graph, submodules and tensors, but not the tables that hold them."""
        restore, arguments, state = self.__reduce__()
        other: GraphModule = restore(*arguments)
        other.__setstate__(
            {k: v.copy() if isinstance(v, (dict, set)) else v for k, v in state.items()}
        )
        return other


def restore_module(cls: type[GraphModule], name: str | None) -> GraphModule:
    """Pickles name this function. `name` is None if `cls` has a `forward` of its own."""
    module = cls.__new__(cls)
    if name is not None:
        module._take_own_class(name)
    return module


def _call_restoring_modes(self: GraphModule, *args: Any, **kwargs: Any) -> Any:
    """A failing node must not leave the thread inside a `no_grad` or autocast block."""
    modes = _C.ModeStates()
    try:
        return nn.Module._call_impl(self, *args, **kwargs)  # type: ignore[no-untyped-call]
    except BaseException:
        modes.restore()
        raise


def _call_restoring_settings(self: GraphModule, *args: Any, **kwargs: Any) -> Any:
    with restored_on_failure(self.graph.find_nodes(op="call_function", target=change_setting)):
        return _call_restoring_modes(self, *args, **kwargs)


def _attribute_paths(graph: Graph) -> dict[str, None]:
    nodes = graph.find_nodes(op="get_attr") + graph.find_nodes(op="call_module")
    return dict.fromkeys(node.target for node in sorted(nodes))


def _join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name
