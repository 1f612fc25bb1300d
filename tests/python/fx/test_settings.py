"""What a program asks about PyTorch's state is checked on each call, and what it sets is set."""

import contextlib
import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import fxx
from fx_helpers import check, refusal, rejects, repickled
from helpers import Stateful, assert_same

X = torch.randn(1, 1, 64, 64)
RUNNERS = pytest.mark.parametrize(
    "runner",
    [
        lambda gm: gm,
        copy.deepcopy,
        repickled,
        fxx.symbolic_trace,
        lambda gm: fxx.Transformer(gm).transform(),
        lambda gm: fxx.Interpreter(gm).run,
    ],
)


@contextlib.contextmanager
def setting(write, inside, outside):
    write(inside)
    try:
        yield
    finally:
        write(outside)


@RUNNERS
@pytest.mark.parametrize(
    ("read", "write", "other"),
    [
        (torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms, True),
        (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "high"),
        (torch.get_default_dtype, torch.set_default_dtype, torch.float64),
        (torch.get_num_threads, torch.set_num_threads, torch.get_num_threads() + 1),
        (torch.backends.cuda.math_sdp_enabled, torch.backends.cuda.enable_math_sdp, False),
        (lambda: torch.backends.mkldnn.enabled, torch._C._set_mkldnn_enabled, False),
    ],
)
def test_a_setting_that_was_read_is_checked(runner, read, write, other):
    module = runner(fxx.symbolic_trace(lambda x: x * (3 if read() == other else 2)))
    assert_same(module(X), X * 2)
    with setting(write, other, read()):
        line = "forward" if runner is fxx.symbolic_trace else "test_settings.py"
        rejects(module, X, match=f"when this module was traced.*\n.*{line}")


BLOCKS = pytest.mark.parametrize(
    "block",
    [
        lambda: sdpa_kernel(SDPBackend.MATH),
        lambda: setting(torch.set_flush_denormal, True, False),
        lambda: setting(torch.set_float32_matmul_precision, "medium", "highest"),
        lambda: setting(torch.set_default_dtype, torch.float64, torch.get_default_dtype()),
        lambda: torch.backends.cudnn.flags(enabled=False),
    ],
)


@fxx.wrap
def settings_at(x):
    backends = torch.backends.cudnn.enabled, torch.backends.cuda.flash_sdp_enabled()
    flushes = (torch.tensor(1e-30, dtype=torch.float32) * 1e-10).item() == 0
    return *backends, flushes, torch.get_float32_matmul_precision(), torch.get_default_dtype()


@RUNNERS
@BLOCKS
def test_a_block_that_changes_a_setting_is_repeated(runner, block):
    def fn(x):
        with block():
            inside = settings_at(x), x @ x, F.scaled_dot_product_attention(x, x, x)
        return *inside, settings_at(x)

    gm = fxx.symbolic_trace(fn)
    gm.graph.eliminate_dead_code()
    actual, expected = runner(gm)(-X), fn(-X)
    assert actual[0] == expected[0] != expected[3] == actual[3]
    assert_same(actual[1:3], expected[1:3])


@RUNNERS
@BLOCKS
def test_a_failure_inside_such_a_block_restores_the_setting(runner, block):
    def fn(x):
        with block():
            return x @ x

    module, before = runner(fxx.symbolic_trace(fn)), settings_at(X)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        module(torch.ones(2, 3))
    assert settings_at(X) == before


def test_running_the_examples_changes_no_setting():
    def fn(x):
        with sdpa_kernel(SDPBackend.MATH):
            y = x * 2
        return y if y.dim() == 4 else -y

    before = settings_at(X)
    check(fn, -X, example_inputs=(X,))
    assert settings_at(X) == before


def test_hooks_for_saved_tensors_are_refused_unless_they_only_move_them():
    def square(hooks):
        def fn(x):
            with hooks:
                return x * x

        return fn

    rounding = torch.autograd.graph.saved_tensors_hooks(torch.round, torch.clone)
    refusal(square(rounding), "hooks for saved tensors.*\n.*with hooks:")
    check(square(torch.autograd.graph.save_on_cpu()), X)


def test_whether_the_parameters_are_frozen_is_checked():
    def fn(self, x):
        with torch.set_grad_enabled(any(p.requires_grad for p in self.parameters())):
            return x.sum() * self.w

    gm = check(Stateful(fn).requires_grad_(False), X)
    rejects(gm.requires_grad_(), X, match="was False")
    gm = check(Stateful(fn), X)
    with torch.no_grad():
        assert gm(X).requires_grad


def test_whether_an_input_is_the_models_own_tensor_is_checked():
    model = Stateful(lambda self, x: x * (2 if x is self.table else 3), table=torch.ones(3))
    gm = fxx.symbolic_trace(model)
    assert_same(gm(X), model(X))
    rejects(gm, gm.table, match="was False")


def test_asking_about_gradients_leaves_a_model_fit_for_inference():
    class Saving(nn.Linear):
        def forward(self, x):
            hidden = super().forward(x)
            if torch.is_grad_enabled() and hidden.requires_grad:
                return torch.utils.checkpoint.checkpoint(torch.tanh, hidden, use_reentrant=False)
            return torch.tanh(hidden)

    model = Saving(64, 2)
    gm = fxx.symbolic_trace(model, example_inputs=(X,))
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        with mode():
            assert_same(gm(-X), model(-X))
