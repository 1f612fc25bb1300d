"""Programs as people export them whole, and the steps that follow an export."""

import contextlib
import enum
import math
import subprocess
import sys

import pytest
import torch
import torchvision
import transformers
from torch import nn
from torch._higher_order_ops import associative_scan, scan
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.testing import assert_close

import fxx
from export_helpers import FORMS, reloaded, saved
from fxx.export import Dim, ExportError, InputError, export, unflatten
from helpers import Call

aten = torch.ops.aten


def check(function, *calls, shapes=None, forms=("flat", "loaded", "decomposed")):
    """The first call is the example."""
    calls = [each if isinstance(each, tuple) else (each,) for each in calls]
    program = export(Call(function), calls[0], dynamic_shapes=shapes and (shapes,))
    for module in (FORMS[form](program) for form in forms):
        for inputs in calls:
            torch.manual_seed(1)
            expected = function(*inputs)
            torch.manual_seed(1)
            assert_close(module(*inputs), expected)
    return program


def boxes(count):
    corners = torch.rand(count, 2) * 4
    return torch.cat([corners, corners + 2], 1)


@pytest.mark.parametrize(
    "function",
    [
        lambda b: torchvision.ops.nms(b, b[:, 0], 0.4),
        lambda b: torchvision.ops.roi_align(b.sum() + torch.ones(1, 2, 8, 8), [b], 2),
    ],
)
def test_torchvisions_operators(function):
    check(function, boxes(8), boxes(1), boxes(20), shapes=({0: Dim.DYNAMIC},))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.fake_quantize_per_tensor_affine(x, 0.1, 0, -128, 127),
        lambda x: torch.fake_quantize_per_tensor_affine(x, x.max(), torch.tensor(0).int(), 0, 255),
        lambda x: torch.fake_quantize_per_channel_affine(x, x[0], torch.ones(3).int(), 1, 0, 255),
        lambda x: torch.distributions.Beta(x, 2.0).rsample(),
        lambda x: torch.binomial(x.round() * 9, x),
        lambda x: torch.histogram(x, 4).hist,
        lambda x: torch._unique(x.round(), return_inverse=True),
        lambda x: aten.slow_conv_dilated2d(x[None, None], x[None, None, :2, :2], [2, 2]),
        lambda x: torch.istft(torch.stft(x.repeat(1, 9), 8, return_complex=True), 8),
    ],
)
@pytest.mark.filterwarnings("ignore:A window was not provided")
def test_operators_without_a_meta_kernel(function):
    check(function, torch.rand(4, 3), torch.rand(4, 3))
    check(function, torch.rand(4, 3), torch.rand(7, 3), shapes=({0: Dim.DYNAMIC},))


@pytest.mark.parametrize(
    "function",
    [
        torch.cov,
        torch.corrcoef,
        lambda x: torch._foreach_addcmul([x], [x], [x], x[0, :1]),
        lambda x: x.tensor_split((x[0, :2] * 4).long().sort().values),
        lambda x: x * aten.item.default(x.sum()) + aten._local_scalar_dense(x.max()),
    ],
)
def test_operators_whose_kernels_read_data(function):
    check(function, *torch.rand(3, 4, 3), forms=("flat", "loaded"))


def test_the_sweep_finds_calls_and_tells_outcomes_apart():
    import operator_sweep as sweep

    assert {aten.istft.default, aten._sample_dirichlet.default} <= set(sweep.operators())
    for op, kind in {
        aten.grid_sampler_2d.default: sweep.HAS_SHAPES,
        aten._sample_dirichlet.default: sweep.HAS_SHAPES,
        aten.equal.default: sweep.NOT_PYTORCH,
    }.items():
        assert sweep.outcome(*sweep.accepted_call(op))[0] == kind


def test_lowering_a_write_through_expand():
    def function(x):
        y = x + 1
        y.expand(2, 3)[1].add_(2)
        return y

    x, other = torch.randn(2, 3)
    assert_close(fxx.lower(Call(function), (x,))(other), function(other))


def test_lowered_batch_statistics_of_an_empty_batch():
    norm = nn.BatchNorm2d(3, track_running_stats=False).eval().requires_grad_(False)
    lowered = fxx.lower(norm, (torch.randn(2, 3, 4, 4),), dynamic_shapes=({0: Dim("batch")},))
    for x in (torch.randn(0, 3, 4, 4), torch.randn(3, 3, 4, 4)):
        assert_close(lowered(x), norm(x))


def test_a_branch_that_only_an_empty_input_could_take():
    def function(x):
        both = torch.cat([x[x > 0], x])
        return both.sum() if both.numel() == 0 else both.max()

    program = check(function, torch.randn(4), -torch.rand(1), shapes=({0: Dim.AUTO},))
    with pytest.raises(RuntimeError, match="Runtime assertion failed"):
        program.module()(torch.ones(0))
    with pytest.raises(ExportError, match="depends on the values"):
        check(
            lambda x: x + (1 if len(x[x > 0]) + len(x) > 5 else 2),
            torch.ones(4),
            shapes=({0: Dim.AUTO},),
        )


def test_graph_attention_with_automatic_sizes():
    from torch_geometric.nn import GATConv

    model = GATConv(4, 4).eval()
    example, other = ((torch.randn(n, 4), torch.randint(n, (2, 3 * n))) for n in (10, 13))
    program = export(model, example, dynamic_shapes=({0: Dim.AUTO}, {1: Dim.AUTO}))
    assert_close(program.module()(*other), model(*other))


def test_a_trial_draws_no_random_number():
    before = torch.get_rng_state()
    export(Call(torch._sample_dirichlet), (torch.ones(3),))
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("index", [(..., 0), (0,), (None, slice(1, 3)), [0, 2], "mask"])
def test_assigning_a_single_value(index):
    def function(x):
        y = x * 2
        y[x > 0 if index == "mask" else index] = x.max()
        return y

    check(function, *torch.randn(3, 5))


def test_a_number_beyond_int64():
    check(lambda x: x * 0x9E3779B97F4A7C15, torch.arange(4), torch.arange(2, 6), forms=["flat"])


@pytest.mark.parametrize("method", [torch.Tensor.view, torch.reshape])
def test_minus_one_beside_a_computed_size(method):
    shapes = ({0: Dim.DYNAMIC, 1: Dim.DYNAMIC},)
    check(
        lambda x: method(x, (x.shape[0] - 1, -1)),
        torch.rand(6, 5),
        torch.rand(9, 16),
        shapes=shapes,
    )


def test_minus_one_of_a_size_from_data():
    check(lambda x: x.masked_select(x[:, :1] > 0).view(-1, 3), *torch.randn(4, 6, 3))


def test_a_scripted_function_keeps_sizes_dynamic():
    unit = torch.jit.CompilationUnit("def f(x, n: int, y):\n return x * x.sigmoid() + y * n, n\n")
    check(
        lambda x: unit.f(x, 2, x + 1)[0],
        torch.rand(3, 4),
        torch.rand(5, 4),
        shapes=({0: Dim("n")},),
    )


@pytest.mark.parametrize("choose", [lambda *given: max(*given), lambda *given: min(*given)])
def test_min_and_max_of_tensors(choose):
    nan = torch.tensor([math.nan, 1, 2])
    check(lambda x: choose(x[0], x[1], x[2]) * 3, *torch.randn(6, 3))
    module = export(Call(lambda x: choose(x.unbind())), (torch.ones(3),)).module()
    for x in (nan, nan.flip(0)):
        assert_close(module(x), choose(x.unbind()), equal_nan=True)


@pytest.mark.parametrize("written", [0, 1])
def test_a_write_that_would_tell_which_tensor_max_gave(written):
    def function(x):
        a, b = x.sum(), x.prod()
        tensors = max(a, b), a
        tensors[written].add_(1)
        return tensors

    with pytest.raises(ExportError, match="min or max"):
        export(Call(function), (torch.ones(2),))


@pytest.mark.parametrize("function", [lambda n: math.pow(n, 2), lambda n: math.pow(0.9, n)])
def test_math_on_a_number_from_data(function):
    calls = [(torch.rand(2), torch.tensor(n)) for n in (3, 4, 0)]
    check(lambda x, step: x * function(step.item()), *calls)


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU, nn.RNN])
@pytest.mark.parametrize(("batch_first", "length"), [(False, 5), (True, None)])
def test_packed_sequences(layer, batch_first, length):
    rnn = layer(4, 6, bidirectional=True).requires_grad_(False)

    def function(x, lengths):
        packed, state = rnn(pack_padded_sequence(x, lengths, batch_first, enforce_sorted=False))
        return pad_packed_sequence(packed, batch_first, total_length=length), state

    lengths = torch.tensor([[5, 3, 1, 2, 2], [2, 5, 5, 1, 4], [1, 3, 1, 1, 1]])
    check(function, *zip(torch.randn(3, 5, 5, 4), lengths, strict=True))


@pytest.mark.parametrize("shapes", [None, ({1: Dim("length", min=1)},)])
def test_scan(shapes):
    def step(state, x):
        return {"sum": state["sum"] * 0.5 + x}, (state["sum"].sin(), x.sum())

    def function(x):
        return scan(step, {"sum": torch.zeros(2)}, x.T, reverse=True)

    others = [torch.randn(2, n) for n in ((1, 7) if shapes else (5,))]
    check(function, torch.randn(2, 5), *others, shapes=shapes)


def test_associative_scan():
    check(
        lambda x: associative_scan(torch.add, x, 0, combine_mode="generic"), *torch.randn(2, 5, 2)
    )


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention():
    causal = create_block_mask(lambda b, h, q, k: q >= k, None, None, 8, 8, "cpu")

    def function(x, slopes):
        def bias(score, batch, head, query, key):
            return score + (key - query) * slopes[head]

        return flex_attention(x, x * 2, x + 1, score_mod=bias, block_mask=causal)

    check(function, *zip(torch.randn(2, 1, 2, 8, 16), torch.rand(2, 2), strict=True))
    lengths = [torch.randn(1, n, 2, 16).transpose(1, 2) for n in (8, 5)]
    check(lambda x: flex_attention(x, x * 2, x), *lengths, shapes=({2: Dim.DYNAMIC},))


def test_a_higher_order_operator_that_is_the_first_to_import_dynamo():
    code = """if True:
        import sys, torch, fxx
        from torch.nn.attention.flex_attention import flex_attention
        class Model(torch.nn.Module):
            def forward(self, x):
                return flex_attention(x, x, x)
        x, y = torch.randn(2, 1, 2, 8, 16)
        module = fxx.export.export(Model(), (x,)).module()
        expected = torch.nn.functional.scaled_dot_product_attention(y, y, y)
        torch.testing.assert_close(module(y), expected)
    """
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_loop_that_fills_rows():
    def function(x):
        def body(step, rows):
            at, rows = step.item(), rows.clone()
            rows[at] = x[at] * 2
            return step + 1, rows

        start = torch.tensor(0), torch.zeros_like(x)
        return torch.while_loop(lambda step, rows: step < x.shape[0], body, start)[1]

    check(function, *torch.rand(2, 3, 2))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: [part.sum() for part in x.tensor_split(3)],
        lambda x: torch.stft(x, 8, 2, window=torch.ones(8), return_complex=True).abs(),
    ],
)
def test_later_steps_take_the_sizes_that_export_takes(function):
    calls = [torch.randn(length) for length in (10, 9, 11, 14)]
    lowered = fxx.lower(check(function, *calls, shapes=({0: Dim.AUTO},)))
    assert_close([*map(lowered, calls)], [*map(function, calls)])


@pytest.mark.parametrize("function", [torch.imag, lambda z: z[1:].real + z.resolve_conj()[1:].imag])
def test_later_steps_take_a_lazy_conjugate(function):
    z, other = torch.randn(2, 3, dtype=torch.cfloat)
    for example in (z, z.conj()):
        lowered = fxx.lower(check(function, example, other, other.conj(), forms=["decomposed"]))
        assert_close(
            (lowered(other), lowered(other.conj())), (function(other), function(other.conj()))
        )


@pytest.mark.parametrize("is_inside", [False, True])
def test_a_model_made_of_pytorchs_fake_tensors(is_inside):
    def build():
        return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).eval()

    with torch._subclasses.FakeTensorMode() as mode:
        model, x = build(), torch.empty(2, 4)
    with mode if is_inside else contextlib.nullcontext():
        module = export(model, (x,)).module()
    real, y = build(), torch.randn(2, 4)
    module.load_state_dict(real.state_dict(), assign=True)
    assert_close(module(y), real(y))


def test_a_custom_composite_operator_is_in_the_default_table():
    with torch.library._scoped_library("fxx_composite", "FRAGMENT") as library:
        library.define("twice(Tensor x) -> Tensor")
        library.impl("twice", lambda x: x + x, "CompositeImplicitAutograd")
        twice, table = torch.ops.fxx_composite.twice.default, fxx.export.default_decompositions()
        program = export(Call(twice), (torch.rand(2),))
        del table[twice]
        for given, is_kept in ((table, True), (None, False)):
            graph = program.run_decompositions(given).graph
            assert (twice in [node.target for node in graph.nodes]) is is_kept


@pytest.mark.parametrize("base", [enum.Enum, enum.IntEnum, enum.Flag])
def test_an_enum_argument_survives_a_file(base):
    level, x = base("Level", "LOW HIGH"), torch.randn(2)
    program = export(Call(lambda x, level: x * level.value), (x, level.HIGH))
    module = reloaded(reloaded(program)).module()
    assert_close(module(x + 1, level.HIGH), (x + 1) * 2)
    with pytest.raises(InputError, match="HIGH"):
        module(x, level.LOW)


def test_a_tokenizers_batch_survives_a_file():
    batches = [transformers.BatchEncoding({"ids": x, "mask": x > 0}) for x in torch.randn(2, 3)]
    check(lambda batch: batch["ids"] * batch["mask"], *[(each,) for each in batches])


def test_pytorch_reads_a_program_that_takes_a_size():
    inputs = torch.rand(6), torch.Size([2, 3])
    if torch.utils._pytree.tree_is_leaf(inputs[1]):
        inputs = inputs[0], (2, 3)
    module = torch.export.load(saved(export(Call(torch.reshape), inputs))).module()
    assert_close(module(*inputs), torch.reshape(*inputs))


def test_unflatten_after_an_argument_is_erased():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.head = Call(lambda values, places: (values * 2, places))

        def forward(self, x):
            return self.head(*x.sort())[0]

    x, y = torch.rand(2, 4)
    program = export(Model(), (x,), preserve_module_call_signature=("head",))
    assert program.graph.eliminate_dead_code()
    assert_close(unflatten(program)(y), Model()(y))


def test_pipelining_splits_an_unflattened_module():
    from torch.distributed.pipelining import SplitPoint, pipeline

    model, (x, y) = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 2)), torch.randn(2, 2, 4)
    pipe = pipeline(unflatten(export(model, (x,))), (x,), split_spec={"2": SplitPoint.BEGINNING})
    assert [*pipe.get_stage_module(1).state_dict()] == ["2.weight", "2.bias"]
    assert_close(pipe(y)[0], model(y))


class Tally(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.zeros(2))
        self.register_buffer("last", torch.zeros(2))

    def forward(self, x):
        self.seen[0] += 1
        self.last = x + self.last
        return x * self.seen.mul_(2) + self.last


class Tallies(nn.Module):
    def __init__(self):
        super().__init__()
        self.tally = Tally()

    def forward(self, x):
        y = self.tally(x) + self.tally.seen
        self.tally.seen.sub_(1)
        return self.tally(y) * self.tally.seen


@pytest.mark.parametrize("then", [lambda program: program, reloaded], ids=["direct", "loaded"])
@pytest.mark.parametrize("table", [{}, None])
def test_a_preserved_module_updates_its_state_after_decomposition(table, then):
    program = export(Tallies(), (torch.ones(2),), preserve_module_call_signature=("tally",))
    module, model = unflatten(then(program.run_decompositions(table))), Tallies()
    seen = module.tally.seen
    for x in torch.randn(3, 2):
        assert_close((module(x), module.tally(x)), (model(x), model.tally(x)))
        assert_close(module.state_dict(), model.state_dict())
    assert module.tally.seen is seen


def test_a_second_export_keeps_the_paths_of_submodules():
    model = nn.Sequential(nn.Sequential(nn.Linear(2, 2), nn.ReLU()), nn.Tanh())
    x, y = torch.randn(2, 3, 2)
    module = export(model, (x,)).module()
    outer = nn.Sequential(module, nn.Sigmoid(), module)
    for source, first in ((module, ["", "0", "0.0"]), (outer, ["", "0", "0.0", "0.0.0"])):
        program = export(source, (x,))
        linear = program.graph.find_nodes(op="call_function", target=aten.linear.default)[0]
        assert [path for path, _ in linear.meta["nn_module_stack"].values()] == first
        for again in (program, reloaded(program)):
            assert_close(unflatten(again)(y), source(y))
