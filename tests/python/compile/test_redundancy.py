"""What the executor's graphs leave out, and what they must keep."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fxx
from compile_helpers import Backend, cached_calls, outcome


def count(compiled, name, *args):
    graphs = fxx.explain(compiled)(*args).graphs
    return sum(str(node.target).startswith(f"aten.{name}.") for node in graphs[-1].graph.nodes)


def check(fn, *, requires_grad=False, **counts):
    """Require eager's very bits, in results and gradients, and so many calls of each operator."""
    compiled = fxx.compile(fn, backend="exact", fullgraph=True)
    for seed in range(3):
        seen = []
        for version in (compiled, fn):
            torch.manual_seed(seed)
            x = torch.randn(8, 8, requires_grad=requires_grad)
            result = version(x)
            gradient = torch.autograd.grad(result.sum(), x) if requires_grad else ()
            seen.append((result, x, *gradient))
        torch.testing.assert_close(*seen, rtol=0, atol=0)
    assert cached_calls(compiled) == 2
    assert {name: count(compiled, name, x) for name in counts} == counts


def test_calls_that_return_their_input_are_dropped():
    check(
        lambda x: F.dropout(x, training=False).to(torch.float32).type_as(x).sin(),
        requires_grad=True,
        dropout=0,
        to=0,
        type_as=0,
    )


def test_equal_calls_are_merged():
    check(
        lambda x: x.t().sin() * x.t().sin() + x.chunk(2)[0].sum() * x.chunk(2)[1].sum(),
        t=1,
        sin=1,
        chunk=1,
    )


def test_a_mask_is_made_once_while_gradients_flow():
    def fn(x):
        for _ in range(3):
            x = (x * torch.ones(8, 8).tril()).softmax(-1)
        return x

    check(fn, requires_grad=True, ones=1, tril=1, softmax=3)


def test_weights_may_change():
    linear = nn.Linear(8, 8)
    fn = torch.no_grad()(lambda x: linear(x) * linear(x))
    compiled = fxx.compile(fn, backend="exact", fullgraph=True)
    for _ in range(3):
        x = torch.randn(2, 8)
        assert torch.equal(compiled(x), fn(x))
        nn.init.normal_(linear.weight)
    assert cached_calls(compiled) == 2
    assert count(compiled, "linear", x) == 1


def test_unread_calls_are_dropped():
    check(lambda x: ((x @ x).softmax(0), x.cos())[1], matmul=0, softmax=0)


def test_a_backend_gets_every_call():
    backend = Backend()
    fxx.compile(lambda x: (x.cos(), x.sin() * x.sin())[1], backend=backend)(torch.ones(2))
    assert sum(node.op == "call_function" for node in backend.modules[0].graph.nodes) == 4


def test_calls_with_gradients_stay_apart():
    check(lambda x: x.sin() * 3 + x.sin().exp(), requires_grad=True, sin=2)


def test_a_write_makes_an_older_view_require_gradients():
    def fn(x):
        base = torch.zeros(2, 8, 8)
        view = base[0]
        base.add_(x)
        return view.sin() * 3 + view.sin().exp()

    check(fn, requires_grad=True, sin=2)


def test_a_tensor_that_the_call_makes_require_gradients():
    def fn(x):
        w = torch.ones(8, requires_grad=True)
        return w.sin() * x + w.sin()

    check(fn, sin=2)


def test_modes_keep_calls_apart():
    def fn(x):
        with torch.autocast("cpu"):
            rough = x @ x
        return (x @ x) - rough

    check(fn, matmul=2)

    def fn(x):
        with torch.no_grad():
            constant = x.sin()
        return constant * x.sin()

    check(fn, requires_grad=True, sin=2)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: (x.sin(), x.sin()),
        lambda x: (x.sin().t()[0], x.sin().t()[0]),
        lambda x: (x.sin().split(2)[0], x.sin().split(2)[0]),
        lambda x: (torch.einsum("ij->ji", x.sin()), torch.einsum("ij->ji", x.sin())),
        lambda x: [torch._utils._flatten_dense_tensors([x.sin()]) for _ in range(2)],
    ],
)
def test_results_do_not_come_to_share_memory(fn):
    compiled = fxx.compile(fn)
    for _ in range(3):
        a, b = compiled(torch.randn(4, 4))
        assert a.untyped_storage().data_ptr() != b.untyped_storage().data_ptr()


def test_a_result_is_not_what_autograd_saved():
    compiled = fxx.compile(lambda x, w: (x.sin(), (x.sin() * w).sum()), fullgraph=True)
    for _ in range(3):
        x, w = torch.randn(4), torch.randn(4, requires_grad=True)
        shown, loss = compiled(x, w)
        shown.zero_()
        assert torch.equal(torch.autograd.grad(loss, w)[0], x.sin())


def test_writes_keep_calls_apart():
    def to_a_result(x):
        a, b = x.sin(), x.sin()
        a[0].zero_()
        return a + b

    def to_the_input(x):
        before = x.sum()
        x[0].zero_()
        return before - x.sum()

    check(to_a_result, sin=2)
    check(to_the_input, sum=2)


def test_statistics_are_updated_twice():
    def fn(x):
        mean, variance = torch.zeros(8), torch.ones(8)
        before = mean.sum()
        for _ in range(2):
            F.batch_norm(x, mean, variance, training=True)
        return mean.sum() - before

    check(fn, batch_norm=2, sum=2)


def test_every_draw_is_made():
    check(lambda x: (torch.rand(8), torch.rand(8) - torch.rand(8) + x)[1], rand=3)


def test_custom_operators_are_called_each_time():
    @torch.library.custom_op("redundancy::noisy", mutates_args=())
    def noisy(x: torch.Tensor) -> torch.Tensor:
        return x + torch.rand(())

    noisy(torch.ones(2))  # Its first call imports modules.
    check(lambda x: (noisy(x), noisy(x) - noisy(x))[1])


@pytest.mark.parametrize(
    ("fn", "good", "bad"),
    [
        (lambda i: (torch.arange(3)[i], i + 1)[1], torch.tensor([1]), torch.tensor([3])),
        (lambda i: (6 // i, i + 1)[1], torch.tensor([1]), torch.tensor([0])),
        (lambda x: (x + torch.ones(3), x + 1)[1], torch.ones(3), torch.ones(4)),
        (lambda n: (torch.full((2,), n, dtype=torch.int8), torch.ones(1))[1], 3, 300),
    ],
)
def test_unread_calls_still_raise(fn, good, bad):
    compiled = fxx.compile(fn, dynamic=True)
    compiled(good)
    assert isinstance(outcome(fn, bad), tuple)
    assert outcome(compiled, bad) == outcome(fn, bad)


def test_a_failure_after_a_merge_is_taken_back():
    def fn(x, total, i):
        total += (x.sin() * x.sin()).sum()
        return x[i]

    compiled, x = fxx.compile(fn), torch.randn(3)
    totals = [torch.zeros(()), torch.zeros(())]
    for i in (0, 3):
        for version, total in zip((compiled, fn), totals, strict=True):
            outcome(version, x, total, torch.tensor([i]))
    assert torch.equal(*totals)
    assert count(compiled, "sin", x, totals[0], torch.tensor([0])) == 1


def test_checkpointing_sees_the_same_saved_tensors():
    def fn(x):
        return (x.exp(), x.sin() * x.sin())[1]

    x = torch.randn(4, requires_grad=True)
    result = checkpoint(fxx.compile(fn), x, use_reentrant=False)
    assert torch.equal(*(torch.autograd.grad(y.sum(), x)[0] for y in (result, fn(x))))
