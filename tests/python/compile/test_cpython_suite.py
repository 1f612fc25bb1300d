"""CPython's own tests of the language, imported from the installation and run under the engine."""

import collections
import functools
import gc
import importlib
import multiprocessing
import sysconfig
import unittest
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest

import fxx
from compile_helpers import cached_calls

# Not genexps, listcomps, setcomps, unpack and unpack_ex, which are all doctests in 3.11.
MODULES = """
augassign binop bool builtin call class compare complex contains context contextlib copy dataclasses
decorators defaultdict deque descr dict dictcomps dictviews dynamic enum enumerate exception_group
exception_variations except_star exceptions float fstring funcattrs functools generators global
grammar index int isinstance iter iterlen itertools keywordonlyarg list long
named_expressions opcodes operator ordered_dict patma positional_only_arg property raise range
richcmp scope set slice sort subclassinit super tuple unary userdict userlist with yield_from
""".split()  # noqa: SIM905
# Tests that can tell the engine is there, and how.
_REBUILT = "it looks at the memory of a container that has been made again"
EXCEPTIONS = {
    **{
        f"itertools.TestBasicOps.test_{name}_result_gc": "the engine holds an earlier item"
        for name in ("combinations", "combinations_with_replacement", "permutations", "product")
    },
    "itertools.TestBasicOps.test_pairwise_result_gc": "it asks whether a tuple is gc-tracked",
    "functools.TestLRUC.test_lru_recursion": "it nearly fills the C stack, which the engine shares",
    "functools.TestLRUC.test_lru_hash_only_once": "a guard hashes the key too",
    "functools.TestLRUPy.test_lru_reentrancy_with_len": "its own `len` fails on the engine's lists",
    "exceptions.ExceptionTests.test_recursion_in_except_handler": "it measures the stack's depth",
    **{
        f"builtin.ImmortalTests.test_{name}": "a small int that varies is a copy, and so mortal"
        for name in (
            "immortals",
            "list_repeat_respect_immortality",
            "tuple_repeat_respect_immortality",
        )
    },
    "dict.DictTest.test_splittable_popitem": _REBUILT,
    "list.ListTest.test_preallocation": _REBUILT,
    "tuple.TupleTest.test_bug7466": _REBUILT,
    "tuple.TupleTest.test_track_literals": _REBUILT,
    "raise.TestTracebackType.test_attrs": "a frame is another object after a break",
    "enumerate.TestReversed.test_bug1229429": "it counts references, and the engine holds some",
}


def cases_in(suite):
    """Without doctests, which are the code of a module and not of a function."""
    for item in suite:
        if isinstance(item, unittest.TestSuite):
            yield from cases_in(item)
        elif type(item).__module__ != "doctest":
            yield item


def problems_of(case):
    result = unittest.TestResult()
    unittest.TestSuite([case]).run(result)
    return [text.strip().splitlines()[-1] for _, text in result.errors + result.failures]


def under_engine(case):
    """The first run captures, and later ones come from the cache if the capture succeeded."""
    name = case._testMethodName
    compiled = fxx.compile(getattr(type(case), name))
    for _ in range(3):
        fresh = type(case)(name)
        method = functools.partial(compiled, fresh)
        vars(method).update(getattr(compiled._fxx_function, "__dict__", {}))  # Marks for skipping.
        setattr(fresh, name, method)
        if problems := problems_of(fresh):
            return problems, 0
        if all(reason is not None for _, _, reason, *_ in compiled._report()[0]):
            break
    return [], cached_calls(compiled)


def run_module(name):
    gc.freeze()  # Many tests collect garbage, and should not go through all of PyTorch for it.
    importlib.import_module("test.support").use_resources = []
    module = importlib.import_module(f"test.test_{name}")
    counts, failures = collections.Counter(), {}
    for case in cases_in(unittest.defaultTestLoader.loadTestsFromModule(module)):
        short = case.id().removeprefix("test.test_")
        if short in EXCEPTIONS:
            continue
        problems, hits = under_engine(case)
        # A few fail under pytest in any case, or when they are run twice.
        fails_anyway = bool(problems and problems_of(type(case)(case._testMethodName)))
        counts.update(tests=1, cached=hits > 0, fail_anyway=fails_anyway)
        if problems and not fails_anyway:
            failures[short] = problems[0]
    return counts, failures


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", MODULES)
@pytest.mark.sweep
def test_module(name):
    if not (Path(sysconfig.get_path("stdlib")) / "test" / "test_grammar.py").exists():
        pytest.skip("this Python came without its tests")
    # Some start a subinterpreter, after which autograd cannot run in their process.
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        counts, failures = pool.submit(run_module, name).result()
    assert failures == {}
    assert counts["fail_anyway"] < 0.1 * counts["tests"], counts
    # Running eagerly would pass too. Most modules have nine in ten from the cache.
    assert counts["cached"] > 0.4 * counts["tests"], counts
