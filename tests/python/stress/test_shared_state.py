"""Updates of Python state that are exact in eager under threads are exact when compiled."""

import collections
import contextlib
import io
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import fxx
from compile_helpers import cached_calls

THREADS, CALLS = 8, 25
X = torch.ones(96, 96)
total = 0


def on_threads(work):
    with ThreadPoolExecutor(THREADS) as pool:
        return list(pool.map(lambda _: work(), range(THREADS * CALLS)))


def attribute(state):
    state.count += 1


def item(state):
    state.table["count"] = state.table.get("count", 0) + 1


def list_item(state):
    state.items[0] += 1


def global_variable(state):
    global total
    total += 1


def class_attribute(state):
    state.kind.count += 1


def make_state():
    global total
    total = 0
    return types.SimpleNamespace(
        count=0,
        table={"count": 0},
        items=[0],
        kind=type("Kind", (), {"count": 0}),
        sum=torch.zeros(()),
    )


def count_of(state):
    return state.count + state.table["count"] + state.items[0] + total + state.kind.count


@pytest.mark.parametrize("update", [attribute, item, list_item, global_variable, class_attribute])
@pytest.mark.parametrize("backend", [None, "eager"])
def test_no_update_is_lost(update, backend):
    state = make_state()

    @fxx.compile(backend=backend)
    def fn(x):
        update(state)
        return x @ x

    for _ in range(4):
        fn(X)
    on_threads(lambda: fn(X))
    assert count_of(state) == 4 + THREADS * CALLS
    assert cached_calls(fn) > 2


def test_no_turn_of_a_queue_is_lost():
    queue = collections.deque("abcdefg")
    fn = fxx.compile(lambda x: queue.rotate() or x @ x)
    for _ in range(14):
        fn(X)
    on_threads(lambda: fn(X))
    assert queue.index("a") == THREADS * CALLS % 7
    assert cached_calls(fn) > 2


@pytest.mark.parametrize("writes", [False, True])
def test_tickets_that_reach_the_graph_are_unique(writes):
    state = make_state()

    @fxx.compile
    def fn(x):
        ticket = state.count
        state.count = ticket + 1
        if writes:
            state.sum.add_(1)
        return (x @ x)[0, 0] * 0 + ticket

    first = [fn(X) for _ in range(4)]
    tickets = sorted(int(each) for each in first + on_threads(lambda: fn(X)))
    assert tickets == list(range(4 + THREADS * CALLS))
    assert state.sum == writes * len(tickets)
    assert cached_calls(fn) > 2


def test_an_update_after_output():
    class Slow(io.StringIO):
        def write(self, text):
            time.sleep(1e-4)

    state = make_state()

    @fxx.compile
    def fn(x):
        value = (x @ x).mean().item()
        print("done")
        state.count += value

    with contextlib.redirect_stdout(Slow()):
        for _ in range(4):
            fn(X)
        on_threads(lambda: fn(X))
    assert state.count == 96 * (4 + THREADS * CALLS)
    assert cached_calls(fn) > 2


meanwhile = collections.deque()


@torch.library.custom_op("shared_state::pause", mutates_args=())
def pause(x: torch.Tensor) -> torch.Tensor:
    """Lets another thread do what is waiting, out of the engine's sight."""
    may_go.set()
    assert is_done.acquire(timeout=120)
    return x.clone()


may_go, is_done = threading.Event(), threading.Semaphore(0)


@pytest.fixture
def other_thread():
    def serve():
        while may_go.wait(120) and meanwhile != collections.deque([None]):
            may_go.clear()
            while meanwhile:
                meanwhile.pop()()
            is_done.release()

    with ThreadPoolExecutor(1) as pool:
        pool.submit(serve)
        yield meanwhile
        meanwhile.append(None)
        may_go.set()
    meanwhile.clear()
    may_go.clear()


@pytest.mark.parametrize("update", [attribute, item, list_item])
@pytest.mark.parametrize("disturbed", [0, 1])
def test_a_capture_does_not_take_another_threads_number_for_a_constant(
    other_thread, update, disturbed
):
    state = make_state()

    @fxx.compile(dynamic=True)
    def fn(x, state):
        update(state)
        return pause(x) * (state.count + state.table["count"] + state.items[0])

    for call in range(5):
        if call == disturbed:
            other_thread.append(lambda: update(state))
        assert fn(torch.ones(()), state) == count_of(state) == call + 1 + (call >= disturbed)
