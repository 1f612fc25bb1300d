"""Seeded random calls of attention and convolutions, whose gradients are compared with eager's.

`random_backward_kernels.py FIRST COUNT` runs those seeds on the instruction set that ATen chose.
"""

import math
import random
import sys

import torch
import torch.nn.functional as F
from torch.testing import assert_close

import fxx
from compile_helpers import plans_of


def attention(rng):
    batch, groups, share = rng.randint(1, 2), rng.randint(1, 3), rng.choice([1, 1, 2, 3])
    length, keys = (rng.choice([1, 2, 5, 16, 19, 40, 97, 131, 200]) for _ in range(2))
    depth, scale = rng.choice([1, 2, 8, 19, 64, 80]), rng.choice([None, 0.2])
    kind, reach = rng.choice(["none", "causal", "bool", "float"]), rng.choice([3, 30, 999])
    dtype = rng.choice([torch.float32, torch.float32, torch.bfloat16, torch.float16])
    never = rng.choice([-math.inf, torch.finfo(dtype).min if dtype != torch.float16 else -math.inf])
    casts, joined = dtype == torch.bfloat16 and rng.random() < 0.5, rng.random() < 0.5
    mask_shape = [rng.choice([1, batch]), rng.choice([1, groups * share]), length, keys]

    def run(mask, *inputs):
        q, k, v = (t.transpose(1, 2) if joined else t for t in inputs)
        options = {"is_causal": kind == "causal", "scale": scale, "enable_gqa": share > 1}
        return F.scaled_dot_product_attention(q, k, v, mask, **options) * 2

    def make(heads, rows):
        shape = [batch, rows, heads, depth] if joined else [batch, heads, rows, depth]
        return torch.randn(shape).to(dtype)

    def differentiate(function, dtype, mask, seed, inputs):
        leaves = [t.to(dtype).detach().requires_grad_() for t in inputs]
        mask = mask.to(dtype) if kind == "float" else mask
        with torch.autocast("cpu", enabled=casts and function is not run):
            result = function(mask, *leaves)
        return [result, *torch.autograd.grad(result, leaves, seed.to(result.dtype))]

    compiled = fxx.compile(run)
    for call in range(6):
        numbers = torch.randn(mask_shape).to(dtype)
        shown = (numbers > -1).tril(reach).triu(-reach)
        mask = {"bool": shown, "float": numbers.masked_fill(~shown, never)}.get(kind)
        inputs = make(groups * share, length), make(groups, keys), make(groups, keys)
        seed = torch.randn(batch, groups * share, length, depth).to(dtype)
        actual = differentiate(compiled, torch.float32 if casts else dtype, mask, seed, inputs)
        if call < 4:
            continue
        expected = differentiate(run, torch.float32, mask, seed, inputs)
        largest = max(float(t.detach().abs().max()) for t in (*expected, seed))
        rounding = max(4 * torch.finfo(dtype).eps, 1e-5)
        assert_close([t.float() for t in actual], expected, rtol=0, atol=rounding * largest)
    plans = plans_of(compiled)
    assert ": attention" in plans, plans
    assert ": gradients of attention" in plans, plans


def convolution(rng):
    channels, filters = (rng.choice([16, 17, 24, 40, 64, 70, 131]) for _ in range(2))
    sides, padding = (
        [rng.randint(low, low + more) for _ in range(2)] for low, more in ((4, 9), (0, 3))
    )
    images = math.ceil(rng.choice([256, 400, 900]) / math.prod(sides))
    layout = rng.choice([torch.contiguous_format, torch.channels_last])
    torch.set_num_threads(rng.choice([1, 2, 7]))

    def run(x, weight):
        return F.conv2d(x, weight, padding=padding) * 2

    compiled = fxx.compile(run)
    for call in range(7):
        sizes = [side + 2 - 2 * width for side, width in zip(sides, padding, strict=True)]
        x = torch.randn(images, channels, *(max(size, 1) for size in sizes)) + 1
        weight = torch.randn(filters, channels, 3, 3).to(memory_format=layout).requires_grad_()
        if call == 6:  # It must reach only the taps that meet it.
            x[0, 1, 0, 0], x[-1, 2, -1, -1] = math.inf, math.nan
        result = compiled(x, weight)
        seed = torch.randn_like(result)
        (actual,) = torch.autograd.grad(result, weight, seed)
        if call >= 4:
            (expected,) = torch.autograd.grad(
                run(x.double(), weight.double()), weight, seed.double()
            )
            largest = float(expected.nan_to_num(0, 0, 0).abs().max())
            assert_close(actual, expected, rtol=0, atol=2e-6 * largest, equal_nan=True)
    torch.set_num_threads(1)
    assert "x 3 x 3, Winograd" in plans_of(compiled), plans_of(compiled)


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    for seed in range(first, first + count):
        torch.manual_seed(seed)
        try:
            (convolution if seed % 4 == 3 else attention)(random.Random(seed))
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
    print(fxx.lower(torch.nn.ReLU(), (torch.ones(3),)).plan().split()[3])
