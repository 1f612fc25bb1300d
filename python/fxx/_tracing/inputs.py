"""Makes the placeholders, and the values that the traced function is called with."""

from __future__ import annotations

import inspect
import operator
import types
import warnings
from collections.abc import Callable, Mapping
from inspect import Parameter
from typing import TYPE_CHECKING, Any

import torch
from torch.utils import _pytree as pytree

from fxx._assumptions import Assumption, assume
from fxx._names import signature_of
from fxx.codegen import FlatInputs
from fxx.export._support import CONSTANT_TYPES
from fxx.node import Node
from fxx.proxy import Proxy

if TYPE_CHECKING:
    from fxx._symbolic_trace import Tracer

Examples = tuple[tuple[Any, ...], Mapping[str, Any]]
_STARS: dict[Any, str] = {Parameter.VAR_POSITIONAL: "*", Parameter.VAR_KEYWORD: "**"}


class PHBase:
    """In `concrete_args`, this marks a part that stays an input."""

    def __repr__(self) -> str:
        return "PH"


def assert_is_none(value: Any, message: str) -> None:
    if value is not None:
        raise AssertionError(message)


def annotations_of(function: Callable[..., Any]) -> Mapping[str, Any]:
    inner = inspect.unwrap(function)
    try:
        if not getattr(inner, "__annotations__", None):
            return {}
        return inspect.get_annotations(inner, eval_str=True)
    except Exception:  # They may name what only a type checker imports.
        return {}


class Inputs:
    def __init__(self, tracer: Tracer, function: Callable[..., Any], is_method: bool) -> None:
        self._tracer, self._function = tracer, function
        self._receiver = [tracer.root] if is_method else []
        bound = types.MethodType(function, tracer.root) if is_method else function
        self._signature = signature_of(bound)
        self._annotations = tracer._annotations

    def create(
        self, concrete: Any, examples: Examples | None, values: dict[Node, Any]
    ) -> tuple[Callable[..., Any], list[Any]]:
        """A function to trace and its arguments. `values` gets the example of each placeholder."""
        parameters = self._signature.parameters
        is_spread, concrete = isinstance(concrete, tuple), self._by_name(concrete)
        given = self._bind(examples, concrete) if examples else None
        # Only a function's own code can be made to take its stars as plain parameters.
        is_plain = isinstance(self._function, types.FunctionType) and not hasattr(
            self._function, "__wrapped__"
        )
        arguments: dict[str, Any] = {}
        has_gap = False
        for name, parameter in parameters.items():
            if name in concrete:
                arguments[name] = self._specialize(parameter, concrete[name])
            elif given is not None and name in given:
                arguments[name] = self._exemplify(parameter, given[name], has_gap, values)
            elif (
                given is None
                and name not in self._tracer._left_out
                and (is_plain or parameter.kind not in _STARS)
            ):
                arguments[name] = self._placeholder(
                    _STARS.get(parameter.kind, "") + name, parameter
                )
            else:
                has_gap = True
        if any(not pytree.tree_is_leaf(value) for value in concrete.values()):
            self._flatten_inputs(arguments, is_spread)
        return self._caller(arguments), [*self._receiver, *arguments.values()]

    def _by_name(self, concrete: Any) -> dict[str, Any]:
        names = [name for name, p in self._signature.parameters.items() if p.kind not in _STARS]
        if isinstance(concrete, tuple):
            for position, (name, parameter) in enumerate(self._signature.parameters.items()):
                if parameter.kind is Parameter.VAR_POSITIONAL and len(concrete) > len(names):
                    first = dict(zip(names[:position], concrete, strict=False))
                    return first | {name: concrete[position:]}
            if len(concrete) != len(names):
                raise RuntimeError(
                    f"Tracing expected {len(names)} concrete arguments but got {len(concrete)}"
                )
            return dict(zip(names, concrete, strict=True))
        by_name = {name.lstrip("*"): value for name, value in (concrete or {}).items()}
        if unknown := by_name.keys() - self._signature.parameters.keys():
            raise TypeError(
                f"concrete_args has {unknown.pop()!r}, but the parameters are {', '.join(names)}"
            )
        return by_name

    def _bind(self, examples: Examples, concrete: dict[str, Any]) -> dict[str, Any]:
        given = self._signature.bind_partial(*examples[0], **examples[1]).arguments
        for name, parameter in self._signature.parameters.items():
            is_required = parameter.default is Parameter.empty and parameter.kind not in _STARS
            if is_required and name not in given and name not in concrete:
                raise TypeError(f"the examples lack the argument {name!r}")
        return given

    def _placeholder(self, name: str, parameter: Parameter, *, typed: bool = True) -> Proxy:
        default = () if parameter.default is Parameter.empty else (parameter.default,)
        annotation = (
            self._annotations.get(parameter.name) if typed and name == parameter.name else None
        )
        return self._tracer.create_proxy("placeholder", name, default, {}, type_expr=annotation)

    def _specialize(self, parameter: Parameter, value: Any) -> Any:
        """The nodes are those of torch.fx."""
        name = parameter.name
        leaves, spec = pytree.tree_flatten(value)
        for index, leaf in enumerate(leaves):
            proxy = self._placeholder(f"{name}_{index + 1}", parameter, typed=False)
            message = f"{name} has been specialized to have value {leaf} but got another value"
            if isinstance(leaf, PHBase):
                leaves[index] = proxy
            elif leaf is None:
                self._tracer.create_proxy("call_function", assert_is_none, (proxy, message), {})
            elif isinstance(leaf, CONSTANT_TYPES):
                self._tracer.create_proxy(
                    "call_function", torch._assert, (operator.eq(proxy, leaf), message), {}
                )
            elif isinstance(leaf, torch.Tensor):
                assume(proxy.node, Assumption(((torch.equal, leaf.detach().clone()),), message))
            else:
                warnings.warn(
                    f"the traced module cannot check that {name} keeps its value", stacklevel=2
                )
        return pytree.tree_unflatten(leaves, spec)

    def _exemplify(
        self, parameter: Parameter, example: Any, by_name: bool, values: dict[Node, Any]
    ) -> Any:
        def one(name: str, value: Any, keyword_only: bool) -> Any:
            proxy = self._placeholder(name, parameter)
            if keyword_only:  # Its position would be another parameter's.
                proxy.node.meta["keyword_only"] = True
            values[proxy.node] = pytree.tree_map(lambda leaf: leaf, value)
            if type(value) in (int, float) or not isinstance(value, CONSTANT_TYPES):
                return proxy
            test = operator.is_ if value is None else operator.eq
            message = (
                f"this module was traced for {name}={value!r}. Trace it again for another value."
            )
            assume(proxy.node, Assumption(((test, value),), message))
            return value

        if parameter.kind is Parameter.VAR_POSITIONAL:
            return tuple(one(f"{parameter.name}_{i}", v, False) for i, v in enumerate(example))
        if parameter.kind is Parameter.VAR_KEYWORD:
            return {name: one(name, value, True) for name, value in example.items()}
        return one(parameter.name, example, by_name)

    def _flatten_inputs(self, arguments: dict[str, Any], is_spread: bool) -> None:
        """With a container among the concrete arguments, each of its leaves is a placeholder."""
        kept: dict[str, Any] = {}
        for name, value in arguments.items():
            kind = self._signature.parameters[name].kind
            if is_spread and kind is Parameter.VAR_POSITIONAL and isinstance(value, tuple):
                kept |= {f"{name}_{i}": item for i, item in enumerate(value, 1)}
            elif kind not in _STARS or isinstance(value, Proxy) or value:
                kept[name] = value
        spec = pytree.tree_structure(tuple(kept.values()))
        if not all(child.is_leaf() for child in spec.children()):
            self._tracer.graph.set_codegen(FlatInputs(list(kept), spec))

    def _caller(self, arguments: dict[str, Any]) -> Callable[..., Any]:
        function, signature, skipped = self._function, self._signature, len(self._receiver)
        has_starred_proxy = any(
            signature.parameters[name].kind in _STARS and isinstance(value, Proxy)
            for name, value in arguments.items()
        )

        def call(*values: Any) -> Any:
            named = dict(zip(arguments, values[skipped:], strict=True))
            if has_starred_proxy:
                return _without_stars(function, values[:skipped], named)
            bound = inspect.BoundArguments(signature, named)
            return function(*values[:skipped], *bound.args, **bound.kwargs)

        return call


def _without_stars(function: Any, receiver: tuple[Any, ...], named: dict[str, Any]) -> Any:
    """Call a copy of the function in which `*args` and `**kwargs` are ordinary parameters."""
    code, count = function.__code__, len(receiver) + len(named)
    flags = code.co_flags & ~(inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
    plain = code.replace(
        co_argcount=count, co_posonlyargcount=0, co_kwonlyargcount=0, co_flags=flags
    )
    copy = types.FunctionType(plain, function.__globals__, closure=function.__closure__)
    return copy(*receiver, **named)
