"""Writes random programs with shared state, breaks, exceptions and changing sizes, and compares
compiled calls with eager ones.

For a long run: `python tests/python/random_programs.py FIRST_SEED COUNT`.
"""

import collections
import contextlib
import contextvars
import copy
import dataclasses
import functools
import io
import itertools
import math
import operator
import random
import re
import sys
import threading
import types
import warnings

import torch
from torch import nn

import fxx
from compile_helpers import ran_kernels

WORLD = """
class Base:
    scale = 2
    def __init__(self):
        self.n, self.t, self.items, self.steps = 1, torch.ones(3), [1, 2], 0
    def method(self, y, k=1):
        return y * self.scale + k
    @property
    def double(self):
        return self.n * 2
    @double.setter
    def double(self, value):
        self.n = value % 3
    def __add__(self, other):
        return self.n + other
    def __iter__(self):
        yield from self.items

class Child(Base):
    __slots__ = ("slot",)
    def method(self, y, k=2):
        return super().method(y, k) - 1

@dataclasses.dataclass
class Record:
    a: object
    b: object = None

def make_cell():
    held = 1
    def get():
        return held
    def put(value):
        nonlocal held
        held = value
    return get, put

@contextlib.contextmanager
def scope(o, n):
    old, o.n = o.n, n
    try:
        yield old
    finally:
        o.n = old

def steps(y, n):
    for k in range(n % 3):
        y = y + 1 if y.sum() > k else y - 1
        yield y
    LOG.append(n)

def risky(y, n):
    if y.sum() > n + 2:
        raise KeyError(n)
    return y + n

def helper(y, *rest, k=1, **named):
    return y * k + len(rest) + len(named)

N, FLAG, T = 2, True, torch.arange(3.0)
W, counter = torch.ones(2, 3), itertools.count()
a, b = Child(), Base()
a.slot = 3
get, put = make_cell()
L, ROWS, D = [1, 2, 3], [[2, 1], [1]], {"p": 1, "q": 2}
O, S = collections.OrderedDict(p=1, q=2), {1, 2}
Q, G = collections.deque([1], maxlen=3), collections.defaultdict(list)
TS, LOG, F = [torch.ones(3), torch.zeros(3)], [], torch.sin
V, local = contextvars.ContextVar("V", default=1), threading.local()
local.n = 1
net = nn.Sequential(nn.Linear(3, 3), nn.Dropout(0.5), nn.Tanh()).requires_grad_(False)
"""
STATE = (
    "N, FLAG, T, W, repr(counter), random.random(), vars(a), vars(b), getattr(a, 'slot', None), "
    "Base.scale, get(), L, ROWS, D, O, sorted(S), Q, G, TS, LOG, V.get(), local.n, "
    "torch.is_grad_enabled(), torch.rand(1)"
)


def rows(text):
    return [
        row.strip().replace("; ", "\n") for row in text.strip().replace("\n", " | ").split(" | ")
    ]


# A capital in braces stands for any row of that table.
GRAMMAR = {
    "O": rows("a | b | o | mine"),
    "L": rows("L | given | {O}.items | ROWS[0] | ROWS[-1] | fresh"),
    "D": rows("D | O | table"),
    "K": rows("'p' | 'q' | 'r'"),
    "I": rows(
        """0 | 1 | 2 | i | j | N | {O}.n | {O}.double | {O}.scale | a.slot | get() | V.get()
        local.n | len({L}) | len({D}) | {L}[0] | {L}[-1] | {D}.get({K}, 0) | {D}[{K}]
        sum({L}) | len(S) | len(Q) | max({L}, default=0) | ({I} + {I}) % 3 | int({B})
        ({O} + 1) | sum({O}) | x.shape[0] | len(G[{K}]) | getattr({O}, 'extra', 1)
        min(map(len, ROWS)) | sorted(ROWS)[0][0] | sum(v for v in {D}.values())
        functools.reduce(operator.xor, {L}, 0) | next(iter({L}), 0) | len(str({L})) % 3
        {L}.count(1) | len(copy.deepcopy({O}).items) | len(list(itertools.chain(*ROWS)))
        operator.attrgetter('n')({O}) | random.randrange(3) | int({T}.sum()) % 3
        {T}.argmax().item() | len(W) % 3 | {W}.shape[0] % 3 | min({W}.numel(), {I})
        len({T}[{T} > 1]) | {T}.long().tolist()[0] % 3 | (a.steps // 2) % 3 | next(counter) % 2"""
    ),
    "B": rows(
        """FLAG | {I} > {I} | {K} in {D} | {I} in {L} | {I} in S | bool({L}) | {O} is {O}
        {L} == {L} | hasattr({O}, 'extra') | isinstance({O}, Child) | not {B} | ({B} and {B})
        x is z | net.training | torch.is_grad_enabled() | next(iter({D}), 0) == 'p'
        {L} is {L} | any(ROWS) | x.dtype.is_floating_point | bool({T}.sum() > 2)
        {T}.max().item() > {I} | len({W}) > 2 | {W}.shape == w.shape | torch.equal({T}, {T})
        a.steps % 2 == 0 | {W}.is_contiguous()"""
    ),
    "T": rows(
        """x | y | z | T | {O}.t | TS[0] | TS[-1] | ({T} + {T}) | ({T} * {I}) | F({T})
        net({T}.float()) | {O}.method({T}) | helper({T}, *{L}, k={I}, **{D})
        ({T} if {B} else {T}) | torch.rand(3) | sum(t * {I} for t in TS) | {T}[index]
        {T}.flip(0) | (lambda u={T}: u - y)() | {T}[:] | torch.tensor([{I}, 1.5, {I}])
        torch.where({T} > 1, {T}, 0.5) | {T}.clone().add_({I}) | {W}.sum(0) | {W}[{I}]
        ({T} * {T}.min().item()) | ({T} + a.steps * 0.5) | ({T} + len({W})) | risky({T}, {I})
        sum(steps({T}, {I}), x) | [t * 2 if t.sum() > 1 else t for t in TS][-1]
        ({T} * random.random()) | torch.from_numpy({T}.numpy() * 2) | {W}[:{I}].sum(0)"""
    ),
    # These have any number of rows.
    "W": rows(
        """w | W | ({W} + {T}) | {W}[:3] | {W}[{I}:] | torch.cat([w, {W}]) | (w * w.shape[0])
        {W}.t().contiguous().t() | torch.ones(len(w), 3) | w[w[:, 0] > 1] | {W}.reshape(-1, 3)"""
    ),
    "R": rows(
        """{T} | {I} | {B} | {L} | {D} | ({R}, {R}) | [{R}, {R}] | dict(k={R}) | Record({R}, {R})
        list({D}.items()) | f"{{ {I} }} {{ {T} }}" | {L}[1:] | {D}.copy() | vars({O})
        {W} | {W}.shape | f"{{ a.steps }} {{ w.shape }}" | {{k: {I} for k in {D}}}"""
    ),
    "S": rows(
        """y = {T} | y = {T} | y = y + {T} | i = {I} | j = {I} | N = {I} | FLAG = {B} | T = {T}
        {O}.n = {I} | {O}.t = {T} | {O}.double = {I} | {O}.extra = {I}
        vars({O}).pop('extra', 0) | a.slot = {I} | Base.scale = {I} | put({I}) | V.set({I})
        local.n = {I} | {O}.items = [{I}, {I}] | {L}.append({I}); del {L}[3:] | {L}[0] = {I}
        {L}.reverse() | {L}.sort() | fresh = [{I}, *{L}][:3] | {D}[{K}] = {I}
        {D}.pop({K}, 0) | {D}.setdefault({K}, {I}) | {D}.update(p={I}) | ROWS[0] = fresh
        O.move_to_end(next(iter(O))) | S.add({I}) | S.discard({I}) | Q.append({I})
        G[{K}].clear() | LOG.append({R}) | LOG.append({R}) | TS[0] = {T} | {T}.mul_(0.5)
        z += 1 | print({R}, {I}) | x[0] = {I} | warnings.warn('w') | mine = copy.copy({O})
        o = {O} | {O}.items = {L} | a.steps += 1 | a.steps += 1 | W = {W}[:5] | w[:{I}] = {T}
        y = risky({T}, {I}) | {W}.add_(1) | w[-1] = a.steps"""
    ),
    "H": rows(
        """if {B}: | for j in range({I} % 3): | for i in list({L}): | with scope({O}, {I}) as j:
        with torch.no_grad(): | try: | for y in (t + 1 for t in TS):
        for y in steps({T}, {I}): | if {T}.sum() > {I}: | for i, y in enumerate({W}[:2]):"""
    ),
}
CHANGES = rows(
    """F = random.choice([torch.sin, torch.cos, abs, lambda t: t * N])
    net.train(not net.training) | Base.method = lambda self, y, k=0: y - k
    Child.method.__defaults__ = (5,) | b.__class__ = Base | helper.__kwdefaults__['k'] = 3
    net[0].register_forward_hook(lambda m, a, out: out * 2) | a.items = L | b = a | b = Base()
    TS[1] = TS[0] | T = T.double() | a.t = T | a.t = a.t.flip(0)
    net[0].weight.data = torch.eye(3) | ROWS[1] = ROWS[0] | ROWS[1] = [0, 5] | N = float(N)
    N = 1 | o = random.choice([a, b, Child()]) | given = random.choice([L, [4, 1], a.items])
    z = x | z = x.clone() | x = torch.ones(6)[::2] | z = x[:]
    index = torch.tensor([0, 7, 1]) | index = torch.tensor([2, 0, 1])
    W = torch.ones(random.randrange(4), 3)"""
)


def expand(symbol, rng, depth):
    choices = GRAMMAR[symbol]
    simple = [row for row in choices if not any(f"{{{s}}}" in row for s in "IBTRW")]
    text = rng.choice(choices if depth < 3 else simple)

    class Blanks:
        def __getitem__(self, key):
            return expand(key, rng, depth + 1)

    return text.format_map(Blanks())


def block(rng, size, depth=0):
    lines = []
    for _ in range(size):
        if depth == 2 or rng.random() < 0.75:
            lines += expand("S", rng, 0).splitlines()
            continue
        head = expand("H", rng, 0)
        tails = ["except (LookupError, AttributeError):", "finally:"] if head == "try:" else []
        for clause in (head, *rng.sample(tails, k=bool(tails))):
            lines += [clause, *("    " + line for line in block(rng, rng.randint(1, 3), depth + 1))]
    return lines


LOCALS = "y, i, j, fresh, table, mine = x * 2, 1, 0, [1, 2], dict(p=0), Base()"


def write_program(rng):
    body = ["global N, FLAG, T, W", LOCALS, *block(rng, rng.randint(2, 7))]
    body.append(f"return y, {expand('R', rng, 0)}")
    return "def program(x, z, o, given, index, w):\n" + "".join(f"    {line}\n" for line in body)


def describe(value, seen):
    """Text for a value that also tells which of its parts are the same object."""
    if isinstance(value, (list, dict, collections.deque, torch.Tensor)):
        if id(value) in seen:
            return f"#{seen[id(value)][0]}"
        seen[id(value)] = (len(seen), value)
    if dataclasses.is_dataclass(value):
        return f"Record({describe(vars(value), seen)})"
    if isinstance(value, (list, tuple, dict, collections.deque)):
        parts = value.items() if isinstance(value, dict) else value
        return f"{type(value).__name__}({', '.join(describe(part, seen) for part in parts)})"
    return f"{value.dtype}{value.tolist()}" if isinstance(value, torch.Tensor) else repr(value)


def transcript(seed, source, wrap):
    """What a series of calls returns, raises, prints and leaves behind."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    libraries = (collections, contextlib, contextvars, copy, dataclasses, functools, itertools)
    world = {m.__name__: m for m in (*libraries, operator, threading, torch, types, warnings)}
    world |= {"nn": nn, "random": rng, "__name__": __name__}
    exec(WORLD + source, world)
    exec("x, z, o, given, index = torch.ones(3), T + 1, a, [3, 1], torch.tensor([0, 2, 1])", world)
    program = wrap(world["program"])
    for call in range(14):
        with (
            contextlib.redirect_stdout(io.StringIO()) as out,
            warnings.catch_warnings(record=True) as warned,
        ):
            warnings.simplefilter("always")
            warnings.simplefilter("ignore", fxx.compiler.EagerWarning)
            if call == 0 or rng.random() < 0.4:
                world["w"] = torch.rand(rng.randrange(6), 3) * 2
            if call % 3 == 2:
                change = rng.choice(CHANGES) if rng.random() < 0.5 else expand("S", rng, 1)
                with contextlib.suppress(Exception):
                    exec(f"{LOCALS}\n{change}", world)
            try:
                result = program(*eval("x, z, o, given, index, w", world))
            except Exception as error:
                result = (type(error), str(error))
        state = describe((result, world["w"], eval(STATE, world)), {})
        yield state, out.getvalue(), [(str(w.message), w.lineno) for w in warned]
        world["LOG"].clear()


def differ_by_rounding(*calls):
    ours, theirs = (re.split(r"(-?\d+\.\d+(?:e[-+]\d+)?)", repr(call)) for call in calls)
    numbers = zip(map(float, ours[1::2]), map(float, theirs[1::2]), strict=False)
    return ours[::2] == theirs[::2] and all(math.isclose(*n, rel_tol=1e-5) for n in numbers)


def check(seed):
    """Raises if the two runs differ. Says whether the cache was used, and whether kernels were."""
    source, made = write_program(random.Random(seed)), []

    def compiling(fn):
        backend = (lambda gm, inputs: gm, "exact", None, None)[seed % 4]
        made.append(fxx.compile(fn, backend=backend, dynamic=(None, True, None)[seed % 3]))
        return made[0]

    runs = [
        contextvars.Context().run(list, transcript(seed, source, wrap))
        for wrap in (lambda fn: fn, compiling)
    ]
    for call, (expected, actual) in enumerate(zip(*runs, strict=True)):
        agree = actual == expected or (seed % 4 > 1 and differ_by_rounding(actual, expected))
        assert agree, f"seed {seed}, call {call}\n{source}\n{expected}\n{actual}"
    return made[0]._hits() > 0, ran_kernels(made[0])


if __name__ == "__main__":
    torch.set_num_threads(1)
    first, count = map(int, sys.argv[1:])
    captured = sum(check(seed)[0] for seed in range(first, first + count))
    print(f"{count} programs agree with eager, and {captured} of them ran from the cache")
