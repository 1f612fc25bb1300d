"""One call of a backend with symbolic sizes, and a test of what it then assumed.

As under Dynamo, the example inputs are real tensors and symbolic ints, and a `TracingContext`
holds the fake mode that knows the symbolic twin of each tensor. A backend that never enters that
mode has assumed only what it asked the symbols, and usually nothing.

Importing this module imports sympy, so graphs in which nothing varies do without it.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, TypeAlias

import torch
import torch._higher_order_ops.auto_functionalize
from torch import Tensor, fx
from torch._dynamo.source import LocalSource
from torch._guards import TracingContext, tracing
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.symbolic_shapes import (
    SYMPY_INTERP,
    DimDynamic,
    ShapeEnv,
    StatelessSymbolicContext,
)

from fxx._torch_versions import AOT_AUTOGRADS_MARK
from fxx.compiler._calls import example_of
from fxx.compiler._errors import NeedsRealTensors

# For each input, None if it is known to keep its layout, or a bit for each size that may change.
Varying: TypeAlias = Sequence[int | None]


def measure(inputs: Sequence[Any], varying: Varying) -> list[Any]:
    """All the numbers about the inputs that may be others on another call."""
    numbers: list[Any] = []
    for value, dimensions in zip(inputs, varying, strict=True):
        if dimensions is None:
            continue
        if isinstance(value, Tensor):
            numbers += (*value.shape, *value.stride(), value.storage_offset())
        else:
            numbers.append(value)
    return numbers


@dataclasses.dataclass(frozen=True)
class Variant:
    compiled: Callable[..., Any]
    accepts: Callable[[list[Any]], bool] = lambda numbers: True
    sizes: Sequence[int] = ()
    """Which of the measured numbers it takes after the inputs."""


class _Mode(FakeTensorMode):  # type: ignore[no-untyped-call]
    """Notes what the backend does with it."""

    is_watching = False
    may_trace = True
    was_entered = False
    saw_other_trace = False

    def __enter__(self) -> Any:
        if self.is_watching and not self.may_trace:
            raise NeedsRealTensors("this graph has floats, which a trace must not see")
        self.was_entered |= self.is_watching
        return super().__enter__()


# Not part of the hook itself, because backends pickle the graph to look it up in their caches.
_current_mode: ContextVar[_Mode] = ContextVar("mode")


def compile_variant(
    compiler: Callable[[fx.GraphModule, list[Any]], Callable[..., Any]],
    gm: fx.GraphModule,
    examples: Sequence[Any],
    varying: Varying,
    may_trace: bool,
) -> Variant:
    """Takes over `gm`. No example may be a view with symbolic sizes: its base would need some."""
    # Numbers from data are kept out of the backend's graphs, so every symbol has a guard.
    env = ShapeEnv(
        duck_shape=False, allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False
    )
    _share_rules_with_mode()
    mode = _Mode(shape_env=env, allow_non_fake_inputs=True)
    fakes = [
        _symbolic(mode, *each) for each in zip(gm.graph.nodes, examples, varying, strict=False)
    ]
    symbols, numbers = measure(fakes, varying), measure(examples, varying)
    sizes = _take_sizes(gm, symbols, fakes)
    given = [x if isinstance(x, Tensor) else fake for x, fake in zip(examples, fakes, strict=True)]

    mode.is_watching, mode.may_trace = True, may_trace
    token = _current_mode.set(mode)
    try:
        with tracing(TracingContext(mode)), gm.register_forward_pre_hook(_before_trial_run):
            compiled = compiler(gm, given + [symbols[i] for i in sizes])
    finally:
        _current_mode.reset(token)

    if mode.saw_other_trace:
        return Variant(compiled, numbers.__eq__, sizes)
    if not mode.was_entered and not env.guards:
        return Variant(compiled, sizes=sizes)
    return Variant(_without_marks(compiled), _guards(env, symbols), sizes)


def _share_rules_with_mode() -> None:
    """Higher-order operators look up their rule by the exact class of a mode. A custom operator
    that writes to its arguments becomes one."""
    for operator in torch._ops._higher_order_ops.values():
        if rule := operator.python_key_table.get(FakeTensorMode):
            operator.python_key_table[_Mode] = rule


def _without_marks(compiled: Callable[..., Any]) -> Callable[..., Any]:
    """AOTAutograd leaves notes for Dynamo on its results, which would fail the next guards."""

    def run(*inputs: Any) -> Any:
        results = compiled(*inputs)
        for result in results:
            if notes := getattr(result, "__dict__", None):
                notes.pop(AOT_AUTOGRADS_MARK, None)
        return results

    return run


def _symbolic(mode: _Mode, node: fx.Node, value: Any, dimensions: int | None) -> Any:
    env, source = mode.shape_env, LocalSource(node.name)
    assert env is not None
    if type(value) is int:
        symbol = env.create_unspecified_symbol(value, source, DimDynamic.DYNAMIC)
        value = env.create_symintnode(symbol, hint=value, source=source)
    elif isinstance(value, Tensor) and dimensions and value.dim() > 0:
        kinds = [
            DimDynamic.DYNAMIC if dimensions >> d & 1 else DimDynamic.STATIC
            for d in range(value.dim())
        ]
        context: Any = StatelessSymbolicContext(dynamic_sizes=kinds)
        value = mode.from_tensor(
            value, static_shapes=False, source=source, symbolic_context=context
        )
    elif isinstance(value, Tensor):
        value = mode.from_tensor(value, static_shapes=True)
    node.meta["example_value"] = value
    return value


def _take_sizes(gm: fx.GraphModule, symbols: list[Any], fakes: list[Any]) -> list[int]:
    """Make each symbol an input of its own. Inductor's caches keep no guards on any other."""
    seen = {x.node.expr for x in fakes if isinstance(x, torch.SymInt)}
    sizes = []
    with gm.graph.inserting_before(next(n for n in gm.graph.nodes if n.op != "placeholder")):
        for i, size in enumerate(symbols):
            if (
                isinstance(size, torch.SymInt)
                and size.node.expr.is_Symbol
                and size.node.expr not in seen
            ):
                seen.add(size.node.expr)
                sizes.append(i)
                node = gm.graph.placeholder(str(size))
                node.target, node.meta["example_value"] = node.name, size
    gm.recompile()
    return sizes


def _before_trial_run(gm: torch.nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """A run on the real examples must fix no symbol. A trace without our symbols fixes all."""
    mode, keys = _current_mode.get(None), torch._C._TorchDispatchModeKey
    if mode is None:
        return None
    active = torch._C._get_dispatch_mode(keys.FAKE)
    fake_modes = {active, *(x.fake_mode for x in inputs if isinstance(x, FakeTensor))} - {None}
    if fake_modes:
        mode.saw_other_trace |= fake_modes != {mode}
        return None
    is_recorded = torch._C._get_dispatch_mode(keys.PROXY) is not None or torch._C._is_tracing()
    mode.saw_other_trace |= is_recorded
    return tuple(map(example_of, inputs))


def _guards(env: ShapeEnv, symbols: list[Any]) -> Callable[[list[Any]], bool]:
    ints = {i: symbol for i, symbol in enumerate(symbols) if not isinstance(symbol, float)}
    sources = [LocalSource(str(i)) for i in ints]
    guards = env.produce_guards(list(ints.values()), sources, ignore_static=False)
    code = " and ".join(f"({guard})" for guard in guards) or "True"
    for i, source in zip(ints, sources, strict=True):
        code = code.replace(f"L[{source.local_name!r}]", f"L[{i}]")
    holds = eval(f"lambda L: {code}", dict(SYMPY_INTERP))

    def accepts(numbers: list[Any]) -> bool:
        try:
            return bool(holds(numbers))
        except (ArithmeticError, ValueError):  # An earlier guard may divide by what is now zero.
            return False

    return accepts
