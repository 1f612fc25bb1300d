"""Autograd's meaning, where the backward pass runs on a plan."""

import copy
import random
import re

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import fxx
from compare_gradients import HARMLESS, PLANNED, SOURCES, compare, errors_of
from compile_helpers import plans_of, ran_planned_backward


def network():
    layers = nn.Linear(8, 16), nn.LayerNorm(16), nn.GELU(), nn.Linear(16, 8), nn.Tanh()
    return nn.Sequential(*layers)


def gradients_of(model):
    return [None if p.grad is None else p.grad.clone() for p in model.parameters()]


def check(story, make=network, planned=True):
    """`story(net, x)` is told five times, of the model and of a compiled copy."""
    model = make()
    nets = model, fxx.compile(copy.deepcopy(model))
    for seed in range(5):
        results = []
        for net in nets:
            torch.manual_seed(seed)
            results.append([story(net, torch.randn(4, 8, requires_grad=True)), gradients_of(net)])
        assert_close(results[1], results[0], rtol=1e-4, atol=1e-4)
    assert ran_planned_backward(nets[1]) == planned
    return nets[1]


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.first, self.second, self.function = network(), network(), function

    def forward(self, x):
        return self.function(self, x)


def backward(net, x):
    net(x).square().sum().backward()
    return x.grad


def test_one_node_whose_gradients_accumulate():
    compiled = check(backward)
    result = compiled(torch.randn(4, 8, requires_grad=True))
    assert result.grad_fn.name() == "FxxBackward"
    assert {type(node).__name__ for node, _ in result.grad_fn.next_functions} == {"AccumulateGrad"}
    assert "call" not in plans_of(compiled)


def test_several_calls_before_one_backward():
    check(lambda net, x: (net(net(x)) * net(x.cos())).sum().backward())


def test_unused_frozen_and_tied_parameters():
    def make():
        model = Function(lambda self, x: (self.first(x), self.second(x), self.first(x + 1) * 2))
        model.first[1].requires_grad_(False)
        model.first[3].weight = nn.Parameter(model.first[0].weight.detach().t())
        return model

    compiled = check(lambda net, x: sum(net(x)[::2]).sum().backward(), make)
    assert all(p.grad is None for p in compiled.second.parameters())


def test_gradient_of_one_input_alone():
    compiled = check(lambda net, x: torch.autograd.grad(net(x).sum(), x))
    assert not any(gradients_of(compiled))


def test_hook_of_a_result_sees_what_later_results_add():
    def story(net, x):
        (inner, outer), seen = net(x), []
        inner.register_hook(seen.append)
        outer.register_hook(seen.append)
        (inner.sum() + outer.square().sum()).backward()
        return seen

    check(story, lambda: Function(lambda self, x: (y := self.first(x), self.second(y))))


def test_hooks_of_modules_keep_their_order():
    def run(parts):
        seen = []
        for number, part in enumerate(parts):
            part.register_full_backward_hook(lambda _, g, h, n=number: seen.append((n, g, h)))
        for scale in range(5):
            backward(nn.Sequential(*parts), torch.full((4, 8), scale / 4, requires_grad=True))
        return seen

    parts = [network(), network()]
    compiled = [fxx.compile(copy.deepcopy(part)) for part in parts]
    assert_close(run(compiled), run(parts), rtol=1e-4, atol=1e-4)
    assert all(map(ran_planned_backward, compiled))


def test_hooks_of_parameters_that_come_later_keep_their_order():
    model = network()
    compiled, orders = fxx.compile(model), []
    for _ in range(4):
        backward(compiled, torch.randn(4, 8))
    assert ran_planned_backward(compiled)
    for name, parameter in model.named_parameters():
        parameter.register_hook(lambda _, name=name: orders[-1].append(name))
    for net in (model, compiled):
        orders.append([])
        backward(net, torch.randn(4, 8))
    assert orders[0] == orders[1]


@pytest.mark.parametrize("seed", range(40))
def test_weight_gradient_of_a_convolution_as_a_product(seed):
    rng = random.Random(seed)
    stride, padding, dilation, taps = (
        [rng.randint(least, 3) for _ in "hw"] for least in (1, 0, 1, 1)
    )
    layer = nn.Conv2d(rng.choice([1, 3, 20]), rng.choice([2, 70]), taps, stride, padding, dilation)
    layer = layer.to(memory_format=rng.choice([torch.contiguous_format, torch.channels_last]))
    x = torch.randn(rng.randint(1, 2), layer.in_channels, rng.randint(7, 12), rng.randint(7, 12))
    assert compare(layer, lambda: ((x,), {})) == PLANNED


def test_weight_gradient_of_a_convolution_under_autocast():
    layer = nn.Conv2d(24, 20, 3, padding=1)
    compiled = fxx.compile(layer)
    for _ in range(5):
        x = torch.randn(4, 24, 9, 9)
        with torch.autocast("cpu"):
            loss = compiled(x).float().square().sum()
        (expected,) = torch.autograd.grad(layer(x).square().sum(), layer.weight)
        (actual,) = torch.autograd.grad(loss, layer.weight)
        assert_close(actual, expected, rtol=0, atol=0.02 * float(expected.abs().max()))
    assert ran_planned_backward(compiled)


@pytest.mark.parametrize("kind", ["linear", "convolution"])
def test_workspace_does_not_grow_with_the_depth_or_the_batch(kind):
    def arena(depth, batch):
        make = {
            "linear": lambda: nn.Linear(32, 32),
            "convolution": lambda: nn.Conv2d(2, 2, 3, 1, 1),
        }
        model = nn.Sequential(*(m for _ in range(depth) for m in (make[kind](), nn.Tanh())))
        compiled = fxx.compile(model)
        for _ in range(5):
            compiled(torch.randn(batch, 2, 8, 32)).sum().backward()
        assert ran_planned_backward(compiled)
        return max(map(int, re.findall(r"arena of (\d+)", plans_of(compiled))))

    assert arena(12, 4) == arena(4, 4)
    assert arena(2, 2048) < 2**20


@pytest.mark.parametrize("rows", [[130], [2, 70]], ids=str)
def test_large_products(rows):
    """With AVX2 they are BLAS's, and the epilogue is a pass of its own."""
    model = nn.Sequential(nn.Linear(129, 131), nn.GELU(), nn.Linear(131, 129, bias=False))
    residual = Function(lambda _, x: (model(x) + x).relu())
    residual.first, x = model, torch.randn(*rows, 129)
    compiled = fxx.compile(residual)
    with torch.no_grad():
        for scale in range(5):
            assert_close(compiled(x * scale), residual(x * scale), rtol=1e-4, atol=1e-4)
    has_blas = torch.backends.mkl.is_available() and " on AVX2 " in plans_of(compiled)
    assert (", by BLAS, residual, relu" in plans_of(compiled)) == has_blas
    assert compare(model, lambda: ((x,), {})) == PLANNED


def test_retain_graph():
    def story(net, x):
        loss = net(x).sum()
        loss.backward(retain_graph=True)
        loss.backward()
        with pytest.raises(RuntimeError, match="a second time"):
            loss.backward()

    check(story)


@pytest.mark.parametrize("target", ["input", "weight", "result"])
def test_overwritten_saved_tensor(target):
    def story(net, x):
        x = x + 1
        y = net(x)
        with torch.no_grad():
            {"input": x, "weight": net[3].weight, "result": y}[target].mul_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.sum().backward()
        net.zero_grad()
        return backward(net, x.detach().requires_grad_())

    check(story)


def test_what_eager_does_not_save_may_be_overwritten():
    def story(net, x):
        x = x * 2
        y = net(x)
        x.detach().zero_()
        y.relu_().sum().backward()

    check(story, lambda: Function(lambda self, x: self.first(x + 1) + x))


def test_write_inside_the_graph_to_a_saved_tensor():
    compiled = fxx.compile(lambda x: (x * 2).exp().add_(1) * 3)
    for _ in range(5):
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            compiled(torch.ones(8, requires_grad=True)).sum().backward()


@pytest.mark.filterwarnings("ignore:.*(Anomaly Detection|Error detected)")
def test_anomaly_mode_names_the_operator():
    compiled = fxx.compile(lambda x: (x * 2).sqrt() * 0)
    for _ in range(4):
        compiled(torch.ones(8, requires_grad=True)).sum().backward()
    assert ran_planned_backward(compiled)
    with torch.autograd.detect_anomaly(), pytest.raises(RuntimeError, match="SqrtBackward0"):
        compiled(torch.zeros(8, requires_grad=True)).sum().backward()


def test_dropout_draws_what_eager_draws():
    check(
        lambda net, x: (backward(net, x), torch.rand(2)),
        lambda: nn.Sequential(network(), nn.Dropout(), network()),
    )


def test_second_derivative():
    def story(net, x):
        (slope,) = torch.autograd.grad(net(x).square().sum(), x, create_graph=True)
        slope.square().sum().backward()
        return slope, x.grad, backward(net, x)

    check(story)


def test_batched_gradients():
    def story(net, x):
        seeds = torch.randn(3, 4, 8)
        return torch.autograd.grad(net(x), x, seeds, is_grads_batched=True), backward(net, x)

    check(story)


def test_statistics_of_a_batch_norm_follow_each_call():
    def story(net, x):
        backward(net, x)
        return [buffer.clone() for buffer in net.buffers()]

    compiled = check(story, lambda: nn.Sequential(network(), nn.BatchNorm1d(8), nn.ReLU(True)))
    assert "seen elsewhere" not in plans_of(compiled)


def test_view_of_statistics_sees_their_update():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = nn.BatchNorm1d(8)
            self.register_buffer("mean", self.norm.running_mean.view(1, 8))

        def forward(self, x):
            return self.norm(x * 2 + 1) * self.mean

    check(backward, Model, planned=False)


def test_autocast():
    model = nn.Sequential(network(), nn.Linear(8, 24))
    nets, results = (model, fxx.compile(copy.deepcopy(model))), []
    for net in nets:
        for seed in range(5):
            torch.manual_seed(seed)
            with torch.autocast("cpu", torch.bfloat16):
                scores = net(torch.randn(32, 8))
                loss = F.cross_entropy(scores, torch.randint(24, (32,)))
            loss.backward()
        results.append([scores, *gradients_of(net)])
    assert max(errors_of(results[1], results[0])) < 3e-2
    assert ran_planned_backward(nets[1])


def test_large_model_hands_over_its_gradients_in_parts():
    """So their communication can begin before the backward pass has ended."""
    compiled = fxx.compile(nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(4))))
    for _ in range(3):
        backward(compiled, torch.randn(2, 2048))
    assert "2 nodes for autograd" in plans_of(compiled)


def test_explain_has_the_joint_graph():
    compiled, x = check(backward), torch.randn(4, 8, requires_grad=True)
    report = fxx.explain(compiled)(x)
    [joint] = report.joint_graphs
    seed, parameters = torch.randn(4, 8), list(compiled.parameters())
    expected = torch.autograd.grad(report.result, [x, *parameters], seed)
    assert_close(joint(x, *parameters, seed), (report.result, *expected))
    assert "gelu_backward" in report.details()


def random_layer(rng):
    """With the sizes of its input."""
    channels, taps = rng.choice([3, 8, 17, 40]), rng.choice([1, 1, 2, 3, 3, 5, 7, 9])
    groups = rng.choice([1, 1, channels])
    width = channels if groups > 1 else rng.choice([8, 33])
    dilation = rng.choice([1, 1, 2])
    options = rng.choice([1, 1, 2, (2, 1)]), rng.randrange(4), dilation, groups
    trains = rng.random() < 0.7  # The gradient of a bias is then nothing but rounding.
    activations = [nn.ReLU(True), nn.ReLU6(), nn.Hardswish(True), nn.Hardsigmoid(), nn.SiLU()]
    activations += [nn.GELU(), nn.GELU("tanh"), nn.LeakyReLU(0.1), nn.Sigmoid(), nn.Softmax(1)]
    layer = nn.Sequential(
        nn.Conv2d(channels, width, taps, *options, bias=not trains),
        nn.BatchNorm2d(width, affine=rng.random() < 0.8).train(trains),
        rng.choice(activations),
    )
    return layer, (
        rng.randrange(2, 5),
        channels,
        *(dilation * taps + rng.randrange(1, 9) for _ in "hw"),
    )


@pytest.mark.parametrize("seed", range(40))
def test_random_convolution_with_norm_and_activation(seed):
    layer, sizes = random_layer(random.Random(seed))
    assert compare(layer, lambda: ((torch.randn(sizes),), {}), 1e-3) == PLANNED


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_cross_entropy_with_an_ignored_class(reduction):
    loss = nn.CrossEntropyLoss(ignore_index=3, reduction=reduction)
    assert compare(loss, lambda: ((torch.randn(50, 37), torch.randint(6, (50,))), {})) == PLANNED


def test_copy_into_a_new_tensor():
    model = Function(lambda self, x: self.second(self.first(x) * 2).clone().copy_(x.sin()) * 3)
    check(backward, lambda: model, planned=False)


def test_product_over_many_rows():
    assert compare(nn.Linear(20, 35), lambda: ((torch.randn(4500, 20),), {})) == PLANNED


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("source", "count"), [("samples", 40), ("programs", 60), ("architectures", 3)]
)
def test_some_of_the_sweep(source, count):
    outcomes_of, cases = SOURCES[source]
    names = random.Random(0).sample(sorted(cases), count)
    outcomes = [outcome for name in names for outcome in outcomes_of(cases[name])]
    assert set(outcomes) <= set(HARMLESS)
    assert outcomes.count(PLANNED) > outcomes.count("unplanned")
