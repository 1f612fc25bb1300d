"""Answers what the program asks about a proxy, and makes the traced module check each answer."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Iterator, KeysView, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from fxx import _C
from fxx._assumptions import Assumption, Step, assume
from fxx._C import Attribute, Proxy, session
from fxx._names import type_name
from fxx._tracing.errors import TraceError, refusal, users_line
from fxx._tracing.values import UNKNOWN, Values
from fxx.export._support import CONSTANT_TYPES
from fxx.node import Node, map_aggregate, map_arg

if TYPE_CHECKING:
    from fxx._symbolic_trace import Tracer


class Decisions:
    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self.values = Values(tracer.graph, tracer.root)
        self._shown: dict[str, tuple[Proxy, set[Callable[[Any], str]]]] = {}
        self.asks_for_grad_mode = False
        self._identified: list[Proxy] = []
        self.refused: TraceError | None = None
        """A program that catches this goes on down a path that it never takes on real tensors."""

    def record(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Proxy:
        return self._tracer.create_proxy("call_function", function, args, kwargs)

    # Where torch.fx would refuse, the check is a node.

    def truth(self, proxy: Proxy) -> bool:
        value = self._value_of(proxy, bool)
        if value is not UNKNOWN:
            self._require(self._is(proxy, value), f"this condition was {value}")
            if isinstance(proxy, Attribute) and proxy.attr == "requires_grad":
                self.asks_for_grad_mode = True
            return bool(value)
        ahead = session.check_ahead(self._tracer)
        if ahead is None:
            raise self._refusal("branch")
        truth, join = ahead
        if join < 0:
            self._require(self._is(proxy, truth))
        else:
            session.excuse_until(self._tracer, join, self.record(bool, self._is(proxy, not truth)))
        return truth

    def fail_unless_excused(self) -> None:
        self._require(False)

    def settle(self, proxy: Proxy, convert: Callable[[Any], Any], guess: Any = UNKNOWN) -> Any:
        """`convert` of the proxy's value, as a plain object."""
        value = self.values.of(proxy.node, convert)
        if value is UNKNOWN and (value := guess) is UNKNOWN:
            raise self._refusal("number")
        is_plain = convert in (operator.index, str)
        return self._fix(proxy if is_plain else self.record(convert, proxy), value)

    def settle_constant(self, proxy: Proxy) -> Any:
        value = self._value_of(proxy, lambda value: value)
        if not isinstance(value, (*CONSTANT_TYPES, torch.Size)):
            raise self._refusal("number")
        return self._fix(proxy, value)

    def _value_of(self, proxy: Proxy, convert: Callable[[Any], Any]) -> Any:
        """Code for inference often keeps a cache for each device, so that is guessed."""
        value = self.values.of(proxy.node, convert)
        if value is UNKNOWN:
            devices = (tensor.device for tensor in self._tracer.root.parameters())
            guess = _on_device(proxy.node, next(devices, torch.device("cpu")))
            return guess if guess is UNKNOWN else convert(guess)
        return value

    def _fix(self, proxy: Proxy, value: Any) -> Any:
        self._require(self.record(operator.eq, proxy, value), f"this was {value!r}")
        return value

    def knows_length(self, proxy: Proxy) -> bool:
        return self.values.of(proxy.node, len) is not UNKNOWN

    def iterate(self, proxy: Proxy) -> Iterator[Any]:
        if not self.knows_length(proxy):
            raise self._refusal("iterate")
        kind = self.values.type_of(proxy.node)
        if issubclass(kind, (Mapping, KeysView)):
            return iter(list(self.settle(proxy, list)))
        items = proxy if issubclass(kind, (Sequence, torch.Tensor)) else self.record(list, proxy)
        return iter([items[i] for i in range(self.settle(items, len))])

    def _is(self, proxy: Proxy, truth: bool) -> Proxy:
        return proxy if truth else self.record(operator.not_, proxy)

    def _require(self, condition: Any, traced: str | None = None) -> Proxy:
        """`traced` says what the examples gave. Without it, the check is the program's own."""
        for excuse in session.excuses(self._tracer):
            condition = excuse if condition is False else excuse | self.record(bool, condition)
        message = (
            _message(traced) if traced else f"this check of the model fails:\n  {users_line()}"
        )
        return self.record(torch._assert, condition, message)

    def _refusal(self, reason: str) -> TraceError:
        error = refusal(reason)
        error.__cause__ = self.values.failure
        if reason != "number":  # Code in C asks for numbers merely to find out if it has one.
            self.refused = self.refused or error
        return error

    # A string that shows a proxy, as in `f"{x.shape[0]} rows"`, reads `Proxy(name)` as in torch.fx,
    # which will do for a message. When the program looks into one, or gives it to a node, each such
    # part is replaced by the value, which is then checked.

    def show(self, proxy: Proxy, convert: Callable[[Any], str], spec: str = "") -> str:
        """What the program gets for `convert(proxy)`."""
        text = f"Proxy({proxy.node.name}{spec and ':'}{spec})"
        self._shown.setdefault(text, (proxy, set()))[1].add(convert)
        session.note_text(self._tracer)
        return text

    def spell_out(self, value: Any) -> Any:
        return map_aggregate(value, self._spell_leaf, mutable=True) if self._shown else value

    def _spell_leaf(self, value: Any) -> Any:
        if isinstance(value, str) and "Proxy(" in value:
            return re.sub("|".join(map(re.escape, self._shown)), self._true_text, value)
        return value

    def _true_text(self, match: re.Match[str]) -> str:
        proxy, conversions = self._shown[match[0]]
        try:
            value = self.settle_constant(proxy)
            (text,) = {convert(value) for convert in conversions}
        except ValueError:  # It has no example, or was shown in two ways that differ.
            self.refused = self.refused or refusal("text")
            raise self.refused from None
        return text

    # Where torch.fx would silently answer for the Proxy object, the check is an assumption.

    def is_same(self, a: Any, b: Any) -> bool:
        if a is b:
            return True
        proxy, other = (a, b) if isinstance(a, Proxy) else (b, a)
        if isinstance(other, Proxy | torch.Tensor):
            same = self.record(operator.is_, a, b)
            answer = self.values.of(same.node, bool) is True
            self._require(self._is(same, answer), f"this condition was {answer}")
            return answer
        if not isinstance(other, CONSTANT_TYPES):
            return False
        is_possible = self.values.type_of(proxy.node) is type(other)
        answer = is_possible and self.values.of(proxy.node, lambda value: value is other) is True
        step = (operator.is_ if answer else operator.is_not, other)
        self._assume(proxy, (step,), f"was {'' if answer else 'not '}{other!r}")
        return answer

    def address_of(self, value: Any) -> int:
        """Two inputs that are one tensor have one address."""
        if not isinstance(value, Proxy) or value.node.op != "placeholder":
            return id(value)
        if not any(other is value for other in self._identified):
            for other in self._identified:
                if _C.unwatched(self.is_same, other, value):
                    return id(other)
            self._identified.append(value)
        return id(value)

    def is_instance(self, proxy: Proxy, classes: Any) -> bool:
        parts = _classes_in(classes)
        # Libraries ask this to find out whether they are being traced.
        if any(cls.__name__ == "Proxy" and cls.__module__ in _PROXY_MODULES for cls in parts):
            return True
        if isinstance(proxy, classes):
            return True
        kind = self.values.type_of(proxy.node)
        answer = (
            self.values.of(proxy.node, lambda v: isinstance(v, classes))
            if self.values.examples and kind not in (int, float, bool)
            else UNKNOWN
        )
        answer = issubclass(kind, classes) if answer is UNKNOWN else answer
        names = " or ".join(map(type_name, parts))
        step = (isinstance, parts[0] if len(parts) == 1 else parts)
        self._assume(proxy, _steps(step, answer), f"was {'a' if answer else 'no'} {names}")
        return bool(answer)

    def has_attribute(self, proxy: Proxy, name: str) -> bool:
        answer = self.values.of(proxy.node, lambda value: hasattr(value, name))
        if answer is UNKNOWN:
            answer = hasattr(self.values.type_of(proxy.node), name)
        self._assume(
            proxy, _steps((hasattr, name), answer), f"had {'a' if answer else 'no'} .{name}"
        )
        return bool(answer)

    def is_callable(self, proxy: Proxy) -> bool:
        answer = issubclass(self.values.type_of(proxy.node), Callable)  # type: ignore[arg-type]
        self._assume(proxy, _steps((callable,), answer), f"was {'' if answer else 'not '}callable")
        return answer

    def type_of(self, proxy: Proxy) -> type:
        kind = self.values.type_of(proxy.node)
        self._assume(proxy, ((type,), (operator.is_, kind)), f"was exactly a {type_name(kind)}")
        return kind

    def assume_result(self, call: Step, result: Any, name: str) -> None:
        """For a call that reads the thread's state. It is made again at this point of the graph."""
        self.asks_for_grad_mode |= call[0] is torch.is_grad_enabled
        last = self._tracer.graph._root.prev
        steps = (call, (operator.eq, result))
        if last.op != "root" and all(a[0] != steps for a in last.meta.get("assumptions", ())):
            assume(last, Assumption(steps, _message(f"{name}() was {result}"), False))

    def _assume(self, proxy: Proxy, steps: tuple[Step, ...], fact: str) -> None:
        node = proxy.node
        if node.op != "get_attr" and all(a[0] != steps for a in node.meta.get("assumptions", ())):
            name = node.target if node.op == "placeholder" else node.name
            assume(node, Assumption(steps, _message(f"{name!r} {fact}")))


_PROXY_MODULES = ("fxx.proxy", "torch.fx.proxy")


def _on_device(node: Node, device: torch.device) -> Any:
    """The value of a node that depends only on the device of a tensor."""
    if node.target is getattr and node.args[1] == "device":
        return device
    if node.target not in (getattr, str, operator.contains, operator.eq, operator.ne):
        return UNKNOWN
    values = {source: _on_device(source, device) for source in node.all_input_nodes}
    if any(value is UNKNOWN for value in values.values()):
        return UNKNOWN
    return node.target(*map_arg(node.args, values.__getitem__))


def _classes_in(classes: Any) -> tuple[type, ...]:
    parts = classes if isinstance(classes, tuple) else getattr(classes, "__args__", None)
    return (classes,) if parts is None else tuple(c for part in parts for c in _classes_in(part))


def _steps(step: Step, answer: bool) -> tuple[Step, ...]:
    return (step,) if answer else (step, (operator.not_,))


def _message(traced: str) -> str:
    return (
        f"when this module was traced, {traced}, and the graph depends on that:\n  {users_line()}\n"
        "Trace it again for such a call, with example_inputs or concrete_args."
    )
