"""The fused kernels that NVRTC compiles, against eager's."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import fxx
import random_kernels
from cuda_helpers import randn, report


def test_every_operator():
    random_kernels.every_operator("cuda")


@pytest.mark.parametrize("seed", range(100))
@pytest.mark.parametrize("kind", [random_kernels.chain, random_kernels.rows])
def test_random_program(kind, seed):
    kind(random.Random(seed), "cuda")


def planned(fn, *args):
    compiled = fxx.compile(fn, fullgraph=True)
    for _ in range(3):
        result = compiled(*args)
    assert "CUDA kernels" in report(compiled)
    return result, report(compiled)


@pytest.mark.parametrize("length", [2, 33, 64, 129, 513, 4097, 8192, 8193])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_rows_of_any_length(length, dtype):
    def norms(x, weight):
        y = F.layer_norm(x * 2 + 1, (length,), weight)
        return y, x.softmax(-1), x.amax(-1)

    inputs = randn(3, 43, length, dtype=dtype), randn(length, dtype=dtype)
    results, plan = planned(norms, *inputs)
    assert ("row_mean" in plan) == (length <= 8192)
    for pair in zip(results, norms(*inputs), strict=True):
        random_kernels.assert_near(*pair, factor=10 if length > 2 else 1000)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_rotary_positions_are_one_kernel(dtype):
    def rotate(x, cos, sin):
        x = x.transpose(1, 2)
        return x * cos + torch.cat((-x[..., 32:], x[..., :32]), -1) * sin

    inputs = randn(3, 501, 7, 64, dtype=dtype), *randn(2, 501, 64, dtype=dtype)
    result, plan = planned(rotate, *inputs)
    assert "1 steps" in plan
    assert_close(result, rotate(*inputs), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("keys", [1, 13, 64])
def test_layers_share_one_additive_mask(dtype, keys):
    def attend(q, k, mask):
        for _ in range(2):
            q = F.scaled_dot_product_attention(q * 0.5, k, k, mask)
        return q

    mask = randn(2, 1, 7, keys) > 0
    mask[0, 0, 3] = False
    inputs = randn(2, 4, 7, 32, dtype=dtype), randn(2, 4, keys, 32, dtype=dtype), mask
    result, plan = planned(attend, *inputs)
    assert dtype.itemsize == 2 or plan.count("where") == 1
    random_kernels.assert_near(result, attend(*inputs))


def test_integers_are_copied_whole():
    def join(x):
        return torch.cat([x.t(), x.t()], 1)

    for dtype in (torch.int64, torch.int32, torch.int16, torch.int8):
        info = torch.iinfo(dtype)
        x = torch.randint(info.min, info.max, (700, 600), dtype=dtype, device="cuda")
        assert torch.equal(planned(join, x)[0], join(x))
