"""Breaks: capture resumes right after them, wherever they are."""

import collections
import contextlib
import copy
import cProfile
import functools
import inspect
import itertools
import random
import re
import sys
import threading
import time
import traceback
import warnings

import pytest
import torch
from torch import nn

import fxx
from compile_helpers import (
    Backend,
    assert_same,
    cached_calls,
    check_segments,
    check_story,
    thrice,
)

BOTH_SIGNS = (torch.ones(3),), (-torch.ones(3),)


def work(x):
    return (x.sin() + x.cos()).tanh() * 0.5 + x


def branch(x):
    return work(x) if x.sum() > 0 else work(-x) - 3


def in_nested_calls(x):
    return work(x) + (lambda y: 2 * functools.partial(branch)(work(y)))(x) + work(x)


def in_keyword_and_star_calls(x):
    named = {"x": x}
    return torch.add(work(x), branch(x=x), alpha=2) + branch(*[x]) + branch(**named)


def in_while_loop(x):
    while x.abs().sum() < 50:
        x = work(x) * 2
    return x


def in_comprehensions(x):
    rows = [branch(x * k) for k in (1, -1, 2)]
    return rows, {k: branch(x + k) for k in range(2)}


def in_generator(x):
    def steps(y):
        for k in range(3):
            y = work(y)
            yield branch(y) + k
        return y

    total = 0
    for value in steps(x):
        total = total + work(value)
    return total


def in_delegating_generator(x):
    def inner(y):
        yield branch(y)
        return branch(work(y))

    def outer(y):
        last = yield from inner(y)
        yield work(last)

    source = outer(x)
    first, second = next(source), next(source)
    return work(first), work(second), next(source, None)


def beside_generator(x):
    def powers(y):
        while True:
            y = work(y) * 2
            yield y

    for y in powers(x):
        if y.abs().sum() > 8:
            break
    return work(y)


def in_with(x):
    @contextlib.contextmanager
    def scope(log):
        log.append("in")
        try:
            yield work(x)
        finally:
            log.append("out")

    log = []
    with torch.no_grad(), scope(log) as y:
        z = branch(y)
        log.append(torch.is_grad_enabled())
    return work(z), log, torch.is_grad_enabled()


def in_autocast(x):
    with torch.autocast("cpu", dtype=torch.bfloat16):
        y = branch(x)[None] @ x[:, None]
    return y, work(x)[None] @ x[:, None]


def in_inference_mode(x):
    with torch.inference_mode():
        y = branch(work(x))
    return work(y.clone()), y.is_inference(), work(x).is_inference()


def in_try(x):
    log = []
    try:
        y = branch(x)
        if y.sum() < 0:
            raise KeyError("negative")
    except KeyError as error:
        log.append(str(error))
        y = x * 0
    finally:
        log.append("finally")
    return work(y), log


def in_handler(x):
    y = work(work(x))
    try:
        {}["missing"]
    except KeyError:
        y = y + (1 if y.sum() > 0 else 2)
    return work(work(y))


def in_sort_key(x):
    rows = sorted([work(x), work(-x), work(x * 2)], key=lambda row: row.sum().tolist())
    return work(rows[0]) - work(rows[2])


def in_constructor_and_property(x):
    box = Box(work(x))
    return work(box.larger) + work(work(x)) + box.sign


class Box:
    def __init__(self, x):
        self.x, self.sign = x, 1 if x.sum() > 0 else -1

    @property
    def larger(self):
        return self.x if self.x.sum() > 0 else -self.x


def with_unbuildable_object(x):
    found = re.match(r"(\w+) (\w+)", "two words")
    return branch(work(x)) * len(found.group(2))


def with_tensor_as_size(x):
    return work(torch.ones((x > 0).sum() + 1)), work(x)


def with_randomness(x):
    return work(x * random.random()) + work(x * random.choice([1, 2, 3]) + random.randint(0, 9))


def with_disabled_function(x):
    return work(DISABLED(work(x)))


DISABLED = fxx.disable(lambda x: x * 2)


def with_class_statement(x):
    class Scale:
        by = 3

    return work(work(x) * 3), Scale.__name__


@pytest.mark.parametrize(
    "fn",
    [
        branch,
        in_nested_calls,
        in_keyword_and_star_calls,
        in_while_loop,
        in_comprehensions,
        in_delegating_generator,
        beside_generator,
        in_with,
        in_autocast,
        in_inference_mode,
        in_try,
        in_handler,
        in_sort_key,
        in_constructor_and_property,
        in_generator,
        with_unbuildable_object,
        with_tensor_as_size,
        with_randomness,
        with_disabled_function,
    ],
)
def test_capture_resumes(fn):
    check_segments(fn, *BOTH_SIGNS, outside=0.35)


def test_class_statement_ends_the_capture_of_its_own_frame_only():
    check_segments(
        lambda x: work(work(with_class_statement(work(x))[0])), *BOTH_SIGNS, outside=0.45
    )


@pytest.mark.parametrize(
    "make",
    [
        lambda: [1, 2, 3],
        lambda: (1, 2, 3),
        lambda: range(5, 0, -2),
        lambda: reversed([1, 2, 3]),
        lambda: {1: 2, 3: 4, 5: 6},
        lambda: {1: 2, 3: 4, 5: 6}.values(),
        lambda: reversed({1: 2, 3: 4}),
        lambda: collections.OrderedDict(a=1, b=2).values(),
        lambda: {1, 2, 3},
        lambda: b"ab",
        lambda: map(abs, [-1, -2]),
        lambda: filter(lambda k: k % 2, [1, 2, 3]),
        lambda: map(sum, zip([1, 2], [3, 4], strict=True)),
        lambda: map(sum, enumerate([4, 5], start=1)),
        lambda: itertools.chain([1], [2, 3]),
        lambda: itertools.islice(itertools.count(2), 3),
        lambda: (k * 2 for k in [1, 2, 3]),
    ],
)
def test_loop_goes_on_after_a_break_in_its_body(make):
    def fn(x):
        for k in make():
            x = branch(x) + k
        return x

    check_segments(fn, *BOTH_SIGNS, outside=0.2)


def test_loop_over_a_dict_sees_its_later_changes():
    def fn(x):
        table = {"a": 1, "b": 2, "c": 3}
        for key, value in table.items():
            x = branch(x) + value
            table["c"] = 10
            table.update({key: 0})
        return x, table

    check_segments(fn, *BOTH_SIGNS)


def test_data_dependent_loop_still_gives_graphs():
    def fn(x):
        for _ in range(8):
            x = x * 0.5
            if x.norm() < 1:
                break
        return x.sin() + x.cos()

    def story(wrap):
        run = wrap(fn)
        return [thrice(run, torch.full((2,), start)) for start in (3.0, 20.0)]

    backend = Backend()
    check_story(story, captured=False, backend=backend)
    assert backend.runs > 0


def test_long_loop_reuses_its_graphs_within_the_first_call():
    def fn(x):
        for step in range(500):
            x = x * 0.5 + step
            if x.sum() < 0:
                break
        return x

    backend = Backend()
    assert_same(fxx.compile(fn, backend=backend)(torch.ones(2)), fn(torch.ones(2)))
    assert backend.graphs <= 3
    assert backend.runs >= 497


def test_variables_that_a_segment_leaves_alone_need_no_guard():
    backend = Backend()
    compiled = fxx.compile(lambda x, label: branch(x * len(label)), backend=backend)
    for label in "abcde":
        assert_same(compiled(torch.ones(2), label), branch(torch.ones(2)))
    assert backend.graphs == 5 + 1


def test_effects_happen_once_and_in_order(capsys):
    def story(wrap):
        log = []

        def fn(x):
            print("before")
            log.append(1)
            x.add_(1)
            y = branch(x)
            print("after")
            log.append(len(log))
            return y

        x = torch.full((2,), -3.0)
        run, results = wrap(fn), []
        for _ in range(2):
            log.clear()
            results += [run(x) for _ in range(6)], log.copy()
        return results, x, capsys.readouterr().out

    check_story(story, captured=False)


def test_error_of_an_operator_after_a_break_reaches_the_handler():
    def fn(matrix, index):
        try:
            scale = 2 if matrix.sum() > 0 else 3
            return torch.linalg.cholesky(matrix * scale)[index]
        except IndexError:
            return work(matrix)
        except RuntimeError:
            return work(matrix) - 1

    def story(wrap):
        run = wrap(fn)
        cases = [(1, 0), (1, 5), (-1, 0), (1, 1)]
        return [thrice(run, sign * torch.eye(2), torch.tensor([i])) for sign, i in cases * 2]

    check_story(story, captured=False)


def test_error_of_the_instruction_that_broke_has_eagers_traceback():
    def inner(x, path):
        y = work(x)
        with open(path) as file:
            return y, file.read()

    def fn(x, path):
        return inner(work(x), path)

    def lines(run):
        with pytest.raises(FileNotFoundError) as caught:
            run(torch.ones(2), "/no/such/file")
        frames = traceback.extract_tb(caught.value.__traceback__)
        return [(frame.name, frame.lineno) for frame in frames]

    assert thrice(lines, fxx.compile(fn)) == thrice(lines, fn)


def test_error_of_a_backend_after_a_break_ends_the_programs_blocks():
    def backend(gm, example_inputs):
        if "cos" in gm.code:
            raise ValueError("no cosines")
        return gm

    def fn(x):
        with torch.no_grad():
            return x.cos() if x.sum() > 0 else x

    with pytest.raises(ValueError, match="no cosines"):
        fxx.compile(fn, backend=backend)(torch.ones(2))
    assert torch.is_grad_enabled()


def test_generator_that_is_left_early_ends_at_once():
    def source(x):
        with torch.no_grad():
            yield x
            yield x + 1

    def fn(x):
        for y in source(x):
            if y.sum() > 0:
                break
        return work(y), torch.is_grad_enabled()

    check_segments(fn, *BOTH_SIGNS)


def test_generator_from_outside_goes_on_where_it_was():
    def story(wrap):
        def source():
            x, step = torch.ones(2), 0
            while True:
                x, step = x + step, step + 1
                yield x

        batches = source()
        fn = wrap(lambda: next(batches) * 2)
        return [fn() for _ in range(6)], next(batches)

    check_story(story)


def test_program_that_looks_at_its_frames_finds_them():
    def inner(x):
        y = branch(x)
        caller = inspect.currentframe().f_back
        return y, caller.f_code.co_name, caller.f_locals["mark"], sorted(locals())

    def fn(x):
        mark = "here"
        warnings.warn(mark, stacklevel=1)
        return inner(x), sys._getframe().f_lineno, work(x)

    with warnings.catch_warnings(action="ignore"):
        check_story(lambda wrap: thrice(wrap(fn), torch.ones(2)), captured=False)


def test_deep_copy_with_a_break_inside_keeps_what_is_shared():
    class Stamped:
        def __deepcopy__(self, memo):
            return random.random()

    def fn(x):
        shared = [1]
        first, stamp, second = copy.deepcopy([shared, Stamped(), shared])
        return work(x) * stamp, first is second, first is shared

    check_segments(fn, *BOTH_SIGNS)


def test_super_after_a_break():
    class Gated(nn.Linear):
        def forward(self, x):
            x = x if x.sum() > 0 else -x
            return super().forward(work(x))

    check_segments(nn.Sequential(Gated(3, 3), Gated(3, 3)), *BOTH_SIGNS, outside=0.2)


def test_recursion_with_a_break_at_each_level():
    def fn(x):
        return x if x.abs().sum() > 100 else work(fn(x * 2))

    check_segments(fn, *BOTH_SIGNS)


def test_clock_does_not_recompile():
    backend = Backend()
    fn = fxx.compile(lambda x: work(x) * (time.time() * 0 + 1) + 1, backend=backend)
    for _ in range(6):
        assert_same(fn(torch.ones(2)), work(torch.ones(2)) + 1)
    assert (backend.graphs, cached_calls(fn)) == (2, 5)


def test_numbers_from_a_break_do_not_recompile():
    backend = Backend()
    fn = fxx.compile(lambda x: x * sum(x.tolist()), backend=backend)
    for x in torch.randn(8, 3):
        assert_same(fn(x), x * sum(x.tolist()))
    assert backend.graphs == 2


def test_gradients_flow_across_breaks():
    def story(wrap):
        fn, x = wrap(in_nested_calls), torch.ones(3, requires_grad=True)
        return [torch.autograd.grad(y.sum(), x) for y in thrice(fn, x)]

    check_story(story, captured=False)


def test_threads_share_segments():
    compiled = fxx.compile(in_generator, backend="exact")
    results = {}

    def run(sign):
        results[sign] = [compiled(torch.ones(3) * sign) for _ in range(30)]

    threads = [threading.Thread(target=run, args=(sign,)) for sign in (1, -1, 2, -2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for sign, values in results.items():
        assert_same(values, [in_generator(torch.ones(3) * sign)] * 30)
    assert len(results) == 4
    assert cached_calls(compiled) > 0


def test_profiler_sees_whole_calls():
    compiled = fxx.compile(in_nested_calls)
    thrice(compiled, torch.ones(3))
    with cProfile.Profile():
        assert_same(compiled(torch.ones(3)), in_nested_calls(torch.ones(3)))


def test_explain_lists_each_break_with_its_line_and_a_remedy():
    def fn(x):
        y = x * random.random()
        return y + 1 if y.sum() > 0 else y

    report = fxx.explain(fn)(torch.ones(2))
    first, second = report.breaks
    assert "Random.random()" in first
    assert "y = x * random.random()" in first
    assert "this branch brings the values of a tensor into Python" in second
    assert "return y + 1 if y.sum() > 0 else y" in second
    assert "torch.where" in second
    assert (report.graph_count, report.graph_break_count) == (2, 2)
    assert report.details().count("Break:") == str(report).count("Runs outside") == 2
