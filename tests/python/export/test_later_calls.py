"""A value that changes from call to call is refused if it reaches the graph, and only then."""

import collections
import dataclasses
import datetime
import functools
import itertools
import logging
import os
import random
import threading
import time
import types
import warnings

import numpy as np
import pytest
import torch
from torch import nn

import fxx
from fxx.export import Dim, ExportError
from helpers import Call, Stateful, assert_same, export

pytestmark = pytest.mark.filterwarnings("ignore::fxx.export.DroppedEffectWarning")
STEPS = 0


class Model(nn.Module):
    """`forward` counts its call, and is then `body(self, x)`."""

    def __init__(self, body):
        super().__init__()
        self.body, self.step, self.last, self.seen, self.cache = body, 0, None, [], {}
        self.skip = nn.Identity()

    def forward(self, x):
        self.step += 1
        return self.body(self, x)


def assert_refused(model):
    with pytest.raises(ExportError, match=r"test_later_calls.py:\d+"):
        export(model, torch.randn(3))


def assert_exports(make):
    module, twin = export(make(), torch.randn(3)).module(), make()
    for _ in range(4):
        x = torch.randn(3)
        assert_same(module(x), twin(x))


SOURCES = {
    "random": random.random,
    "randint": lambda: random.randint(1, 1000),
    "Random": random.Random(0).random,
    "numpy": np.random.rand,
    "default_rng": np.random.default_rng(0).random,
    "times": lambda: os.times().elapsed,
    "urandom": lambda: os.urandom(2)[0] + 256 * os.urandom(2)[1],
    "perf_counter": time.perf_counter,
    "seconds": lambda: int(time.time()),
    "hour": lambda: datetime.datetime.now().hour,
    "count": itertools.count().__next__,
    "cycle": lambda ticks=itertools.cycle([1, 2]): next(ticks),  # noqa: B008
}


@pytest.mark.parametrize("name", SOURCES)
def test_a_drawn_number_that_reaches_the_graph(name):
    draw = SOURCES[name]
    assert_refused(Call(lambda x: x * draw()))


@pytest.mark.parametrize("name", SOURCES)
def test_a_drawn_number_that_is_only_logged(name):
    draw = SOURCES[name]

    def function(x):
        logging.getLogger(__name__).debug("%s", draw())
        return x * 2

    assert_exports(lambda: Call(function))


@pytest.mark.parametrize("rate", [0.5, 0.001, 0.999])
def test_a_random_branch(rate):
    assert_refused(Call(lambda x: x * 2 if random.random() < rate else x))


def test_a_random_branch_that_is_never_taken():
    assert_exports(lambda: Call(lambda x: x * 2 if random.random() < 0.0 else x * 3))


def test_a_generator_that_the_call_seeds():
    assert_exports(lambda: Call(lambda x: x * random.Random(1).random()))
    assert_exports(lambda: Call(lambda x: x * np.random.default_rng(1).random()))


def stored_tensor(self, x):
    previous, self.last = self.last, x * 2
    return x if previous is None else x + previous


def history(self, x):
    self.seen.append(x * 2)
    return torch.stack(self.seen).mean(0)


def first_input(self, x):
    return x - self.cache.setdefault("first", x * 1)


def noise_drawn_once(self, x):
    if self.last is None:
        self.last = torch.randn(3)
    return x + self.last


@pytest.mark.parametrize(
    "body",
    [
        lambda self, x: x * min(self.step, 10),
        lambda self, x: x * 2 if self.step == 1 else x,
        lambda self, x: x * 2 if self.step > 1000 else x,
        lambda self, x: x * 2 if self.step % 100 == 0 else x,
        lambda self, x: x * 0.5 ** (self.step // 1000),
        lambda self, x: (x * 2, self.step),
        lambda self, x: x * [1, 1, 1, 1, 1, 2][self.step],
        stored_tensor,
        history,
        first_input,
        noise_drawn_once,
    ],
)
def test_state_that_reaches_the_graph(body):
    model = Model(body)
    assert_refused(model)
    assert (model.step, model.last, model.seen, model.cache) == (0, None, [], {})


@dataclasses.dataclass(slots=True)
class Slots:
    n: int = 0


def thread_local():
    state = threading.local()
    state.n = 0
    return state


@pytest.mark.parametrize(
    "make", [Slots, thread_local, lambda: types.SimpleNamespace(n=np.int64(0))]
)
def test_a_counter_in_an_attribute_of_another_kind(make):
    def warm_up(x):
        model.state.n += 1
        return x * 2 if model.state.n > 50 else x

    model = Call(warm_up)
    model.state = make()
    assert_refused(model)
    assert model.state.n == 0


def test_a_counter_in_an_array():
    def scale(x):
        model.counts[1] += 1
        return x * float(model.counts[1])

    model = Call(scale)
    model.counts = np.zeros(2)
    assert_refused(model)
    assert not model.counts.any()


def test_a_counter_outside_the_model():
    calls, counts, box = 0, collections.Counter(), types.SimpleNamespace(n=0)

    def in_global(x):
        global STEPS
        STEPS += 1
        return x * STEPS

    def in_closure(x):
        nonlocal calls
        calls += 1
        return x * calls

    def in_dict(x):
        counts["calls"] += 1
        return x * counts["calls"]

    def in_object(x):
        box.n += 1
        return x * box.n

    class InClass(nn.Module):
        calls = 0

        def forward(self, x):
            InClass.calls += 1
            return x * self.calls

    for model in (in_global, in_closure, in_dict, in_object, InClass()):
        assert_refused(model)


def table_on_first_use(self, x):
    if self.last is None:
        self.last = torch.arange(3.0).sin()
    return x + self.last


def table_by_size(self, x):
    if x.shape not in self.cache:
        self.cache[x.shape] = torch.ones(x.shape).cumsum(0)
    return x * self.cache[x.shape]


def kept_for_a_look(self, x):
    self.last = x.softmax(0)
    self.seen.append(self.last.detach())
    return self.last * 2


def logs_now_and_then(self, x):
    if self.step % 100 == 0:
        print(self.step)
    return x * 2


def timed(self, x):
    start = time.perf_counter()
    y = x * 2
    self.cache["seconds"] = self.cache.get("seconds", 0) + time.perf_counter() - start
    if time.perf_counter() - start > 60:
        logging.getLogger(__name__).warning("slow")
    return y


@pytest.mark.parametrize(
    "body",
    [
        lambda self, x: x * 2,
        lambda self, x: x * 2 if self.step > 0 else x,
        lambda self, x: self.skip(x * 2) + x,
        table_on_first_use,
        table_by_size,
        kept_for_a_look,
        logs_now_and_then,
        timed,
    ],
)
def test_state_that_leaves_the_graph_the_same(body):
    assert_exports(lambda: Model(body))


def test_an_outer_cache_keeps_no_tensor_of_the_export():
    tables = {}

    @functools.cache
    def ramp(n):
        return torch.arange(float(n))

    def function(x):
        if "ones" not in tables:
            tables["ones"] = torch.ones(3)
        return x * ramp(3) + tables["ones"]

    assert_exports(lambda: Call(function))


def test_nobody_notices_the_further_calls(tmp_path, capsys, caplog):
    calls = []

    def body(self, x):
        calls.append(self.step)
        print("printed")
        logging.getLogger(__name__).warning("logged")
        with open(tmp_path / "log", "a") as file:
            file.write(f"written {random.random() < 2}\n")
        return x * 2

    random.seed(0)
    export(Model(body), torch.randn(3))
    assert calls == [1]
    assert capsys.readouterr().out == "printed\n"
    assert caplog.messages == ["logged"]
    assert (tmp_path / "log").read_text() == "written True\n"
    generator = random.Random(0)
    generator.random()
    assert random.random() == generator.random()


def test_a_size_that_the_first_call_fixes_is_no_change():
    def body(self, x):
        self.length = x.size(0)
        column = torch.arange(self.length * 2)[:, None] * x[None]
        return column * int(self.length)

    model = Stateful(body)
    with warnings.catch_warnings(action="ignore", category=fxx.export.DroppedEffectWarning):
        program = fxx.export.export(model, (torch.ones(3),), dynamic_shapes=({0: Dim.AUTO},))
    x = torch.randn(3)
    assert_same(program.module()(x), model(x))


@pytest.mark.parametrize("divisor", [1, 2])
def test_weights_that_the_first_call_rescales(divisor):
    def body(self, x):
        if not self.is_rescaled:
            self.w.data.div_(divisor)
        self.is_rescaled = True
        return x * self.w

    model, x = Stateful(body), torch.randn(3)
    model.is_rescaled = False
    if divisor != 1:
        with pytest.raises(ExportError, match="is_rescaled"):
            export(model, x)
        return
    module = export(model, torch.ones(3)).module()
    for _ in range(2):
        assert_same(module(x), model(x))


@pytest.mark.parametrize("length", [30, 1000, 20_000])
@pytest.mark.parametrize("is_held", [True, False], ids=["attribute", "closure"])
@pytest.mark.parametrize(
    "take", [lambda items: items.pop(), lambda items: items.rotate() or items[0]]
)
def test_a_schedule_that_begins_with_equal_items(take, is_held, length):
    items = collections.deque([1, 2, *[1] * length])
    model = Call(lambda x: x * take(items))
    if is_held:
        model = Stateful(lambda self, x: x * take(self.items))
        model.items = items
    assert_refused(model)


def test_a_full_log_of_timings():
    def body(self, x):
        self.timings.append(time.perf_counter())
        return x * 2

    model, x = Stateful(body), torch.randn(3)
    model.timings = collections.deque(map(float, range(1000)), maxlen=1000)
    assert_same(export(model, torch.ones(3)).module()(x), x * 2)


WORDS = [*"abcdefghij", *"a" * 490, "z", *"a" * 500]
ONE_ODD_ITEM = [*[1.0] * 500, 2.0, *[1.0] * 500]


def item_or_one(self, x):
    try:
        return self.sparse[self.step]
    except KeyError:
        return 1.0


def first_of_the_rest(self, x):
    self.rest = self.rest[1:]
    return self.rest[0]


RARE_VALUES = {
    "list": lambda self, x: ONE_ODD_ITEM[self.step],
    "array": lambda self, x: float(self.array[self.step]),
    "dict": lambda self, x: self.table[self.step],
    "get": lambda self, x: self.sparse.get(self.step, 1.0),
    "missing key": item_or_one,
    "popitem": lambda self, x: self.table.popitem()[1],
    "text": lambda self, x: 2 if ("a" * 500 + "ba")[self.step] == "b" else 1,
    "iterator": lambda self, x: next(self.numbers),
    "iterator of words": lambda self, x: 2 if next(self.words) == "b" else 1,
    "choice": lambda self, x: random.choice(ONE_ODD_ITEM),
    "choices": lambda self, x: random.choices([1, 2], [999, 1])[0],
    "binomial": lambda self, x: np.random.binomial(1, 0.001),
    "truncation": lambda self, x: int(random.random() * 1.001),
    "quotient": lambda self, x: self.step % 1000 // 999,
    "epoch": lambda self, x: 2 if self.step // 1000 == 5 else 1,
    "year": lambda self, x: 2 if datetime.datetime.now().year == 2100 else 1,
    "format": lambda self, x: 2 if time.strftime("%Y") == "2100" else 1,
    "digits": lambda self, x: len(str(self.step)),
    "suffix": lambda self, x: 2 if str(self.step).endswith("500") else 1,
    "text key": lambda self, x: {"500": 2}.get(str(self.step), 1),
    "is_integer": lambda self, x: 2 if (self.step / 500).is_integer() else 1,
    "array draw": lambda self, x: 2 if (np.random.rand(3) < 0.001).any() else 1,
    "rest": first_of_the_rest,
    "peak": lambda self, x: max(0, 1 - abs(self.step - 500)),
    "late word": lambda self, x: 2 if WORDS[self.step] is WORDS[500] else 1,
    "late repeat": lambda self, x: [2 if self.step == 500 + i else 1 for i in range(40)][-1],
    "bump": lambda self, x: abs(abs(self.step - 500) - 10) - abs(self.step - 500),
    "floor": lambda self, x: (self.step % 1000 / 999) // 1,
    "beside a seed": lambda self, x: random.seed(0) or np.random.binomial(1, 0.001),
    "new generator": lambda self, x: np.random.default_rng().binomial(1, 0.001),
    "window": lambda self, x: 2 if abs(self.step - 500) < 5 else 1,
}


def with_schedules(body):
    model = Model(body)
    model.array, model.table = np.array(ONE_ODD_ITEM), dict(enumerate(ONE_ODD_ITEM))
    model.sparse, model.numbers, model.words = {500: 2.0}, iter(ONE_ODD_ITEM), iter("a" * 500 + "b")
    model.rest = tuple(ONE_ODD_ITEM)
    return model


@pytest.mark.parametrize("name", RARE_VALUES)
def test_a_value_that_is_seldom_another(name):
    def body(self, x):
        return x * RARE_VALUES[name](self, x)

    assert_refused(with_schedules(body))
    with pytest.raises(fxx.proxy.TraceError):
        fxx.symbolic_trace(with_schedules(body))


@pytest.mark.parametrize("name", RARE_VALUES)
def test_a_value_that_is_seldom_another_and_only_logged(name):
    def body(self, x):
        logging.getLogger(__name__).debug("%s", RARE_VALUES[name](self, x))
        return x * 2

    assert_exports(lambda: with_schedules(body))


@pytest.mark.parametrize(
    "body",
    [
        lambda self, x: x * min(1.0, self.step / 0.5),
        lambda self, x: x * (1 + self.step * 0.0),
        lambda self, x: x * self.cache.setdefault("size", max(self.cache.get("size", 0), 3)),
        lambda self, x: x * 1.0**self.step,
        lambda self, x: x * [3, 3][self.step % 2],
        lambda self, x: x * (2 if isinstance(self.step, int) else 3),
        lambda self, x: x * (random.seed(0) or random.random()),
    ],
)
def test_a_value_that_follows_a_counter_and_stays_the_same(body):
    assert_exports(lambda: Model(body))


@pytest.mark.parametrize(
    "take",
    [lambda items: next(item for item in items), lambda items: sum(itertools.islice(items, 1))],
)
def test_an_iterator_that_is_advanced_without_next(take):
    assert_refused(with_schedules(lambda self, x: x * take(self.numbers)))


def test_a_table_with_too_many_items_to_try():
    words = list(map(str, range(20_000)))
    with pytest.raises(ExportError, match="20000 possible outcomes"):
        export(Model(lambda self, x: x * 2 if words[self.step] is words[500] else x), torch.ones(3))
