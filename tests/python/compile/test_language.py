"""Python's constructs, each in one graph."""

import abc
import contextlib
import contextvars
import copy
import dataclasses
import enum
import functools
import inspect
import threading
import types
import typing

import pytest
import torch
from torch import nn

from compile_helpers import around, check_one_graph, check_story, thrice_cached


class Mode(enum.Enum):
    ADD = 1
    MUL = 2


class Level(enum.IntFlag):
    LOW = 1
    HIGH = 2


@dataclasses.dataclass
class Pair:
    left: torch.Tensor
    right: list = dataclasses.field(default_factory=list)

    def __post_init__(self):
        self.right.append(1)


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    gain: float


class Named(typing.NamedTuple):
    value: torch.Tensor
    gain: int = 2


class Vector:
    __slots__ = ("data",)

    def __init__(self, data):
        self.data = data

    def __add__(self, other):
        return Vector(self.data + other.data) if isinstance(other, Vector) else NotImplemented

    def __rmul__(self, gain):
        return Vector(gain * self.data)

    def __iadd__(self, other):
        self.data = self.data + other
        return self

    def __neg__(self):
        return Vector(-self.data)

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        if index >= len(self):
            raise IndexError(index)
        return self.data[index]

    def __call__(self, gain):
        return self.data * gain


class Doubling:
    def __set_name__(self, owner, name):
        self.name = "_" + name

    def __get__(self, instance, owner):
        return getattr(instance, self.name) * 2

    def __set__(self, instance, value):
        setattr(instance, self.name, value)


class Shape(abc.ABC):
    sides = 0
    doubled = Doubling()

    @abc.abstractmethod
    def area(self): ...

    @classmethod
    def make(cls, x):
        return cls(x)

    @staticmethod
    def unit():
        return 1.5

    @property
    def size(self):
        return self._size

    @size.setter
    def size(self, value):
        self._size = value + 1

    @functools.cached_property
    def cached(self):
        return self.size * 3


class Square(Shape):
    sides = 4

    def __init__(self, x):
        super().__init__()
        self.size = self.doubled = x

    def area(self):
        return self.size**2

    def __getattr__(self, name):
        if name.startswith("extra"):
            return len(name)
        raise AttributeError(name)


class Failure(ValueError):
    def __init__(self, code):
        super().__init__(f"code {code}")
        self.code = code


def doubled(fn):
    @functools.wraps(fn)
    def wrapper(*args, **kwargs):
        return fn(*args, **kwargs) * 2

    return wrapper


@contextlib.contextmanager
def noting(log):
    log.append("in")
    try:
        yield len(log)
    finally:
        log.append("out")


def closures(x):
    total = x

    def add(n):
        nonlocal total
        total = total + n

    for n in range(3):
        add(n)
    return total, [f() for f in [lambda i=i: x * i for i in range(2)]]


def comprehensions(x):
    rows = {i: [row * j for j in range(2) if j or i] for i, row in enumerate(x)}
    return rows, {n % 2 for n in x.shape}, [y for row in x if (y := row + 1) is not None]


def generators(x):
    def inner():
        gain = yield x
        yield x * gain
        return 7

    def outer():
        try:
            yield (yield from inner()) * x
        except KeyError:
            yield -x

    run = outer()
    return next(run), run.send(3), next(run), run.throw(KeyError()), run.close()


def with_blocks(x):
    log = []
    with noting(log) as n, contextlib.nullcontext(2) as m, torch.no_grad():
        y = x * n * m
    with contextlib.suppress(KeyError), contextlib.ExitStack() as stack:
        stack.enter_context(noting(log))
        stack.callback(log.append, "called")
        {}["missing"]
    return y, log


def exceptions(x):
    log = []
    try:
        try:
            raise Failure(3) from None
        except (TypeError, Failure) as error:
            log.append((error.code, str(error), error.args))
            raise KeyError("next") from error
        finally:
            log.append("finally")
    except KeyError as error:
        log.append(type(error.__cause__).__name__)
    for attempt in (lambda: x.view(7), lambda: x[5], lambda: 1 / 0, lambda: x.nope):
        try:
            attempt()
        except Exception as error:
            log.append(type(error))
    try:
        raise ExceptionGroup("both", [Failure(1), TypeError()])
    except* Failure:
        log.append("group")
    except* TypeError:
        pass
    return x + len(log), log, Failure(4).code


def matching(x):
    def describe(value):
        match value:
            case Pair(left, [n, *_]) if n > 0:
                return left * n
            case {"gain": int(gain), **rest}:
                return x * gain * len(rest)
            case [first, *others]:
                return first * len(others)
            case Mode.MUL | None:
                return x * 9
            case torch.Tensor(ndim=2):
                return value + 1
        return 0

    return [describe(v) for v in (Pair(x), {"gain": 2, "z": 1}, (x, 1, 2), Mode.MUL, x, "text")]


def stars(x):
    def take(a, /, *rest, gain=1, **named):
        return a * gain + sum(rest) + sum(named.values())

    first, *middle, last = (*x.shape, 4, 5)
    return take(x, *middle, gain=first, z=last), x.view(*x.shape[:-1], -1, 1)


def decorators(x):
    @doubled
    def inner(y: torch.Tensor, gain: typing.Optional[int] = 3) -> torch.Tensor:  # noqa: UP045
        """Has a name and a docstring."""
        return y * gain

    return inner(x), inner.__name__, torch.no_grad()(inner)(x)


def classes(x):
    square = Square.make(x)
    return square.area(), square.doubled, Square.unit() * square.sides, square.extra_1


def cached_property(x):
    square = Square(x)
    return square.cached + square.cached


def records(x):
    pair = dataclasses.replace(Pair(x), left=x + 1)
    value, gain = Named(x)
    space = types.SimpleNamespace(a=value * gain)
    space.b = Frozen(2.0).gain + (Frozen(1) == Frozen(1))
    return pair, Named(x + 1), space, [field.name for field in dataclasses.fields(pair)]


def enums(x):
    mode = Mode(2) if Mode["ADD"].value == 1 else Mode.ADD
    gains = {Mode.ADD: 1, Mode.MUL: 5}
    return x * gains[mode] * Level.HIGH, mode, mode.name, list(Mode), Level.LOW in Level.LOW


def operators(x):
    vector = -(2 * Vector(x) + Vector(x))
    vector += 1
    return vector(2), list(vector), bool(vector), copy.deepcopy(Vector([1])).data


def raw_objects(x):
    frozen = object.__new__(Frozen)
    object.__setattr__(frozen, "gain", 3)
    pair = copy.copy(Pair(x))
    del pair.right
    return x * frozen.gain, vars(pair), copy.deepcopy(frozen).gain


def imports(x):
    import math
    import os.path

    from torch.nn import functional

    try:
        import no_such_module_exists  # noqa: F401
    except ImportError:
        x = x + 1
    return functional.relu(x) * math.pi, os.path.sep


def signatures(x):
    return x * len(inspect.signature(stars).parameters)


def modes(x):
    weight = torch.ones(3, 3, requires_grad=True)
    with torch.autocast("cpu", dtype=torch.bfloat16):
        low = x @ weight
        with torch.autocast("cpu", enabled=False), torch.set_grad_enabled(False):
            high = x @ weight
    return low, high, x @ weight, torch.is_grad_enabled()


def new_context(x):
    variable, local = contextvars.ContextVar("new"), threading.local()
    variable.set(2)
    local.y = x * variable.get()
    return local.y


def inference_mode(x):
    with torch.inference_mode():
        y = x * torch.ones(3, requires_grad=True)
    return y, y.is_inference(), (x * torch.ones(3, requires_grad=True)).requires_grad


def writes_to_tensors(x):
    y = x.clone()
    y[0] = 5
    y[:, 1] += x[:, 0]
    y[x > 0] = -1.0
    y.note = "kept"
    x *= 2
    return y, y.note, x


PROGRAMS = [
    closures, comprehensions, generators, with_blocks, exceptions, matching, stars, decorators,
    classes, cached_property, records, enums, operators, raw_objects, imports, signatures, modes,
    inference_mode, new_context, writes_to_tensors,
]  # fmt: skip


@pytest.mark.parametrize("program", PROGRAMS)
def test_program(program):
    check_one_graph(program)


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_script_function():
    @torch.jit.script
    def scaled(x, gain: float):
        return x.view(x.size(1), -1) * gain, x.size(0)

    check_one_graph(lambda x: scaled(x.sin(), 2.0)[0] + scaled(x, gain=1.0)[1])


def test_profiler_range():
    def profiled(x):
        with torch.profiler.record_function("step"):
            return x + 1

    profiled(torch.ones(1))  # In torch 2.13 the first range sets a global that later ones read.
    check_one_graph(profiled)


def test_returned_closure_has_its_own_cells():
    def story(wrap):
        def make(x):
            count = 0

            def step():
                nonlocal count
                count += 1
                return total * count

            total = x + 1
            return step, functools.partial(torch.add, total)

        made = thrice_cached(wrap(make), torch.randn(2))
        return [(step(), step(), add(1)) for step, add in made]

    check_story(story)


def test_context_variable():
    def story(wrap):
        gain, last = contextvars.ContextVar("gain", default=2), contextvars.ContextVar("last")

        def fn(x):
            outer = gain.get()
            token = gain.set(outer * 3)
            try:
                x = x * gain.get()
            finally:
                gain.reset(token)
            last.set(outer)
            return x + gain.get()

        return around(lambda: gain.set(5), wrap(fn), torch.randn(2)), gain.get(), last.get()

    check_story(story)


@pytest.mark.parametrize("options", [{}, {"with_kwargs": True}, {"always_call": True}])
def test_module_hooks(options):
    def story(wrap):
        model, seen = nn.Sequential(nn.Linear(3, 3), nn.Tanh()), {}
        model[0].register_forward_hook(lambda *call: seen.update(out=call[-1]), **options)
        model.register_forward_pre_hook(lambda module, args: args[0] * 2)
        handles = []

        def change():
            hook = nn.modules.module.register_module_forward_hook
            handles.append(hook(lambda module, args, out: out + 1))

        try:
            return around(change, wrap(model), torch.randn(3)), seen
        finally:
            handles[0].remove()

    check_story(story)


def test_equal_arguments_share_a_graph():
    def story(wrap):
        def fn(batch, options, then):
            return then(batch["pair"].left * options.gain + batch["rows"][1])

        compiled = wrap(fn)
        return [
            compiled(
                {"pair": Pair(torch.randn(2)), "rows": [1, torch.randn(2)]},
                Frozen(2.0),
                lambda y, shift=shift: y + shift,
            )
            for shift in torch.arange(40)
        ]

    check_story(story)
