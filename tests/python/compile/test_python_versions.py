"""What some versions of Python do in a way of their own."""

import functools
import io
import itertools
import sys
import typing

import pytest
import torch

import fxx
from compile_helpers import check_dynamic, check_one_graph, check_segments, check_story, thrice

BOTH_SIGNS = (torch.ones(3),), (-torch.ones(3),)


def since(minor):
    return pytest.mark.skipif(sys.version_info < (3, minor), reason=f"new in Python 3.{minor}")


def defined(source):
    """The `f` of source that older Pythons cannot parse or run."""
    names = {"torch": torch, "__name__": __name__}
    exec(source, names)
    return names["f"]


def test_a_tuple_of_varying_numbers_has_its_hash():
    table = {(n, 1): 10 * n for n in range(5)}
    compiled = fxx.compile(lambda x, key: x + table.get(key, -1))
    for key in [*table, *table]:
        assert compiled(torch.zeros(1), key) == table[key]


def test_a_branch_among_the_arguments_of_a_call():
    def fn(x):
        return abs(x.sin() if x.sum() > 0 else x.cos()) + torch.mul(x.sum() > 0 and x.tan(), x)

    check_segments(fn, *BOTH_SIGNS)


def test_a_generator_breaks_with_a_full_stack():
    def parts(stream, x):
        yield stream.tell()
        try:
            yield x + stream.tell()
            raise KeyError
        except KeyError:
            yield stream.write("a")

    def story(wrap):
        stream = io.StringIO()
        return thrice(wrap(lambda x: [x * part for part in parts(stream, x)]), torch.ones(2))

    check_story(story, captured=False)


def test_capture_resumes_after_a_manager_swallows_an_error():
    class Swallow:
        def __enter__(self):
            pass

        def __exit__(self, *error):
            return True

    def fn(x):
        with Swallow():
            x = x.sin()
            int("no" if x.sum() > 0 else "1")
            io.StringIO().seek(-1)
        return x.cos().tanh() + 1

    check_story(
        lambda wrap: [thrice(f, *a) for f in [wrap(fn)] for a in BOTH_SIGNS], captured=False
    )


def test_a_manager_in_c_is_left_on_each_caught_error():
    def fn(x, stream):
        try:
            with stream:
                raise KeyError
        except KeyError:
            return x + 1

    def story(wrap):
        compiled, streams = wrap(fn), [io.StringIO() for _ in range(5)]
        return [(compiled(torch.ones(1), stream), stream.closed) for stream in streams]

    check_story(story, captured=False)


def test_a_break_in_a_loop_over_itertools():
    def fn(x):
        for gain in itertools.chain((1, 2), itertools.islice(range(9), 2)):
            x = (x * gain).sin().cos() if x.sum() > 0 else (x - gain).cos().sin()
        return x

    check_segments(fn, *BOTH_SIGNS)


def test_builtins_over_generator_expressions():
    def fn(x):
        sizes = tuple(n + 1 for n in x.shape)
        assert all(n > 0 for n in x.shape)
        return x.new_ones(sizes) * any(n > 100 for n in sizes)

    check_dynamic(fn, *((torch.ones(n, 2),) for n in (2, 3, 4, 5)))


def test_a_union_that_is_returned():
    def fn(x):
        return x + 1, int | None, isinstance(x, torch.Tensor | None)

    check_one_graph(fn)


def test_an_inner_function_keeps_its_annotations():
    def fn(x, kind):
        def inner(y: kind) -> float:
            return y

        return x + 1, inner

    def story(wrap):
        compiled = wrap(fn)
        made = [compiled(torch.ones(1), kind)[1] for kind in (int, int, int, str, str)]
        return [typing.get_type_hints(inner) for inner in made]

    check_story(story)


@since(12)
def test_an_inner_function_keeps_its_type_parameters():
    fn = defined("def f(x):\n def inner[T](y): return y\n return x + 1, inner")
    for _, inner in thrice(fxx.compile(fn), torch.ones(1)):
        assert [each.__name__ for each in inner.__type_params__] == ["T"]


@since(14)
def test_a_partial_with_placeholders():
    less_one = functools.partial(torch.sub, functools.Placeholder, 1)
    check_one_graph(lambda x: less_one(x, alpha=2))
    check_one_graph(lambda x: functools.partial(torch.sub, functools.Placeholder, x)(2 * x))
    with pytest.raises(TypeError, match="missing positional arguments"):
        fxx.compile(lambda: less_one())()


@since(14)
def test_template_strings():
    fn = defined("def f(x, log): return t'a{x + 1!r:>{len(log)}}b', repr(t'{log}')")

    def story(wrap):
        compiled, log, seen = wrap(fn), [1], []
        for n in range(6):
            log[0] = n // 3
            template, text = compiled(torch.full((2,), n), log)
            (field,) = template.interpolations
            seen.append((template.strings, field.value, field.conversion, field.format_spec, text))
        return seen

    check_story(story)


@since(14)
def test_annotations_may_name_what_only_type_checkers_import():
    model = defined("class f(torch.nn.Module):\n def forward(self, x: Absent): return x + 1")()
    x = torch.ones(2)
    for made in (
        fxx.compile(model),
        fxx.symbolic_trace(model),
        fxx.export.export(model, (x,)).module(),
    ):
        assert torch.equal(made(x), x + 1)
