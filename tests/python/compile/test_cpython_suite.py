"""CPython's own tests of the language, imported from the installation and run under the engine."""

import importlib
import sys
import unittest

import pytest

import fxx
from compile_helpers import cached_calls

MODULES = [
    "augassign",
    "binop",
    "bool",
    "builtin",
    "call",
    "class",
    "compare",
    "complex",
    "contains",
    "context",
    "contextlib",
    "copy",
    "dataclasses",
    "decorators",
    "defaultdict",
    "deque",
    "descr",
    "dict",
    "dictcomps",
    "dictviews",
    "dynamic",
    "enum",
    "enumerate",
    "exception_group",
    "exception_variations",
    "except_star",
    "exceptions",
    "float",
    "fstring",
    "funcattrs",
    "functools",
    "generators",
    "genexps",
    "global",
    "grammar",
    "index",
    "int",
    "isinstance",
    "iter",
    "iterlen",
    "itertools",
    "keywordonlyarg",
    "list",
    "listcomps",
    "long",
    "named_expressions",
    "opcodes",
    "operator",
    "ordered_dict",
    "patma",
    "positional_only_arg",
    "property",
    "raise",
    "range",
    "richcmp",
    "scope",
    "set",
    "setcomps",
    "slice",
    "sort",
    "subclassinit",
    "super",
    "tuple",
    "unary",
    "unpack",
    "unpack_ex",
    "userdict",
    "userlist",
    "with",
    "yield_from",
]

# Tests that can tell the engine is there, and how.
_WRAPPED = "it pickles an iterator that was made during a capture, and holds the engine's callback"
EXCEPTIONS = {
    "builtin.BuiltinTest.test_filter_pickle": _WRAPPED,
    "builtin.BuiltinTest.test_map_pickle": _WRAPPED,
    "iter.TestCase.test_iter_callable": _WRAPPED,
    "itertools.TestExamples.test_accumulate_reducible_none": _WRAPPED,
    "enumerate.TestReversed.test_bug1229429": "it counts references, and the engine holds some",
}


def cases_in(suite):
    for item in suite:
        yield from cases_in(item) if isinstance(item, unittest.TestSuite) else [item]


def problems_of(case):
    result = unittest.TestResult()
    unittest.TestSuite([case]).run(result)
    return [text for _, text in result.errors + result.failures]


def under_engine(case):
    """The first run captures, and a later one comes from the cache if the capture succeeded."""
    name = case._testMethodName
    if type(case).__module__ == "doctest":
        return [], 0
    compiled = fxx.compile(getattr(type(case), name))
    for _ in range(3):
        fresh = type(case)(name)
        method = lambda fresh=fresh: compiled(fresh)  # noqa: E731
        vars(method).update(vars(compiled._fxx_function))
        setattr(fresh, name, method)
        if problems := problems_of(fresh):
            return problems, 0
        if all(reason is not None for _, _, reason in compiled._report()[0]):
            break
    return [], cached_calls(compiled)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", MODULES)
def test_module(name, record_property):
    pytest.importorskip("test.support", reason="this Python was installed without its tests")
    module = importlib.import_module(f"test.test_{name}")
    sys.modules["test.support"].use_resources = []
    failures, total, cached = {}, 0, 0
    for case in cases_in(unittest.defaultTestLoader.loadTestsFromModule(module)):
        short = case.id().removeprefix("test.test_")
        if short in EXCEPTIONS:
            continue
        problems, hits = under_engine(case)
        total, cached = total + 1, cached + (hits > 0)
        # Some tests fail here in any case, or when they are run twice.
        if problems and not problems_of(type(case)(case._testMethodName)):
            failures[short] = problems[0].strip().splitlines()[-1]
    record_property("counts", (total, cached))
    print(name, total, cached, *failures.items(), sep="\n@@ ")
    assert failures == {}
