import contextlib
import gc
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close

import fxx
from compile_helpers import cached_calls
from helpers import Call, run_python
from stress_helpers import CAPTURES, Net, check_capture, nothing_changes

THREADS = 8


def on_all_threads(work):
    start = threading.Barrier(THREADS)

    def run(number):
        start.wait()
        work(number)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(THREADS) as pool:
            list(pool.map(run, range(THREADS)))
    finally:
        sys.setswitchinterval(interval)


def test_eight_threads_capture_in_every_way_at_once():
    names = list(CAPTURES)

    def capture_all(number):
        model = Net()
        for name in names[2 * number :] + names[: 2 * number]:
            check_capture(name, model)

    with nothing_changes(Net()):
        on_all_threads(capture_all)


def test_eight_threads_are_the_first_to_capture():
    script = f"""
import faulthandler, sys
faulthandler.dump_traceback_later(120, exit=True)  # A deadlock fails the test.
sys.path[:0] = {sys.path!r}
import {__name__} as tests
tests.test_eight_threads_capture_in_every_way_at_once()
print("done")"""
    assert run_python(script) == "done"


def test_compile_sees_through_the_patches_of_another_threads_export():
    layer = torch.nn.Linear(3, 3)

    def fn(x):
        x = layer(x)
        torch._assert(x.dim() == 1, "a vector")
        torch._check(len(x) > 1)
        with torch.no_grad(), torch.autocast("cpu"), torch.set_grad_enabled(True):
            return x + min(len(x), 2) + torch.backends.mha.get_fastpath_enabled()

    compiled, inputs = fxx.compile(fn, fullgraph=True), torch.randn(4, 3).unbind()

    def compile_meanwhile(x):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(lambda: [assert_close(compiled(y), fn(y)) for y in inputs[:3]]).result()
        return x

    exported = Call(compile_meanwhile)
    exported.layer = torch.nn.Linear(1, 1)
    fxx.export.export(exported, (torch.ones(1),))
    assert cached_calls(compiled) == 2
    assert_close(compiled(inputs[3]), fn(inputs[3]))


@pytest.mark.parametrize("name", CAPTURES)
def test_eight_threads_share_a_result_while_one_captures(name):
    model = Net()
    module = CAPTURES[name](model, torch.randn(3, 4))

    def work(number):
        for _ in range(20):
            if number == 0:
                check_capture(name, Net())
            x = torch.randn(3, 4)
            assert_close(module(x), model(x))

    with nothing_changes(model):
        on_all_threads(work)


@contextlib.contextmanager
def capture_on_another_thread():
    """Gives a function that lets the capture finish."""
    begun, may_end = threading.Event(), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        traced = pool.submit(fxx.symbolic_trace, lambda x: (begun.set(), may_end.wait(120), x)[-1])

        def finish():
            may_end.set()
            traced.result()

        try:
            assert begun.wait(120)
            yield finish
        finally:
            finish()


def test_collector_rests_until_the_last_capture_ends():
    """Or the finalizers that it runs would pass for part of a program that is being compiled."""
    seen = []
    with capture_on_another_thread() as finish:
        fxx.symbolic_trace(lambda x: (finish(), seen.append(gc.isenabled()), x)[-1])
    assert seen == [False]
    assert gc.isenabled()


@pytest.mark.skipif(not hasattr(sys, "monitoring"), reason="it came with CPython 3.12")
def test_another_thread_compiles_while_an_audit_hook_holds_up_a_capture():
    waiting = [lambda: check_capture("compile", Net())]

    def hook(event, _):
        if waiting and event == "sys.monitoring.register_callback":
            with ThreadPoolExecutor(1) as pool:
                pool.submit(waiting.pop()).result()

    sys.addaudithook(hook)
    check_capture("compile", Net())
    assert not waiting
    assert "fxx" not in map(sys.monitoring.get_tool, range(6))


def in_a_fork(work):
    child = os.fork()
    if child == 0:
        status = 1
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(120)  # A deadlock fails the test.
            work()
            status = 0
        except BaseException as error:
            sys.excepthook(type(error), error, error.__traceback__)
        finally:
            os._exit(status)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 0


@pytest.mark.filterwarnings("ignore:.*fork")
def test_child_uses_what_was_captured_and_captures_more():
    model, x = Net(), torch.randn(3, 4)
    modules = [capture(model, torch.randn(3, 4)) for capture in CAPTURES.values()]

    def use_all():
        for name, module in zip(CAPTURES, modules, strict=True):
            assert_close(module(x), model(x))
            check_capture(name, model)

    with nothing_changes(model):
        in_a_fork(use_all)
        use_all()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_fork_during_the_export_of_another_thread_gets_a_whole_model():
    model, begun = Net(), threading.Event()
    slow = Call(lambda x: (begun.set(), time.sleep(0.2), model(x))[-1])
    slow.model = model
    with ThreadPoolExecutor(1) as pool:
        program = pool.submit(fxx.export.export, slow, (torch.randn(3, 4),))
        begun.wait()
        in_a_fork(lambda: check_capture("export", model))
        x = torch.randn(3, 4)
        assert_close(program.result().module()(x), model(x))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_fork_during_the_capture_of_another_thread_collects_garbage():
    def capture_and_look():
        check_capture("compile", Net())
        assert gc.isenabled()

    with capture_on_another_thread():
        in_a_fork(capture_and_look)
