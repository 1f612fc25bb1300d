"""`symbolic_trace` and `Tracer`: run a program on proxies, and keep the graph."""

from __future__ import annotations

import contextlib
import copy
import math
import sys
import types
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn

from fxx import _C
from fxx._attributes import attribute_at, free_name, has_attribute, hooks_of
from fxx._C import session
from fxx._dynamo import hidden_from_dynamo
from fxx._tracing.defaults import allow_defaults, defaults_in_doubt
from fxx._tracing.errors import refusal
from fxx._tracing.gradients import add_other_mode
from fxx._tracing.inputs import Examples, Inputs, PHBase, annotations_of
from fxx._tracing.policy import Policy
from fxx.graph import Graph
from fxx.graph_module import GraphModule
from fxx.node import Argument
from fxx.proxy import ParameterProxy, Proxy, Scope, TracerBase

__all__ = ["PH", "PHBase", "Tracer", "symbolic_trace", "wrap"]

PH = PHBase()
Root = nn.Module | Callable[..., Any]
ConcreteArgs = dict[str, Any] | tuple[Any, ...] | None
_T = TypeVar("_T")


def _public_functions(module: types.ModuleType) -> list[Any]:
    return [f for name, f in vars(module).items() if not name.startswith("_") and callable(f)]


_MATH_FUNCTIONS = _public_functions(math)


class _Derived(Generic[_T]):
    """A property that an instance may replace by assigning to it."""

    def __init__(self, get: Callable[[Any], _T]) -> None:
        self._get, self.__doc__ = get, get.__doc__

    def __get__(self, tracer: Any, owner: type | None = None) -> _T:
        return self if tracer is None else self._get(tracer)  # type: ignore[return-value]


class Tracer(TracerBase):
    """Subclass it and override methods to change how a program is traced.

    Args:
        autowrap_modules: modules whose public functions become nodes, as if marked with `wrap`.
        autowrap_functions: more such functions.
        param_shapes_constant: make the sizes of parameters plain numbers.
    """

    root: nn.Module
    _policy: Policy | None = None
    _examples: Examples | None = None
    _left_out: Collection[str] = ()
    _is_second_opinion = False
    _annotations: Mapping[str, Any] = types.MappingProxyType({})

    def __init__(
        self,
        autowrap_modules: Iterable[types.ModuleType] = (math,),
        autowrap_functions: Iterable[Callable[..., Any]] = (),
        param_shapes_constant: bool = False,
    ) -> None:
        self._autowrapped = list(autowrap_functions)
        for module in autowrap_modules:
            self._autowrapped += _MATH_FUNCTIONS if module is math else _public_functions(module)
        self.param_shapes_constant = param_shapes_constant
        self.tensor_attrs: dict[Any, str] = {}
        """The attribute of `root` that holds each constant."""

    @hidden_from_dynamo
    def trace(
        self,
        root: Root,
        concrete_args: ConcreteArgs = None,
        *,
        example_inputs: tuple[Any, ...] | None = None,
        example_kwargs: Mapping[str, Any] | None = None,
    ) -> Graph:
        """Trace `root`, which is left as it was, except that it gains the graph's constants.

        The arguments are those of `symbolic_trace`.
        """
        if not isinstance(example_inputs, (tuple, types.NoneType)):
            raise TypeError(
                f"example_inputs must be a tuple such as (x,), not {type(example_inputs).__name__}"
            )
        has_examples = example_inputs is not None or example_kwargs is not None
        self._examples = (example_inputs or (), example_kwargs or {}) if has_examples else None
        self.root, function, is_method = self._find_root(root)
        self.graph = Graph(tracer_cls=type(self))
        if root is self.root and self.traced_func_name == "forward":
            self.graph._root_hooks = hooks_of(self.root)
        self.tensor_attrs = {}
        self._policy = policy = Policy(self, runs_leaves=has_examples or type(self) is not Tracer)
        self._decisions = policy.decisions
        try:
            added = session.open(
                self,
                self.root,
                policy,
                lambda: self._run_root(policy, function, is_method, concrete_args),
            )
        finally:
            self._policy = self._decisions = self._examples = None
        policy.state.refuse_replaced_tensors()
        for path, value in added.items():
            owner, _, name = path.rpartition(".")
            setattr(attribute_at(self.root, owner), name, value)
        if self._is_second_opinion:
            return self.graph
        policy.state.warn_of_dropped_effects()
        if policy.decisions.asks_for_grad_mode:
            self._try_other_grad_mode(
                root, concrete_args, example_inputs=example_inputs, example_kwargs=example_kwargs
            )
        return self.graph

    def _try_other_grad_mode(self, *args: Any, **kwargs: Any) -> None:
        second, attributes = copy.copy(self), set(vars(self.root))
        second._is_second_opinion = True
        try:
            with torch.set_grad_enabled(not torch.is_grad_enabled()):
                Tracer.trace(second, *args, **kwargs)
        except Exception:
            return  # The other mode stays refused.
        else:
            add_other_mode(self, second)
        finally:
            for name in vars(self.root).keys() - attributes - set(self.tensor_attrs.values()):
                del vars(self.root)[name]

    def _find_root(self, root: Root) -> tuple[nn.Module, Callable[..., Any], bool]:
        """The module, the function to trace, and whether that takes the module first."""
        function = getattr(root, self.traced_func_name) if isinstance(root, nn.Module) else root
        if not callable(function):
            raise TypeError(
                f"symbolic_trace needs a module or a function, but got a {type(root).__name__}"
            )
        owner = getattr(function, "__self__", None)
        if (
            isinstance(function, types.MethodType)
            and isinstance(owner, nn.Module)
            and (owner is root or function is root)
        ):
            return owner, function.__func__, True
        return root if isinstance(root, nn.Module) else nn.Module(), function, False

    def _run_root(
        self,
        policy: Policy,
        function: Callable[..., Any],
        is_method: bool,
        concrete_args: ConcreteArgs,
    ) -> dict[str, Any]:
        self._annotations = annotations_of(function)
        call, args = self.create_args_for_root(function, is_method, concrete_args)
        result = session.run(self, call, tuple(args), policy.tensors)
        result = policy.spell_out(result)
        if policy.decisions.refused:
            raise policy.decisions.refused
        annotation = self._annotations.get("return")
        self.create_node("output", "output", (self.create_arg(result),), {}, type_expr=annotation)
        session.settle_augmented(self)
        policy.tensors.copy_written_constants()
        return policy.state.finish()

    def create_args_for_root(
        self, root_fn: Callable[..., Any], is_module: bool, concrete_args: ConcreteArgs = None
    ) -> tuple[Callable[..., Any], list[Any]]:
        """Add the placeholders, and return a function and the arguments to call it with."""
        values = self._decisions.values.examples if self._decisions else {}
        return Inputs(self, root_fn, is_module).create(concrete_args, self._examples, values)

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        """Whether a call of `m` is one node. A module with hooks is one whatever this says."""
        return _C.is_leaf_module(m)

    def path_of_module(self, mod: nn.Module) -> str:
        path = self._path_of(mod)
        if path is None:
            raise refusal("module", type(mod).__name__)
        return path

    def call_module(
        self,
        m: nn.Module,
        forward: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        """Add a node for a leaf, or trace through any other module by calling `forward`."""
        return _C.call_module(self, m, forward, args, kwargs)

    def getattr(self, attr: str, attr_val: Any, parameter_proxy_cache: dict[str, Proxy]) -> Any:
        """What the program gets when it reads a parameter, a buffer or a submodule."""
        is_parameter = isinstance(attr_val, nn.Parameter)
        is_proxied = is_parameter or (self.proxy_buffer_attributes and isinstance(attr_val, Tensor))
        path = self._path_of(attr_val) if is_proxied else None
        if path is None:
            return attr_val
        if path not in parameter_proxy_cache:
            options: dict[str, Any] = {}
            if self.param_shapes_constant:
                options["proxy_factory_fn"] = lambda n: ParameterProxy(self, n, path, attr_val)
            parameter_proxy_cache[path] = self.create_proxy("get_attr", path, (), {}, **options)
        return parameter_proxy_cache[path]

    def get_fresh_qualname(self, prefix: str) -> str:
        return free_name(self.root, prefix)

    @_Derived
    def module_stack(self) -> dict[str, tuple[str, type]]:
        """The path and the class of each module that is being called, outermost first."""
        return session.module_stack(self)

    @_Derived
    def scope(self) -> Scope:
        return Scope(*_innermost(session.module_stack(self)))

    @_Derived
    def node_name_to_scope(self) -> dict[str, tuple[str, type | None]]:
        return {n.name: _innermost(n.meta.get("nn_module_stack", {})) for n in self.graph.nodes}

    @_Derived
    def submodule_paths(self) -> dict[nn.Module, str]:
        return {module: path for path, module in self.root.named_modules()}

    def _path_of(self, member: Any) -> str | None:
        path = session.path_of(self, member)
        if path is not None or (self._policy is not None and isinstance(member, Tensor)):
            return path
        root = self.root
        members = (*root.named_modules(), *root.named_parameters(), *root.named_buffers())
        return next((path for path, other in members if other is member), None)

    def _is_passing_layer(self, module: nn.Module) -> bool:
        return not module.state_dict() and self._path_of(module) is None

    def _create_rare_arg(self, a: Any) -> Argument:
        if not isinstance(a, (Tensor, nn.Module, torch.ScriptObject)):
            return super()._create_rare_arg(a)
        path = self.path_of_module(a) if isinstance(a, nn.Module) else self._path_of(a)
        if path is None and isinstance(a, nn.Parameter):
            raise refusal("parameter")
        node = self.create_node("get_attr", path or self._constant_path(a), (), {})
        if self._policy is not None and isinstance(a, Tensor):
            self._policy.tensors.note_read(a, node)
        return node

    def _constant_path(self, constant: Any) -> str:
        if constant not in self.tensor_attrs:
            path = session.held_at(self, constant) if self._policy is not None else None
            if not (
                path
                and has_attribute(self.root, path)
                and attribute_at(self.root, path) is constant
            ):
                is_tensor = isinstance(constant, Tensor)
                path = self.get_fresh_qualname(
                    "_tensor_constant" if is_tensor else "_torchbind_obj"
                )
                setattr(self.root, path, constant)
            self.tensor_attrs[constant] = path
        return self.tensor_attrs[constant]


def _innermost(stack: Mapping[str, tuple[str, type]]) -> tuple[str, type | None]:
    return [("", None), *stack.values()][-1]


def wrap(fn_or_name: _T) -> _T:
    """Make each call of a global function with a proxy one node. Use it at a module's top level."""
    name = fn_or_name if isinstance(fn_or_name, str) else getattr(fn_or_name, "__name__", None)
    if name is None:
        raise TypeError(f"wrap needs a function or its name, but got a {type(fn_or_name).__name__}")
    frame = sys._getframe(1)
    if frame.f_code.co_name != "<module>":
        raise NotImplementedError("wrap must be called at the top level of a module")
    frame.f_globals.setdefault("__fxx_wrapped__", set()).add(name)
    return fn_or_name


@hidden_from_dynamo
def symbolic_trace(
    root: Root,
    concrete_args: ConcreteArgs = None,
    *,
    example_inputs: tuple[Any, ...] | None = None,
    example_kwargs: Mapping[str, Any] | None = None,
) -> GraphModule:
    """Capture a module or a function as a graph of its calls. The model is left as it was.

    Args:
        concrete_args: the value to fix for some of the parameters, by name.
        example_inputs, example_kwargs: a call whose sizes and types settle the program's branches.
            The result checks on each call that they go the same way. No data is read.

    Raises:
        TraceError: if the program does something that a graph cannot repeat.
    """
    tracers = [Tracer()]
    holder = root if isinstance(root, nn.Module) else getattr(root, "__self__", None)
    attributes = set(getattr(holder, "__dict__", ()))
    try:
        graph = tracers[0].trace(
            root, concrete_args, example_inputs=example_inputs, example_kwargs=example_kwargs
        )
        has_examples = example_inputs is not None or example_kwargs is not None
        if not has_examples and (defaults := defaults_in_doubt(graph)):
            tracers.append(second := Tracer())
            second._is_second_opinion = True
            second._left_out = {node.target for node in defaults}
            with contextlib.suppress(Exception):  # The call with the defaults then stays refused.
                other = second.trace(root, concrete_args)
                allow_defaults(graph, defaults, other, [tracer.root for tracer in tracers])
        return GraphModule(tracers[0].root, graph, getattr(root, "__name__", type(root).__name__))
    finally:
        for tracer in tracers:
            for path in set(tracer.tensor_attrs.values()) - attributes:
                vars(tracer.root).pop(path, None)
