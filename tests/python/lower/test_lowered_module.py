"""What a lowered module promises: frozen weights, results of the caller's own, and clear errors."""

import copy
import io
import pickle
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.testing import assert_close

import fxx
from export_helpers import saved
from fxx.export import Dim, InputError
from helpers import Call, Stateful, assert_same, export, other_values


def network():
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.Dropout()
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(8 * 16, 5), nn.LayerNorm(5))
    model(torch.randn(4, 3, 6, 6))
    return model.eval()


def images(batch=2):
    return torch.randn(batch, 3, 6, 6)


def lower(function, *args, **options):
    return fxx.lower(Call(function), args, **options)


def test_weights_are_a_frozen_copy_and_the_model_is_unchanged():
    model, x = network(), images()
    before, expected = copy.deepcopy(model.state_dict()), model(x)
    lowered = fxx.lower(model, (images(3),), dynamic_shapes=({0: Dim("batch")},))
    assert_same(model.state_dict(), before)
    for tensor in (*model.state_dict().values(), *lowered.program().state_dict.values()):
        tensor.zero_()
    assert_close(lowered(x), expected)
    assert not lowered(x.requires_grad_()).requires_grad


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: (x.sin(), x.sin()),
        lambda m, x: (x, x.clone(), x[0], x.t()),
        lambda m, x: (m.w, m.w * 2, torch.ones(3)),
        lambda m, x: (x + 1).unbind(),
        lambda m, x: (x[x > 0], m.w[: (x > -99).sum().item()], torch.einsum("ij->ji", x + 1)),
        lambda m, x: (m.w.as_strided((2,), (2,)), x),
    ],
)
def test_results_belong_to_the_caller(function):
    model, x = Stateful(function), torch.randn(2, 3)
    lowered, original = fxx.lower(model, (torch.randn(2, 3),)), x.clone()
    first = lowered(x)
    for spoiled in lowered(x) + lowered(x * 2):
        spoiled.fill_(7)
    assert_same(x, original)
    assert_close(lowered(x), model(x))
    for result, expected in zip(first, model(x), strict=True):
        assert_close(result, expected)
        result.fill_(7)


def test_results_have_eagers_layout_and_inputs_may_have_any():
    conv = nn.Conv2d(3, 8, 1)
    lowered = lower(lambda x: (conv(x), x.contiguous().view(-1), x.mT * 2), images())
    assert [t.stride() for t in lowered(images())] == [(288, 36, 6, 1), (1,), (108, 36, 1, 6)]
    for x in (
        images().mT,
        images(3)[1:],
        images(1).expand(2, -1, -1, -1),
        torch._neg_view(images()),
    ):
        assert_close(lowered(x), (conv(x), x.flatten(), x.mT * 2))


def test_threads_share_a_module():
    model = network()
    lowered = fxx.lower(model, (images(),), dynamic_shapes=({0: Dim("batch")},))
    inputs = [images(1 + i % 70) for i in range(400)]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lowered, inputs))
    assert_close(results, [model(x) for x in inputs])


def by_torch_save(module):
    file = io.BytesIO()
    torch.save(module, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "duplicate",
    [
        copy.copy,
        copy.deepcopy,
        by_torch_save,
        lambda module: pickle.loads(pickle.dumps(module)),
        lambda module: fxx.lower(fxx.export.load(saved(module))),
    ],
)
def test_copies_give_the_same_bits(duplicate):
    lowered = fxx.lower(network(), (images(),), dynamic_shapes=({0: Dim("batch")},))
    twin, x = duplicate(lowered), images(5)
    assert_same(twin(x), lowered(x))
    assert str(twin).count("product") == 2


@dataclass
class Pair:
    first: torch.Tensor
    second: int


def test_containers_survive_pickling():
    lowered = fxx.lower(
        Call(lambda d, *, n: Pair(d["x"] * n, n)), ({"x": torch.ones(2)},), {"n": 3}
    )
    result = pickle.loads(pickle.dumps(lowered))({"x": torch.arange(2.0)}, n=3)
    assert (type(result), result.first.tolist(), result.second) == (Pair, [0, 3], 3)


def test_saved_module_is_a_program_that_pytorch_reads():
    model, x = network(), images()
    assert_close(torch.export.load(saved(fxx.lower(model, (images(),)))).module()(x), model(x))


@pytest.mark.parametrize("tool", [fxx.export, torch.export])
def test_exported_program(tool):
    model, x = network(), images()
    lowered = fxx.lower(tool.export(model, (images(),)))
    assert "product" in str(lowered)
    assert_close(lowered(x), model(x))


def test_state_and_inputs_are_updated_as_in_eager():
    def step(m, x):
        m.total += x.sum(0)
        m.history = m.history * 0.5 + m.w
        return x.mul_(m.total) + m.history

    model = Stateful(step, total=torch.zeros(3), history=torch.ones(3)).requires_grad_(False)
    lowered = fxx.lower(model, (torch.randn(2, 3),))
    for _ in range(3):
        x = torch.randn(2, 3)
        twin, given, other = copy.deepcopy(lowered), x.clone(), x.clone()
        expected = model(x)
        assert_close((lowered(given), given, twin(other)), (expected, x, expected))
    assert "fused" in lowered.plan()


def test_buffers_that_share_memory_still_do():
    base = torch.zeros(3)
    model = Stateful(lambda m, x: m.whole.add_(x).sum() + m.part, whole=base, part=base[:2])
    lowered = fxx.lower(model, (torch.ones(3),))
    for _ in range(2):
        assert_same(lowered(torch.ones(3)), model(torch.ones(3)))


def test_training_mode_is_kept_with_a_warning():
    model, x = network().train(), images()
    with pytest.warns(UserWarning, match="'1' is in training mode"):
        lowered = fxx.lower(model, (images(),))
    results = []
    for module in (lowered, model):
        torch.manual_seed(1)
        results.append(module(x))
    assert_close(*results, rtol=1e-4, atol=1e-4)


seen = []


@torch.library.custom_op("lowering::keep", mutates_args=())
def keep(x: torch.Tensor) -> torch.Tensor:
    seen.append(x)
    return x.view(-1) + len(seen)


keep.register_fake(lambda x: x.new_empty(x.numel()))


def test_users_operator_gets_eagers_layout_and_may_keep_its_input():
    conv, x = nn.Conv2d(3, 8, 1), images()
    lowered = lower(lambda x: (keep(conv(x)).sin().softmax(0), keep(torch.ones(1))), x)
    seen.clear()
    assert [lowered(y)[1].item() for y in (x, images())] == [3, 5]
    assert_close(seen[0], conv(x))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.cond(
            x.sum() > 0, lambda y: y.view(-1).sin(), lambda y: -y.view(-1), (x * 2,)
        ),
        lambda x: (x * 2).nonzero().float().mean(0) + x[0, :2],
        lambda x: x * (x > 0).sum().item(),
        lambda x: torch.fft.fft(x + 1).conj().abs().t().contiguous().view(-1),
        lambda x: torch.cat([x[:0], x.exp(), x[:0]]).long() * 3,
        lambda x: x.t().contiguous().view(torch.int16),
    ],
)
def test_what_kernels_do_not_cover_stays_an_ordinary_call(function):
    lowered = lower(function, torch.randn(3, 4))
    for _ in range(4):
        x = torch.randn(3, 4)
        assert_close(lowered(x), function(x))
    assert ": call" in lowered.plan()


def test_autocast_is_that_of_the_lowering():
    model, x = nn.Linear(8, 8), torch.randn(2, 8)
    plain = fxx.lower(model, (x,))
    with torch.autocast("cpu"):
        cast, expected = fxx.lower(model, (other_values(x),)), model(x)
        assert plain(x).dtype == torch.float32
    assert_close(cast(x), expected)


def test_inference_mode_leaves_nothing_behind():
    model = Stateful(lambda m, x: x * m.count.add_(1), count=torch.zeros(()))
    with torch.inference_mode():
        lowered = fxx.lower(model, (torch.ones(2),))
        assert lowered(torch.ones(2)).tolist() == [1, 1]
    assert lowered(torch.ones(2)).add_(1).tolist() == [3, 3]


def test_inside_export_compile_and_vmap():
    model, x = network(), images()
    lowered = fxx.lower(model, (images(),))
    outer = Call(lambda x: lowered(x) + 1)
    compiled = fxx.compile(outer)
    for module in (export(outer, images()).module(), compiled, compiled):
        assert_close(module(x), model(x) + 1)
        x = images()
    assert_close(torch.vmap(lowered)(x[None])[0], model(x))


def test_a_failed_call_names_its_line_and_spoils_nothing():
    table = torch.randn(4, 3)
    lowered = lower(lambda i: table[i + 1].sin(), torch.tensor([0]))
    with pytest.raises(IndexError) as caught:
        lowered(torch.tensor([9]))
    assert "table[i + 1]" in "".join([str(caught.value), *getattr(caught.value, "__notes__", ())])
    assert_close(lowered(torch.tensor([1])), table[[2]].sin())


def test_conditions_on_sizes_are_checked():
    shapes = ({0: Dim.AUTO},)
    model = Stateful(lambda m, x: torch._check(x.shape[0] % 3 == 1) or x + 1)
    lowered = fxx.lower(model, (torch.ones(4),), dynamic_shapes=shapes)
    assert lowered(torch.ones(7)).tolist() == [2] * 7
    with pytest.raises((RuntimeError, InputError), match="% 3"):
        lowered(torch.ones(6))


def test_bad_input():
    model = network()
    lowered = fxx.lower(model, (images(),))
    for x, cause in [(images(3), "shape"), (images().double(), "dtype"), (3, "tensor")]:
        with pytest.raises(InputError, match=cause):
            lowered(x)
    with pytest.raises(TypeError, match="needs example inputs"):
        fxx.lower(model)
    with pytest.raises(TypeError, match="must be a tuple"):
        fxx.lower(model, images())
    with pytest.raises(TypeError, match=r"needs an nn\.Module"):
        fxx.lower(torch.relu, (images(),))
    with pytest.raises(TypeError, match="when it is exported"):
        fxx.lower(export(model, images()), dynamic_shapes=({0: Dim.AUTO},))
    with pytest.raises(RuntimeError, match="for inference"):
        lowered.train()
    program = export(model, images())
    program.state_dict["0.weight"] = torch.ones(3)
    with pytest.raises(ValueError, match=r"'0\.weight' has shape"):
        fxx.lower(program)


def test_a_tangent_is_not_dropped_in_silence():
    x = torch.ones(1)
    lowered = lower(torch.sin, x)
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="no derivatives"):
        lowered(forward_ad.make_dual(x, x))
    with pytest.raises(RuntimeError, match="no derivatives"):
        torch.func.jvp(lowered, (x,), (x,))


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.config = nn.Linear(2, 2).double(), {"width": 2}

    def forward(self, x, mask=None, gain=1, *, verbose=False):
        return self.layer(x) * gain + (0 if mask is None else mask)


def test_it_answers_for_the_model():
    model, x = Masked(), torch.ones(2).double()
    lowered = fxx.lower(model, (x,))
    for twin in (lowered, pickle.loads(pickle.dumps(lowered))):
        assert (twin.config, twin.dtype, twin.device) == (model.config, x.dtype, x.device)
    model.config = lambda: None
    assert torch.equal(pickle.loads(pickle.dumps(fxx.lower(model, (x,))))(x), lowered(x))


def test_it_takes_arguments_at_their_defaults():
    model, x = Masked(), torch.ones(2).double()
    lowered = fxx.lower(model, (x,))
    for args, kwargs in (((None,), {}), ((None, 1), {"verbose": False}), ((), {"gain": 1})):
        torch.testing.assert_close(lowered(x, *args, **kwargs), model(x))
    for args, kwargs in (((x,), {}), ((None, 2), {}), ((), {"gain": 1.5}), ((None, 1, False), {})):
        with pytest.raises(fxx.export.InputError):
            lowered(x, *args, **kwargs)


@pytest.mark.parametrize("wrap", [lambda model: model, fxx.compile])
def test_it_can_be_assigned_to_forward(wrap):
    model, x, calls = wrap(nn.Sequential(nn.Linear(2, 2)).eval()), torch.ones(2), []
    expected, lowered = model(x), fxx.lower(model, (x,))
    lowered.register_forward_hook(lambda *_: calls.append(1))
    model.forward = lowered
    torch.testing.assert_close(model(x), expected)
    del model.forward
    torch.testing.assert_close(model(x), expected)
    assert (calls, len(model)) == ([1], 1)
