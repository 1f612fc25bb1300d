"""Ctrl-C and other exceptions, wherever they may strike."""

import signal
import sys

import pytest
import torch

import fxx
from export_helpers import FORMS
from helpers import Call
from stress_helpers import CAPTURES, Net, check_capture, nothing_changes

# How many places to try in each capture.
PLACES = 120
# Like any Python code, PyTorch's own blocks are left half done by an exception inside them.
SWITCHES = ("grad_mode.py", "autocast_mode.py", "_contextlib.py")


def run_with_fault(work, error, place):
    """Raises at one of the places where CPython looks for signals, and counts those it passes."""
    passed = 0

    def on_event(frame, event, _):
        nonlocal passed
        if event in ("call", "c_return") and not frame.f_code.co_filename.endswith(SWITCHES):
            passed += 1
            if passed == place:
                raise error

    sys.setprofile(on_event)
    try:
        work()
    finally:
        sys.setprofile(None)
    return passed


@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
@pytest.mark.parametrize("name", CAPTURES)
def test_fault_anywhere_in_a_capture_leaves_nothing_behind(name, error, monkeypatch):
    model, x = Net(), torch.randn(3, 4)
    ignored = []  # As in a destructor.
    monkeypatch.setattr(sys, "unraisablehook", lambda report: ignored.append(report.exc_type))

    def capture_and_call():
        return CAPTURES[name](model, x)(x)

    expected = capture_and_call()
    count = run_with_fault(capture_and_call, error, place=None)
    raised = 0
    for place in range(1, count, max(count // PLACES, 1)):
        ignored.clear()
        results = []
        with nothing_changes(model):
            try:
                passed = run_with_fault(
                    lambda r=results: r.append(capture_and_call()), error, place
                )
            except KeyboardInterrupt:
                raised += 1
            except Exception:
                assert error is not KeyboardInterrupt, place
                raised += 1
            else:
                assert error is not KeyboardInterrupt or passed < place or ignored, place
                torch.testing.assert_close(results[0], expected)
    assert raised > min(PLACES, count) // 2
    check_capture(name, model)


@pytest.mark.parametrize("error", [KeyboardInterrupt, SystemExit, MemoryError, StopIteration])
@pytest.mark.parametrize("name", CAPTURES)
def test_exception_of_the_model_reaches_the_caller(name, error):
    class Failing(Net):
        def forward(self, x):
            with torch.no_grad(), torch.autocast("cpu"):
                self.layer(x)
                raise error("the model's own")

    model = Net()
    failing = Failing()
    failing.layer = model.layer
    with nothing_changes(model), pytest.raises(error, match="the model's own"):
        CAPTURES[name](failing, torch.randn(3, 4))
    check_capture(name, model)


def countdown(x):
    return torch.while_loop(lambda x: x.sum() > 0, lambda x: (x - 1,), (x,))


def chain(x):
    for _ in range(2000):
        x = x @ x
    return x


def warmed(function, example):
    compiled = fxx.compile(function, fullgraph=True, dynamic=True)
    for _ in range(2):
        compiled(example)
    return compiled


def exported(function, example):
    shapes = ((dict.fromkeys(range(2), fxx.export.Dim("n")),),)
    return fxx.export.export(Call(function), (example,), dynamic_shapes=shapes)


RUNNERS = {
    **{
        name: lambda *args, name=name: FORMS[name](exported(*args))
        for name in ("flat", "unflattened", "loaded")
    },
    "lowered": lambda *args: fxx.lower(exported(*args)),
    "compiled": warmed,
}


@pytest.mark.parametrize(
    ("name", "function"),
    [(name, chain) for name in RUNNERS] + [(name, countdown) for name in list(RUNNERS)[:-1]],
)
def test_ctrl_c_ends_a_running_graph(name, function):
    """Left alone, the chain would take many minutes, and the loop would never end."""
    module = RUNNERS[name](function, torch.eye(2))
    x = torch.full((2048, 2048), torch.inf)
    handler = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.2)
        with pytest.raises(KeyboardInterrupt):
            module(x)
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, handler)
    torch.testing.assert_close(module(torch.eye(3)), function(torch.eye(3)))
