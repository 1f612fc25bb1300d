"""Blocks that choose kernels or a default device, and caches around arithmetic on sizes."""

import functools

import einops
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

import fxx
from compile_helpers import cached_calls, outcome, thrice_cached
from fxx.compiler import CompileError


def attention_flags():
    backends = torch.backends.cuda
    return backends.flash_sdp_enabled(), backends.math_sdp_enabled(), backends.cudnn_sdp_enabled()


def attend_both_ways(x):
    with sdpa_kernel(SDPBackend.MATH):
        first = F.scaled_dot_product_attention(x, x, x)
        with sdpa_kernel([SDPBackend.FLASH_ATTENTION]):
            second = F.scaled_dot_product_attention(x, x, x)
    return first, second, F.scaled_dot_product_attention(x, x, x)


@pytest.mark.parametrize("backend", ["exact", "eager", "aot_eager"])
def test_choice_of_attention_kernels(backend):
    """The two kernels give other strides."""
    compiled = fxx.compile(attend_both_ways, fullgraph=True, backend=backend)
    for outer in [SDPBackend.MATH, SDPBackend.FLASH_ATTENTION] * 3:
        x = torch.randn(2, 5, 3, 8).transpose(1, 2)
        with sdpa_kernel(outer):
            before = attention_flags()
            results = compiled(x)
            assert attention_flags() == before
            assert_close(results, attend_both_ways(x), check_stride=True)
    assert results[0].stride() != results[1].stride()
    assert cached_calls(compiled) == 4


def test_break_and_error_inside_a_choice_of_kernels():
    def attend(x, index):
        with sdpa_kernel(SDPBackend.MATH):
            y = x.index_select(0, index)
            return F.scaled_dot_product_attention(y, y, y if y.sum() > 0 else -y), attention_flags()

    compiled, before = fxx.compile(attend, backend="exact"), attention_flags()
    for index in [0] * 12 + [5, 1]:
        inputs = torch.rand(2, 1, 3, 8), torch.tensor([index])
        assert str(outcome(compiled, *inputs)) == str(outcome(attend, *inputs))
        assert attention_flags() == before
    assert cached_calls(compiled) > 0


def test_default_device():
    def fn(x):
        made = torch.ones(2), torch.arange(2), torch.zeros(1, device="cpu")
        return F.relu(x).split(2)[0] ** 2 + x.shape[0], [t.device for t in made], made[0] * 2

    compiled, x = fxx.compile(fn, fullgraph=True), torch.randn(4)
    for device in ["cpu", "meta"] * 3:
        with torch.device(device):
            actual, expected = compiled(x), fn(x)
        assert_close(actual[0], expected[0])
        assert (actual[1], actual[2].device) == (expected[1], expected[2].device)
    assert cached_calls(compiled) == 4
    assert compiled(x)[2].is_cpu


@torch.no_grad()
def test_layers_take_eagers_path_under_a_default_device():
    """Without a mode, this encoder would give zeros for the padding."""
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 2).eval(), torch.randn(2, 3, 8)
    padding = torch.tensor([[False, False, True]] * 2)
    compiled = fxx.compile(lambda x: model(x, src_key_padding_mask=padding))
    with torch.device("cpu"):
        compiled(x)
        assert_close(thrice_cached(compiled, x)[-1], model(x, src_key_padding_mask=padding))


def test_break_under_a_default_device():
    def fn(x):
        with torch.device("meta"):
            y = F.dropout(x, 0.0) if x.sum() > 0 else x
            made = torch.ones(1)
        return y + 1, made.device, torch.ones(1).device

    compiled, x = fxx.compile(fn), torch.ones(2)
    compiled(x)
    assert thrice_cached(compiled, x)[-1][1:] == fn(x)[1:]


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: einops.rearrange(x, "b n (h d) -> (b h) n d", h=2),
        lambda x: einops.repeat(x, "b n d -> b (r n) d", r=2),
        lambda x: einops.reduce(x, "(a b) n d -> a d", "mean", b=2),
    ],
)
@pytest.mark.parametrize("is_warm", [False, True])
def test_einops_keeps_sizes_dynamic(fn, is_warm):
    inputs = [torch.randn(2 * n, n + 1 + is_warm * 10, 8) for n in range(1, 7)]
    for x in inputs if is_warm else [torch.ones(2, 1, 8)]:
        fn(x)
    compiled = fxx.compile(fn, dynamic=True, fullgraph=True)
    for x in inputs:
        assert_close(compiled(x), fn(x))
    assert cached_calls(compiled) == 5
    odd = torch.ones(3, 2, 7)
    assert str(outcome(fxx.compile(fn, dynamic=True), odd)) == str(outcome(fn, odd))


class Table:
    factor = 2

    def __init__(self):
        self.asked = []

    @functools.cache  # noqa: B019
    def scaled(self, size):
        return size * self.factor

    @functools.cache  # noqa: B019
    def logged(self, size):
        self.asked.append(size)
        return size


def test_cached_function_with_an_effect_runs_once_for_each_size():
    table = Table()
    compiled = fxx.compile(lambda x: x * table.logged(len(x)), dynamic=True)
    for size in (2, 3, 2, 3, 4):
        assert_close(compiled(torch.ones(size)), torch.full((size,), float(size)))
    assert table.asked == [2, 3, 4]
    assert cached_calls(compiled) == 2


def test_stale_cache_is_never_passed_over():
    table = Table()
    compiled = fxx.compile(lambda x: x * table.scaled(len(x)), dynamic=True)
    assert [compiled(torch.ones(size))[0] for size in (2, 3)] == [4, 6]
    assert cached_calls(compiled) == 1
    table.factor = 10
    assert [compiled(torch.ones(size))[0] for size in (2, 4)] == [4, 40]
    with pytest.raises(CompileError, match=r"cache of Table\.scaled"):
        compiled(torch.ones(3))


def test_exported_module():
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
    module = fxx.export.export(model, (torch.ones(2, 3),)).module()
    compiled = fxx.compile(lambda x: module(x + 1) * 2, fullgraph=True)
    for x in torch.randn(3, 2, 3):
        assert_close(compiled(x), model(x + 1) * 2)
    assert_close(module.state_dict(), model.state_dict())
    assert cached_calls(compiled) == 2
