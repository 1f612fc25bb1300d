"""Symbolic tracing of everyday programs, checked against eager PyTorch."""

import contextlib
import copy
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxx
from helpers import assert_same, input_grad


def transpose_any(x):
    if isinstance(x, torch.Tensor):
        return x.t()
    if isinstance(x, np.ndarray):
        return x.T
    raise TypeError("unknown array type")


def test_accumulator_created_inside_starts_fresh():
    """A tensor made and updated in forward is new on each call."""

    def fn(x):
        total = torch.zeros(3)
        total.add_(x)
        return total * 2

    gm = fxx.symbolic_trace(fn)
    for x in torch.randn(3, 3):
        assert_same(gm(x), fn(x))


def test_numpy_function_as_replacement():
    """An autograd.Function that computes in NumPy can replace a pattern."""

    class NumpyExp(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            y = torch.from_numpy(np.exp(x.detach().numpy()))
            ctx.save_for_backward(y)
            return y

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.saved_tensors[0]

    def fn(x):
        return torch.exp(x * 0.5) + 1

    def pattern(x):
        return torch.exp(x)

    def replacement(x):
        return NumpyExp.apply(x)

    gm = fxx.symbolic_trace(fn)
    assert len(fxx.replace_pattern(gm, pattern, replacement)) == 1
    x = torch.randn(4)
    # NumPy rounds in its own way.
    torch.testing.assert_close(gm(x), fn(x))
    torch.testing.assert_close(input_grad(gm, x), input_grad(fn, x))


def test_eval_after_tracing_in_train_mode():
    """Functional dropout cannot be switched off, and the traced module says so."""

    class Net(nn.Module):
        def forward(self, x):
            return F.dropout(x.exp(), 0.4, self.training)

    gm = fxx.symbolic_trace(Net().train())
    x = torch.randn(32)
    with pytest.raises(AssertionError, match="traced in training mode"):
        gm.eval()(x)
    assert (gm.train()(x) == 0).any()


def test_positions_from_input_length():
    """torch.arange follows the length of each input."""

    def fn(x):
        return x + torch.arange(x.shape[-1], dtype=x.dtype, device=x.device)

    gm = fxx.symbolic_trace(fn)
    for length in (3, 7):
        x = torch.randn(2, length)
        assert_same(gm(x), fn(x))


def test_no_grad_block_stops_gradient():
    """No gradient flows through a no_grad block in forward."""

    def fn(x):
        with torch.no_grad():
            scale = x.abs().amax()
        return x / scale

    gm = fxx.symbolic_trace(fn)
    x = torch.tensor([1.0, 2.0, 4.0])
    assert_same(input_grad(gm, x), input_grad(fn, x))


def test_shape_check_is_traced_and_enforced():
    """A check that raises on a bad shape traces, and still rejects bad input."""

    def fn(x):
        if x.shape[-1] != 4:
            raise AssertionError("expected four features")
        return x.softmax(-1)

    gm = fxx.symbolic_trace(fn)
    x = torch.randn(2, 4)
    assert_same(gm(x), fn(x))
    with pytest.raises((AssertionError, RuntimeError, ValueError)):
        gm(torch.randn(2, 5))


def test_deepcopy_keeps_user_attributes():
    """deepcopy keeps attributes set on a traced module, as on any module."""
    model = nn.Sequential(nn.Linear(2, 2))
    gm = fxx.symbolic_trace(model)
    model.labels = gm.labels = ["cat", "dog"]
    clone = copy.deepcopy(gm)
    x = torch.randn(2)
    assert_same(clone(x), model(x))
    assert clone.labels == copy.deepcopy(model).labels


def test_hook_on_root_module():
    """A forward hook on the root module still acts."""
    model = nn.Sequential(nn.Linear(3, 3))
    model.register_forward_hook(lambda module, args, out: out.sigmoid())
    gm = fxx.symbolic_trace(model)
    x = torch.randn(2, 3)
    assert_same(gm(x), model(x))


def test_isinstance_tensor_branch():
    """isinstance(x, Tensor) takes the tensor branch for tensors."""

    def fn(x):
        first = x if isinstance(x, torch.Tensor) else x[0]
        return first * 2

    gm = fxx.symbolic_trace(fn)
    x = torch.randn(3, 2)
    assert_same(gm(x), fn(x))
    with pytest.raises(AssertionError, match=r"'x' was a torch\.Tensor"):
        gm([x])


def test_len_inside_another_module():
    """A library function that calls len() on a tensor traces without editing it."""
    library = types.ModuleType("library")
    exec("def row_mean(x):\n    return x.sum(0) / len(x)", vars(library))

    def fn(x):
        return x - library.row_mean(x)

    gm = fxx.symbolic_trace(fn)
    for rows in (2, 5):
        x = torch.randn(rows, 3)
        assert_same(gm(x), fn(x))


def test_wrapped_library_function_survives_retracing():
    """A module holding a wrapped library call can be traced a second time."""

    class Net(nn.Module):
        def forward(self, x):
            return transpose_any(x) @ x

    model = Net()
    graph = fxx.Tracer(autowrap_functions=(transpose_any,)).trace(model)
    again = fxx.symbolic_trace(fxx.GraphModule(model, graph))
    x = torch.randn(2, 3)
    assert_same(again(x), model(x))


def test_replace_pattern_on_chained_list_arguments():
    """Matches that feed each other through a list argument are all replaced."""

    def fn(x):
        inner = torch.stack([x, x * 2])
        return torch.stack([inner, inner + 1])

    def wanted(x):
        inner = torch.cat([x, x * 2])
        return torch.cat([inner, inner + 1])

    def pattern(parts):
        return torch.stack(parts)

    def replacement(parts):
        return torch.cat(parts)

    gm = fxx.symbolic_trace(fn)
    fxx.replace_pattern(gm, pattern, replacement)
    x = torch.randn(3)
    assert_same(gm(x), wanted(x))


def test_decorated_forward_with_default():
    """A forward under a context-manager decorator traces with its arguments."""

    @contextlib.contextmanager
    def section():
        yield

    class Net(nn.Module):
        @section()
        def forward(self, x, gain=1.5):
            return x.cos() * gain

    gm = fxx.symbolic_trace(Net())
    x = torch.randn(3)
    assert_same(gm(x), Net()(x))
    assert_same(gm(x, gain=4.0), Net()(x, gain=4.0))
