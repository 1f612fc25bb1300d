"""Which objects are one, and what autograd has attached to them, is eager's on every call."""

import collections
import copy
import functools
import operator
import pickle
import types

import pytest
import torch
import torch.autograd.forward_ad as forward_ad
import torch.nn.functional as F

import fxx
from compile_helpers import assert_same, cached_calls, check_dynamic, check_story, thrice


def layouts():
    """Some are contiguous because of their strides, and some because of a size of one."""
    plain = [torch.randn(rows, 3) for rows in (2, 3, 4)]
    return [(x,) for x in (*plain, *(torch.randn(3, rows).t() for rows in (5, 1, 6)))]


KEEPERS = {
    "contiguous": lambda x: x.contiguous(),
    "to": lambda x: x.to(memory_format=torch.contiguous_format),
    "float": lambda x: x.float(),
    "flatten": lambda x: x.flatten(1),
    "broadcast": lambda x: torch.broadcast_tensors(x, torch.ones(len(x), 3))[0],
}


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("same", [operator.is_, lambda a, b: a is b, lambda a, b: a in {b}])
@pytest.mark.parametrize("name", KEEPERS)
def test_a_call_that_may_return_its_input(name, same, order):
    def story(wrap):
        @wrap
        def protect(x):
            y = KEEPERS[name](x)
            return (y.clone() if same(y, x) else y).add_(1)

        return [(protect(x), x) for (x,) in layouts()[::order] * 2]

    check_story(story, dynamic=True)


@pytest.mark.parametrize("order", [1, -1])
def test_a_change_of_shape_reaches_the_input_that_was_returned(order):
    def story(wrap):
        fn = wrap(lambda x: x.contiguous().unsqueeze_(0).dim() + x.dim())
        return [fn(x) for _ in range(2) for (x,) in layouts()[::order]]

    check_story(story, dynamic=True)


def test_broadcasting_leaves_its_arguments_alone():
    calls = [(torch.randn(a), torch.randn(b)) for a, b in [(2, 2), (3, 3), (1, 4), (5, 5)]]
    check_dynamic(lambda a, b: (torch.broadcast_tensors(a, b), a * 2), *calls, graphs=3)


def test_dropout_whose_rate_varies():
    def story(wrap):
        fn, x = wrap(lambda x, p: F.dropout(x, p) is x), torch.ones(8)
        return [fn(x, p) for p in (0.1, 0.0, 0.2, 0.0, 0.3)]

    check_story(story)


def test_gradients_through_contiguous_are_summed_in_eagers_order():
    def story(wrap):
        @wrap
        def fn(x):
            hidden = x * 1
            same = hidden.contiguous()
            return (hidden.sin() + hidden.cos() + same.exp() + hidden.tanh()).sum()

        inputs = [torch.randn(rows, 8, requires_grad=True) for rows in (20, 30, 40)]
        return [torch.autograd.grad(fn(x), x) for x in inputs]

    check_story(story)


@pytest.mark.parametrize("sentinel", [-1, 1000, 0.5, float("nan"), (1, 2), "all of it"])
@pytest.mark.parametrize("dynamic", [None, True])
def test_a_sentinel_is_itself_and_no_equal_value(sentinel, dynamic):
    twin = pickle.loads(pickle.dumps(sentinel))
    other = (lambda n: n) if type(sentinel) is int else lambda n: n + 0.25

    def story(wrap):
        fn = wrap(lambda x, k: x + 1 if k is sentinel else x - 1)
        values = (other(1), other(2), other(3), sentinel, twin, other(4), sentinel, twin)
        return [fn(torch.ones(1), k) for k in values * 2]

    check_story(story, dynamic=dynamic)


def test_small_ints_that_are_computed():
    def story(wrap):
        two = 2
        fn = wrap(lambda x, n: (len(x) is two, len(x + 1) is two, n + 1 is two, len(x) is n))
        return [fn(torch.ones(a), b) for a, b in [(1, 0), (3, 4), (2, 1), (2, 2), (5, 5)] * 2]

    check_story(story)


def test_a_capture_leaves_the_users_numbers_in_place():
    class Options:
        rate = 0.0

    def story(wrap):
        state, seen = {"k": 0, "steps": 0}, []

        @wrap
        def fn(x):
            state["steps"] += 1
            return x * state["k"] * Options.rate, [state["k"]], len(x)

        for k in (1, 2, 3, -1):
            state["k"], Options.rate = k, (rate := k / 2)
            _, (given,), length = fn(torch.ones(k + 2))
            steps = len(seen) + 1
            seen.append((given is k, length is k + 2, state["steps"] is steps))
            assert (state["k"] is k, Options.rate is rate) == (True, True)
        return seen

    check_story(story)


def test_tuples_of_the_same_tensors():
    def story(wrap):
        fn, x = wrap(lambda a, b: a[0] + (a is b)), torch.ones(1)
        pair = (x, x)
        return [fn(pair, other) for other in ((*pair,), (*pair,), pair, (*pair,))]

    check_story(story)


@pytest.mark.parametrize(
    "ask", [lambda x: type(x.grad_fn).__name__, lambda x: x.reshape(-1).grad_fn.__class__.__name__]
)
def test_class_of_grad_fn(ask):
    def story(wrap):
        fn, leaf = wrap(lambda x: (x * 2, ask(x))), torch.ones(2, 2, requires_grad=True)
        return [fn(x) for x in (leaf * 1, leaf * 1, leaf + 1, leaf.t(), leaf[:1], leaf.t()[:1]) * 2]

    check_story(story)


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_tangents(backend):
    def story(wrap):
        tangent_of = wrap(lambda x: forward_ad.unpack_dual(x.sin()).tangent)
        sine, x = wrap(torch.sin), torch.ones(1)
        seen = thrice(tangent_of, x) + thrice(sine, x)
        with forward_ad.dual_level():
            for given in (x, forward_ad.make_dual(x, x * 10), x) * 2:
                seen += [tangent_of(given), forward_ad.unpack_dual(sine(given)).tangent]
        return seen

    check_story(story, backend=backend)


class TestMinAndMax:
    @pytest.mark.parametrize("backend", [None, "aot_eager"])
    def test_the_loser_gets_no_gradient(self, backend):
        def story(wrap):
            normalize = wrap(lambda x: (x / max(x.square().sum().sqrt(), 0.5)).sum())
            smaller = wrap(lambda a, b: min(a.sum(), b.sum()) * 2)
            seen = []
            for value in (0.0, 3.0, 0.0, 0.1, 2.0):
                x, y = (torch.full((2,), v, requires_grad=True) for v in (value, 1.0))
                seen.append(torch.autograd.grad(normalize(x), x))
                if backend is None:
                    seen.append(torch.autograd.grad(smaller(x, y), (x, y), allow_unused=True))
                seen.append(smaller(x, y))
            return seen

        check_story(story, backend=backend)

    @pytest.mark.parametrize(
        "use",
        [
            lambda x, n: isinstance(n, torch.Tensor),
            lambda x, n: n + 1,
            lambda x, n: x.double() * n,
            lambda x, n: x.long() * n,
            lambda x, n: n / x,
            lambda x, n: f"{n}",
            lambda x, n: {"kept": [n]},
        ],
    )
    @pytest.mark.parametrize("least", [0, 0.1])
    @pytest.mark.parametrize("sign", [1, -1])
    def test_a_number_that_wins_is_a_number(self, use, least, sign):
        def story(wrap):
            fn = wrap(lambda x: use(x, max(x.sum(), least)))
            return [fn(torch.rand(3) * sign * s + sign * s) for s in (1, -1, 1, -1)]

        check_story(story)

    def test_arithmetic_with_a_like_tensor_needs_one_graph(self):
        def fn(x):
            scale = max(x.sum(), 0.1)
            return scale * x + x / scale - scale

        check_dynamic(fn, *[(torch.rand(3) * sign,) for sign in (-1, 1, -1)], graphs=1)

    def test_the_winner_is_itself(self):
        def story(wrap):
            fn = wrap(lambda a, b: max(a, b) is a)
            return [fn(*torch.tensor(pair)) for pair in ([1, 2], [2, 1], [1, 1], [0, 3])]

        check_story(story)

    def test_many_outcomes_become_a_break(self):
        def fn(x):
            return max(list(x)) * 2

        compiled = fxx.compile(fn)
        for _ in range(60):
            x = torch.randn(8, requires_grad=True)
            assert_same(*(torch.autograd.grad(f(x), x) for f in (compiled, fn)))
        assert cached_calls(compiled) > 30


@pytest.mark.parametrize("store", [copy.deepcopy, lambda it: pickle.loads(pickle.dumps(it))])
def test_lazy_iterators_can_be_stored(store):
    @fxx.compile
    def fn(items):
        lazy = filter(None, map(abs, items)), map(functools.partial(pow, 2), items)
        return [list(each) for each in store(lazy)]

    assert thrice(fn, [-1, 0, 2]) == [[[1, 2], [0.5, 1, 4]]] * 3


class Plain:
    pass


@pytest.mark.parametrize(
    "hold",
    [
        collections.defaultdict,
        functools.partial,
        slice,
        ValueError,
        lambda f: collections.deque([f]),
        lambda f: types.SimpleNamespace(a=f),
        lambda f: types.MethodType(len, f),
        lambda f: {1: f}.values(),
        lambda f: [f].append,
    ],
)
def test_text_that_shows_the_address_of_a_part(hold):
    def function():
        holder = hold(lambda: 0)
        return repr(holder), holder

    compiled = fxx.compile(function)
    for text, holder in [compiled() for _ in range(4)]:
        assert text == repr(holder)


@pytest.mark.parametrize("make", [object, Plain, lambda: lambda: 0])
@pytest.mark.parametrize(
    "show",
    [
        repr,
        "{a!r}".format_map,
        lambda d: "%(a)r" % d,  # noqa: UP031
        lambda d: f"{[d]}",
        lambda d: str({*d.values()}),
    ],
)
def test_text_that_shows_the_address_of_a_new_object(make, show):
    def function():
        values = {"a": make()}
        return show(values), values

    compiled = fxx.compile(function)
    for text, values in [compiled() for _ in range(4)]:
        assert text == show(values)
