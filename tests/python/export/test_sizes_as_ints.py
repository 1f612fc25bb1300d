"""To the model, a dynamic size is an int."""

import logging
import numbers

import pytest
import torch

from export_helpers import export_dynamic
from fxx.export import Dim, ExportError
from helpers import assert_same

TABLE = {"14": 2.0, "14x": 3.0, "torch.Size([14])": 4.0, "014": 5.0}


def checked(x):
    torch._check(x.shape[0] > 0, lambda: f"{x.shape[0]} rows")
    torch._assert(x.dim() == 1, f"got {x.shape}")
    return x * 2


def logged(x):
    message = f"{x.shape[0]} rows of " + str(x.shape)
    logging.getLogger(__name__).debug(message)
    logging.getLogger(__name__).debug("%s rows", x.shape[0])
    return x * 2


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * round(x.shape[0], -1),
        lambda x: x * round(x.shape[0] - 20, -1),
        lambda x: x * round(x.shape[0], 1) + round(x.shape[0]),
        lambda x: x / x.shape[0] if isinstance(x.shape[0], int) else x,
        lambda x: x / x.shape[0] if isinstance(x.shape[0], numbers.Integral) else x,
        lambda x: x / x.shape[0] if type(x.shape[0]) is int else x,
        lambda x: x / x.shape[0] if type(x.shape[0]).__name__ == "int" else x,
        lambda x: x * 2 if isinstance(x.shape[0] / 2, float) else x,
        lambda x: x * 2 if isinstance(x.shape[0], float | str) else x,
        lambda x: x * divmod(x.shape[0], 4)[0] + divmod(x.shape[0], 4)[1],
        checked,
        logged,
    ],
)
def test_the_size_stays_dynamic(function):
    module = export_dynamic(function, torch.randn(14), shapes=(({0: Dim.DYNAMIC},),)).module()
    for length in (5, 13, 15, 25, 38):
        x = torch.randn(length)
        assert_same(module(x), function(x))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * TABLE.get(str(x.shape[0]), 1),
        lambda x: x * TABLE.get(f"{x.shape[0]}x", 1),
        lambda x: x * TABLE.get(f"{x.shape[0]:03d}", 1),
        lambda x: x * TABLE.get("{}x".format(x.shape[0]), 1),  # noqa: UP032
        lambda x: x * TABLE.get("%sx" % x.shape[0], 1),  # noqa: UP031
        lambda x: x * TABLE.get(str(x.shape), 1),
        lambda x: x * len(repr(x.shape[0])),
        lambda x: x * 2 if str(x.shape[0]) in TABLE else x,
        lambda x: x * 2 if str(x.shape[0]).endswith("4") else x,
        lambda x: (x * 2, f"{x.shape[0]} rows"),
    ],
)
def test_text_that_decides_something_fixes_the_size(function):
    x = torch.randn(14)
    module = export_dynamic(function, torch.randn(14), shapes=(({0: Dim.AUTO},),)).module()
    assert str(module(x)) == str(function(x))
    with pytest.raises(RuntimeError, match="s0 == 14"):
        module(torch.randn(6))
    with pytest.raises(ExportError, match=r"test_sizes_as_ints.py:\d+"):
        export_dynamic(function, x, shapes=(({0: Dim("n")},),))


def test_a_message_is_printed_once_and_shows_the_example(capsys):
    def function(x):
        print(f"{x.shape[0]} rows")
        return x * 2

    module = export_dynamic(function, torch.randn(14), shapes=(({0: Dim("n")},),)).module()
    assert capsys.readouterr().out == "14 rows\n"
    assert_same(module(torch.ones(3)), torch.full((3,), 2.0))
