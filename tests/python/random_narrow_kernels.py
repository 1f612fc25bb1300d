"""Seeded random layers of 16 bits and with quantized weights, compared with float64.

`random_narrow_kernels.py FIRST COUNT` runs a range of seeds on the instruction set that ATen chose.
"""

import copy
import math
import random
import sys
import warnings

import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torchao import quantization

import fxx
from compile_helpers import ran_kernels
from helpers import Call
from random_kernels import numbers

NARROW = [torch.bfloat16, torch.bfloat16, torch.float16]
ROWS = [[], [1], [1, 1], [2], [3], [4], [5], [2, 4], [19], [3, 23]]


def compare(model, exact, make_inputs, dtype, step):
    """`exact` is the model in float64. The error may be a few roundings of the largest result."""
    model = model if isinstance(model, nn.Module) else Call(model)
    lowered, compiled = fxx.lower(model.eval(), make_inputs()), fxx.compile(model)
    for _ in range(2):
        inputs = make_inputs()
        with torch.no_grad():
            results = [lowered(*inputs), [compiled(*inputs) for _ in range(4)][-1]]
            expected = exact(*(x.double() if x.is_floating_point() else x for x in inputs))
        rounding = max(2 * torch.finfo(dtype).eps, 1e-5)
        # The terms of a sum are near 1, even where it is not.
        largest = max(float(expected.nan_to_num(0, 0, 0).abs().max()), 1)
        for actual in results:
            assert actual.dtype == dtype
            assert_close(actual.double(), expected, rtol=0, atol=rounding * largest, equal_nan=True)
    assert ran_kernels(compiled)
    assert step in lowered.plan(), lowered.plan()
    assert ": call" not in lowered.plan(), lowered.plan()


def inputs_with_nan(rng, shape, dtype):
    def make():
        x = numbers(rng, shape, dtype, 0)
        x[tuple(rng.randrange(n) for n in shape)] = rng.choice([1, 1, 1, math.nan])
        return (x,)

    return make


class Transposed(nn.Module):
    """A linear layer whose weight has dense rows, as GPT-2's."""

    def __init__(self, depth, columns):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(depth, columns) / depth**0.5)

    def forward(self, x):
        return x @ self.weight


def linear(rng):
    depth, columns = rng.choice([1, 2, 8, 37, 64, 200, 701]), rng.choice([1, 7, 16, 25, 64, 130])
    layer = rng.choice([nn.Linear, nn.Linear, Transposed])(depth, columns)
    dtype = rng.choice(NARROW)
    model = nn.Sequential(layer, rng.choice([nn.SiLU, nn.ReLU, nn.Identity])()).to(dtype)
    make = inputs_with_nan(rng, [*rng.choice(ROWS[1:]), depth], dtype)
    compare(model, copy.deepcopy(model).double(), make, dtype, ": product")


def convolution(rng):
    rank, dtype = rng.choice([1, 2, 2]), rng.choice(NARROW)
    inputs, outputs, groups = rng.choice([(3, 16, 1), (8, 20, 1), (37, 70, 1), (24, 24, 24)])
    window = (rng.randint(1, 3), rng.randint(1, 2), rng.randint(0, 2), rng.randint(1, 2))
    layer = (nn.Conv1d, nn.Conv2d)[rank - 1](inputs, outputs, *window, groups)
    norm = (nn.BatchNorm1d, nn.BatchNorm2d)[rank - 1](outputs)
    for statistic in (norm.running_mean, norm.running_var):
        statistic.uniform_(0.5, 2)
    model = nn.Sequential(layer, rng.choice([norm, nn.Identity()]), nn.ReLU())
    if rank == 2 and rng.random() < 0.3:
        model.append(nn.AvgPool2d(2))
    model = model.to(dtype).eval()
    shape = [rng.randint(1, 2), inputs, *(rng.randint(8, 13) for _ in range(rank))]
    step = ": product" if groups == 1 else ": window"
    compare(model, copy.deepcopy(model).double(), inputs_with_nan(rng, shape, dtype), dtype, step)


def attention(rng):
    batch, groups, share = rng.randint(1, 2), rng.randint(1, 3), rng.choice([1, 2, 3, 5])
    length, keys = rng.choice([1, 1, 2, 4, 5, 50, 99]), rng.choice([1, 2, 15, 33, 64, 150, 300])
    width, out = rng.choices([2, 8, 16, 19, 64, 80], k=2)
    kind, repeats = rng.choice(["none", "causal", "bool", "float"]), rng.random() < 0.5
    dtype, reach = rng.choice([*NARROW, torch.float32]), rng.choice([9, 999])

    def run(q, k, v, mask):
        distance = (torch.arange(keys) - keys // 2).abs()
        shown = (mask > 0) & (distance < reach) | (distance == 0)
        mask = {"bool": shown, "float": mask.masked_fill(~shown, -math.inf)}.get(kind)
        if repeats:
            k, v = (t[:, :, None].expand(-1, -1, share, -1, -1).flatten(1, 2) for t in (k, v))
        return F.scaled_dot_product_attention(
            q, k, v, mask, is_causal=kind == "causal", enable_gqa=not repeats
        )

    shapes = [[batch, groups * share, length, width], [batch, groups, keys, width]]
    shapes += [[batch, groups, keys, out], [rng.choice([1, batch]), 1, length, keys]]
    make = lambda: tuple(numbers(rng, shape, dtype, 0) for shape in shapes)  # noqa: E731
    compare(run, run, make, dtype, ": attention")


def quantized(rng, config, depth, step):
    columns, dtype = rng.choice([1, 7, 16, 64, 130]), rng.choice([*NARROW, torch.float32])
    model = nn.Sequential(nn.Linear(depth, columns, bias=rng.random() < 0.5)).to(dtype)
    exact = copy.deepcopy(model).double()
    quantization.quantize_(model, config)
    exact[0].weight.data = model[0].weight.dequantize().double()
    compare(model, exact, inputs_with_nan(rng, [*rng.choice(ROWS[1:]), depth], dtype), dtype, step)


def int8(rng):
    depth = rng.choice([8, 37, 64, 200, 701])
    quantized(rng, quantization.Int8WeightOnlyConfig(), depth, "int8 weights")


def int4(rng):
    group = rng.choice([8, 16, 32, 64, 128])
    config = quantization.IntxWeightOnlyConfig(
        rng.choice([torch.int4, torch.int4, torch.int3, torch.int8]),
        quantization.PerGroup(group),
        rng.choice([quantization.MappingType.SYMMETRIC, quantization.MappingType.ASYMMETRIC]),
    )
    quantized(rng, config, group * rng.choice([1, 2, 5]), "int8 weights in groups of")


KINDS = [linear, convolution, attention, int8, int4]

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    first, count = map(int, sys.argv[1:])
    for seed in range(first, first + count):
        torch.manual_seed(seed)
        try:
            KINDS[seed % len(KINDS)](random.Random(seed))
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
    print(fxx.lower(nn.ReLU(), (torch.ones(3),)).plan().split()[3])
