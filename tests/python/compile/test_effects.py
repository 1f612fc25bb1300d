"""Writes, output and errors of cached calls."""

import collections
import contextlib
import io
import logging
import types
import warnings

import pytest
import torch
from torch import nn

import fxx
from compile_helpers import (
    Backend,
    around,
    assert_same,
    check_story,
    outcome,
    refusal,
    thrice,
    thrice_cached,
)

LAST = None
logger = logging.getLogger(__name__)
BACKENDS = pytest.mark.parametrize("backend", [None, Backend()], ids=["executor", "backend"])


def test_attributes_globals_and_cells_are_written():
    def story(wrap):
        class Box:
            __slots__ = ("__dict__", "slot")

        box, cell, module, seen = Box(), None, nn.Linear(2, 2), []
        module.register_buffer("mean", torch.zeros(2))

        @wrap
        def fn(x):
            global LAST
            nonlocal cell
            LAST, cell, box.slot, Box.shared = x + 1, x + 2, x + 3, x + 4
            box.items = [x]
            box.items.append(box.slot * 2)
            box.gone = 1
            del box.gone
            module.mean = module.mean * 0.5 + x
            module.note = box.shared.sum()
            return LAST + cell

        for _ in range(4):
            result = fn(torch.randn(2))
            seen.append((result, LAST, cell, box.slot, dict(vars(box)), module.mean, module.note))
        return seen

    check_story(story)


def test_growing_log_needs_no_new_graph():
    log, backend = [], Backend()
    fn = fxx.compile(lambda x: log.append({"y": x + 1}), fullgraph=True, backend=backend)
    for i in range(50):
        fn(torch.tensor(i))
    assert [int(entry["y"]) for entry in log] == list(range(1, 51))
    assert backend.graphs == 1


def test_lazy_initialization_happens_once():
    def story(wrap):
        state = types.SimpleNamespace(table=None)

        @wrap
        def fn(x):
            if state.table is None:
                state.table = torch.rand(2)
            return x * state.table

        return around(lambda: setattr(state, "table", None), fn, torch.ones(2))

    check_story(story)


def test_limit_of_a_deque_is_guarded():
    def story(wrap):
        fn = wrap(lambda x, queue: queue.append(1) or x * len(queue))
        return [fn(torch.ones(1), collections.deque([0], maxlen=n)) for n in (1, 1, 2, 2)]

    check_story(story)


def test_two_names_for_one_list():
    def story(wrap):
        @wrap
        def fn(x, a, b):
            a.append(1)
            return x * len(b)

        def calls(shared):
            for _ in range(3):
                a = []
                yield fn(torch.ones(1), a, a if shared else [])

        return [list(calls(shared)) for shared in (False, True, False)]

    check_story(story)


CHANGES = {
    "class": lambda s: setattr(s.box, "__class__", s.Other),
    "dict": lambda s: setattr(s.box, "__dict__", {"gain": 9}),
    "shadow": lambda s: setattr(s.box, "method", lambda: 11),
    "property": lambda s: setattr(s.Base, "gain", property(lambda self: 12)),
    "special": lambda s: setattr(s.Base, "__len__", lambda self: 0),
    "bases": lambda s: setattr(type(s.box), "__bases__", (s.Other,)),
    "code": lambda s: setattr(s.Base.method, "__code__", (lambda self: 13).__code__),
    "builtin": lambda s: s.scope.update(abs=lambda n: 14),
    "order": lambda s: s.order.move_to_end("a"),
    "zero": lambda s: s.numbers.__setitem__(0, -0.0),
    "bool": lambda s: s.numbers.__setitem__(1, True),
    "nested": lambda s: s.nested[0].append(1),
    "register": lambda s: s.Abstract.register(s.Base),
    "missing": lambda s: s.order.__setitem__("z", 3),
    "strides": lambda s: setattr(s, "table", s.table.t()),
    "grad": lambda s: setattr(s.table, "grad", torch.ones(2, 2)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_every_read_is_guarded(change):
    def story(wrap):
        class Base:
            def method(self):
                return 2

        class Other:
            gain = 5

            def method(self):
                return 7

        class Child(Base):
            pass

        class Abstract(collections.abc.Callable):
            pass

        s = types.SimpleNamespace(box=Child(), Base=Base, Other=Other, Abstract=Abstract, scope={})
        s.box.gain, s.numbers, s.nested = 3, [0.0, 1], [[1], [2]]
        s.order, s.table = collections.OrderedDict(a=1, b=2), torch.arange(4.0).view(2, 2)
        source = """lambda x, s: (
            x * s.box.gain * s.box.method() * abs(-2), bool(s.box), list(s.order), repr(s.numbers),
            max(row for row in s.nested) == [2], sorted(map(len, s.nested)), s.order.get("z"),
            isinstance(s.box, s.Abstract), s.table.contiguous().view(-1), s.table.grad,
        )"""
        before, after = around(lambda: CHANGES[change](s), wrap(eval(source, s.scope)), s.table, s)
        assert repr(before) != repr(after)
        return before, after

    check_story(story)


def test_print_happens_on_every_call_with_the_values_of_its_time(capsys):
    def story(wrap):
        @wrap
        def fn(x):
            y, parts = x + 1, [1]
            print("y", y, parts, sep="|")
            y.mul_(2)
            parts.append(2)
            print(parts, x.shape, {"a": 1}.keys())
            return y

        return [fn(torch.randn(2)) for _ in range(3)], capsys.readouterr().out

    backend = Backend()
    check_story(story)
    check_story(story, backend=backend)
    assert backend.graphs == 1


def test_text_of_a_tensor_in_output(capsys):
    def story(wrap):
        @wrap
        def fn(x):
            loss = x.sum()
            print(f"loss {loss:.3f} of {x!r}", str(x), "mean: {}".format(x.mean()))  # noqa: UP032
            print("loss: " + str(loss), "%s" % x)  # noqa: UP031
            return loss * 2, f"{loss}"

        return [fn(torch.randn(2)) for _ in range(3)], capsys.readouterr().out

    check_story(story)


def test_text_of_a_tensor_comes_after_earlier_writes():
    def story(wrap):
        def fn(x, items):
            items.append(1)
            del items[1:]
            return f"{x}", items

        compiled = wrap(fn)
        return [compiled(torch.randn(1), [0]) for _ in range(3)]

    check_story(story)


def test_text_of_a_tensor_is_not_frozen_into_decisions():
    def story(wrap):
        fn = wrap(lambda x: x * len(f"{x.sum()}") + ("-" in str(x)))
        return [fn(torch.tensor([value])) for value in (1.0, -22.5, 333.25)]

    check_story(story, captured=False)


def test_print_goes_where_stdout_is_at_the_time():
    fn = fxx.compile(lambda x: print("hello") or x + 1, fullgraph=True)
    for _ in range(3):
        with contextlib.redirect_stdout(io.StringIO()) as out:
            fn(torch.ones(1))
        assert out.getvalue() == "hello\n"


def test_logging_keeps_its_line_and_follows_the_level(caplog):
    def fn(x):
        logger.info("sum %s of %s", x.sum(), x.shape, extra={"tag": 1})
        logging.getLogger(__name__).warning("careful")
        return x + logger.isEnabledFor(logging.INFO)

    def story(wrap):
        run, results = wrap(fn), []
        caplog.clear()
        for level in (logging.WARNING, logging.INFO):
            with caplog.at_level(level, __name__):
                results += [run(torch.randn(2)) for _ in range(3)]
        return results, [(r.getMessage(), r.pathname, r.lineno, r.funcName) for r in caplog.records]

    check_story(story)


def test_warnings_keep_their_line():
    def inner(x):
        warnings.warn("of the caller", DeprecationWarning, stacklevel=2)
        return x + 1

    def fn(x):
        warnings.warn("here", stacklevel=1)
        return inner(x)

    def story(wrap):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            results = thrice(wrap(fn), torch.ones(1))
        return results, [(str(w.message), w.category, w.filename, w.lineno) for w in caught]

    check_story(story)


def test_warning_that_becomes_an_error_stops_the_call_there():
    def story(wrap):
        @wrap
        def fn(x):
            warnings.warn("stop", stacklevel=1)
            return x.add_(1)

        x, seen = torch.zeros(1), []
        for action in ("ignore", "error"):
            with warnings.catch_warnings():
                warnings.simplefilter(action)
                seen += [outcome(fn, x) for _ in range(3)]
        return seen, x

    check_story(story)


def test_what_output_changes_is_not_taken_for_the_first_state():
    def story(wrap):
        class Sink:
            def write(self, text):
                lines.append(text)

        lines, sink = [], Sink()

        @wrap
        def fn(x):
            print("a", end="", file=sink)
            return x * len(lines)

        return thrice(fn, torch.ones(1)), lines.clear(), thrice(fn, torch.ones(1))

    check_story(story, captured=False)


@BACKENDS
def test_failing_operator_leaves_exactly_the_earlier_effects(backend, capsys):
    def story(wrap):
        log, total = [], torch.zeros(2)

        @wrap
        def fn(x, index):
            log.append(total + x)
            total.add_(torch.rand(2))
            print("before")
            try:
                y = x[index]
            finally:
                log.append("finally")
            total.mul_(2)
            print("after")
            return y

        results = [outcome(fn, torch.ones(2), torch.tensor([i])) for i in (0, 1, 9, 0, 9)]
        return results, log, total, total._version, torch.rand(1), capsys.readouterr().out

    check_story(story, backend=backend)


@BACKENDS
def test_failing_operator_restores_grad_mode_and_statistics(backend):
    def story(wrap):
        norm = nn.BatchNorm1d(2)

        @wrap
        def fn(x, target):
            with torch.no_grad():
                return nn.functional.cross_entropy(norm(x), target)

        x = torch.randn(3, 2)
        results = [outcome(fn, x, torch.tensor([0, 1, i])) for i in (0, 1, 7, 1)]
        return results, torch.is_grad_enabled(), dict(norm.named_buffers())

    check_story(story, backend=backend)


def test_first_call_that_raises_gives_the_users_error():
    fn = fxx.compile(lambda x, i: x[i], fullgraph=True)
    with pytest.raises(IndexError):
        fn(torch.ones(2), torch.tensor([5]))
    assert_same(thrice_cached(fn, torch.ones(2), torch.tensor([1])), [torch.ones(1)] * 3)


@BACKENDS
def test_generator_that_is_passed_in(backend):
    def story(wrap):
        fn = wrap(lambda x, generator: x + torch.rand(2, generator=generator))
        return [thrice(fn, torch.ones(2), torch.Generator().manual_seed(s)) for s in (1, 2)]

    check_story(story, backend=backend)


@BACKENDS
@torch.inference_mode()
def test_call_in_inference_mode(backend):
    def story(wrap):
        fn, x = wrap(lambda x, i: x.add_(1)[i]), torch.zeros(2)
        return [outcome(fn, x, torch.tensor([i])) for i in (0, 1, 5, 0)], x

    check_story(story, backend=backend)


def test_grad_mode_that_is_left_changed():
    def story(wrap):
        fn, seen = wrap(lambda x: (torch.set_grad_enabled(False), x + 1)[1]), []
        for _ in range(3):
            with torch.enable_grad():
                seen.append((fn(torch.ones(1, requires_grad=True)), torch.is_grad_enabled()))
        return seen

    check_story(story)


def test_refused_call_changes_nothing():
    class Counted(nn.Module):
        calls = 0

        def __init__(self):
            super().__init__()
            self.norm, self.log, self.steps = nn.BatchNorm1d(2), [], 0

        def forward(self, x):
            Counted.calls += 1
            self.steps += 1
            self.log.append(1)
            with torch.no_grad():
                try:
                    return bool(self.norm(x.mul_(2) + torch.rand(2)).sum())
                except Exception:
                    return 0.0

    model, x = Counted(), torch.ones(3, 2)
    state = torch.get_rng_state()
    refusal(model, x, match="values of a tensor")
    assert (Counted.calls, model.steps, model.log) == (0, 0, [])
    assert_same(dict(model.norm.named_buffers()), dict(nn.BatchNorm1d(2).named_buffers()))
    assert_same((x, torch.get_rng_state()), (torch.ones(3, 2), state))
    assert torch.is_grad_enabled()


class Logged(torch.Tensor):
    __slots__ = ("log",)


UNCAPTURED = {
    "branch": (lambda x, s: x + 1 if x.sum() > 0 else x - 1, "values of a tensor"),
    "item": (lambda x, s: x + 1 if x[0].item() > 0 else x, "values of a tensor"),
    "tolist": (lambda x, s: x.repeat(400).tolist(), "values of a tensor"),
    "numpy": (lambda x, s: x.numpy().tolist(), "ndarray.tolist"),
    "size": (lambda x, s: [x] * len(x[x > 0]), "values of a tensor"),
    "unbind": (lambda x, s: x[x > 0].unbind(), "size that depends"),
    "index": (lambda x, s: x[[x.argmax(), x.argmin()], ...], "list of tensors"),
    "iterator": (lambda x, s: x * next(s.counter), "state of"),
    "hidden iterator": (lambda x, s: x * sum(zip(s.source, [1], strict=False), ())[0], "state of"),
    "callback": (lambda x, s: list(map(s.file.write, "a")), "StringIO.write"),
    "generator": (lambda x, s: [s.kept.append(i * x for i in range(2))], "outlives"),
    "id": (lambda x, s: id(y := [x]) == id(y) and (s.kept.append(id(y)) or 1), "id of"),
    "subclass": (lambda x, s: (x.as_subclass(Logged) + 1).as_subclass(torch.Tensor), "as_subclass"),
    "seed": (lambda x, s: (torch.manual_seed(3), x + torch.rand(3))[1], "."),
    "field": (lambda x, s: "{s.gain}".format(s=s), "format field"),  # noqa: UP032
}


@pytest.mark.parametrize("name", UNCAPTURED)
def test_what_cannot_be_captured_is_right_and_has_a_reason(name):
    fn, reason = UNCAPTURED[name]

    def state():
        class Source:
            def __iter__(self):
                return s.counter

        s = types.SimpleNamespace(counter=iter(range(99)), file=io.StringIO(), kept=[], gain=0)
        s.source = Source()
        return s

    def story(wrap):
        run, s, results = wrap(fn), state(), []
        for s.gain in range(8):
            results.append(run(torch.randn(3) + 0.5 * (s.gain == 0) * 9, s))
        return results, s.file.getvalue(), len(s.kept)

    check_story(story, captured=False, cached=name not in ("generator", "id", "field"))
    refusal(fn, torch.ones(3), state(), match=reason)
