"""Numbers, sizes and branches that depend on the values of tensors."""

import inspect
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxx
from helpers import Call, Stateful, assert_same, check, export, operators, refusal

X = torch.tensor([1.0, -2.0, 3.0])


class Router(nn.Module):
    def forward(self, scores):
        if scores.max() > 2:
            return scores
        return -scores


def test_branch_error_has_the_cause_the_line_and_a_way_out():
    model = nn.Sequential(nn.Identity(), nn.Sequential(Router()))
    line = inspect.getsourcelines(Router.forward)[1] + 1
    cause, place, remedy, *_ = refusal(model, X, match="branch").splitlines()
    assert cause == "this branch depends on the values of a tensor"
    assert place == f"  {__file__}:{line} in Router.forward (1.0):  if scores.max() > 2:"
    assert "torch.where" in remedy


@pytest.mark.parametrize(
    "condition",
    [
        lambda x: x.any(),
        lambda x: x[0].item() > 0,
        lambda x: x.argmax().item(),
        lambda x: torch.is_nonzero(x[0]),
        lambda x: torch.equal(x, x.abs()),
        lambda x: torch.allclose(x, x.abs()),
        lambda x: 3.0 in x,
        lambda x: x[x > 0].shape[0] > 1,
        lambda x: torch.rand(()) < 0.5,
    ],
)
def test_branch_is_refused(condition):
    refusal(lambda x: x if condition(x) else -x, X, match="branch depends")


def asserts_on_a_number(x):
    assert x.max().item() < 10
    return x + 1


def asserts_on_a_tensor(x):
    assert (x < 10).all(), "too large"
    return x + 1


def raises_on_a_tensor(x):
    if x.max() >= 10:
        raise ValueError(f"{x} is too large")
    return x + 1


def raises_on_a_size(x):
    if not x[x < 10].shape[0] == 3:
        raise ValueError
    return x + 1


def raises_on_a_count(x):
    if (x >= 10).sum().item():
        raise ValueError
    return x + 1


@pytest.mark.parametrize(
    "fn",
    [
        asserts_on_a_number,
        asserts_on_a_tensor,
        raises_on_a_tensor,
        raises_on_a_size,
        raises_on_a_count,
    ],
)
@pytest.mark.parametrize("strict", [False, True])
def test_branch_that_only_raises_becomes_a_check(fn, strict):
    program = fxx.export.export(Call(fn), (X,), strict=strict)
    for module in (program.module(), fxx.lower(program)):
        assert_same(module(X - 5), X - 4)
        with pytest.raises(RuntimeError, match=f"(?s)assertion failed.*{fn.__name__}"):
            module(X + 50)


def test_branch_that_may_do_more_than_raise_is_refused():
    def fn(x):
        if x.max() > 10:
            if x.min() < 0:
                raise ValueError
            x = x / 2
        return x

    refusal(fn, X, match="branch depends")


def test_branch_on_a_buffer_is_refused():
    model = Stateful(lambda self, x: x if self.flag else -x, flag=torch.tensor(True))
    refusal(model, X, match="branch depends")


@pytest.mark.parametrize(
    "number",
    [
        lambda x: float(x[0]),
        lambda x: int(x[0]),
        lambda x: math.exp(x[0].item()),
        lambda x: [1, 2, 3][x.argmax()],
        lambda x: len(x[x > 0]),
    ],
)
def test_python_number_is_refused(number):
    refusal(lambda x: x * number(x), X, match="Python number that depends")


def test_refusal_stands_when_the_model_catches_it():
    def fn(x):
        try:
            return x * float(x.sum())
        except Exception:
            return x

    assert "return x * float(x.sum())" in refusal(fn, X, match="Python number")


def test_item_is_a_node():
    program = check(lambda x: x * (x.max().item() + 1), X)
    assert operators(program) == ["max", "item", "add", "mul.Tensor"]
    assert isinstance(list(program.graph.nodes)[2].meta["val"], torch.SymFloat)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x * x.argmax().item(),
        lambda x: x * (x.sum() > 0).item(),
        lambda x: x.sum().item() - x,
        lambda x: x.clamp(max=x.mean().item()),
        lambda x: x.masked_fill(x > 0, x.min().item()),
        lambda x: torch.full((2,), x[0].item()),
        lambda x: torch.where(x > 0, x, x[1].item()),
        lambda x: x.clone().fill_(x[1].item()),
        lambda x: x.add(x, alpha=x[0].item()),
        lambda x: (x[0].item(), x.argmin().item(), (x[0] > 0).item()),
    ],
)
def test_item_as_an_argument(fn):
    assert "item" in operators(check(fn, X, calls=6))


@pytest.mark.parametrize(
    "formula",
    [
        "a+b",
        "a-b",
        "a*b",
        "a/b",
        "a//b",
        "a%b",
        "-a",
        "abs(a)",
        "a**2",
        "7-a",
        "7//b",
        "7%b",
        "a*b*2//2",
        "(a*4)%2",
        "a<b",
        "a>=b",
        "a==b",
        "a!=a",
        "(a<b)&(b>0)",
        "(a<0)|(b<0)",
        "torch.sym_max(a,b)",
        "torch.sym_min(a,3)",
        "math.floor(a/b)",
        "math.ceil(a/b)",
        "round(a/b)",
        "math.trunc(a/b)",
        "a*0.5",
    ],
)
@pytest.mark.parametrize("dtype", [torch.int64, torch.float64])
def test_arithmetic_follows_python(formula, dtype):
    def fn(x):
        a, b = x.tolist()
        return eval(formula, globals(), {"a": a, "b": b})

    module = export(fn, torch.ones(2, dtype=dtype)).module()
    for pair in [(7, 2), (-7, 2), (7, -2), (-7, -2), (0, 5), (5, 2), (4, 4)]:
        x = torch.tensor(pair, dtype=dtype)
        assert (module(x), type(module(x))) == (fn(x), type(fn(x)))


def test_arithmetic_never_overflows_or_divides_by_zero_silently():
    module = export(lambda x: x[0].item() ** 2 // x[1].item(), torch.tensor([1, 1])).module()
    with pytest.raises(RuntimeError, match="outgrew 64 bits"):
        module(torch.tensor([2**40, 1]))
    with pytest.raises(RuntimeError, match="division by zero"):
        module(torch.tensor([1, 0]))


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x[x.sum(1).argmax()] * 2,
        lambda x: x[:, x[0].argmin()].exp(),
        lambda x: x[None, ..., x[0].argmin().item()],
        lambda x: x[[0, 2], x[0].argmin()],
        lambda x: x[: x[0].argmax()].sum(),
        lambda x: x[x[0].argmax() - 2 :].sum(0),
        lambda x: x[x > 0],
        lambda x: x[x[:, 0] > 0] @ x,
        lambda x: x[x > 0].numel() * x,
        lambda x: x[x[:, 0] > 0].reshape(-1).softmax(0),
        lambda x: torch.cat([x[x > 0], x[x < -1]]).shape[0],
        lambda x: x.nonzero(),
        lambda x: torch.where(x > 0),
        lambda x: x.masked_select(x > 0).unsqueeze(0),
        lambda x: x.round().unique(return_counts=True),
        lambda x: torch.arange(x.argmax().item()) * 2,
        lambda x: torch.zeros(x.argmax().item(), 2),
        lambda x: x.repeat_interleave(x.argmax(1), dim=0),
        lambda x: F.one_hot(x.argmax(1), 4),
        lambda x: F.cross_entropy(x, x.argmin(1)),
    ],
)
def test_indices_and_sizes_follow_the_data(fn):
    check(fn, torch.randn(4, 4), calls=8)


def test_item_assignment_by_a_tensor_index():
    def fn(x):
        x[x.argmax()] = 0
        return x

    check(fn, X, calls=5)


def test_routing_by_masks():
    def fn(self, x):
        result = torch.zeros_like(x)
        for expert in range(3):
            (rows,) = torch.where(x.argmax(1) == expert)
            result.index_add_(0, rows, F.linear(x[rows], self.w.expand(3, 3)).relu() + expert)
        return result

    check(Stateful(fn), torch.randn(5, 3), calls=6)


def test_operator_without_a_rule_takes_unknown_sizes():
    check(lambda x: torch.fft.fft(x[x > -1]), X)


def test_counting_operators():
    check(lambda x: (x.abs() * 3).long().flatten().bincount(), X)
    check(lambda x: (x > 0).unique(dim=0, return_inverse=True, return_counts=True), X)
    check(lambda x: (x > 0).unique_consecutive(return_counts=True), X)


def test_operator_whose_results_only_the_data_counts_is_refused():
    refusal(lambda x: x[x > 0].unbind(), X, match="depends on the values of a tensor")


def test_check_settles_a_branch_and_is_enforced():
    def fn(n):
        count = n.item()
        torch._check(count > 2)
        return torch.ones(count) if count > 1 else None

    module = export(fn, torch.tensor(3)).module()
    assert_same(module(torch.tensor(5)), torch.ones(5))
    with pytest.raises(RuntimeError, match=r"(?s)assertion failed.*torch._check\(count > 2\)"):
        module(torch.tensor(1))


@pytest.mark.parametrize(
    "demand", [lambda ok: torch._check_tensor_all(ok), lambda ok: torch._assert(ok.all(), "no")]
)
def test_check_of_a_tensor_is_enforced(demand):
    module = export(lambda x: demand(x > 0) or x.log(), X.abs()).module()
    assert_same(module(X.exp()), X.exp().log())
    with pytest.raises(RuntimeError):
        module(X)


@pytest.mark.parametrize(
    "number",
    [
        lambda: int(torch.tensor([2, 3]).prod()),
        lambda: sum(torch.linspace(0, 1, 3).tolist()),
        lambda: 2 if torch.equal(torch.arange(2), torch.tensor([0, 1])) else 3,
        lambda: float(np.sum(torch.arange(4).numpy())),
        lambda: int((lambda t: (t[1:].add_(5), t.sum())[1])(torch.zeros(3))),
    ],
)
def test_values_made_from_literals_are_known(number):
    assert "item" not in operators(check(lambda x: x * number(), X))


def test_literal_is_no_longer_known_once_data_is_written_into_it():
    def fn(x):
        total = torch.zeros(3)
        total[1:] += x[1:]
        return x * int(total.sum())

    refusal(fn, X, match="Python number")
