"""`Graph`, a list of nodes in the order they run."""

from __future__ import annotations

import contextlib
import copy
import inspect
import warnings
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Self

from torch import nn

from fxx import _C, _pickling, codegen
from fxx._attributes import Hooks, has_attribute
from fxx._readable import Describer
from fxx.codegen import CodeGen, PythonCode, TransformCodeFunc
from fxx.node import Argument, Node

__all__ = ["CodeGen", "Graph", "Node", "PythonCode", "map_arg"]

map_arg = _C.map_arg
_Args = tuple[Argument, ...] | None
_Kwargs = dict[str, Argument] | None


class _Nodes:
    """A view that stays right while nodes are added and erased."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph

    def __len__(self) -> int:
        return self._graph._len

    def __iter__(self) -> Iterator[Node]:
        return self._graph._walk(False)

    def __reversed__(self) -> Iterator[Node]:
        return self._graph._walk(True)


class _Undo(contextlib.AbstractContextManager[None]):
    """For a change that takes effect at once, and is undone if it heads a `with` block."""

    def __init__(self, undo: Callable[[], object]) -> None:
        self._undo = undo

    def __enter__(self) -> None:
        return None

    def __exit__(self, *error: object) -> None:
        self._undo()


class Graph(_C.GraphBase):
    """Has the methods of `torch.fx.Graph`. After editing one, call `recompile` on its module."""

    _repr_html_: ClassVar[Callable[[Any], str]]
    """Notebooks draw the graph. The viewer sets this."""

    def __init__(
        self,
        owning_module: nn.Module | None = None,
        tracer_cls: type | None = None,
        tracer_extras: dict[str, Any] | None = None,
    ) -> None:
        self.owning_module = owning_module
        self._tracer_cls = tracer_cls
        self._codegen = CodeGen()
        self._extra_globals: dict[str, Any] = {}
        self._root_hooks: Hooks = {}
        """Of the module that was traced. A `GraphModule` for this graph gets them."""

    @property
    def nodes(self) -> _Nodes:
        return _Nodes(self)

    def output_node(self) -> Node:
        last = self._root.prev
        if last.op != "output":
            raise ValueError("the graph does not end in an output node")
        return last

    def placeholder(
        self, name: str, type_expr: Any = None, default_value: Any = inspect.Signature.empty
    ) -> Node:
        args = () if default_value is inspect.Signature.empty else (default_value,)
        return self.create_node("placeholder", name, args, type_expr=type_expr)

    def get_attr(self, qualified_name: str, type_expr: Any = None) -> Node:
        self._warn_if_missing("get_attr", qualified_name)
        return self.create_node("get_attr", qualified_name, type_expr=type_expr)

    def call_module(
        self, module_name: str, args: _Args = None, kwargs: _Kwargs = None, type_expr: Any = None
    ) -> Node:
        self._warn_if_missing("call_module", module_name)
        return self.create_node("call_module", module_name, args, kwargs, None, type_expr)

    def call_method(
        self, method_name: str, args: _Args = None, kwargs: _Kwargs = None, type_expr: Any = None
    ) -> Node:
        """The object whose method is called is the first of `args`."""
        return self.create_node("call_method", method_name, args, kwargs, None, type_expr)

    def call_function(
        self,
        the_function: Callable[..., Any],
        args: _Args = None,
        kwargs: _Kwargs = None,
        type_expr: Any = None,
        name: str | None = None,
    ) -> Node:
        return self.create_node("call_function", the_function, args, kwargs, name, type_expr)

    def output(self, result: Argument, type_expr: Any = None) -> Node:
        return self.create_node("output", "output", (result,), type_expr=type_expr)

    def _warn_if_missing(self, op: str, path: str) -> None:
        if self.owning_module is not None and not has_attribute(self.owning_module, path):
            warnings.warn(
                f"Attempted to insert a {op} Node with no underlying reference in the owning "
                f"GraphModule: it has no {path!r}. Add it before the module is called.",
                stacklevel=3,
            )

    def inserting_before(self, n: Node | None = None) -> contextlib.AbstractContextManager[None]:
        """Put new nodes just before `n`, or at the very front."""
        return self._inserting(self._root, True) if n is None else self._inserting(n, False)

    def inserting_after(self, n: Node | None = None) -> contextlib.AbstractContextManager[None]:
        """Put each new node just after `n`, and so before the previous new one, or at the end."""
        return self._inserting(self._root, False) if n is None else self._inserting(n, True)

    def _inserting(self, anchor: Node, after: bool) -> _Undo:
        old = self._insert_at(anchor, after)
        return _Undo(lambda: self._insert_at(*old))

    def eliminate_dead_code(self, is_impure_node: Callable[[Node], bool] | None = None) -> bool:
        """Erase unused nodes, unless they write, check or draw something. Says if it did."""
        self.lint()
        return _C.eliminate_dead_code(self, is_impure_node)

    def python_code(
        self,
        root_module: str,
        *,
        verbose: bool = False,
        include_stride: bool = False,
        include_device: bool = False,
        colored: bool = False,
    ) -> PythonCode:
        """The graph as a function in which `root_module` names the module. It has no colours."""
        describe = Describer(include_stride, include_device) if verbose else None
        return codegen.write(self, root_module, describe)

    def set_codegen(self, codegen: CodeGen) -> None:
        self._codegen = codegen

    def on_generate_code(
        self, make_transformer: Callable[[TransformCodeFunc | None], TransformCodeFunc]
    ) -> contextlib.AbstractContextManager[None]:
        """Pass the lines of the generated body through what `make_transformer` returns."""
        old = self._codegen._body_transformer
        self._codegen._body_transformer = make_transformer(old)
        return _Undo(lambda: setattr(self._codegen, "_body_transformer", old))

    def process_inputs(self, *args: Any) -> Any:
        return self._codegen.process_inputs(*args)

    def process_outputs(self, out: Any) -> Any:
        # That of an exported module also stores new state.
        finish = getattr(self._codegen, "finish_call", None)
        return finish(self.owning_module, out) if finish else self._codegen.process_outputs(out)

    def print_tabular(self) -> None:
        rows = [("opcode", "name", "target", "args", "kwargs")]
        rows += [(n.op, n.name, str(n.target), str(n.args), str(n.kwargs)) for n in self.nodes]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        for row in (rows[0], ["-" * width for width in widths], *rows[1:]):
            print("  ".join(map(str.ljust, row, widths)).rstrip())

    def __str__(self) -> str:
        return "\n    ".join(["graph():", *map(Node.format_node, self.nodes)])

    def _empty_like(self) -> Self:
        """A graph without nodes whose module would be called in the same way."""
        other = type(self).__new__(type(self))
        vars(other).update(vars(self), owning_module=None, _codegen=copy.copy(self._codegen))
        return other

    def __copy__(self) -> Self:
        other = self._empty_like()
        other._copy_all(self)
        return other

    def __deepcopy__(self, memo: dict[int, Any] | None = None) -> Self:
        """Each `meta` is copied, and the values in it are shared."""
        return self.__copy__()

    def __reduce__(self) -> tuple[Any, ...]:
        return _pickling.reduce_graph(self)
