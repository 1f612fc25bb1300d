"""`run_decompositions`: functional graphs, and tables."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import fxx
from export_helpers import FORMS, export_dynamic
from fxx.export import Dim, ExportError, InputError
from helpers import Call, Stateful, export, input_grad, operators

aten = torch.ops.aten


def targets(program):
    return [n.target for n in program.graph.nodes if isinstance(n.target, torch._ops.OpOverload)]


def through_views(x):
    y = x * 2
    row, column = y[1], y.T[2]
    row.add_(1)
    y.view(-1)[::5] = 7
    a, b = y.chunk(2, 1)
    b.mul_(a)
    y.diagonal().neg_()
    y.permute(1, 0).unsqueeze(0).unbind(1)[3].sub_(2)
    return y, row + 0, column


def with_out(x):
    y, index = x.new_empty(0), x.new_empty(0, dtype=torch.long)
    torch.max(x, 1, out=(y, index))
    return torch.add(y, index, out=y)


def into_the_input(x):
    x[0] += x[1]
    x.clamp_(-1, 1)
    return x.sum(0)


WRITES = {
    "through_views": through_views,
    "with_out": with_out,
    "into_the_input": into_the_input,
    "other_dtype": lambda x: x.half().add_(x),
    "by_mask": lambda x: (y := x + 0, y.__setitem__(x > 0, 3), y.masked_fill_(x < -1, 0))[0],
    "reshaped": lambda x: (x + 1).t_().unsqueeze_(0).mul_(2),
    "transposed_base": lambda x: (y := x.T + 1, y.T.view(-1)[:3].zero_())[0],
    "several": lambda x: (ys := [x + 1, x + 2], torch._foreach_mul_(ys, 3))[0],
    "logic": lambda x: (x > 0).__iand__(x < 1),
    "complex": lambda x: (z := x * 1j, z.real.add_(1))[0],
}


@pytest.mark.parametrize("table", [{}, None], ids=["functional", "core"])
@pytest.mark.parametrize("shapes", [None, ({0: Dim("n", min=3)},)], ids=["static", "dynamic"])
@pytest.mark.parametrize("name", WRITES)
def test_writes_become_values(name, shapes, table):
    program = export_dynamic(WRITES[name], torch.randn(3, 4), shapes=shapes)
    program = program.run_decompositions(table)
    assert not [target for target in targets(program) if target._schema.is_mutable]
    x = torch.randn(6 if shapes else 3, 4)
    twin = x.clone()
    assert_close((program.module()(x), x), (WRITES[name](twin), twin))


@pytest.mark.parametrize("form", FORMS)
def test_mutations_are_in_the_signature(form):
    def step(self, x):
        self.total += x.mul_(2)
        self.count = self.count + 1
        with torch.no_grad():
            self.w.mul_(0.5)
        return self.norm(x[None] * self.w + self.total * torch.arange(2.0)[:, None]) * self.count

    model = Stateful(step, total=torch.zeros(3), count=torch.zeros(()))
    model.norm = nn.BatchNorm1d(3)
    twin = copy.deepcopy(model)
    program = export(model, torch.ones(3)).run_decompositions()
    signature = program.graph_signature
    statistics = {f"norm.{name}" for name, _ in model.norm.named_buffers()}
    assert set(signature.buffers_to_mutate.values()) == {"total", "count", *statistics}
    assert list(signature.parameters_to_mutate.values()) == ["w"]
    assert list(signature.user_inputs_to_mutate.values()) == ["x"]
    module = FORMS[form](program)
    with torch.no_grad():
        for x in torch.randn(3, 3):
            other = x.clone()
            assert_close((module(x), x), (twin(other), other))
    assert_close(dict(module.state_dict()), dict(twin.state_dict()))


def test_input_that_shares_memory_with_a_written_one_is_rejected():
    program = export(lambda x, y: x.add_(1) + y, torch.ones(2), torch.ones(2))
    x = torch.ones(2)
    assert_close(program.module()(x, x), torch.full((2,), 4.0))
    with pytest.raises(InputError, match="shares its memory"):
        program.run_decompositions().module()(x, x)


def test_default_table_leaves_core_operators():
    model = nn.Sequential(
        nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.SiLU(inplace=True), nn.Flatten(2), nn.Linear(4, 4)
    ).eval()
    model.append(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).eval())
    program = export_dynamic(model, torch.randn(2, 3, 4, 4), shapes=({0: Dim("n")},))
    core = program.run_decompositions()
    others = {t for t in targets(core) if torch.Tag.core not in t.tags}
    assert others <= {aten._assert_scalar.default, aten._assert_tensor_metadata.default}
    for size in (1, 5):
        x = torch.randn(size, 3, 4, 4)
        assert_close(core.module()(x), model(x), rtol=1e-4, atol=1e-4)
    assert "linear" in operators(program)


@pytest.mark.parametrize("defaults", [fxx.export, torch.export])
def test_table_decides_what_stays(defaults):
    table = defaults.default_decompositions()
    del table[aten.linear.default]
    table[aten.gelu.default] = lambda x, approximate="none": x * (x * 1.702).sigmoid()
    model = nn.Sequential(nn.Linear(2, 2), nn.GELU(), nn.Softmax(1))
    program = export(model, torch.ones(1, 2)).run_decompositions(table)
    assert operators(program) == ["linear", "mul.Tensor", "sigmoid", "mul.Tensor", "_softmax"]


def test_error_in_a_users_decomposition_is_raised():
    with pytest.raises(ZeroDivisionError):
        export(torch.sin, torch.ones(1)).run_decompositions({aten.sin.default: lambda x: 1 / 0})
    assert torch.ones(1).sin().item() > 0


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
@pytest.mark.parametrize(
    ("fn", "inner"),
    [(torch.square, aten.pow.Tensor_Scalar), (F.silu, aten.sigmoid.default)],
    ids=["composite kernel", "torch's decomposition"],
)
def test_error_in_a_nested_decomposition_is_raised(fn, inner, error):
    def fail(*args):
        raise error

    table = fxx.export.default_decompositions()
    table[inner] = fail
    with pytest.raises(error) as raised:
        export(fn, torch.ones(2)).run_decompositions(table)
    assert raised.traceback[-1].name == "fail"


def test_interrupt_in_a_kernel_is_raised_and_an_error_keeps_the_operator():
    errors = []

    def kernel(x):
        if errors:
            raise errors[0]
        return x.sin()

    library = torch.library.Library("fxx_interrupted", "DEF")
    library.define("wave(Tensor x) -> Tensor")
    library.impl("wave", lambda x: torch.empty_like(x), "Meta")
    library.impl("wave", kernel, "CompositeImplicitAutograd")
    wave = torch.ops.fxx_interrupted.wave.default
    program = export(lambda x: wave(x), torch.ones(2))
    table = {wave: wave.decompose}
    assert targets(program.run_decompositions(table)) == [aten.sin.default]
    errors[:] = [ValueError]
    assert targets(program.run_decompositions(table)) == [wave]
    errors[:] = [KeyboardInterrupt]
    with pytest.raises(KeyboardInterrupt):
        program.run_decompositions(table)


@pytest.mark.parametrize("layer", [nn.Conv3d, nn.ConvTranspose3d])
@pytest.mark.parametrize("form", FORMS)
def test_layout_of_a_convolution_follows_the_batch(layer, form):
    def volumes(count):
        return torch.randn(count, 4, 5, 5, 5).contiguous(memory_format=torch.channels_last_3d)

    model = nn.Sequential(layer(4, 8, 3), nn.Flatten())
    module = FORMS[form](export_dynamic(model, volumes(1), shapes=({0: Dim("n")},)))
    for x in (volumes(1), volumes(3)):
        assert_close(module(x), model(x))


def test_blocks_become_casts_and_detach():
    def fn(x):
        with torch.no_grad():
            scale = x.square().sum()
        with torch.autocast("cpu", torch.bfloat16):
            return F.linear(x, x) * scale

    program = export(fn, torch.randn(2, 2)).run_decompositions()
    assert not [name for name in operators(program) if name.startswith("fxx.")]
    x = torch.randn(2, 2)
    assert_close(program.module()(x), fn(x))
    assert_close(input_grad(program.module(), x), input_grad(fn, x))


def test_custom_operator_writes_to_a_clone():
    @torch.library.custom_op("functional_test::bump", mutates_args=["x"])
    def bump(x: torch.Tensor) -> None:
        x.add_(1)

    program = export(lambda x: (bump(x[0]), x * 2)[1], torch.ones(2, 2)).run_decompositions()
    assert list(program.graph_signature.user_inputs_to_mutate.values()) == ["args_0"]
    x = torch.zeros(2, 2)
    assert (program.module()(x).sum(), x.sum()) == (4, 2)


def test_write_without_a_functional_form_is_refused():
    program = export(lambda x: x.unfold(0, 2, 2).add_(1), torch.ones(4))
    with pytest.raises(ExportError, match=r"unfold.*no functional form"):
        program.run_decompositions({})


def test_edits_to_the_graph_carry_over():
    program = export(nn.Sequential(nn.ReLU(), nn.Tanh()), torch.ones(2))
    program.graph.find_nodes(op="call_function", target=aten.relu.default)[
        0
    ].target = aten.neg.default
    x = torch.randn(2)
    for form in FORMS.values():
        assert_close(form(program)(x), (-x).tanh())


def test_as_strided_sees_the_layout_that_it_saw():
    def fn(x):
        return x.roll(1, 0).as_strided((4, 6), (3, 1))

    example, x = (t.to(memory_format=torch.channels_last) for t in torch.randn(2, 2, 4, 2, 3))
    module = export(fn, example).run_decompositions().module()
    assert_close(module(x), fn(x))
    with pytest.raises(InputError, match="layout"):
        module(x.contiguous())


def test_an_abandoned_decomposition_leaves_sizes_dynamic():
    """The kernel of `unsafe_chunk` asks for plain sizes, which a tensor then caches."""
    model = Call(lambda x: torch.ones(x.unsafe_chunk(2, 1)[0].shape))
    shapes = (({1: fxx.export.Dim.AUTO},),)
    program = fxx.export.export(model, (torch.ones(2, 5),), dynamic_shapes=shapes)
    module = program.run_decompositions({}).module()
    for length in (4, 5, 9):
        assert module(torch.ones(2, length)).shape == (2, (length + 1) // 2)


def test_attention_does_not_broadcast_an_empty_query():
    class Attend(torch.nn.Module):
        def forward(self, q, k):
            return torch.nn.functional.scaled_dot_product_attention(q, k, k)

    shapes = ({0: fxx.export.Dim("length")}, None)
    k = torch.randn(2, 3, 4)
    program = fxx.export.export(Attend(), (torch.randn(5, 4), k), dynamic_shapes=shapes)
    module = program.run_decompositions().module()
    for q in (torch.randn(0, 4), torch.randn(3, 4)):
        torch.testing.assert_close(module(q, k), Attend()(q, k))


def test_attention_with_a_head_size_of_zero():
    class Attend(torch.nn.Module):
        def forward(self, q):
            return torch.nn.functional.scaled_dot_product_attention(q, q, q)

    shapes = ({1: fxx.export.Dim("head")},)
    program = fxx.export.export(Attend(), (torch.randn(2, 4),), dynamic_shapes=shapes)
    module = program.run_decompositions().module()
    for q in (torch.randn(2, 0), torch.randn(2, 3)):
        torch.testing.assert_close(module(q), Attend()(q))
