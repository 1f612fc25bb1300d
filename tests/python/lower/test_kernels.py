"""The native kernels against eager, on each instruction set of this machine."""

import os
import subprocess
import sys

import pytest
import torch

import fxx
import random_kernels
from helpers import Call

NAMES = {"default": "portable", "avx2": "AVX2", "avx512": "AVX-512"}
AVAILABLE = {"AVX2": 2, "AVX512": 3}.get(torch.backends.cpu.get_cpu_capability(), 1)


@pytest.mark.parametrize("capability", list(NAMES)[:AVAILABLE])
def test_random_programs_equal_eager(capability):
    done = subprocess.run(
        [sys.executable, random_kernels.__file__, "0", "500"],
        env={**os.environ, "ATEN_CPU_CAPABILITY": capability, "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    name, fused = done.stdout.split()
    assert name == NAMES[capability]
    assert int(fused) > 250


def test_threads_change_no_bit():
    conv, linear = torch.nn.Conv2d(32, 40, 3), torch.nn.Linear(46, 300)
    model = Call(lambda x: linear(torch.max_pool2d(conv(x), 3, 1)).softmax(-1).sin() + 1)
    x = torch.randn(3, 32, 50, 50)
    lowered = fxx.lower(model, (x,))
    alone = lowered(x)
    torch.set_num_threads(3)
    try:
        assert torch.equal(lowered(x), alone)
    finally:
        torch.set_num_threads(1)
    torch.testing.assert_close(alone, model(x))


def test_a_long_sum_is_as_accurate_as_eagers():
    x = torch.rand(2, 60_000) + 100
    lowered = fxx.lower(Call(lambda x: x.sum(-1)), (x,))
    assert "row_sum" in lowered.plan()
    torch.testing.assert_close(lowered(x).double(), x.double().sum(-1), rtol=5e-7, atol=0)


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.int16, torch.uint8, torch.half])
def test_copies_keep_every_bit(dtype):
    x = torch.randint(256, (6, 5, 64), dtype=torch.uint8).view(dtype).nan_to_num()
    model = Call(lambda x: torch.cat([x, x.flatten(1)[:, None].reshape_as(x)], 1).mT.contiguous())
    lowered = fxx.lower(model, (torch.zeros_like(x),))
    assert ": call" not in lowered.plan()
    assert torch.equal(lowered(x), model(x))


@pytest.mark.skipif(
    not torch.cpu.get_capabilities().get("avx512_bf16"), reason="no products in bfloat16"
)
@pytest.mark.parametrize("shape", [(32, 32, 32), (70, 530, 83), (400, 64, 200)], ids=str)
@torch.no_grad()
def test_medium_precision_rounds_the_factors_to_bfloat16(shape):
    rows, depth, columns = shape
    layer, x = torch.nn.Linear(depth, columns), torch.randn(rows, depth)
    model = torch.nn.Sequential(layer, torch.nn.ReLU())
    rounded = (x.bfloat16().float() @ layer.weight.bfloat16().float().T + layer.bias).relu()
    for module in (fxx.lower(model, (x,)), fxx.compile(model)):
        for precision, expected in (("medium", rounded), ("highest", model(x))):
            torch.set_float32_matmul_precision(precision)
            try:
                torch.testing.assert_close([module(x) for _ in range(4)][-1], expected)
            finally:
                torch.set_float32_matmul_precision("highest")
