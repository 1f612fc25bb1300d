"""What the tests of compile share.

Most are a `story(wrap)` that builds its own state and returns all it saw. It is told once with
`wrap` doing nothing, and then with `wrap` compiling: bit for bit on eager's kernels, and up to
rounding on the fused ones.
"""

import collections
import copy
import dataclasses
import math
import os
import random
import types

import pytest
import torch
from torch.testing import assert_close

import fxx
from fxx.compiler import CompiledModule, CompileError


class Backend:
    """A backend that runs graphs unchanged and counts graphs and runs."""

    def __init__(self):
        self.modules = []
        self.runs = 0

    def __repr__(self):
        return "Backend"

    @property
    def graphs(self):
        return len(self.modules)

    def __call__(self, gm, example_inputs):
        self.modules.append(gm)

        def run(*args):
            self.runs += 1
            return gm(*args)

        return run


def cached_calls(compiled):
    return (compiled._fxx_target() if isinstance(compiled, CompiledModule) else compiled)._hits()


def plans_of(compiled):
    function = compiled._fxx_target() if isinstance(compiled, CompiledModule) else compiled
    return "".join(row[4] for row in function._report()[0])


def ran_kernels(compiled):
    """Whether a region of one of its graphs has run on a plan, or has just got one."""
    return " steps on " in plans_of(compiled)


def ran_planned_backward(compiled):
    """Such a plan is made only when it is about to run."""
    return ", backward, from " in plans_of(compiled)


def leave_process_group():
    """Ends the process. A thread of gloo that asks for the GIL during shutdown would abort it."""
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
    os._exit(0)


def assert_same(actual, expected, exact=True):
    """Compare values, types and order through nested containers. Fused kernels may round."""
    assert type(actual).__qualname__ == type(expected).__qualname__
    if isinstance(expected, torch.Tensor):
        assert_close(actual, expected, equal_nan=True, **({"rtol": 0, "atol": 0} if exact else {}))
        assert actual.requires_grad == expected.requires_grad
        if exact and expected.layout == torch.strided and expected.is_floating_point():
            assert_close(*(t.signbit() & (t == 0) for t in (actual, expected)))
    elif isinstance(expected, dict):
        assert_same(list(actual.items()), list(expected.items()), exact)
    elif isinstance(expected, (list, tuple, collections.deque)):
        assert len(actual) == len(expected)
        for left, right in zip(actual, expected, strict=True):
            assert_same(left, right, exact)
    elif isinstance(expected, types.SimpleNamespace) or dataclasses.is_dataclass(expected):
        assert_same(vars(actual), vars(expected), exact)
    elif isinstance(expected, float) and math.isnan(expected):
        assert math.isnan(actual)
    else:
        assert actual == expected


def check_story(story, *, captured=True, cached=True, on_kernels=False, **options):
    """Tell `story` eagerly and compiled, from the same seeds, and compare.

    With `captured`, each function must fit one graph and be served from the cache. Without it
    there may be breaks, but some call must still come from the cache alone, unless not `cached`.
    With `on_kernels` it is also told without gradients, and must then use the fused kernels.
    """

    def tell(wrap):
        torch.manual_seed(0)
        random.seed(0)
        return story(wrap)

    def check(**options):
        made = []

        def compiling(fn):
            made.append(fxx.compile(fn, fullgraph=captured, **options))
            return made[-1]

        assert_same(tell(compiling), expected, exact=options.get("backend") is not None)
        served = [cached_calls(fn) > 0 for fn in made]
        assert any(served) if cached else served
        assert not captured or all(served)
        return made

    expected = tell(lambda fn: fn)
    check(**{"backend": "exact"} | options)
    if "backend" not in options:
        check(**options)
    if on_kernels:
        with torch.no_grad():
            expected = tell(lambda fn: fn)
            assert any(map(ran_kernels, check(**options)))


def thrice(fn, *args):
    """Call often enough that whatever was cached is also reused."""
    return [fn(*args) for _ in range(3)]


def thrice_cached(fn, *args):
    """Likewise, and if `fn` is compiled, the last call must come from its cache."""
    results = [fn(*args), fn(*args)]
    is_compiled = isinstance(fn, (fxx.compiler.CompiledFunction, CompiledModule))
    before = cached_calls(fn) if is_compiled else None
    results.append(fn(*args))
    assert not is_compiled or cached_calls(fn) == before + 1
    return results


def around(change, fn, *args, calls=thrice_cached):
    """The results of calls made before and after `change`."""
    before = calls(fn, *args)
    change()
    return before, calls(fn, *args)


def check_one_graph(fn):
    """Require one graph that serves several 2 x 3 inputs and agrees with eager."""
    backend = Backend()
    versions = [fxx.compile(fn, fullgraph=True, backend=b) for b in (backend, "exact", None)]
    for _ in range(3):
        x = torch.randn(2, 3)
        for compiled in versions:
            assert_same(compiled(x.clone()), fn(x.clone()), exact=compiled is not versions[2])
    assert backend.graphs == 1
    assert backend.runs == cached_calls(versions[1]) == 2


def refusal(fn, *args, match):
    with pytest.raises(CompileError, match=match) as caught:
        fxx.compile(fn, fullgraph=True)(*args)
    return str(caught.value)


def outcome(fn, *args):
    """What a call returns, or the type and the text of what it raises."""
    try:
        return fn(*args)
    except Exception as error:
        return type(error).__name__, str(error)


def operators_in_graphs(fn, *calls, warm_up=3, **options):
    """The share of a warm call's operators that run inside graphs, and the compiled function.

    Each of `calls` is a tuple of arguments. The profiler counts the operators.
    """

    def backend(gm, example_inputs):
        def run(*args):
            with torch.profiler.record_function("graph"):
                return gm(*args)

        return run

    compiled = fxx.compile(fn, backend=backend, **options)
    for args in calls * warm_up:
        compiled(*args)
    with torch.profiler.profile(acc_events=True) as profiler:
        for args in calls:
            compiled(*args)

    def names_above(event):
        while (event := event.cpu_parent) is not None:
            yield event.name

    # A graph reads its sizes through operators, which eager code does not.
    outermost = [
        set(names_above(event))
        for event in profiler.events()
        if event.name.startswith("aten::")
        and not event.name.startswith("aten::sym_")
        and not any(name.startswith("aten::") for name in names_above(event))
    ]
    return sum("graph" in above for above in outermost) / len(outermost), compiled


def check_segments(fn, *calls, outside=0.5, **options):
    """Require eager's outcomes, a last round from the cache alone, and most operators in graphs."""
    compiled, fused = fxx.compile(fn, backend="exact", **options), fxx.compile(fn, **options)
    for round_number in range(5):
        before = cached_calls(compiled)
        for args in calls:
            outcomes = []
            for version in (compiled, fused, fn):
                torch.manual_seed(round_number)
                random.seed(round_number)
                given = copy.deepcopy(args)
                outcomes.append((outcome(version, *given), given))
            assert_same(outcomes[0], outcomes[2])
            assert_same(outcomes[1], outcomes[2], exact=False)
    assert cached_calls(compiled) == before + len(calls), fxx.explain(compiled)(*calls[0])
    assert operators_in_graphs(fn, *copy.deepcopy(calls), **options)[0] >= 1 - outside
    return compiled


def check_dynamic(fn, *calls, graphs=2, **options):
    """Require eager's outcomes from so many whole graphs, with each kind of backend."""
    backend = Backend()
    versions = [
        fxx.compile(fn, fullgraph=True, backend=b, **options) for b in ("exact", backend, None)
    ]
    for args in calls * 2:
        outcomes = []
        for version in (*versions, fn):
            given = copy.deepcopy(args)
            outcomes.append((outcome(version, *given), given))
        assert_same(outcomes[0], outcomes[3])
        assert_same(outcomes[1], outcomes[3])
        assert_same(outcomes[2], outcomes[3], exact=False)
    assert 1 <= backend.graphs <= graphs, fxx.explain(versions[0])(*calls[0]).recompiles
    assert cached_calls(versions[0]) >= len(calls)
