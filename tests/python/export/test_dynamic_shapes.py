"""Sizes that vary: how they are declared, kept symbolic, checked and reported."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import fxx
from export_helpers import FORMS, export_dynamic
from fxx.export import AdditionalInputs, Dim, ExportError, InputError, ShapesCollection, dims
from helpers import Call, operators, peer_fails_before, run_python

N = ({0: Dim("n")},)


class Pair(nn.Module):
    def forward(self, x, y):
        return x.sum() + y.sum()


SIZED = {
    "arithmetic": lambda x: x.new_ones((x.shape[0] * 3 + 1) // 2 - x.shape[0] % 2),
    "negative_rounding": lambda x: x * (-x.shape[0] // 4) + (-x.shape[0] % 3),
    "floats": lambda x: x / x.shape[0] ** 0.5 + math.ceil(x.shape[0] / 3),
    "extremes": lambda x: x[: torch.sym_min(x.shape[0], 4)] * torch.sym_max(x.shape[0], 6),
    "builtins": lambda x: x[: min(x.shape[0], 4)] * max([3, *x.shape]) * (1 << x.shape[0] % 3),
    "view": lambda x: x.view(x.shape[0], 2, -1).transpose(1, 2).reshape(-1, 2),
    "quotient": lambda x: x.reshape(x.shape[0], x.numel() // x.shape[0]),
    "slices": lambda x: torch.cat([x[1:] - x[:-1], x[::2], x[-2:], x[:100]]),
    "last_row": lambda x: x[-1] + x[x.shape[0] // 2],
    "mask": lambda x: torch.ones(x.shape[0], x.shape[0]).tril() @ x,
    "arange": lambda x: x * torch.arange(x.shape[0])[:, None],
    "broadcast": lambda x: x[:, None] + x[None] + x.expand(2, *x.shape)[1],
    "chunks": lambda x: torch.cat(x.chunk(2, dim=1)[::-1], 1),
    "convolution": lambda x: F.conv1d(x.T[None], x.new_ones(2, 4, 3), stride=2, padding=1),
    "pooling": lambda x: F.avg_pool2d(F.max_pool2d(x[None], 3, 2, 1), 2, ceil_mode=True),
    "interpolation": lambda x: F.interpolate(x[None, None], scale_factor=1.5).flatten(),
    "no_rule": lambda x: (y := torch.fft.rfft(x, dim=0).abs()).reshape(y.shape[0] * 4),
    "smaller_side": lambda x: (s := torch.linalg.svdvals(x)) * s.shape[0],
    "selection": lambda x: x[x > 0].sum() * x.shape[0],
    "assignment": lambda x: (y := x.clone(), y[-1].zero_(), y.index_fill_(1, x.argmax(1), 7))[0],
    "size_as_result": lambda x: (x + 1, x.shape[0] * 2),
}


@pytest.mark.parametrize("example", [1, 6])
@pytest.mark.parametrize("name", SIZED)
def test_other_sizes_equal_eager(name, example):
    module = export_dynamic(SIZED[name], torch.randn(example, 4), shapes=N).module()
    for size in (1, 2, 3, 7, 40):
        x = torch.randn(size, 4)
        assert_close(module(x), SIZED[name](x))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", SIZED)
def test_every_form_stays_dynamic(name, form, request):
    if (name, form) == ("floats", "read_by_torch"):
        request.applymarker(peer_fails_before("2.13", "torch.export.load knows no math.ceil"))
    module = FORMS[form](export_dynamic(SIZED[name], torch.randn(6, 4), shapes=N))
    for size in (3, 7, 40):
        x = torch.randn(size, 4)
        assert_close(module(x), SIZED[name](x))


def test_provable_conditions_leave_no_check():
    def fn(x):
        padded = F.pad(x, (0, -x.shape[0] % 8))
        assert padded.shape[0] % 4 == 0
        assert x.shape[0] // 2 <= x.shape[0]
        return padded.view(-1, 4).flatten() + padded

    program = export_dynamic(fn, torch.randn(10), shapes=({0: Dim("n", min=1)},))
    assert not [name for name in operators(program) if name.startswith("_assert")]


def test_ranges_and_derived_dimensions():
    d = Dim("d", min=2, max=9)
    program = export_dynamic(Pair(), torch.ones(3), torch.ones(7), shapes=([d], [2 * d + 1]))
    assert program.range_constraints == {"d": (2, 9), "2*d + 1": (5, 19)}
    for form in ("flat", "loaded", "unflattened", "decomposed"):
        module = FORMS[form](program)
        assert module(torch.ones(9), torch.ones(19)) == 28
        for x, y, why in [(1, 3, "at least 2"), (10, 21, "at most 9"), (4, 8, "'x' makes that 9")]:
            with pytest.raises(InputError, match=why):
                module(torch.ones(x), torch.ones(y))


def test_root_that_no_input_has_alone():
    program = export_dynamic(
        lambda x: x[1:].view(x.shape[0] // 2, 2), torch.ones(7), shapes=([2 * Dim("d") + 1],)
    )
    assert program.module()(torch.ones(11)).shape == (5, 2)
    with pytest.raises(InputError, match=r"2\*d \+ 1"):
        program.module()(torch.ones(10))


def test_assertion_on_a_size_is_checked_with_its_line():
    def fn(x):
        assert x.shape[0] % 2 == 0
        return x + 1

    module = export_dynamic(fn, torch.ones(4), shapes=N).module()
    assert_close(module(torch.ones(6)), torch.full((6,), 2.0))
    with pytest.raises(RuntimeError, match=r"(?s)n % 2 == 0.*assert x.shape"):
        module(torch.ones(5))


def test_check_against_the_written_range_names_the_dim_to_write():
    def fn(x):
        if not x.shape[0] > 5:
            raise ValueError("too short")
        return x + 1

    with pytest.raises(ExportError, match=r"(?s)Dim\('n', min=6, max=20\).*x.shape\[0\] > 5"):
        export_dynamic(fn, torch.ones(8), shapes=([Dim("n", min=3, max=20)],))
    program = export_dynamic(fn, torch.ones(8), shapes=([Dim.DYNAMIC],))
    assert list(program.range_constraints.values()) == [(6, math.inf)]
    with pytest.raises(RuntimeError, match="6 <= s0"):
        program.module()(torch.ones(5))


@pytest.mark.parametrize(
    "fn", [lambda x: x * len(x), lambda x: x @ torch.ones(4, 2), lambda x: sum(x.unbind())]
)
def test_fixed_dimension_is_reported_unless_it_is_auto(fn):
    for dim in (Dim("n"), Dim.DYNAMIC):
        with pytest.raises(ExportError, match=r"(?s)dimension 0 of.*== 4.*lambda x.*Dim.STATIC"):
            export_dynamic(fn, torch.ones(4), shapes=([dim],))
    module = export_dynamic(fn, torch.ones(4), shapes=([Dim.AUTO],)).module()
    assert_close(module(torch.arange(4.0)), fn(torch.arange(4.0)))
    with pytest.raises(RuntimeError, match="== 4"):
        module(torch.ones(5))


@pytest.mark.parametrize("form", FORMS)
def test_sizes_that_an_operator_joins_are_checked(form):
    def fn(x, y):
        return (x + y).new_ones((x + y).shape[0] * 2)

    program = export_dynamic(fn, torch.ones(3), torch.ones(3), shapes=([Dim.AUTO], [Dim.AUTO]))
    module = FORMS[form](program)
    assert module(torch.ones(5), torch.ones(5)).shape == (10,)
    with pytest.raises((RuntimeError, AssertionError)):
        module(torch.ones(1), torch.ones(5))


def test_broadcast_example_of_size_one_may_grow():
    program = export_dynamic(torch.add, torch.ones(1), torch.ones(5), shapes=[[Dim.DYNAMIC]] * 2)
    for x, y in [(1, 7), (4, 4)]:
        assert program.module()(torch.ones(x), torch.ones(y)).shape == (y,)


def test_guessed_size_that_turns_out_wrong_raises():
    @torch.library.custom_op("dynamic_test::odd", mutates_args=())
    def odd(x: torch.Tensor) -> torch.Tensor:
        return x.new_ones(9 if len(x) == 100 else 3)

    odd.register_fake(lambda x: x.new_empty(9 if x.shape[0] == 100 else 3))
    module = export_dynamic(lambda x: odd(x).shape[0], torch.ones(4), shapes=N).module()
    assert module(torch.ones(9)) == 3
    with pytest.raises(RuntimeError, match="mismatch"):
        module(torch.ones(100))


def test_custom_operator_with_a_size_from_data():
    @torch.library.custom_op("dynamic_test::positive", mutates_args=())
    def positive(x: torch.Tensor) -> torch.Tensor:
        return x[x[:, 0] > 0]

    @positive.register_fake
    def _(x):
        return x.new_empty(torch.library.get_ctx().new_dynamic_size(), x.shape[1])

    def fn(x):
        return (y := positive(x)).view(y.shape[0] * y.shape[1])

    module = export_dynamic(fn, torch.randn(4, 2), shapes=(dims("a", "b"),)).module()
    x = torch.randn(9, 3)
    assert_close(module(x), fn(x))


def test_arithmetic_without_a_node_fixes_the_size():
    def fn(x):
        return round(x.shape[0] / 3, 2), x.shape[0] & 6

    module = export_dynamic(fn, torch.ones(5), shapes=([Dim.AUTO],)).module()
    assert module(torch.ones(5)) == (1.67, 4)
    with pytest.raises(RuntimeError, match="assertion failed"):
        module(torch.ones(6))


def test_overflow_raises():
    module = export_dynamic(lambda x: x.shape[0] * 2**61, torch.ones(2), shapes=N).module()
    assert module(torch.ones(3)) == 3 * 2**61
    with pytest.raises(RuntimeError, match="outgrew 64 bits"):
        module(torch.ones(4))


@pytest.mark.parametrize("form", FORMS)
def test_integer_input(form):
    program = export_dynamic(lambda x, k: x[:k] * k, torch.ones(9), 3, shapes=(None, Dim.DYNAMIC))
    assert_close(FORMS[form](program)(torch.ones(9), 5), torch.full((5,), 5.0))


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU, nn.RNN])
def test_recurrent_layers(layer):
    model = layer(3, 4, 2, batch_first=True, bidirectional=True)
    program = export_dynamic(model, torch.randn(1, 1, 3), shapes=([*dims("b", "t"), None],))
    x = torch.randn(3, 6, 3)
    assert_close(program.module()(x), model(x))


class Nested(nn.Module):
    def forward(self, batch, *rest, scale, **more):
        return sum(t.sum() for t in (*batch["parts"], *rest, more["last"])) * scale.sum()


def nested_call(n):
    a, b, c, d = torch.ones(4, n).unbind()
    return ({"parts": [a, torch.ones(2)]}, b), {"last": c, "scale": d}


def collection(call):
    shapes = ShapesCollection()
    for tensor in (call[0][0]["parts"][0], call[0][1], *call[1].values()):
        shapes[tensor] = N[0]
    return shapes


def additional(_):
    inputs = AdditionalInputs()
    inputs.add(*nested_call(5))
    return inputs


def by_name(d):
    return {"batch": {"parts": [d, None]}, "rest": (d,), "scale": d, "more": {"last": d}}


@pytest.mark.parametrize(
    "shapes",
    [
        lambda _: by_name(N[0]),
        lambda _: by_name({-1: torch.export.Dim("n", max=9)}),
        lambda _: by_name([torch.export.Dim.AUTO]),
        lambda _: ({"parts": (N[0], [2])}, N[0], N[0], N[0]),
        collection,
        additional,
    ],
)
def test_ways_to_write_dynamic_shapes(shapes):
    call = nested_call(3)
    module = fxx.export.export(Nested(), *call, dynamic_shapes=shapes(call)).module()
    args, kwargs = nested_call(6)
    assert_close(module(*args, **kwargs), Nested()(*args, **kwargs))


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"z": N[0]}, r"names \['z'\]"),
        (N, "has 1 entries"),
        (({2: Dim("n")}, None), "no dimension 2"),
        (([Dim("n"), Dim("m")], None), "1 entries"),
        (([4], None), "is no Dim or that size"),
        (([Dim("n", min=4)], None), "min=4"),
        (([2 * Dim("n")], None), r"not 2\*n"),
        ((N[0], N[0]), "has the same Dim"),
        (Dim("n"), "must be a dict or a tuple"),
    ],
)
def test_dynamic_shapes_that_do_not_fit(shapes, message):
    with pytest.raises(InputError, match=message):
        export_dynamic(Pair(), torch.ones(3), torch.ones(5), shapes=shapes)


def test_bad_dims():
    with pytest.raises(ValueError, match="identifier"):
        Dim("a b")
    with pytest.raises(ValueError, match="larger than max"):
        Dim("n", min=3, max=2)
    with pytest.raises(NotImplementedError, match="integers a and b"):
        Dim("n") * Dim("m")


def test_looking_at_the_graph_assumes_nothing():
    program = export_dynamic(torch.neg, torch.ones(3), shapes=N)
    size = program.graph.output_node().args[0][0].meta["val"].shape[0]
    assert (str(size), int(size)) == ("n", 3)
    assert FORMS["loaded"](program)(torch.ones(5)).shape == (5,)


def test_key_value_cache_as_input_and_output():
    import zoo

    model = zoo.transformer("LlamaForCausalLM", vocab_size=zoo.VOCAB, **zoo.narrow(2)).eval()

    def step(ids, cache):
        return {"input_ids": ids, "past_key_values": cache, "use_cache": True}

    with torch.no_grad():
        cache = model(zoo.tokens(2, 5), use_cache=True).past_key_values
        shapes, past = ShapesCollection(), Dim("past")
        for layer in cache.layers:
            shapes[layer.keys] = shapes[layer.values] = {2: past}
        program = fxx.export.export(model, (), step(zoo.tokens(2, 1), cache), dynamic_shapes=shapes)
        module, twin = program.module(), copy.deepcopy(cache)
        for seed in range(3):
            ids = zoo.tokens(2, 1, seed=seed)
            actual, expected = module(**step(ids, cache)), model(**step(ids, twin))
            cache = actual.past_key_values
            assert_close(actual.logits, expected.logits)
    assert (type(cache), cache.get_seq_length()) == (type(twin), 8)
    assert_close(cache.layers[1].values, twin.layers[1].values)


def test_main_paths_do_not_import_sympy():
    source = """
import io, sys, torch, fxx
from torch import nn
model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.MaxPool2d(2), nn.Flatten(2)).eval()
n, w = fxx.export.dims("n", "w")
shapes = ({0: n, 3: w},)
program = fxx.export.export(model, (torch.ones(2, 3, 8, 8),), dynamic_shapes=shapes)
fxx.export.save(program, file := io.BytesIO())
fxx.export.unflatten(fxx.export.load(file))(torch.ones(1, 3, 8, 12))
print("sympy" in sys.modules, "torch._dynamo" in sys.modules)
"""
    assert run_python(source) == "False False"


def test_strict_refuses_what_the_engine_cannot_account_for():
    import random

    def counts(x):
        model.calls += 1
        return x

    model = Call(counts)
    model.calls = 0
    with pytest.raises(ExportError, match="changed 'calls'"):
        fxx.export.export(model, (torch.ones(2),), strict=True)
    with pytest.raises(ExportError, match=r"(?s)getrandbits.*random.randint"):
        export_dynamic(lambda x: x * random.randint(1, 9), torch.ones(2), shapes=N, strict=True)

    def fine(x):
        print(sorted({"b": 1, "a": math.sqrt(4)}.items()))
        return x[: x.argmax().item()].sum() * x.shape[0]

    module = export_dynamic(fine, torch.ones(2), shapes=N, strict=True).module()
    assert_close(module(torch.arange(5.0)), fine(torch.arange(5.0)))
