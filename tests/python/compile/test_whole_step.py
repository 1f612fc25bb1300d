"""`backward()`, `.grad` and the optimizer inside one graph."""

import copy
import re
import threading

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fxx
from compile_helpers import cached_calls, check_story, plans_of, ran_planned_backward
from fxx.compiler import CompileError

OPTIMIZERS = [
    (torch.optim.SGD, {"momentum": 0.9, "weight_decay": 0.1, "nesterov": True}),
    (torch.optim.SGD, {"momentum": 0.5, "dampening": 0.1, "maximize": True}),
    (torch.optim.Adam, {"weight_decay": 0.1, "betas": (0.3, 0.9)}),
    (torch.optim.AdamW, {}),
]


def network():
    return nn.Sequential(nn.Linear(8, 40), nn.LayerNorm(40), nn.GELU(), nn.Linear(40, 3))


def gradients_of(model):
    return [None if p.grad is None else p.grad.clone() for p in model.parameters()]


@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize(("kind", "options"), OPTIMIZERS)
def test_step_is_one_graph_with_one_loop_for_each_parameter(kind, options, foreach):
    def train(model, wrap):
        optimizer = kind(model.parameters(), lr=0.01, foreach=foreach, **options)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 60)

        @wrap
        def step(x, classes):
            loss = nn.functional.cross_entropy(model(x), classes)
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            return loss.item()

        torch.manual_seed(0)
        losses = []
        for _ in range(50):
            losses.append(step(torch.randn(16, 8), torch.randint(3, (16,))))
            schedule.step()
        return step, (losses, model.state_dict(), optimizer.state_dict()["state"])

    model = network()
    step, actual = train(copy.deepcopy(model), fxx.compile)
    assert_close(actual, train(model, lambda step: step)[1], rtol=1e-3, atol=1e-4)
    report = fxx.explain(step)(torch.randn(16, 8), torch.randint(3, (16,)))
    assert not report.reasons
    assert report.graph_count <= 3  # For new state, and before and after the rate has changed.
    assert ran_planned_backward(step)
    counters = 0 if kind is torch.optim.SGD else 6
    assert sum(map(int, re.findall(r"update in place, in (\d+)", report.plans[-1]))) == 6 + counters


def test_step_has_a_plan_while_another_thread_lives():
    """As in a notebook. A graph that counts its calls then holds the GIL."""
    model, x = network(), torch.randn(4, 8)
    eager = copy.deepcopy(model)
    optimizers = {m: torch.optim.SGD(m.parameters(), lr=0.1) for m in (model, eager)}

    model.calls = eager.calls = 0

    def step(model, x):
        model.calls += 1
        model(x).square().mean().backward()
        optimizers[model].step()
        optimizers[model].zero_grad()

    compiled, done = fxx.compile(step), threading.Event()
    threading.Thread(target=done.wait).start()
    try:
        for n in range(6):
            compiled(model, x + n)
            step(eager, x + n)
    finally:
        done.set()
    assert ran_planned_backward(compiled)
    assert_close(model.state_dict(), eager.state_dict())


def test_filling_by_a_mask_after_an_update_is_no_break():
    """On torch 2.11, `x[mask] = 0` is this call, as in Rprop."""
    model, log = nn.Linear(4, 4), []

    def step(x):
        model(x).sum().backward()
        log.append(model.weight.grad.clone())
        model.weight.grad.index_put_((model.weight.grad < 0,), torch.tensor(0.0))

    compiled = fxx.compile(step)
    for _ in range(4):
        compiled(torch.randn(4, 4))
        assert torch.equal(model.weight.grad, log[-1].relu())
    assert cached_calls(compiled) > 0
    assert not fxx.explain(compiled)(torch.randn(4, 4)).reasons


def test_step_is_one_graph_after_dynamo_has_marked_the_optimizers():
    torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))

    def story(wrap):
        model = network()
        optimizer = torch.optim.Adam(model.parameters())

        @wrap
        def step(x):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()

        return [(step(torch.randn(4, 8)), gradients_of(model)) for _ in range(6)]

    check_story(story)


@pytest.mark.parametrize("set_to_none", [False, True])
def test_accumulation_over_calls_and_within_one(set_to_none):
    def story(wrap):
        model, unused = network(), nn.Linear(2, 2)
        optimizer = torch.optim.SGD([*model.parameters(), *unused.parameters()], lr=0.1)

        @wrap
        def step(x, is_last):
            for part in x.chunk(2):
                model(part).square().mean().backward()
            norm = model[0].weight.grad.norm()
            if is_last:
                optimizer.step()
                optimizer.zero_grad(set_to_none)
            return norm

        return [
            (step(torch.randn(4, 8), n % 3 == 2), gradients_of(model), gradients_of(unused))
            for n in range(15)
        ]

    check_story(story)


def test_gradient_is_the_object_that_eager_leaves():
    weight = torch.ones(8, requires_grad=True)
    step = fxx.compile(lambda x: ((weight * x).sum().backward(), weight.grad)[1], fullgraph=True)
    first = step(torch.ones(8))
    assert all(step(torch.ones(8)) is first is weight.grad for _ in range(5))
    assert first.tolist() == [6] * 8
    assert cached_calls(step) == 4


def test_assigned_gradient_and_gradient_of_an_input():
    def story(wrap):
        model = network()

        @wrap
        def step(x, seed):
            model[3].bias.grad = seed.sum(0)
            model(x).backward(seed)
            model[0].bias.grad = None
            model[0].weight.grad = model[0].weight.grad.sign()
            return x.grad * 2

        calls = [(torch.randn(4, 8, requires_grad=True), torch.randn(4, 3)) for _ in range(6)]
        return [(step(x, seed), x.grad, gradients_of(model)) for x, seed in calls]

    check_story(story)


def test_hook_that_comes_later_is_a_break():
    def story(wrap):
        model = network()
        weight = model[0].weight
        step = wrap(lambda x: (model(x).sum().backward(), weight.grad is None)[1])
        results = [step(torch.randn(4, 8)) for _ in range(4)]
        weight.register_post_accumulate_grad_hook(lambda p: setattr(p, "grad", None))
        return results, [step(torch.randn(4, 8)) for _ in range(4)]

    check_story(story, captured=False)


def test_history_from_before_the_call_is_a_break():
    def story(wrap):
        first, second = nn.Linear(8, 8), network()
        step = wrap(lambda x: (second(x).sum().backward(), first.bias.grad is None)[1])
        inputs = [torch.randn(4, 8, requires_grad=True) for _ in range(4)]
        return [step(x) for x in inputs], [step(first(x)) for x in inputs], gradients_of(first)

    check_story(story, captured=False)
    with pytest.raises(CompileError, match="the forward pass began earlier"):
        fxx.compile(lambda y: y.sum().backward(), fullgraph=True)(network()(torch.ones(8)))


def test_gradient_of_a_leaf_that_the_call_makes():
    def story(wrap):
        model = network()

        @wrap
        def attack(x):
            x = x.detach().requires_grad_()
            model(x).square().sum().backward()
            return x.detach() + 0.1 * x.grad

        return [attack(torch.randn(4, 8)) for _ in range(6)], gradients_of(model)

    check_story(story, captured=False)


def test_sparse_gradients():
    def story(wrap):
        table = nn.Embedding(9, 8, sparse=True)
        optimizer = torch.optim.SGD(table.parameters(), lr=0.1)

        @wrap
        def step(ids):
            (table(ids) * 2).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()

        return [(step(torch.randint(9, (4,))), table.weight.clone()) for _ in range(8)]

    check_story(story, captured=False, cached=False)


def test_bad_batch_leaves_what_eager_leaves():
    def story(wrap):
        model = network()
        optimizer = torch.optim.Adam(model.parameters())

        @wrap
        def step(x, classes):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x), classes).backward()
            optimizer.step()

        for _ in range(5):
            step(torch.randn(2, 8), torch.tensor([0, 1]))
        with pytest.raises(IndexError, match="out of bounds"):
            step(torch.randn(2, 8), torch.tensor([0, 7]))
        return gradients_of(model), model.state_dict(), optimizer.state_dict()["state"]

    check_story(story)


@pytest.mark.parametrize("length", [64, 1001])
def test_chain_that_reads_a_value_from_before_a_write(length):
    def update(a, b):
        before = a * 3
        b.mul_(0.5).add_(a)
        a.add_(b).sub_(before).mul_(0.25)
        b.sub_(a)

    compiled = fxx.compile(update, fullgraph=True)
    actual = torch.randn(2, length)
    expected = actual.clone()
    for _ in range(5):
        compiled(*actual)
        update(*expected)
        assert_close(actual, expected)
    assert "update in place" in plans_of(compiled)


@pytest.mark.parametrize("kind", ["plain", "overlapping", "broadcast", "double", "transposed"])
def test_chain_of_writes(kind):
    def update(a, b, rate):
        a.mul_(rate).add_(b, alpha=2)
        b.addcmul_(a, b.sqrt(), value=-0.001)

    def run(function):
        torch.manual_seed(0)
        memory = torch.rand(2, 30, 30, dtype=torch.double if kind == "double" else None) + 1
        a, b = memory
        a = {"overlapping": b.view(30, 30), "transposed": a.t()}.get(kind, a)
        b = torch.rand(30, 30) + 1 if kind == "broadcast" else b
        for number in range(6):
            function(a, b, torch.full((30,), 0.5) if kind == "broadcast" else 1 / (number + 2))
        return memory, b, memory._version

    compiled = fxx.compile(update, fullgraph=True)
    assert_close(run(compiled), run(update))
    assert ("update in place" in plans_of(compiled)) == (kind == "plain")


@pytest.mark.parametrize("name", ["Adadelta", "Adagrad", "AdamW", "Adamax", "NAdam", "Rprop"])
def test_optimizer_with_a_log_and_batches_of_many_sizes(name):
    def train(wrap):
        torch.manual_seed(0)
        model, log = nn.Sequential(*(nn.Linear(4, 4, bias=False) for _ in range(40))), []
        optimizer = getattr(torch.optim, name)(model.parameters())

        @wrap
        def step(x):
            y = model(x) + x
            y.square().mean().backward()
            log.append(y.detach().t().contiguous().flatten().sum())
            optimizer.step()
            optimizer.zero_grad()

        for size in range(2, 14):
            step(torch.randn(size, 4))
        return step, (log, model.state_dict())

    step, actual = train(fxx.compile(backend="exact"))
    assert_close(actual, train(lambda step: step)[1], rtol=0, atol=0)
    assert cached_calls(step) >= 6


@pytest.mark.parametrize("is_logged", [False, True])
def test_losses_in_a_list_that_outlives_the_call(is_logged):
    def story(wrap):
        layer, losses = nn.Linear(4, 4), []

        @wrap
        def step(x):
            layer.zero_grad()
            losses.append(layer(x).sum())
            if is_logged:
                print(losses)
            torch.autograd.backward(losses)
            losses.clear()
            return layer.weight.grad.clone()

        return [step(torch.randn(3, 4)) for _ in range(6)]

    check_story(story, captured=False)
