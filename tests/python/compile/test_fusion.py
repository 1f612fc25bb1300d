"""By default, graphs that need no gradient run on fused kernels. Only rounding may show it."""

import copy
import math
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import fxx
from compile_helpers import outcome, ran_kernels

KERNELS = {f"fxx::{name}" for name in ("fused", "product", "attention", "window", "moments")}


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


def profiled(fn, *args):
    with torch.profiler.profile() as profile:
        result = fn(*args)
    return result, {event.name for event in profile.events()}


def on_kernels(compiled, *args):
    """The result of a call that must run on a plan."""
    result, events = profiled(compiled, *args)
    assert events & KERNELS, events
    return result


def warm(fn, *args, **options):
    compiled = fxx.compile(fn, fullgraph=True, **options)
    for _ in range(2):
        compiled(*copy.deepcopy(args))
    return compiled


def norm(channels):
    layer = nn.BatchNorm2d(channels).eval()
    layer.running_mean.normal_()
    return layer


class Product(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.randn(40, 70)), nn.Parameter(torch.randn(70))

    def forward(self, x):
        return torch.addmm(self.bias, x, self.weight)


LAYERS = {
    "linear": (lambda: nn.Linear(40, 70), (20, 40)),
    "linear of few rows": (lambda: nn.Linear(300, 70), (2, 300)),
    "transposed": (Product, (20, 40)),
    "convolution": (lambda: nn.Sequential(nn.Conv2d(40, 20, 3), norm(20)), (1, 40, 6, 6)),
    "depthwise": (lambda: nn.Sequential(nn.Conv2d(9, 9, 3, groups=9), norm(9)), (1, 9, 8, 8)),
    "batch norm": (lambda: nn.Sequential(norm(5), nn.ReLU(inplace=True)), (2, 5, 3, 3)),
    "layer norm": (lambda: nn.LayerNorm(40), (3, 40)),
}


def floats_of(model):
    return [t for t in model.state_dict(keep_vars=True).values() if t.is_floating_point()]


def step(model):
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    torch.optim.SGD(model.parameters(), lr=0.1).step()


def other_state(model):
    return {name: tensor + 1 for name, tensor in model.state_dict().items()}


CHANGES = {
    "optimizer": step,
    "load_state_dict": lambda model: model.load_state_dict(other_state(model)),
    "swap": lambda model: model.load_state_dict(other_state(model), assign=True),
    "data": lambda model: [t.data.add_(1) for t in floats_of(model)],
    "new data": lambda model: [setattr(t, "data", t + 1) for t in floats_of(model)],
    "to": lambda model: model.to(torch.bfloat16).to(torch.float32),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("name", LAYERS)
def test_the_next_call_sees_a_changed_weight(name, change):
    make, shape = LAYERS[name]
    model, x = make(), torch.randn(shape)
    step(model)
    compiled = warm(model, x)
    before = on_kernels(compiled, x)
    CHANGES[change](model)
    assert not torch.allclose(model(x), before, rtol=1e-4, atol=1e-4)
    assert_close(on_kernels(compiled, x), model(x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("is_shared", [False, True], ids=["numpy", "shared memory"])
@pytest.mark.parametrize("name", LAYERS)
def test_the_next_call_sees_a_write_that_pytorch_does_not(name, is_shared):
    make, shape = LAYERS[name]
    model, x = make().share_memory() if is_shared else make(), torch.randn(shape)
    arrays = [tensor.detach().numpy() for tensor in floats_of(model)]
    compiled = warm(model, x)
    for array in arrays:
        before = on_kernels(compiled, x)
        array += 1
        assert not torch.equal(model(x), before)
        assert_close(on_kernels(compiled, x), model(x), rtol=1e-4, atol=1e-4)


def test_results_have_eagers_strides_and_aliasing():
    conv = nn.Conv2d(4, 8, 3)

    def fn(x):
        y = conv(x).relu_()
        return y, y.mT[:, 1:], x[0], y.clone(), torch.ones(2), torch.zeros(0), y.sum(1).unbind()[0]

    x = torch.randn(2, 4, 6, 6)
    compiled = warm(fn, x)
    for written in range(7):
        mine, theirs = x.clone(), x.clone()
        actual, expected = on_kernels(compiled, mine), fn(theirs)
        assert actual[1]._base is actual[0]
        for results in (actual, expected):
            results[written].add_(5)
            results[5].resize_(results[5].numel() + 1)
        assert_close(
            [mine, *actual[:5], actual[6]], [theirs, *expected[:5], expected[6]], check_stride=True
        )
        assert actual[5].shape == expected[5].shape


def test_writes_and_draws_keep_their_order():
    def fn(x, cache):
        old = (cache * 2).sin()
        y = (x + 1).cos()
        row = y[0]
        y.mul_(3)
        cache[1] = row + torch.rand(4)
        return (old + cache).tanh(), F.dropout(y.exp() + 1, 0.5)

    given = torch.randn(3, 4), torch.randn(3, 4)
    compiled, seen = warm(fn, *given), []
    for call in (lambda *args: on_kernels(compiled, *args), fn):
        torch.manual_seed(1)
        args = copy.deepcopy(given)
        seen.append((call(*args), args, torch.rand(1)))
    assert_close(*seen)


def test_an_error_inside_a_plan_is_eagers():
    table, log = nn.Embedding(5, 4), []

    def fn(counts, ids):
        counts.add_(1)
        log.append("before")
        y = (table(ids) * 2).tanh()
        log.append("after")
        return y

    compiled, seen = warm(fn, torch.zeros(1), torch.tensor([1, 2])), []
    for version in (compiled, fn):
        log.clear()
        counts = torch.zeros(1)
        seen.append((outcome(version, counts, torch.tensor([1, 9])), counts.item(), list(log)))
    assert seen[0] == seen[1]
    assert seen[0][0][0] == "IndexError"
    ids = torch.tensor([4, 0])
    assert_close(on_kernels(compiled, counts, ids), fn(counts, ids))


def test_sizes_that_the_data_decides():
    def fn(x):
        chosen = (x * 2 + 1)[x > 0]
        return (chosen.sin() + 1).softmax(0)

    compiled = warm(fn, torch.randn(6))
    for x in torch.randn(30, 6):
        assert_close(on_kernels(compiled, x), fn(x))


def test_a_number_that_varies_needs_no_new_plan():
    layer, x = nn.Linear(8, 8), torch.randn(3, 8)

    def fn(x, temperature, position):
        return (layer(x) / temperature).softmax(-1)[position]

    compiled = warm(fn, x, 0.5, 0, dynamic=True)
    for position in range(3):
        numbers = 1.5 + position, position
        assert_close(on_kernels(compiled, x, *numbers), fn(x, *numbers))


def test_a_size_gets_a_plan_when_it_comes_again():
    layer = nn.Linear(8, 8)
    compiled = warm(layer, torch.randn(2, 8), dynamic=True)
    x = torch.randn(7, 8)
    assert "fxx::product" not in profiled(compiled, x)[1]
    compiled(x)
    assert_close(on_kernels(compiled, x), layer(x))


def test_at_a_new_size_the_first_layer_makes_the_plans_of_the_others():
    layers = [nn.Linear(400, 400) for _ in range(3)]

    def fn(x, scales=(0.1, 0.1, 0.2)):
        for layer, scale in zip(layers, scales, strict=True):
            y = layer(x).unflatten(-1, (4, 100)).transpose(1, 2)
            y = F.scaled_dot_product_attention(y, y, y.sin(), is_causal=True, scale=scale)
            x = y.transpose(1, 2).flatten(2)
        return x

    compiled = warm(fn, torch.randn(2, 5, 400), dynamic=True)
    for length in (7, 30):
        x = torch.randn(2, length, 400)
        with torch.profiler.profile() as profile:
            actual = compiled(x)
        names = [event.name for event in profile.events()]
        assert (names.count("fxx::product"), names.count("fxx::attention")) == (2, 1)
        assert_close(actual, fn(x), rtol=1e-4, atol=1e-4, check_stride=True)


@pytest.mark.parametrize("hide", [lambda m: m, lambda m: (~m) * torch.finfo().min])
def test_attention_under_a_mask_that_the_model_builds(hide):
    def fn(q, k, v, padding):
        positions = torch.arange(q.size(2))
        mask = (positions[:, None] >= positions) & padding[:, None, None]
        return F.scaled_dot_product_attention(q, k, v, hide(mask))

    padding = torch.arange(1100) >= torch.tensor([[0], [200]])
    args = [*torch.randn(3, 2, 1, 1100, 8), padding]
    compiled = warm(fn, *args)
    assert_close(on_kernels(compiled, *args), fn(*args))
    args[2][0, 0, -1] = math.nan
    assert_close(on_kernels(compiled, *args), fn(*args), equal_nan=True)


@pytest.mark.parametrize("depth", [2, 16, 50])
def test_rotary_positions_take_one_pass(depth):
    def rotate(x, cos, sin):
        x = x.view(2, 9, 3, depth).transpose(1, 2)
        front, back = x[..., : depth // 2], x[..., depth // 2 :]
        return x * cos + torch.cat((-back, front), -1) * sin

    def inputs():
        return torch.randn(2, 9, 3 * depth), torch.randn(9, depth), torch.randn(9, depth)

    compiled, args = warm(rotate, *inputs()), inputs()
    assert torch.equal(on_kernels(compiled, *args), rotate(*args))
    assert " 1 steps " in fxx.explain(compiled)(*args).plans[0]


@pytest.mark.parametrize(
    "join",
    [
        lambda x, y: torch.cat((-x[:, :4], x[:, 4:]), -1),
        lambda x, y: torch.cat((-y[:, 4:], x[:, :4]), -1),
        lambda x, y: torch.cat((-x[:, 4:], x[:, :4]), 0),
        lambda x, y: torch.cat((-x[:, 1::2], x[:, ::2]), -1),
        lambda x, y: torch.cat((-x[:, 3:6], x[:, :3]), -1),
        lambda x, y: torch.cat((back := -x.exp()[:, 4:], x.exp()[:, :4]), -1) + back.sum(),
    ],
)
def test_joins_that_resemble_rotary_positions(join):
    compiled = warm(join, torch.randn(5, 8), torch.randn(5, 8))
    x, y = torch.randn(5, 8), torch.randn(5, 8)
    assert_close(on_kernels(compiled, x, y), join(x, y))


def test_eagers_kernels_run_where_bits_matter():
    model, x = nn.Sequential(nn.Linear(300, 8), nn.GELU()), torch.randn(3, 300)
    exact, fused = warm(model, x, backend="exact"), warm(model, x)
    assert not torch.equal(on_kernels(fused, x), model(x))
    assert torch.equal(exact(x), model(x))
    torch.use_deterministic_algorithms(True)
    try:
        assert torch.equal(fused(x), model(x))
    finally:
        torch.use_deterministic_algorithms(False)
    with torch.enable_grad():
        assert all(torch.equal(exact(x), model(x)) and exact(x).grad_fn for _ in range(3))
    with torch.autocast("cpu"):
        assert all(torch.equal(fused(x), model(x)) for _ in range(3))
    with torch.inference_mode():
        assert on_kernels(warm(model, x), x.clone()).is_inference()


def test_explain_says_what_was_fused_and_why_not():
    layer, x = nn.Linear(8, 8), torch.randn(3, 8)
    compiled = warm(lambda x: layer(x).relu().cumsum(0) + torch.rand(8), x)
    [plan] = fxx.explain(compiled)(x).plans
    assert "linear: product 3 x 8 x 8, bias, relu" in plan
    assert "cumsum.default, since fxx has no kernel for it" in plan
    assert "rand.default, since it draws random numbers" in plan


def test_threads_share_the_plans():
    model = nn.Sequential(nn.Linear(32, 32), nn.LayerNorm(32)).requires_grad_(False)
    compiled, wrong = fxx.compile(model, dynamic=True), []

    def work():
        for rows in [2, 3, 4] * 30:
            x = torch.randn(rows, 32)
            wrong.append(not torch.allclose(compiled(x), model(x), atol=1e-5))

    threads = [threading.Thread(target=work) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert wrong == [False] * 360
    assert ran_kernels(compiled)


def test_as_a_backend_of_torch_compile():
    model = nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.LayerNorm(8))
    compiled = torch.compile(model, backend="fxx", fullgraph=True)
    for rows in (3, 5, 6):
        for _ in range(3):
            compiled(torch.randn(rows, 8))
        x = torch.randn(rows, 8)
        assert_close(on_kernels(compiled, x), model(x))
    with torch.enable_grad():
        gradients = [
            torch.autograd.grad(net(x)[0, 0], model[0].weight) for net in (compiled, model)
        ]
    assert_close(*gradients)
