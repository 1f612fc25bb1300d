"""Running a graph node by node, to watch it or to build another."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, cast

from torch import nn

from fxx import _C, traceback
from fxx._assumptions import as_assigned, check
from fxx._attributes import attribute_at, has_attribute, hooks_of
from fxx._settings import change_setting, restored_on_failure
from fxx._symbolic_trace import Tracer
from fxx.export._errors import add_context
from fxx.graph import Graph
from fxx.graph_module import GraphModule
from fxx.node import Argument, Node, map_arg
from fxx.proxy import Proxy

__all__ = ["Interpreter", "Transformer"]

_Args = tuple[Any, ...]
_Kwargs = dict[str, Any]


class Interpreter:
    """`run` calls `run_node`, which calls the method named after the node's opcode."""

    def __init__(
        self, module: nn.Module, garbage_collect_values: bool = True, graph: Graph | None = None
    ) -> None:
        self.module = module
        self.submodules = dict(module.named_modules())
        self.graph: Graph = graph if graph is not None else attribute_at(module, "graph")
        self.garbage_collect_values = garbage_collect_values
        self.extra_traceback = True
        """Make an exception say which node raised it."""
        self.env: dict[Node, Any] = {}
        self.args_iter: Iterator[Any] = iter(())
        self.user_to_last_uses: dict[Node, list[Node]] = {}
        last_users = {value: node for node in self.graph.nodes for value in node.all_input_nodes}
        for value, user in last_users.items():
            self.user_to_last_uses.setdefault(user, []).append(value)

    def run(
        self,
        *args: Any,
        initial_env: dict[Node, Any] | None = None,
        enable_io_processing: bool = True,
    ) -> Any:
        """Nodes that have a value in `initial_env` are not run."""
        self.env = {} if initial_env is None else initial_env
        self.args_iter = iter(self.graph.process_inputs(*args) if enable_io_processing else args)
        with restored_on_failure(self.graph.find_nodes(op="call_function", target=change_setting)):
            return self._run_nodes(args, enable_io_processing)

    def _run_nodes(self, args: _Args, enable_io_processing: bool) -> Any:
        modes = _C.ModeStates()
        assuming = set() if self._makes_graph(args) else set(self.graph._nodes_with("assumptions"))
        augmented, unchecked = set(self.graph._nodes_with("augmented")), []
        for node in self.graph.nodes:
            if node in self.env:
                continue
            try:
                result = self.run_node(node)
                if node in augmented and node.target is node.meta["augmented"]:
                    result = as_assigned(result, self.env.get(node.args[0]))
                self.env[node] = result
                unchecked += [node] if node in assuming else []
                while unchecked and node.next.op != "placeholder":
                    self._check_assumptions(unchecked.pop(0))
            except Exception as error:
                modes.restore()
                if self.extra_traceback:
                    context = f"\nWhile executing {node.format_node()}\n{node.stack_trace or ''}"
                    add_context(error, context.rstrip())
                raise
            for value in (
                self.user_to_last_uses.get(node, ()) if self.garbage_collect_values else ()
            ):
                self.env.pop(value, None)
            if node.op == "output":
                return self.graph.process_outputs(result) if enable_io_processing else result
        return None

    def _makes_graph(self, args: _Args) -> bool:
        """Whether the values only stand for those of a call."""
        return isinstance(self, Transformer) or _C.find_proxy(args) is not None

    def _check_assumptions(self, node: Node) -> None:
        inputs = {n.target: self.env.get(n) for n in self.graph.find_nodes(op="placeholder")}
        for assumption in node.meta["assumptions"]:
            check(assumption, self.env[node], self.module, inputs)

    def boxed_run(self, args_list: list[Any]) -> Any:
        """As `run`, but empties the list, so that inputs can be freed at their last use."""
        env = dict(zip(self.graph.find_nodes(op="placeholder"), args_list, strict=True))
        args_list.clear()
        return self.run(initial_env=env)

    def run_node(self, n: Node) -> Any:
        run, (args, kwargs) = getattr(self, n.op), self.fetch_args_kwargs_from_env(n)
        if not traceback.has_preserved_node_meta():
            return run(n.target, args, kwargs)
        with traceback.set_current_meta(cast(Any, n), f"Interpreter_{type(self).__name__}"):
            return run(n.target, args, kwargs)

    def placeholder(self, target: str, args: _Args, kwargs: _Kwargs) -> Any:
        if target.startswith("*"):
            return {} if target.startswith("**") else tuple(self.args_iter)
        for value in self.args_iter:
            return value
        if not args:
            raise RuntimeError(
                f"Expected positional argument for parameter {target}, but one was not passed in!"
            )
        return args[0]

    def get_attr(self, target: str, args: _Args, kwargs: _Kwargs) -> Any:
        return self.fetch_attr(target)

    def call_function(self, target: Any, args: _Args, kwargs: _Kwargs) -> Any:
        return target(*args, **kwargs)

    def call_method(self, target: str, args: _Args, kwargs: _Kwargs) -> Any:
        return getattr(args[0], target)(*args[1:], **kwargs)

    def call_module(self, target: str, args: _Args, kwargs: _Kwargs) -> Any:
        return self.fetch_attr(target)(*args, **kwargs)

    def output(self, target: str, args: _Args, kwargs: _Kwargs) -> Any:
        return args[0]

    def fetch_attr(self, target: str) -> Any:
        if not has_attribute(self.module, target):
            raise RuntimeError(f"Node referenced nonexistent target {target}")
        return attribute_at(self.module, target)

    def fetch_args_kwargs_from_env(self, n: Node) -> tuple[_Args, _Kwargs]:
        return self.map_nodes_to_values(n.args, n), self.map_nodes_to_values(n.kwargs, n)

    def map_nodes_to_values(self, args: Argument, n: Node) -> Any:
        def value_of(node: Node) -> Any:
            if node not in self.env:
                raise RuntimeError(
                    f"Node {n} referenced nonexistent value {node}! Graph.lint() finds such faults"
                )
            return self.env[node]

        return map_arg(args, value_of, mutable=True)


class _CopyingTracer(Tracer):
    def __init__(self, root: nn.Module, graph: Graph) -> None:
        super().__init__()
        self.root, self.graph = root, graph
        self.original: Node | None = None

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return True

    def create_node(self, *args: Any, **kwargs: Any) -> Node:
        node = super().create_node(*args, **kwargs)
        if self.original is not None:
            is_same = (node.op, node.target) == (self.original.op, self.original.target)
            keys = _WHERE_FROM + (_HOW_CALLED if is_same else ())
            node.meta.update({k: v for k, v in self.original.meta.items() if k in keys})
        return node


_WHERE_FROM = ("stack_trace", "nn_module_stack", "custom")
_HOW_CALLED = ("augmented", "is_wrapped", "keyword_only")


class Transformer(Interpreter):
    """An interpreter whose values are proxies, so that `transform` gives a new module."""

    def __init__(self, module: GraphModule) -> None:
        super().__init__(module)
        self.new_graph = module.graph._empty_like()
        self.new_graph._root_hooks = hooks_of(module)
        self.tracer = _CopyingTracer(module, self.new_graph)

    def run_node(self, n: Node) -> Any:
        self.tracer.original = n
        result = super().run_node(n)
        if isinstance(result, Proxy) and "assumptions" in n.meta:
            meta = result.node.meta
            meta["assumptions"] = meta.get("assumptions", ()) + n.meta["assumptions"]
        return result

    def placeholder(self, target: str, args: _Args, kwargs: _Kwargs) -> Proxy:
        annotation = self.tracer.original and self.tracer.original.type
        return self.tracer.create_proxy("placeholder", target, args, kwargs, None, annotation)

    def get_attr(self, target: str, args: _Args, kwargs: _Kwargs) -> Proxy:
        return self.tracer.create_proxy("get_attr", target, args, kwargs)

    def call_function(self, target: Any, args: _Args, kwargs: _Kwargs) -> Any:
        return self.tracer.create_proxy("call_function", target, args, kwargs)

    def call_method(self, target: str, args: _Args, kwargs: _Kwargs) -> Any:
        return self.tracer.create_proxy("call_method", target, args, kwargs)

    def call_module(self, target: str, args: _Args, kwargs: _Kwargs) -> Any:
        return self.tracer.create_proxy("call_module", target, args, kwargs)

    def transform(self) -> GraphModule:
        result = self.run(enable_io_processing=False)
        old = self.graph.output_node()
        self.new_graph.output(self.tracer.create_arg(result), old.type).meta.update(old.meta)
        return GraphModule(self.module, self.new_graph)
