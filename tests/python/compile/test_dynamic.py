"""Sizes and numbers that change from call to call."""

import collections
import functools
import math
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import fxx
from compile_helpers import (
    Backend,
    assert_same,
    cached_calls,
    check_dynamic,
    check_segments,
    check_story,
    refusal,
)


def matrices(*rows, columns=4):
    return [(torch.randn(n, columns),) for n in rows]


def set_rows(x):
    y = torch.zeros(x.shape[0] + 1, 4)
    y[1:] = x
    y[0, : x.shape[0]] = x.shape[0]
    y[:, 1] = y[None, :, 2]
    return y


def check_shapes(x):
    rows, columns = x.size()
    y = x.sin()
    assert y.shape == (rows, columns), f"got {y.shape}"
    assert list(y.shape) != [columns, rows, 1]
    torch._assert(y.dim() == 2, f"expected a matrix, but got {y.shape} with {rows} rows")
    pairs = y.shape[:1] + (2, 2)  # noqa: RUF005
    return y.reshape(*y.shape[:-1], 2, 2), y.view(pairs), -1 in y.shape


SIZE_PROGRAMS = {
    "views": lambda x: (x + 1).view(x.shape[0] * 2, -1 if x.shape[0] < 0 else 2).t().contiguous(),
    "intermediate": lambda x: (y := torch.cat([x, x])).reshape(y.size(0) * y.size(-1)),
    "factories": lambda x: torch.arange(len(x))[:, None] + x.new_ones((x.size(0), 1)),
    "as_scalars": lambda x: (x / (x.numel() + 1), x.shape[0] - x, 2 ** x.shape[0] * x),
    "returned": lambda x: (x + 1, x.shape, x.sin().shape[0] * 3, x.shape[0] / 2),
    "min_max": lambda x: x[: min(x.shape[0], 2)].sum() * max(1, len(x.sin()), 3),
    "rounding": lambda x: x * round(len(x + 1) / 3) + math.ceil(len(x) / 2) + round(len(x) / 7, 2),
    "math": lambda x: x * math.sqrt(len(x + 1)) + math.log1p(len(x + 1)) + math.prod(x.shape),
    "divmod": lambda x: (x + 1, divmod((x + 1).shape[0], 3), sum(x.shape), x.shape.numel()),
    "padding": lambda x: nn.functional.pad(x, (0, 0, 0, -x.shape[0] % 4)).view(-1, 16),
    "no_op_slice": lambda x: x[:4] * 2,
    "slices": lambda x: (x[x.shape[0] // 2 :, ::2], x[..., None, -1:][-2:], x[:, [0, 2]][1:]),
    "assignment": set_rows,
    "assertions": check_shapes,
    "tensor_of_sizes": lambda x: (torch.tensor(x.shape), torch.tensor([len(x + 1), 0.5])),
    "text": lambda x: (x + 1, f"{x.shape[0]:03d} rows of {(x + 1).shape}", str(len(x))),
    "keywords": lambda x: x * torch.numel(input=x) + (x + 1).size(dim=0),
    "generators": lambda x: x * sum(len(t) for t in (x, x + 1)) + max(t.numel() for t in (x, -x)),
    "strides": lambda x: torch.as_strided(y := x + 1, y.shape, y.stride()),
}


@pytest.mark.parametrize("name", SIZE_PROGRAMS)
@pytest.mark.parametrize(("dynamic", "graphs"), [(None, 2), (True, 1)])
def test_one_graph_serves_all_sizes(name, dynamic, graphs):
    calls = matrices(3, 2, 1, 0, 5, 9, 4)
    check_dynamic(SIZE_PROGRAMS[name], *calls, graphs=graphs, dynamic=dynamic)


@pytest.mark.parametrize("first", [0, 1, 2])
def test_first_size_fixes_nothing(first):
    def fn(x):
        y = x.t().contiguous().t().reshape(-1)[:6]
        return y, torch.dropout(x, 0.0, True) + torch.ones(1, 4), x.mean(0).nan_to_num()

    check_dynamic(fn, *matrices(first, 3, 0, 1, 7), dynamic=True)


def test_contiguous_is_a_copy_only_where_eager_makes_one():
    def fn(x):
        x.t().contiguous().add_(1)
        return x * 1

    # A graph that began with one tensor for both cannot serve two.
    check_dynamic(fn, *matrices(1, 3, 1, 2), graphs=2, dynamic=True)
    check_dynamic(fn, *matrices(3, 1, 2), graphs=1, dynamic=True)


@pytest.mark.parametrize("size", [lambda x: x.shape[0], lambda x: x.relu().shape[0]])
def test_decision_on_a_size_gives_a_graph_for_each_outcome(size):
    def fn(x):
        x.add_(1)
        noise = torch.rand(4) * 0
        return x.sum(0) + noise if size(x) > 4 else x * 2

    check_dynamic(fn, *matrices(2, 3, 5, 4, 9, 1, 6), dynamic=True)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: [x[i] for i in range(len(x + 1))],
        lambda x: [row + 1 for row in x],
        lambda x: (x + 1).split(2),
        lambda x: (x + 1).squeeze().dim() + x,
        lambda x: x * [5, 6, 7, 8][len(x + 1)],
        lambda x: x * {"1": 5, "2": 6}.get(f"{len(x + 1)}", 0),
        lambda x: x * getattr(math, f"log{len(x)}", abs)(4.0),
        lambda x: x + x.t().is_contiguous(),
        lambda x: x * sum(torch.arange(len(x)).tolist()),
        lambda x: x * functools.lru_cache(lambda n: n + 1).__wrapped__(len(x + 1)).bit_length(),
    ],
)
def test_other_uses_of_a_size_pin_it(fn):
    for dynamic in (None, True):
        compiled = fxx.compile(fn, dynamic=dynamic)
        for (x,) in matrices(2, 1, 3, 2, 1, 3, 2, 1, 3):
            assert_same(compiled(x), fn(x))
        assert cached_calls(compiled) >= 3


def test_error_that_only_some_sizes_cause_reaches_the_handler():
    def fn(x):
        try:
            y = x.view(2, 2, -1, 2).sum() + x[2].sum()
        except (RuntimeError, IndexError) as error:
            return x * 1, str(error)
        return y, None

    for sizes in ((4, 3, 6, 2, 8), (3, 4, 2, 6)):
        compiled = fxx.compile(fn, dynamic=True, fullgraph=True)
        for (x,) in matrices(*sizes, *sizes):
            assert_same(compiled(x), fn(x))
        assert cached_calls(compiled) > 0


def test_each_size_has_a_graph_if_dynamic_is_false():
    backend = Backend()
    fn = fxx.compile(lambda x, k: x * k, backend=backend, dynamic=False)
    for rows, k in [(2, 1), (3, 1), (4, 1), (4, 2), (4, 3), (2, 1)]:
        assert_same(fn(torch.ones(rows), k), torch.ones(rows) * k)
    assert backend.graphs == 5


@pytest.mark.parametrize(
    ("mark", "dynamic", "graphs"),
    [
        (lambda x: fxx.mark_dynamic(x, 0), None, 1),
        (lambda x: fxx.mark_dynamic(x, [-2], min=2, max=9), False, 1),
        (lambda x: fxx.mark_static(x, 0), None, 4),
        (fxx.mark_static, True, 4),
    ],
)
def test_marks(mark, dynamic, graphs):
    backend = Backend()
    fn = fxx.compile(lambda x: x * x.shape[0], backend=backend, dynamic=dynamic)
    for (x,) in matrices(2, 3, 4, 5):
        mark(x)
        assert_same(fn(x), x * x.shape[0])
    assert backend.graphs == graphs


def test_bad_marks_are_refused():
    with pytest.raises(IndexError, match=r"no dimension 2 in a tensor of size \[3, 4\]"):
        fxx.mark_dynamic(torch.ones(3, 4), 2)
    with pytest.raises(TypeError, match="only a tensor"):
        fxx.mark_static([1, 2])


def test_step_counter_does_not_recompile_forever():
    class Warmup(nn.Module):
        def __init__(self):
            super().__init__()
            self.steps = 0

        def forward(self, x):
            self.steps += 1
            return x * self.steps

    def story(wrap):
        model = Warmup()
        fn = wrap(model)
        return [fn(torch.ones(2)) for _ in range(12)], model.steps

    backend = Backend()
    check_story(story, backend=backend)
    assert (backend.graphs, backend.runs) == (2, 10)


def test_float_argument_does_not_recompile_forever():
    def story(wrap):
        fn, x = wrap(lambda x, heat: (x / heat).softmax(0)), torch.randn(4)
        return [fn(x, 1.5 + 0.25 * step) for step in range(12)]

    backend = Backend()
    check_story(story, backend=backend, dynamic=True)
    assert (backend.graphs, backend.runs) == (1, 11)


Pair = collections.namedtuple("Pair", "low high")


def test_numbers_vary_wherever_they_are_kept(capsys):
    def story(wrap):
        class Schedule:
            calls = 0
            __slots__ = ("rate",)

        schedule, count, table, pairs = Schedule(), 0, {"step": 0}, [Pair(0, (1.5,))]
        schedule.rate = 1.0

        @wrap
        def fn(x, *rest, **named):
            nonlocal count
            count += 1
            Schedule.calls += 2
            schedule.rate *= 0.9
            table["step"] += 1
            low, (high,) = pairs[0]
            print(f"step {count} at {schedule.rate:.3f}")
            warmth = min(1.0, count / 10) * 0.5 * (1 + math.cos(math.pi * table["step"] / 20))
            return x * warmth + Schedule.calls - low + high * rest[0] + torch.tensor(named["k"])

        results = []
        for step in range(12):
            pairs[0] = Pair(step, (step / 2,))
            results.append(fn(torch.ones(2), step, k=-step))
        return results, count, Schedule.calls, schedule.rate, table, capsys.readouterr().out

    backend = Backend()
    check_story(story, backend=backend)
    assert backend.graphs == 2


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, p: nn.functional.layer_norm(x, (4,), eps=p + 1e-3),
        lambda x, p: nn.functional.scaled_dot_product_attention(x, x, x, scale=p),
        lambda x, p: nn.functional.interpolate(x, scale_factor=1 + 2 * p).flatten()[:99],
        lambda x, p: torch.ops.aten.softplus(x, p + 1).uniform_(p, p),
    ],
)
def test_float_that_an_operator_takes_by_value(fn):
    check_dynamic(fn, *((torch.randn(1, 2, 4), p) for p in (0.5, 0.25, 0.0, 1.0, 0.75)))


def test_probability_of_dropout_may_start_at_zero():
    def story(wrap):
        fn = wrap(lambda x, p: nn.functional.dropout(x, p).add_(1) + x)
        return [fn(torch.ones(8), p) for p in (0.0, 0.5, 0.25, 0.0)]

    check_story(story, dynamic=True)


def test_two_threads_capture_with_the_same_number():
    state, meeting = {"step": 0}, threading.Barrier(1)

    @fxx.allow_in_graph
    def meet(x):
        meeting.wait(timeout=30)
        return x + 0

    def fn(x):
        before = state["step"]
        return meet(x * before) * state["step"]

    versions = [fxx.compile(fn), fxx.compile(fn)]
    for compiled in versions:
        compiled(torch.ones(1))
    state["step"], meeting = 1, threading.Barrier(2)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda compiled: compiled(torch.ones(1)), versions))
    state["step"], meeting = 3, threading.Barrier(1)
    assert [int(compiled(torch.ones(1))) for compiled in versions] == [9, 9]


def test_numbers_behave_as_numbers():
    def fn(x, n):
        m = n * 2
        kinds = type(m) is int, isinstance(n / 1, float), m.real, -n // 2, n % -3, abs(n), n**2
        return x * m, kinds, (n << 3) | 1, [n] * 2 + [m], float(n), int(n / 2), n * 2**40

    check_dynamic(fn, *((torch.ones(2), n) for n in (3, 0, -7, 1, 300, 5)))


def test_number_that_changes_its_type_or_outgrows_the_graph():
    def fn(x, n):
        return x * float(n), n * n, max(n, 2.5), 2**n if abs(n) < 99 else 0

    compiled = fxx.compile(fn, fullgraph=True, dynamic=True)
    for n in (2, 3, -1, 2.0, True, 2**40, 2**70, 3, math.inf):
        assert_same(compiled(torch.ones(2), n), fn(torch.ones(2), n))


def test_division_by_a_number_that_becomes_zero():
    def fn(x, n):
        try:
            return x * (1 / n) * (1 / (len(x + 1) - 2))
        except ZeroDivisionError:
            return x - 1

    compiled = fxx.compile(fn, dynamic=True)
    for rows, n in [(3, 1), (3, 0), (2, 1), (4, 2), (3, 0), (2, 5)]:
        assert_same(compiled(torch.ones(rows), n), fn(torch.ones(rows), n))
    assert cached_calls(compiled) > 0


def checked_count(x):
    count = (x > 0).sum().item()
    torch._check(count >= 0)
    if count > 3:
        raise ValueError("too many")
    return torch.zeros(count + 1), x[:count], x.topk(count).values


DATA_PROGRAMS = {
    "item": lambda x: x * x.max().item() + 1 / (abs(x.sum().item()) + 1),
    "int_and_float": lambda x: x * int(x.sum()) - float(x.min()) ** 2,
    "returned": lambda x: (x.sum().item(), x.argmax().item() + 1, f"{x.sum().item():.2f}"),
    "math": lambda x: x * math.exp(x.mean().item()) + round(x.sum().item(), 1),
    "index": lambda x: x[x.argmax().item()] + torch.tensor(x.min().item()),
    "size_of_a_mask": lambda x: x[x > 0].view(len(x[x > 0]), 1)[:2] / (x[x > 0].numel() + 1),
    "sum": lambda x: x / sum(part.item() ** 2 for part in x) ** 0.5,
    "checks": checked_count,
}


@pytest.mark.parametrize("name", DATA_PROGRAMS)
def test_number_from_data_stays_in_the_graph(name):
    values = [[1.0, 2.0, 3.0], [-1.0, 0.5, -2.0], [-4.0, -1.0, -3.0]]
    check_dynamic(DATA_PROGRAMS[name], *((torch.tensor(v),) for v in values), graphs=1)


def test_log_of_numbers_grows_without_a_new_capture():
    def story(wrap):
        log = []

        @wrap
        def fn(x):
            nonlocal log
            log += [x.sum().item()]
            log.append(x.max().item())

        return [fn(torch.randn(2)) for _ in range(5)], log

    backend = Backend()
    check_story(story, backend=backend)
    assert backend.graphs == 1


def test_failed_assertion_on_data_raises_as_in_eager():
    def fn(x):
        x.add_(1)
        if x.sum().item() <= 0:
            raise AssertionError("not positive")
        return x * 2

    compiled = fxx.compile(fn, fullgraph=True)
    compiled(torch.ones(2))
    x = torch.full((2,), -5.0)
    with pytest.raises(AssertionError, match="not positive"):
        compiled(x)
    assert_same(x, torch.full((2,), -4.0))


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x.sin() + 1 if x.sum().item() > 0 else x.cos() - 1,
        lambda x: sum(x.sin() for _ in range(int(x.abs().sum()))),
        lambda x: x.sin() * max(0, x.sum().item()) + 1,
        lambda x: x.sin().sum() + 1 if len(x[x > 0]) else x.cos() * 2,
    ],
)
def test_decision_on_a_number_from_data_is_a_break(fn):
    check_segments(fn, (torch.ones(3),), (-torch.ones(3),), outside=0.1)
    refusal(fn, torch.ones(3), match="decides on a number that comes from the values of a tensor")


def test_sizes_vary_around_calls_that_stay_in_python():
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, by):
            return x.repeat(2, 1) * by

    def fn(x):
        y = Scale.apply(x, len(x + 1))
        return y.view(y.shape[0] * 4)

    check_dynamic(fn, *matrices(2, 3, 1, 5))
