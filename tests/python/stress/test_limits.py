"""Values and programs far beyond real use are served or refused, and never crash or hang."""

import pytest
import torch
from torch.testing import assert_close

import fxx
from compile_helpers import thrice
from fxx.export import Dim, ExportError, export
from helpers import Call
from stress_helpers import Net, nothing_changes

TOO_DEEP = (ValueError, RecursionError)
DYNAMIC = {"dynamic_shapes": (({0: Dim.AUTO},),)}


def nested(leaf, depth):
    for level in range(depth):
        leaf = ([leaf], (leaf,), {0: leaf})[level % 3]
    return leaf


def innermost(value):
    while not isinstance(value, torch.Tensor):
        value = value[0]
    return value


def cyclic(leaf):
    value = [leaf]
    value.append({"again": value})
    return value


def doubling(leaf):
    """It has 80 containers, and 2 ** 80 paths through them."""
    for _ in range(80):
        leaf = (leaf, leaf)
    return leaf


MONSTERS = {"deep": lambda leaf: nested(leaf, 20_000), "cyclic": cyclic, "doubling": doubling}
monsters = pytest.mark.parametrize("monster", MONSTERS.values(), ids=MONSTERS)


@pytest.fixture(autouse=True)
def _eager_works_as_before():
    with nothing_changes(Net()):
        yield


def test_ninety_levels_are_exported():
    model = Call(lambda value: nested(innermost(value) + 1, 90))
    module = export(model, (nested(torch.ones(2), 90),)).module()
    x = torch.randn(2)
    assert_close(innermost(module(nested(x, 90))), x + 1)


@monsters
def test_export_refuses_such_an_input(monster):
    with pytest.raises(TOO_DEEP, match=r"nest|parts"):
        export(Call(lambda value: innermost(value) + 1), (monster(torch.ones(2)),))


@monsters
def test_export_refuses_such_a_result(monster):
    with pytest.raises(TOO_DEEP, match=r"nest|parts"):
        export(Call(lambda x: monster(x + 1)), (torch.ones(2),))


@monsters
def test_program_rejects_such_an_input(monster):
    module = export(Call(lambda value: value[0] + 1), ([torch.ones(2)],)).module()
    with pytest.raises((fxx.export.InputError, *TOO_DEEP)):
        module(monster(torch.ones(2)))


@pytest.mark.parametrize("monster", [cyclic, doubling])
def test_model_may_hold_such_a_value(monster):
    model = Call(lambda x: x + innermost(model.extra))
    model.extra = monster(torch.randn(2))
    x = torch.randn(2)
    assert_close(export(model, (torch.ones(2),)).module()(x), model(x))


def test_model_that_holds_too_deep_a_value_is_refused():
    model = Call(lambda x: x + innermost(model.extra))
    model.extra = MONSTERS["deep"](torch.randn(2))
    with pytest.raises(RecursionError, match="nested"):
        export(model, (torch.ones(2),))


@monsters
def test_tracing_refuses_such_a_result(monster):
    with pytest.raises(TOO_DEEP):
        fxx.symbolic_trace(lambda x: monster(x + 1))
    with pytest.raises(TOO_DEEP):
        fxx.symbolic_trace(lambda x: (f"{x}", monster(x + 1))[1])


@monsters
def test_node_refuses_such_an_argument(monster):
    graph = fxx.Graph()
    with pytest.raises(TOO_DEEP):
        graph.output(monster(graph.placeholder("x")))
    assert len(graph.nodes) == 1


@monsters
def test_compile_takes_and_gives_such_values(monster):
    takes = fxx.compile(lambda value: innermost(value) + 1)
    gives = fxx.compile(lambda x: monster(x + 1))
    for x in torch.randn(3, 2):
        assert_close(takes(monster(x)), x + 1)
        assert_close(innermost(gives(x)), x + 1)


def test_compile_meets_endless_recursion_as_eager_does():
    def descend(x):
        return descend(x + 1)

    with pytest.raises(RecursionError):
        fxx.compile(descend)(torch.ones(1))


def test_compile_does_not_resume_after_a_very_deep_break():
    def descend(x, depth, captured):
        captured.append(torch.compiler.is_compiling())
        x = x + 1 if x.sum() > 0 else x - 1
        return descend(x, depth - 1, captured) if depth > 0 else x

    compiled = fxx.compile(descend)
    for x in torch.ones(2), -torch.ones(2), torch.full((2,), 3.0):
        captured = []
        assert torch.equal(compiled(x, 400, captured), descend(x, 400, []))
        assert len(captured) == 401
        assert all(captured[:200])
        assert not any(captured[300:])


def endless(x):
    while True:
        x = x + 1


def test_export_stops_an_endless_loop():
    with pytest.raises(ExportError, match=r"(?s)more than a million.*x = x \+ 1"):
        export(Call(endless), (torch.ones(1),))


def test_tracing_stops_an_endless_loop():
    with pytest.raises(fxx.proxy.TraceError, match="million"):
        fxx.symbolic_trace(endless)


def test_export_stops_an_expression_that_grows_without_end():
    def fn(x):
        n = x.shape[0]
        while True:
            n = (3 * n + 1) % 1009

    with pytest.raises(ExportError, match="more than a million"):
        export(Call(fn), (torch.ones(4),), **DYNAMIC)


def test_expression_of_fifty_thousand_operations_is_computed():
    def fn(x):
        n = x.shape[0]
        for _ in range(10_000):
            n = (n * n + n // 2 + 1) % 1009
        return x + n

    module = export(Call(fn), (torch.ones(4),), **DYNAMIC).module()
    compiled = fxx.compile(fn, dynamic=True)
    for x in (torch.randn(5), torch.randn(7)):
        assert_close([module(x), *thrice(compiled, x)], [fn(x)] * 4)
