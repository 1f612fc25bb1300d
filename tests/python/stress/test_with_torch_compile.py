"""fxx inside `torch.compile`, and around it."""

from contextlib import nullcontext

import pytest
import torch
from torch.testing import assert_close

import fxx
from helpers import Call
from stress_helpers import CAPTURES, Net, check_capture, nothing_changes

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def _forget_dynamos_graphs():
    yield
    torch.compiler.reset()


@pytest.mark.parametrize("name", CAPTURES)
def test_result_of_fxx_is_called_inside_torch_compile(name):
    model = Net()
    module = CAPTURES[name](model, torch.randn(3, 4))
    outer = torch.compile(lambda x: module(x.sin()) + 1, backend="eager")
    with nothing_changes(model):
        for x in torch.randn(3, 3, 4):
            assert_close(outer(x), model(x.sin()) + 1)


@pytest.mark.parametrize("name", CAPTURES)
def test_fxx_captures_inside_torch_compile(name):
    model = Net()

    @torch.compile(backend="eager")
    def outer(x):
        return CAPTURES[name](model, x.cos())(x.sin()) + 1

    with nothing_changes(model):
        for x in torch.randn(2, 3, 4):
            assert_close(outer(x), model(x.sin()) + 1)


REFUSALS = {
    "trace": (RuntimeError, "dynamo-optimized"),  # As for torch.fx.
    "pickle": (RuntimeError, "dynamo-optimized"),
    "compile": (fxx.compiler.CompileError, "compiled by PyTorch"),
}


@pytest.mark.parametrize("warm", [False, True])
@pytest.mark.parametrize("name", CAPTURES)
def test_fxx_captures_a_model_that_torch_has_compiled(name, warm):
    model = Net()
    inner = torch.compile(model, backend="eager")
    outer = Call(None)
    outer.fn = inner
    outer.forward = lambda x: inner(x.sin()) + 1
    if warm:
        outer(torch.randn(3, 4))
    error, text = REFUSALS.get(name, (None, None))
    with nothing_changes(model), pytest.raises(error, match=text) if error else nullcontext():
        check_capture(name, outer)
    x = torch.randn(3, 4)
    assert_close(inner(x), model(x))
