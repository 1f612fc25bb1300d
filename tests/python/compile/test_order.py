"""Caches fill, finalizers run and errors arise at the point where they do in eager."""

import collections
import contextlib
import functools
import io
import itertools
import types
import weakref

import pytest
import torch

import fxx
from compile_helpers import assert_same, cached_calls, check_story, outcome, thrice

X = torch.ones(2)


class TestCaches:
    def test_a_miss_sees_the_state_at_its_call(self):
        def story(wrap):
            config = {"scale": 1}
            scale = functools.cache(lambda: config["scale"])

            @wrap
            def scaled(x):
                config["scale"] = 5
                y = x * scale()
                config["scale"] = 1
                return y

            return [(scale.cache_clear(), thrice(scaled, X)) for _ in range(2)]

        check_story(story)

    def test_a_miss_sees_the_modes_at_its_call(self):
        def story(wrap):
            table = functools.lru_cache(1)(lambda n: torch.ones(n, n) @ torch.ones(n, n))

            @wrap
            def fn(n):
                with torch.autocast("cpu"):
                    return table(n) + 1

            return [fn(n) for n in (2, 3, 2, 3, 3)]

        check_story(story)

    @pytest.mark.parametrize("size", [None, 0, 1, 2, 3])
    @pytest.mark.parametrize("typed", [False, True])
    def test_counts_and_evictions(self, size, typed):
        def story(wrap):
            made = []

            @functools.lru_cache(size, typed)
            def table(n, shift=0):
                made.append((n, shift))
                return n + shift

            fn = wrap(lambda x, n: x * table(n) + table(1, shift=n) + table(n))
            for n in (1, 1, 2, 1, 1.0, 3, 2, 2, 1, 1):
                fn(X, n)
                table(7)
            return made, tuple(table.cache_info())

        # A cache that is too small misses on every call, which then runs eagerly.
        check_story(story, captured=size is None, cached=size not in (1, 2))


def test_a_counter_is_updated_from_its_present_counts():
    def story(wrap):
        counts = collections.Counter()
        fn = wrap(lambda x: counts.update("ab") or x + 1)
        for _ in range(2):
            counts.clear()
            for _ in range(6):
                fn(X)
        return dict(counts)

    check_story(story)


class Handle:
    def __init__(self, closed):
        self.closed = closed

    def __del__(self):
        self.closed.append(1)


def watched_tensor(closed):
    tensor = torch.ones(1)
    weakref.finalize(tensor, closed.append, 1)
    return tensor


def started_generator(closed):
    def generate():
        try:
            yield
        finally:
            closed.append(1)

    next(generator := generate())
    return generator


def pop_and_delete(state):
    taken = state.table.pop("open")
    del taken


def pop_and_return(state):
    return state.items.pop() is None


def pop_into_a_local(state):
    taken = state.items.pop()
    return taken is None


DROPS = {
    "table": [
        lambda s: s.table.__setitem__("open", None),
        lambda s: s.table.clear(),
        lambda s: s.table.update(open=1),
        lambda s: setattr(s, "table", {}),
        pop_and_delete,
    ],
    "items": [lambda s: s.items.__delitem__(0), pop_and_return, pop_into_a_local],
    "recent": [lambda s: s.recent.append(1)],
    "module": [lambda s: setattr(s.module, "kept", None)],
}


@pytest.mark.parametrize("make", [Handle, watched_tensor, started_generator, lambda c: [Handle(c)]])
@pytest.mark.parametrize(("place", "drop"), [(p, d) for p in DROPS for d in DROPS[p]])
@pytest.mark.parametrize("plain_first", [False, True])
def test_a_finalizer_runs_before_the_next_line(make, place, drop, plain_first):
    def story(wrap):
        closed = []

        @wrap
        def release(x, state):
            y = x + 1
            drop(state)
            return y * len(closed)

        def state_with(value):
            (module := torch.nn.Module()).kept = value
            holders = {"table": {"open": value}, "items": [value], "module": module}
            holders["recent"] = collections.deque([value], maxlen=1)
            return types.SimpleNamespace(**{place: holders[place]})

        seen = []
        for each in [lambda _: 0] * 2 * plain_first + [make] * 4:
            closed.clear()
            seen.append(release(X, state_with(each(closed))))
        return seen

    check_story(story, captured=False)


def test_replacing_ordinary_objects_is_no_break():
    def story(wrap):
        state = types.SimpleNamespace(last=None, layer=torch.nn.Tanh())
        watch = weakref.ref(state.layer)

        @wrap
        def fn(x):
            state.last = {"input": [x + 1], "layer": state.layer}
            return state.layer(x)

        return thrice(fn, X), watch() is state.layer

    check_story(story)


BACKENDS = pytest.mark.parametrize("backend", [None, "eager"])


def check_failure(story, backend):
    made = []

    def compiling(fn):
        made.append(fxx.compile(fn, backend=backend))
        return made[-1]

    assert_same(story(compiling), story(lambda fn: fn))
    assert all(cached_calls(fn) > 0 for fn in made)


@BACKENDS
@pytest.mark.parametrize("where", ["after", "inside"])
@pytest.mark.parametrize("handled", [False, True])
def test_effects_of_a_call_that_stays_in_python_happen_once(backend, where, handled):
    def story(wrap):
        log, tickets = io.StringIO(), itertools.count()

        class Noted(torch.autograd.Function):
            @staticmethod
            def forward(context, x, index):
                log.write(str(next(tickets)))
                return x[index] if where == "inside" else x + 1

        def pick(x, index):
            return Noted.apply(x, index)[index * (where == "after")]

        def careful(x, index):
            with contextlib.suppress(IndexError):
                return pick(x, index)

        fn = wrap(careful if handled else pick)
        return [outcome(fn, X, torch.tensor([i])) for i in (0, 0, 0, 0, 0, 5, 0)], log.getvalue()

    check_failure(story, backend)


FAILURES = {
    "overflow": lambda x, n: torch.full((1,), n, dtype=torch.int8),
    "scalar": lambda x, n: x.to(torch.int8).clamp(max=n),
    "position": lambda x, n: torch.arange(5)[n],
    "memory": lambda x, n: torch.zeros((n // 1000) * 2**60),
}


@BACKENDS
@pytest.mark.parametrize("name", FAILURES)
@pytest.mark.parametrize("kept", ["number", "tensor"])
@pytest.mark.parametrize("handled", [False, True])
@pytest.mark.parametrize("in_history", [False, True])
def test_a_failure_after_a_write(backend, name, kept, handled, in_history):
    def story(wrap):
        seen = []

        def fill(x, n):
            x.add_(1)
            seen.append(n if kept == "number" else x * 2)
            return FAILURES[name](x, n)

        def careful(x, n):
            try:
                return fill(x, n)
            except (RuntimeError, IndexError):
                return "caught"

        fn, results = wrap(careful if handled else fill), []
        for n in (1, 2, 3, 4, 3, 2, 1000, 1):
            x = torch.zeros(1, requires_grad=in_history) * 1
            result = outcome(fn, x, n)
            results.append((result[0] if isinstance(result, tuple) else result, x))
        return results, seen

    check_failure(story, backend)


def test_a_write_that_follows_the_failure_does_not_happen():
    def story(wrap):
        seen = []

        @wrap
        def fill(x, n):
            x.add_(1)
            seen.append("before")
            y = torch.full((1,), n, dtype=torch.int8)
            seen.append("after")
            return y

        return [outcome(fill, torch.zeros(1), n) for n in (1, 2, 3, 1000)], seen

    check_story(story)


def test_lending_a_watched_object_to_a_new_container_is_no_break():
    state = types.SimpleNamespace(layers={"relu": torch.nn.ReLU()}, active=None)
    watcher = weakref.ref(state.layers["relu"])

    def function(x):
        state.active = {"now": (state.layers["relu"], 1)}
        y = state.active["now"][0](x)
        state.active = None
        return y

    compiled = fxx.compile(function, fullgraph=True)
    for x in torch.randn(3, 4):
        assert torch.equal(compiled(x), x.relu())
    assert watcher() is state.layers["relu"]
