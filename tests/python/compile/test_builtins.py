"""Builtins and the standard library, on constants, containers, sizes and tensors, in one graph."""

import bisect
import collections
import copy
import functools
import heapq
import itertools
import math
import operator
import re
import typing

import numpy as np
import pytest
import torch
from torch import nn

import fxx
from compile_helpers import assert_same, check_one_graph, check_story, thrice_cached


def test_builtin_numeric_conversions():
    """int, float, bool, round, divmod, pow and math work on sizes in one graph."""

    def fn(x):
        rows, cols = x.shape
        whole, rest = divmod(cols, rows)
        scale = int(cols / rows) + float(rest) + round(cols / 7, 2) + pow(rows, 3, 5)
        return x * scale / math.sqrt(cols), bool(whole), round(2.5), math.ceil(cols / 2)

    check_one_graph(fn)


def test_builtin_range_slice_and_reversed():
    """range, slice, reversed and len work on tensors and sizes in one graph."""

    def fn(x):
        columns = [x[:, i] for i in reversed(range(x.shape[1]))]
        evens = range(10)[::2]
        return torch.stack(columns)[slice(None, None, 2)] * len(x), list(evens)

    check_one_graph(fn)


def test_builtin_iter_and_next():
    """iter, next with a default, tuple and list share one iterator in one graph."""

    def fn(x):
        items = iter([x, x + 1, x + 2])
        first = next(items)
        rest = tuple(items)
        return first * next(items, 5), rest, list(x)

    check_one_graph(fn)


def test_builtin_sets_and_membership():
    """set, frozenset, &, |, - and `in` work in one graph."""

    def fn(x):
        sizes = set(x.shape)
        common = sizes & frozenset([3, 4])
        both = (sizes | {9}) - {2}
        return x * len(both) + (3 in common) + (2 not in both), common, both

    check_one_graph(fn)


def test_builtin_zip_and_enumerate():
    """zip stops at the shortest, strict zip raises, enumerate counts, in one graph."""

    def fn(x):
        pairs = zip(x, [2, 3, 4], strict=False)
        rows = [row * gain + i for i, (row, gain) in enumerate(pairs, start=1)]
        try:
            list(zip([1, 2], [1], strict=True))
        except ValueError:
            rows.append(x[0] * 0)
        return rows

    check_one_graph(fn)


def test_builtin_attribute_functions():
    """getattr, hasattr, setattr and delattr act on an object in one graph."""

    class Box:
        pass

    def fn(x):
        box = Box()
        for name in ("left", "right"):
            setattr(box, name, x * len(name))
        delattr(box, "left")
        return getattr(box, "left", x) + box.right, hasattr(box, "left")

    check_one_graph(fn)


def test_builtin_map_and_filter_are_lazy():
    """map and filter run their functions only on demand, in one graph."""

    def fn(x):
        calls = []

        def scale(gain):
            calls.append(gain)
            return x * gain

        values = map(scale, filter(None, [0, 2, 0, 3, 4]))
        return next(values) + next(values), calls

    check_one_graph(fn)


def test_builtin_sorted_is_stable():
    """sorted with key= and reverse= keeps ties in order, in one graph."""

    def fn(x):
        parts = [x[0], x.flatten(), x[1], x[:, 0]]
        ordered = sorted(parts, key=len, reverse=True)
        return torch.cat(ordered), sorted({"b": 1, "a": 2})

    check_one_graph(fn)


def test_builtin_string_functions():
    """str, repr, format, chr, ord and f-strings give eager text in one graph."""

    class Tag:
        def __str__(self):
            return "tag"

    tag, template = Tag(), "{}:{:>4}"

    def fn(x):
        rows, cols = x.shape
        text = template.format(str(tag), cols) + chr(ord("a") + rows) + repr("q")
        return x * len(text), text, format(cols / 7, ".2f"), f"{x.dtype} {rows:03d}"

    check_one_graph(fn)


def test_builtin_super_and_id():
    """super() reaches the parent and id() tells objects apart, in one graph."""

    class Doubled(nn.Linear):
        def forward(self, x):
            return super().forward(x) * 2

    first, second = Doubled(3, 3), Doubled(3, 3)

    def fn(x):
        visited = set()
        for layer in (first, second, first):
            if id(layer) not in visited:
                visited.add(id(layer))
                x = layer(x)
        return x

    check_one_graph(fn)


def test_builtin_deepcopy():
    """copy.deepcopy of plain containers gives an independent copy in one graph."""
    config = {"gains": [1.0, 2.0]}

    def fn(x):
        mine = copy.deepcopy(config)
        mine["gains"].append(5.0)
        return x * sum(mine["gains"]), len(config["gains"])

    check_one_graph(fn)


Point = collections.namedtuple("Point", "x y")
TABLE = {"a": 1, "b": [2, 3]}
ROWS = [[3, 1], [1, 2], [2, 0]]

EXPRESSIONS = """
abs(x) + abs(-3)
all(n > 1 for n in x.shape) + any([0, None]) + x
x * callable(x) * callable(len) + bool(ROWS) + bool(())
x * ord(chr(97)) + int("12") + float("1.5") + int(2.9) + complex(1, 2).imag
x * max(x.shape) + min(x.shape) + max(1, 2.5) + min([], default=4) + max(ROWS, key=sum)[0]
sum([x, x * 2], x) + sum(x) + sum(x.shape) + sum(len(row) for row in ROWS)
pow(x, 2) + pow(2, x) + round(2.567, 1) + divmod(7, x.dim())[1] + x // 2 + x % 2
x + (type(x) is torch.Tensor) + (type(1) is int), type(x).__name__, str(x.device), repr(x.shape)
x[slice(0, 1)], x[..., None], x[:, [0, 2]], x[True], x[:, -1], x[0, 1], slice(1, 5).indices(3)
[a * b for a, b in zip(x, itertools.count(1))]
list(map(torch.sin, x)) + list(map(operator.mul, x, (2, 3))) + list(map(torch.Tensor.sum, [x]))
list(filter(torch.is_floating_point, [x, x.long()])), list(filter(None, ROWS)), x + 1
list(reversed([x, x + 1])), list(reversed(x.shape)), reversed(x), list(reversed(TABLE))
sorted(ROWS), sorted(ROWS, key=operator.itemgetter(1)), sorted(x.shape, reverse=True), x + 1
sorted(ROWS, key=functools.cmp_to_key(lambda a, b: b[0] - a[0])), x + 1
functools.reduce(operator.add, [x, x, x]), functools.reduce(operator.mul, x.shape, 1)
functools.reduce(operator.iadd, ROWS, []), x + 1
functools.partial(torch.add, alpha=2)(x, x), functools.partial(lambda a, b=1: a * b, b=3)(x)
list(itertools.chain(x, [x])), list(itertools.chain.from_iterable(ROWS))
list(itertools.accumulate(x)), list(itertools.accumulate(x.shape, operator.mul, initial=1))
[x[i, j] for i, j in itertools.product(range(2), range(3))]
list(itertools.islice(itertools.cycle([x, -x]), 3)), list(itertools.repeat(x, 2))
list(itertools.zip_longest(x, [1], fillvalue=0)), list(itertools.pairwise(x.shape))
list(itertools.starmap(torch.add, [(x, 1)])), list(itertools.compress(x, [0, 1]))
[(k, list(g)) for k, g in itertools.groupby(ROWS, len)], list(itertools.permutations(x.shape)), x + 1
list(itertools.takewhile(bool, [1, 0, 1])), list(itertools.dropwhile(bool, [1, 0])), x + 1
[list(t) for t in itertools.tee(iter(x))], list(itertools.combinations(range(3), 2))
dict(a=x + 1, **{"b": 2}), dict([("k", x)]), dict(zip("ab", x)), dict.fromkeys("ab", x), dict(TABLE)
{**TABLE, "c": x + 1}, TABLE | {"a": x}, TABLE.get("z", x), TABLE.copy(), list(TABLE.items())
collections.OrderedDict(b=x + 1, a=1), collections.OrderedDict.fromkeys([1, 2])
collections.defaultdict(list, a=[x + 1]), collections.defaultdict(int)[3]
collections.deque([x, x + 1, x + 2], maxlen=2), collections.Counter("aab").most_common(1)
dict(collections.ChainMap({"a": x + 1}, TABLE))
torch.Size([2, 3]) == x.shape, x.shape + (1,), x.shape[1:].numel(), x.reshape(torch.Size([6]))
Point(x + 1, 2), Point(1, 2)._replace(y=x), Point._make([x, x]).y, Point(1, 2)._asdict()
x.max(0), x.sort().indices, x.split(1), x.chunk(3, 1), x.unbind(), x.T, x.mT, x.data + 1
x + (x is None) + (x is not ROWS) + (3 in x.shape) + ("a" in TABLE) + ([1, 2] in ROWS) + (1 < 2 < 3)
x + isinstance(x, (int, torch.Tensor)) + isinstance(1, int | str) + issubclass(bool, int)
x + isinstance(TABLE, collections.abc.Mapping) + isinstance(x, typing.Iterable) + torch.is_tensor(x)
x + hasattr(x, "shape") + hasattr(x, "nope") + getattr(x, "ndim") + getattr(TABLE, "nope", 2)
typing.cast(torch.Tensor, x) + 1, typing.cast(typing.Optional[list[int]], None)
copy.copy(ROWS), copy.copy(TABLE), copy.deepcopy(TABLE), copy.deepcopy(Point([1], x + 1))
copy.copy(x) + 1, copy.deepcopy([x, x]), copy.deepcopy(collections.OrderedDict(a={1})), copy.copy({1})
operator.attrgetter("shape", "dtype.is_complex")(x), operator.methodcaller("sum", 0)(x)
operator.itemgetter(0)(x), operator.getitem(TABLE, "b"), operator.neg(x), operator.matmul(x, x.T)
operator.lt(x, 0), operator.and_(x > 0, x < 1), operator.not_(0), operator.index(3), operator.call(abs, x)
operator.iadd(x + 1, 2), operator.concat([1], [x]), operator.contains(ROWS, 1), operator.length_hint(ROWS)
x * math.prod(x.shape) * math.log2(8) * math.gcd(4, 6) * math.fsum([0.1] * 3) + math.isnan(math.nan)
x + 1, "%s-%03d" % ("a", 2), "-".join(map(str, x.shape)), "a b".split(), f"{1.5!r:>{x.dim() * 3}}"
x + 1, re.sub("a+", "b", "caat"), re.match("(?P<n>[0-9]+)", "12x").group("n"), "Ab".lower().startswith("a")
x + 1, {1, 2} ^ {2, 3}, {1}.union([2], (3,)), frozenset(x.shape).issubset(range(9)), TABLE.keys() & {"a"}
x + 1, bisect.bisect([1, 3], 2), heapq.nsmallest(1, [3, 1, 2]), hash((1, 2.0)), len(range(2, 9, 3))
torch.tensor([1, 2]) * torch.tensor(0.5) + torch.as_tensor(x.shape), torch.tensor([x.sum(), x.max()])
x * int(torch.tensor(3) * 2) + torch.arange(3).sum().item(), torch.arange(2).tolist()
x.new_zeros(2), x.new_tensor([1]), x.to(torch.float64), x.float(), x.type_as(x.long()), x.contiguous()
torch.zeros(2, requires_grad=True) * 2, (x + 1).requires_grad_(), x.type(), torch.finfo(x.dtype).min
x[x > 0].sum(), x.nonzero().float().mean(0), torch.where(x > 0, x, 0.0), x.masked_select(x < 9) * 2
torch.ops.aten.add(x, 1), torch.ops.aten.cosh.default(x), torch.einsum("ab,cb->ac", x, x), x.norm()
1 - x, 2 / x, -x, +x, ~(x > 0), x**2, (x > 0) & (x < 1), x @ x.T, x == x, x != None, len(x), x.stride()
x * min(x.sum(), x.mean()) * max(x.sum(), 0) * min([x[0, 0], x[0, 1], 1.5])
x / np.sqrt(x.shape[1]) * np.prod(x.shape), nn.Softmax(dim=1)(x), nn.MSELoss()(x, x + 1)
x + torch.cuda.is_available() + torch.backends.mkldnn.enabled + torch.jit.is_tracing()
x * max(row.sum() for row in x) * min(n for n in x.shape) + torch.Tensor([1, 2, 3])
max(x.sum(), 0), min(x[0, 0], x[1, 1]), max(0.5, x.mean())
""".strip().splitlines()  # noqa: E501


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_expression(expression):
    modules = (bisect, collections, copy, functools, heapq, itertools, math, operator, re, typing)
    scope = globals() | {module.__name__: module for module in modules} | {"np": np}
    collections.Counter().most_common(1)  # Python 3.14 sets a global of its own on the first call.
    check_one_graph(eval(f"lambda x: ({expression})", scope))


def test_max_of_tensors_is_the_winner_itself():
    compiled = fxx.compile(max, fullgraph=True)
    low, high = torch.tensor(1.0), torch.tensor(2.0)
    assert all(compiled(*pair) is high for pair in [(low, high), (high, low), (low, high)])


def test_write_to_the_result_of_max_reaches_the_winner():
    def story(wrap):
        fn = wrap(lambda a, b: max(a, b).add_(10) * 1)
        a, b = torch.tensor(1.0), torch.tensor(2.0)
        return [fn(a, b), fn(b * 2, a), fn(a, b)], a, b

    check_story(story, captured=False)


CHANGES = """
items.append(x + 1); items.extend([1, 2]); items += (3,); del items[1:]
items.insert(0, x + 1); items.reverse(); items.pop()
items[0] = 7; items[1:] = [x + 1]; items *= 2; items.clear(); items.append(7)
items.extend(i for i in (3, 1)); items.sort(key=abs); items.remove(3); items.remove(1)
table["n"] = x + 1; table.setdefault("k", []).append(1); del table["k"]; table.pop("z", 0)
table.update({"u": 1}, v=x + 1); table.popitem(); table |= {"w": 2}
order["c"] = x + 1; order.move_to_end("a"); order.move_to_end("a", last=False)
groups["g"].append(x + 1); groups.pop("g"); groups["h"]
queue.append(1); queue.appendleft(2); queue.rotate(2); queue.extend([4, 5])
members.add(3); members.discard(1); members |= {4}; members -= {3}; members.update([5])
heapq.heappush(items, 0); heapq.heappop(items); bisect.insort(items, 9); items.pop()
""".strip().splitlines()


@pytest.mark.parametrize("statements", CHANGES)
def test_change_of_outer_container(statements):
    def story(wrap):
        state = {
            "items": [5, 6],
            "table": {"a": 1},
            "order": collections.OrderedDict(a=1, b=2),
            "groups": collections.defaultdict(list),
            "queue": collections.deque([1], maxlen=2),
            "members": {1, 2},
        }
        scope = {"heapq": heapq, "bisect": bisect}
        exec(f"def fn(x, {', '.join(state)}): {statements}", scope)
        fn, seen = wrap(scope["fn"]), []
        for _ in range(3):
            given = copy.deepcopy(state)
            fn(torch.randn(2), **given)
            seen.append(given)
        return seen

    check_story(story)


def test_cached_function_is_asked_again_after_a_clear():
    def story(wrap):
        settings = {"gain": 2}
        gain = functools.cache(lambda name: torch.tensor(settings[name]))
        fn, x = wrap(lambda x: x * gain("gain")), torch.ones(2)
        first = thrice_cached(fn, x)
        settings["gain"] = 5
        second = thrice_cached(fn, x)
        gain.cache_clear()
        return first, second, thrice_cached(fn, x)

    check_story(story)


def test_result_is_new_on_each_call_and_keeps_its_sharing():
    def fn(x):
        inner = [x + 1]
        cycle = {"inner": inner}
        cycle["self"] = (cycle,)
        return inner, cycle, ROWS, x

    compiled, x = fxx.compile(fn, fullgraph=True), torch.ones(2)
    results = thrice_cached(compiled, x)
    for inner, cycle, rows, same in results:
        assert cycle["inner"] is inner
        assert cycle["self"][0] is cycle
        assert rows is ROWS
        assert same is x
        assert_same(inner, [x + 1])
    assert len({id(result[0]) for result in results}) == 3
