"""Everyday code that `torch.compile(fullgraph=True)` captures whole.

PYTEST_DONT_REWRITE, since captured functions have asserts of their own.
"""

import contextvars
import copy
import ctypes
import random
import types
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._higher_order_ops import associative_scan, scan
from torch._higher_order_ops import map as map_rows
from torch.nn.attention.flex_attention import flex_attention
from torch.testing import assert_close
from torch.utils import _pytree as pytree
from torch.utils.checkpoint import checkpoint

import fxx
from compile_helpers import cached_calls, outcome, refusal


def check(fn, calls, backends=(None, "exact", "aot_eager")):
    """One graph gives eager's results and writes, and serves every call after the first."""
    calls = [args if isinstance(args, tuple) else (args,) for args in calls]
    for backend in backends:
        compiled = fxx.compile(fn, fullgraph=True, backend=backend)
        for args in calls * 2:
            ours, theirs = copy.deepcopy(args), copy.deepcopy(args)
            assert_close((compiled(*ours), ours), (fn(*theirs), theirs))
        assert cached_calls(compiled) == 2 * len(calls) - 1


def samples(*shape):
    return [torch.randn(shape) for _ in range(3)]


def store(x, i):
    x[i, 1:] = x[0, :i].sum()
    x[:, i] = 7
    return x


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, i: x[:, i] * 2,
        lambda x, i: x[-i] * 2,
        lambda x, i: x[i:].sum(0),
        lambda x, i: x[..., :i, None] + 1,
        lambda x, i: x[i, torch.tensor([0, 2])],
        store,
    ],
)
def test_a_tensor_as_an_index(fn):
    check(fn, [(torch.randn(4, 5), torch.tensor(i)) for i in (2, 0, 1, 3)])


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, n: x.narrow(0, 1, n) * 2,
        lambda x, n: x.new_zeros(n, 2) + torch.ones((1, n)).sum(),
        lambda x, n: torch.arange(n) * torch.full((1,), x.sum()),
        lambda x, n: torch.add(x, n, alpha=n + 1).topk(n).values,
        lambda x, n: F.leaky_relu(x, x[0, 0]).roll(n),
        lambda x, n: x.mul_(2).expand(n + 1, *x.shape).sum(0),
    ],
)
def test_a_tensor_as_a_number(fn):
    check(fn, [(torch.randn(4, 5), torch.tensor(i)) for i in (2, 0, 1, 3)])


def test_an_index_out_of_range_raises_eagers_error():
    fn = lambda x, i: x[i] * 2  # noqa: E731
    compiled, x = fxx.compile(fn), torch.ones(3)
    for i in map(torch.tensor, (0, 1, 5, 2)):
        assert str(outcome(compiled, x, i)) == str(outcome(fn, x, i))
    assert cached_calls(compiled) == 2


def asserts(x):
    assert (x > 0).all(), "not positive"
    return x.log()


def raises(x):
    x.mul_(2)
    if (x <= 0).any():
        raise ValueError(f"not positive: {x.min()}")
    return x.log()


def torch_asserts(x):
    torch._assert((x > 0).all(), "not positive")
    return x.log()


def log_probability(x):
    return torch.distributions.Normal(x, x, validate_args=True).log_prob(x * 2)


@pytest.mark.parametrize("fn", [asserts, raises, torch_asserts, log_probability])
@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_a_check_on_data(fn, backend):
    check(fn, [x.exp() for x in samples(3)], [backend])
    compiled = fxx.compile(fn, fullgraph=True, backend=backend)
    compiled(torch.ones(3))
    ours, theirs = -torch.ones(3), -torch.ones(3)
    assert outcome(compiled, ours) == outcome(fn, theirs)
    assert_close(ours, theirs)


def test_sizes_from_tolist():
    def route(x, counts):
        first, second = x.split(counts.tolist())
        return torch.cat([first * 2, second + 1])

    check(route, [(torch.randn(6), torch.tensor([n, 6 - n])) for n in (2, 3, 0)])


@pytest.mark.parametrize(
    "draw",
    [
        lambda source: source.randint(1, 100),
        lambda source: source.random() + source.uniform(-1, 1.5),
        lambda source: source.normalvariate(0, 1),
    ],
)
def test_pythons_random_numbers(draw):
    ours, theirs = random.Random(1), random.Random(1)
    compiled = fxx.compile(lambda x: x + draw(ours), fullgraph=True)
    for x in samples(3):
        assert_close(compiled(x), x + draw(theirs))
    assert (ours.getstate(), cached_calls(compiled)) == (theirs.getstate(), 2)
    refusal(lambda x: x + ours.randint(0, 2**70) % 5, torch.ones(1), match="randint")


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: torch.cond(x.sum() > 0, lambda t: t + 1, lambda t: t * x, (x,)) * 2,
        lambda x: torch.cond(x.shape[0] > 5, torch.sin, torch.cos, (x,)),
        lambda x: torch.while_loop(lambda t: t.sum() < 0, lambda t: (t + 1,), (x,))[0] * 2,
        lambda x: map_rows(torch.sin, x) + 1,
        lambda x: scan(lambda total, row: (total + row, total * row), x[0].clone(), x)[1],
        lambda x: torch.vmap(torch.dot)(x, x + 1),
        lambda x: torch.func.grad(lambda t: (t * x).sin().sum())(x),
        lambda x: torch.func.jvp(torch.sin, (x,), (x + 1,)),
        lambda x: torch.func.jacfwd(torch.sin)(x),
        lambda x: torch.func.jacrev(lambda t: t.sin() * x)(x),
        lambda x: torch.func.hessian(lambda t: t.sin().sum())(x),
        lambda x: torch.func.vjp(torch.sin, x * 2)[1](x + 1)[0] * 2,
        lambda x: torch._check_tensor_all(x < 5) or x + 1,
        lambda x: x + torch.stack(tuple((x > x.min()).nonzero().t())).sum(),
        lambda x: x + sum(x[x[:, 0] < 5].chunk(2, -1)).sum(),
        lambda x: torch.autograd.Variable(x + 1) * 2,
        lambda x: torch.return_types.max((x + 1, x.argmax())),
        lambda x: weakref.ref(x)() + 1,
        lambda x: pytree.tree_map_only(torch.Tensor, lambda t: t / 2, {"a": x, "b": 3}),
        lambda x: x / np.iinfo(np.int16).max + np.finfo(np.float32).eps,
    ],
)
def test_operators_of_higher_order_and_helpers(fn):
    fn(torch.ones(3, 4))  # It may fill a cache.
    check(fn, [torch.rand(3, 4) * sign for sign in (1, -1, -3)])


def test_a_new_parameter():
    def fn(x):
        weight = nn.Parameter(x * 2)
        return weight, (weight * x).sum(), isinstance(weight, nn.Parameter)

    compiled = fxx.compile(fn, fullgraph=True)
    for x in samples(3):
        weight, total, is_parameter = compiled(x)
        total.backward()
        assert (type(weight), is_parameter) == (nn.Parameter, True)
        assert_close((weight, weight.grad), (x * 2, x))
    assert cached_calls(compiled) == 2


@pytest.mark.parametrize(
    "make",
    [iter, enumerate, lambda items: map(torch.sin, items), lambda items: (t * 2 for t in items)],
)
def test_a_returned_iterator(make):
    compiled = fxx.compile(lambda x: make([x + 1, x]), fullgraph=True)
    inputs = samples(3)
    iterators = [compiled(x) for x in inputs]
    assert_close([*map(list, iterators)], [list(make([x + 1, x])) for x in inputs])
    assert cached_calls(compiled) == 2


def test_a_checkpointed_block_that_looks_for_a_library():
    """PyTorch does so when it first asks NVML for the devices, which Lightning makes it do."""

    def block(x):
        ctypes.CDLL(None)
        return x.sin()

    def fn(x):
        return torch.utils.checkpoint.checkpoint(block, x, use_reentrant=False)[x.argmax(0)]

    check(fn, samples(3, 2), [None])


def test_a_checkpointed_block_that_sets_a_context_variable():
    scale = contextvars.ContextVar("scale", default=1)

    def block(x):
        token = scale.set(scale.get() + 1)
        try:
            return (x * scale.get()).sin()
        finally:
            scale.reset(token)

    def fn(x, index):
        return checkpoint(block, x, use_reentrant=False).index_select(0, index)

    compiled = fxx.compile(fn, fullgraph=True)
    for i in (0, 1, 2, 5):
        inputs = torch.randn(3, requires_grad=True), torch.tensor([i])
        assert str(outcome(compiled, *inputs)) == str(outcome(fn, *inputs))
    assert (scale.get(), cached_calls(compiled)) == (1, 2)


def test_branches_of_different_sizes():
    def fn(x):
        return torch.cond(x.sum() > 0, lambda t: t[:1] + 1, torch.neg, (x,)).shape[0] * x

    compiled = fxx.compile(fn)
    for x in (torch.ones(3), -torch.ones(3)) * 2:
        assert_close(compiled(x), x * (1 if x.sum() > 0 else 3))
    assert cached_calls(compiled) > 0


def test_a_branch_that_the_capture_did_not_take_sees_an_earlier_write():
    latest = [None]

    def fn(x):
        latest[0] = x * 2
        return torch.cond(x.sum() > 0, torch.sin, lambda t: t + latest[0], (x,))

    compiled = fxx.compile(fn)
    for x in (torch.ones(3), torch.ones(3), -torch.ones(3), -torch.rand(3)):
        assert_close(compiled(x), x.sin() if x.sum() > 0 else x * 3)
    assert cached_calls(compiled) > 0


def test_gradients_through_a_branch():
    compiled = fxx.compile(lambda x: torch.cond(x > 0, torch.sin, torch.exp, (x,)), fullgraph=True)
    for value, slope in ((1.0, torch.cos), (-1.0, torch.exp), (2.0, torch.cos)):
        x = torch.tensor(value, requires_grad=True)
        assert_close(torch.autograd.grad(compiled(x), x)[0], slope(x))
    assert cached_calls(compiled) == 2


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention():
    check(lambda q: flex_attention(q, q, q) * 2, samples(1, 2, 16, 16), [None])


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention_sees_an_earlier_write():
    scale = [None]

    def fn(q, other):
        scale[0] = other.sum()
        return flex_attention(q, q, q, lambda score, *_: score * scale[0])

    compiled, q = fxx.compile(fn), torch.randn(1, 2, 16, 16)
    for other in samples(2):
        assert_close(compiled(q, other), fn(q, other))
    assert cached_calls(compiled) > 0


def test_a_scan_that_reads_only_its_arguments_may_follow_a_write():
    latest = [torch.ones(5, 2)]

    def fn(x):
        latest[0] = x + 1
        return associative_scan(lambda a, b: torch.add(a, b), x * 2, 0, combine_mode="generic")

    check(fn, samples(5, 2), [None])


def test_a_check_of_all_elements_raises_as_in_eager():
    def fn(x):
        torch._check_tensor_all(x > 0, lambda: "not positive")
        return x + 1

    compiled = fxx.compile(fn, fullgraph=True)
    for x in (torch.ones(2), torch.ones(2) * 2, -torch.ones(2)):
        assert str(outcome(compiled, x)) == str(outcome(fn, x))
    assert cached_calls(compiled) == 1


def test_a_comparison_of_data_as_an_argument():
    def choose(is_many, x):
        return x + 1 if is_many else x - 1

    def fn(x):
        return choose((x > 0).sum().item() > 1, x)

    compiled = fxx.compile(fn, fullgraph=True)
    for x in torch.tensor([[1.0, 2], [1, -2], [3, 2], [-1, -2], [5, 5]]):
        assert_close(compiled(x), fn(x))
    assert cached_calls(compiled) == 3


@pytest.mark.parametrize(
    "fill",
    [
        lambda base, mask, picked: base.masked_scatter(mask, picked),
        lambda base, mask, picked: base.index_add(0, mask.nonzero()[:, 0], picked),
        lambda base, mask, picked: base.index_put_((mask,), picked),
    ],
)
def test_a_tensor_keeps_its_size_when_selected_values_are_put_into_it(fill):
    def fn(x):
        filled = fill(torch.zeros_like(x), x > 0, x[x > 0] * 2)
        return filled + 1 if len(filled) > 3 else filled

    check(fn, samples(6), [None, "exact"])


def test_the_other_sizes_of_selected_rows_may_be_decided_on():
    def fn(x):
        rows = (x[x[:, 0] > 0] @ x.T @ x).unflatten(1, (2, -1)).transpose(1, 2)
        scale = torch.ones(len(rows), rows.shape[1]).shape[1]
        return rows.sum(0) * (2 if rows.shape[2] > 1 else 3) + sum(range(scale))

    calls = torch.randn(4, 9, 6)
    calls[:, :, 0] = torch.arange(4, 8)[:, None] - torch.arange(9)
    check(fn, calls)


def test_a_size_that_only_seemed_free_of_the_data():
    def fn(x):
        columns = x[:, x[0] > 0]
        return columns.sum() + (columns.shape[1] > 2) + sum(range(columns.shape[1]))

    compiled = fxx.compile(fn)
    for x in (torch.ones(3, 3), torch.ones(3, 3), *torch.randn(30, 3, 3)):
        assert_close(compiled(x), fn(x))
    assert cached_calls(compiled) > 0


def test_a_loop_over_selected_rows_has_their_number():
    def fn(x):
        return [row + 1 for row in (x > 0).nonzero()]

    compiled = fxx.compile(fn)
    for x in torch.randn(20, 4):
        assert_close(compiled(x), fn(x))
    assert cached_calls(compiled) > 0


class Owner:
    factor = 2

    def __call__(self, x):
        return x + self.factor


def test_a_module_whose_class_supplies_its_attributes():
    class Settings(types.ModuleType):
        def __getattr__(self, name):
            return len(name)

    settings = Settings("settings")
    settings.__spec__ = pytest.__spec__
    check(lambda x: x * settings.scale, samples(3), [None])


def test_a_weak_proxy():
    owner = Owner()
    proxy = weakref.proxy(owner)

    def fn(x):
        proxy.latest = x * proxy.factor
        return proxy(x)

    compiled = fxx.compile(fn, fullgraph=True)
    for owner.factor, x in zip((2, 2, 3, 3), torch.randn(4, 3), strict=True):
        assert_close((compiled(x), owner.latest), (x + owner.factor, x * owner.factor))
    assert cached_calls(compiled) == 2
    compiled = fxx.compile(fn)
    compiled(x)
    del owner
    assert outcome(compiled, x)[0] == "ReferenceError"


def test_a_weak_reference_to_a_new_object():
    def alive(x):
        owner = Owner()
        return weakref.ref(owner)()(x)

    def dead(x):
        return x + 1 if weakref.ref(Owner())() is None else x

    check(alive, samples(3))
    compiled = fxx.compile(dead)
    for x in samples(3):
        assert_close(compiled(x), x + 1)


@pytest.mark.parametrize(
    "read",
    [
        lambda log, x: x * len(log),
        lambda log, x: log.append(x) or x / len(log) + log[-1] + log[-2] + log[0],
        lambda log, x: log.extend([x, x + 1]) or (log[-3] if log else x) + (len(log) > 20),
    ],
)
def test_a_list_that_grows_needs_no_graph_for_each_length(read):
    ours, theirs = [torch.ones(2)], [torch.ones(2)]
    compiled = fxx.compile(lambda x: read(ours, x), fullgraph=True)
    for x in torch.randn(50, 2):
        assert_close(compiled(x), read(theirs, x))
        for log in (ours, theirs):
            log.append(x * 3)
    assert_close(ours, theirs)
    assert cached_calls(compiled) >= 46


def test_the_length_of_a_list_that_is_emptied():
    def fn(log, x):
        before = len(log)
        log.clear()
        log.append(x)
        return x * before + len(log)

    compiled = fxx.compile(fn, fullgraph=True)
    for length in (1, 2, 3, 3, 2):
        assert_close(compiled([0] * length, torch.ones(2)), torch.ones(2) * length + 1)
    assert cached_calls(compiled) > 0
