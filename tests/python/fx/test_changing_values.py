"""What changes from call to call is refused if it reaches the graph, and traces if it does not."""

import collections
import datetime
import itertools
import logging
import math
import os
import random
import threading
import time
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxx
from fx_helpers import calls, check, refusal, rejects, repickled, script
from helpers import Stateful, assert_same

X = torch.randn(2, 3)
steps = 0


def global_counter():
    global steps
    steps += 1
    return steps


def closure_counter():
    count = 0

    def advance():
        nonlocal count
        count += 1
        return count

    return advance


def item_counter(table):
    def advance():
        table["n"] = table.get("n", 0) + 1
        return table["n"]

    return advance


def attribute_counter(state):
    def advance():
        state.n = n = state.n + 1
        return n

    return advance


class Local(threading.local):
    n = 0


SOURCES = {
    "random": random.random,
    "randint": lambda: random.randint(1, 9),
    "Random": random.Random(0).random,
    "unseeded": lambda: random.Random().random(),
    "numpy": np.random.rand,
    "default_rng": np.random.default_rng(0).random,
    "RandomState": np.random.RandomState(0).random,
    "array": lambda rng=np.random.default_rng(0): float(rng.normal(size=3)[0]),  # noqa: B008
    "unseeded_numpy": lambda: np.random.default_rng().random(),
    "seeded_by_time": lambda: random.Random(time.time()).random(),
    "urandom": lambda: os.urandom(1)[0],
    "times": lambda: os.times().elapsed,
    "thread": attribute_counter(Local()),
    "clock": time.perf_counter,
    "date": lambda: datetime.datetime.now().microsecond,
    "count": lambda ticks=itertools.count(): next(ticks),  # noqa: B008
    "global": global_counter,
    "closure": closure_counter(),
    "item": item_counter({}),
    "attribute": attribute_counter(types.SimpleNamespace(n=0)),
}

USES = {
    "operand": lambda x, n: x * n,
    "computed": lambda x, n: x + min(math.cos(n * 2), 1),
    "keyword": lambda x, n: F.leaky_relu(x, negative_slope=n),
    "constant": lambda x, n: x + torch.tensor([n]),
    "branch": lambda x, n: x.sin() if n > 0.5 else x,
    "loop": lambda x, n: [x := x + 1 for _ in range(int(n) % 3)],
    "index": lambda x, n: (torch.sin, torch.cos)[int(n) % 2](x),
    "result": lambda x, n: (x, f"{n}"),
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("source", SOURCES)
def test_refused_when_it_reaches_the_graph(source, use):
    refusal(lambda x: USES[use](x, SOURCES[source]()), r"repeat.*\n.*test_changing_values.py")


@pytest.mark.parametrize("source", SOURCES)
def test_traces_when_it_is_only_logged(source, caplog):
    log = []

    def fn(x):
        start = SOURCES[source]()
        y = x * 2
        log.append(round(SOURCES[source]() - start, 3))
        logging.getLogger("model").warning(f"took {log[-1]:.2f}, from %s", start)
        if log[-1] > 1:
            print("slow:", start)
        return y + 1

    assert calls(check(fn, X)) == "mul add"
    assert type(log[0]) in (int, float)
    assert "Proxy" not in caplog.text


@pytest.mark.parametrize("pick", [random.choice, lambda layers: random.sample(layers, 1)[0]])
def test_a_layer_that_is_picked_at_random(pick):
    layers = [nn.ReLU(), nn.Tanh()]
    refusal(lambda x: pick(layers)(x), "random number")


def use_then_count(self, x):
    y = x * self.step
    self.step += 1
    return y


def count_in_two_lines(self, x):
    step = self.step
    self.step = step + 1
    return x * step


def change_phase(self, x):
    if self.step == 0:
        self.step = 1
        return x
    return -x


@pytest.mark.parametrize("fn", [use_then_count, count_in_two_lines, change_phase])
def test_a_number_that_is_used_and_then_replaced(fn):
    model = Stateful(fn)
    model.step = 0
    refusal(model, "assigns to 'step'")
    assert model.step == 0


def own_counters(self, x):
    counts, index = collections.Counter(), 0

    def visit(depth):
        nonlocal index
        index += 1
        counts["visits"] += 1
        return visit(depth - 1) if depth else index

    return x * visit(2) + counts["visits"] + next(iter([4])) + random.Random(0).random()


def reset_first(self, x):
    self.step = 0
    self.step += 1
    return x * self.step


def nest(self, x):
    self.step += 1
    y = x * self.step
    self.step -= 1
    return y


def fill_on_first_use(self, x):
    if self.step < 3:
        self.step, self.table = 3, None
        self.table = torch.arange(self.step)
    return x * self.table


def count_for_a_log(self, x):
    self.step += 1
    if self.step % 100 == 0:
        print(f"step {self.step}")
    return x * 2


@pytest.mark.filterwarnings("ignore::fxx.export.DroppedEffectWarning")
@pytest.mark.parametrize(
    "fn", [own_counters, reset_first, nest, fill_on_first_use, count_for_a_log]
)
def test_numbers_that_change_and_leave_the_graph_the_same(fn):
    model = Stateful(fn)
    model.step = 0
    check(model, X, -X)


def recur(box, x):
    box.h = torch.tanh(box.h + x)
    return box.h


def recur_in_a_cell(box, x):
    box.h, y = x + 1, box.h * x
    return y


def recur_from_nothing(box, x):
    y = x if box.none is None else x + box.none
    box.none = y
    return y


def recur_in_a_dict(box, x):
    y = x + box.table.get("last", 0)
    box.table["last"] = x
    return y


def recur_in_a_pair(box, x):
    h, c = box.pair
    box.pair = (h + x, c * x)
    return h + c


def recur_in_a_global(box, x):
    global previous
    y, previous = x + previous, x
    return y


def sum_from_zero(box, x):
    box.zero += x.sum()
    return x / box.zero


def consume(box, x):
    y = x + box.stream[0]
    box.stream = box.stream[1:]
    return y


def average(box, x):
    box.items.append(x)
    return torch.stack(box.items).mean(0)


def average_a_window(box, x):
    box.window.append(x)
    return sum(box.window) / len(box.window)


def delay(box, x):
    y = box.items[-1] if box.items else x
    box.items.append(x)
    return y


def count_by_length(box, x):
    box.items.append(None)
    return x * len(box.items)


def take_from_a_queue(box, x):
    return x * box.rates.pop()


def history_on_first_use(box, x):
    if not hasattr(box, "late"):
        box.late = []
    box.late.append(x)
    return torch.cat(box.late)


def history_by_default(box, x):
    box.lists["x"].append(x)
    return torch.cat(box.lists["x"])


def counter_on_first_use(box, x):
    if box.none is None:
        box.none = 0
    box.none += 1
    return x * box.none


def total_on_first_use(box, x):
    if box.none is None:
        box.none = torch.zeros(2, 3)
    return box.none.add_(x) * 1


def count_in_the_class(box, x):
    y = x * box.calls
    type(box).calls += 1
    return y


previous = torch.zeros(3)


def holding_state(fn):
    box = type("Box", (), {"calls": 1})()
    vars(box).update(h=torch.ones(3), none=None, zero=0, table={}, items=[], rates=[1.0, 2.0, 3.0])
    vars(box).update(pair=(torch.ones(3), torch.ones(3)), stream=torch.randn(4, 3))
    vars(box).update(window=collections.deque(maxlen=2), lists=collections.defaultdict(list))
    box.casts = {"h": torch.ones(3)}
    model = Stateful(lambda self, x: fn(self.box, x))
    model.box = box
    return model


@pytest.mark.parametrize(
    "fn",
    [
        *(recur, recur_in_a_cell, recur_from_nothing, recur_in_a_dict, recur_in_a_pair),
        *(recur_in_a_global, sum_from_zero, consume, average, average_a_window, delay),
        *(count_by_length, take_from_a_queue, history_on_first_use, history_by_default),
        *(counter_on_first_use, total_on_first_use, count_in_the_class),
    ],
)
def test_what_is_stored_for_the_next_call(fn):
    refusal(holding_state(fn), r"which it also reads.*\n.*test_changing_values.py")


def keep_a_mean_for_a_log(box, x):
    box.h = 0.9 * box.h + 0.1 * x.mean()
    box.zero += x.sum()
    return x * 2


def keep_a_short_log(box, x):
    box.items.append(x)
    if len(box.items) > 100:
        box.items.pop(0)
    print(len(box.items))
    return box.items[-1] * 2


def collect_afresh(box, x):
    box.items.clear()
    box.late = []
    for scale in (1, 2):
        box.items.append(x * scale)
        box.late.append(x + scale)
    return torch.cat(box.items) + torch.cat(box.late)


def collect_and_empty(box, x):
    box.items.append(x * 2)
    y = torch.cat(box.items)
    box.items.clear()
    return y


def cache_a_table(box, x):
    if "table" not in box.table:
        box.table["table"] = torch.arange(x.size(-1), device=x.device)
    if box.none is None:
        box.none = torch.zeros(3)
        box.none[0] = 1
    return x * box.table["table"] + box.none


def cache_a_cast(box, x):
    box.casts["h"] = box.casts["h"].to(x.dtype)
    return x * box.casts["h"]


def reuse_scratch_memory(box, x):
    if box.none is None:
        box.none = torch.empty(2, 3)
    return box.none.copy_(x).add_(1) * 1


def set_and_restore(box, x):
    old, box.none = box.none, x + 1
    y = box.none * 2
    box.none = old
    return y


def fill_the_result(box, x):
    result = {}
    result["sum"] = result.get("sum", 0) + x
    return result


@pytest.mark.filterwarnings("ignore::fxx.export.DroppedEffectWarning")
@pytest.mark.parametrize(
    "fn",
    [
        *(keep_a_mean_for_a_log, keep_a_short_log, collect_afresh, collect_and_empty),
        *(cache_a_table, cache_a_cast, reuse_scratch_memory, set_and_restore, fill_the_result),
    ],
)
def test_what_is_stored_and_leaves_the_graph_the_same(fn):
    check(holding_state(fn), X, -X)


def test_what_an_import_does_happens_once(tmp_path, monkeypatch):
    source = "import random\nnames = []\nnames.append(1)\nscale = len(names) + random.random()\n"
    (tmp_path / "imported_late.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)

    def fn(x):
        import imported_late

        return x * imported_late.scale

    check(fn, X)


TEXTS = {
    "key": lambda x: x * {"2": 10}.get(f"{x.size(0)}", 1),
    "subscript": lambda x: x * {"rows_2": 10}["rows_" + format(x.size(0))],
    "dtype": lambda x: x * 2 if "float32" in f"{x.dtype}" and f"{x.shape[0]}" == "2" else x,
    "percent": lambda x: x * 2 if "%s rows" % (x.size(0),) == "2 rows" else x,  # noqa: UP031
    "format": lambda x: x * 2 if "{:03d}".format(len(x)).startswith("002") else x,  # noqa: UP032
    "join": lambda x: x * len("x".join(map(str, x.shape))),
    "repr": lambda x: x * int(repr(x.size(0))),
    "attribute": lambda x: getattr(types.SimpleNamespace(f2=torch.sin), f"f{len(x)}", abs)(x),
    "argument": lambda x: torch.einsum(f"ij->{f'{len(x)}'.replace('2', 'j')}", x),
    "result": lambda x: {f"rows_{len(x)}": x},
}


@pytest.mark.parametrize("name", TEXTS)
def test_text_that_shows_a_proxy(name):
    gm = fxx.symbolic_trace(TEXTS[name], example_inputs=(X,))
    assert_same(gm(-X), TEXTS[name](-X))
    rejects(gm, torch.ones(12, 3), match="this was 2")
    refusal(TEXTS[name], "example_inputs")


@pytest.mark.parametrize("examples", [None, (X,)])
def test_messages_need_no_values(examples):
    def fn(x):
        torch._assert(x.dim() == 2, f"got {x.dim()} dimensions")
        logging.getLogger("model").warning(f"{x.shape} with mean {x.mean():.2f}")
        print("rows: " + f"{x.size(0)}")
        with torch.profiler.record_function(f"rows {x.size(0)}"):
            return x * 2

    assert_same(fxx.symbolic_trace(fn, example_inputs=examples)(X[:1]), X[:1] * 2)


def installed(source):
    file = os.path.join(os.path.dirname(os.path.dirname(torch.__file__)), "library", "model.py")
    return eval(compile(source, file, "eval"), {"torch": torch})


@pytest.mark.parametrize("define", [installed, eval])
@pytest.mark.parametrize("asks", ["torch.is_grad_enabled()", "(x * 1).requires_grad"])
class TestGradMode:
    def trace(self, define, source):
        x = X.clone().requires_grad_()
        return fxx.symbolic_trace(define(source), example_inputs=(x,)), x

    def test_answers_that_differ_are_both_kept(self, define, asks):
        gm, x = self.trace(define, f"lambda x: x * 2 if {asks} else x * 3")
        assert_same(gm(x), x * 2)
        with torch.no_grad():
            assert_same(gm(x), x * 3)

    def test_answers_that_make_the_same_calls_are_free(self, define, asks):
        gm, x = self.trace(define, f"lambda x, slow=False: x * (3 if {asks} and slow else 2)")
        with torch.no_grad():
            for module in (gm, repickled(gm), fxx.to_torch(gm), fxx.Interpreter(gm).run):
                assert_same(module(x), x * 2)


def accumulate(a, b):
    total, count = a * 1, a.size(0)
    total += b
    count += 1
    return total * count


@pytest.mark.parametrize(
    "runner",
    [
        fxx.to_torch,
        lambda gm: repickled(fxx.to_torch(gm)),
        lambda gm: script(fxx.to_torch(gm)),
        lambda gm: fxx.from_torch(fxx.to_torch(gm)),
        lambda gm: torch.fx.Interpreter(fxx.to_torch(gm)).run,
        lambda gm: fxx.Interpreter(gm).run,
        lambda gm: fxx.Transformer(gm).transform(),
        lambda gm: fxx.passes.split_module.split_module(gm, None, lambda node: len(node.users) * 0),
    ],
)
def test_an_augmented_assignment_keeps_its_dtype(runner):
    args = X.half(), torch.ones(3)
    assert_same(runner(fxx.symbolic_trace(accumulate))(*args), accumulate(*args))


def test_an_interpreter_checks_assumptions():
    model = Stateful(lambda self, x: F.dropout(x, 0.5, self.training)).eval()
    gm = fxx.symbolic_trace(model)
    assert_same(fxx.Interpreter(gm).run(X), X)
    rejects(fxx.Interpreter(gm.train()).run, X, match="eval mode")
    gm = fxx.symbolic_trace(lambda x, mask=None: x if mask is None else x + 1)
    rejects(fxx.Interpreter(gm).run, X, match="'mask' was not None")


def test_a_numpy_number_that_decays():
    def anneal(self, x):
        self.temperature = self.temperature * 0.9
        return x / float(self.temperature)

    model = Stateful(anneal)
    model.temperature = np.float32(1)
    refusal(model, "'temperature'")
