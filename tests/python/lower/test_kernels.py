"""The native kernels against eager, on each instruction set of this machine."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fxx
from helpers import Call

NAMES = {"default": "portable", "avx2": "AVX2", "avx512": "AVX-512"}
AVAILABLE = {"AVX2": 2, "AVX512": 3}.get(torch.backends.cpu.get_cpu_capability(), 1)


capabilities = pytest.mark.parametrize("capability", list(NAMES)[:AVAILABLE])


def run_seeds(script, count, capability):
    done = subprocess.run(
        [sys.executable, Path(__file__).parents[1] / script, "0", str(count)],
        env={**os.environ, "ATEN_CPU_CAPABILITY": capability, "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


@capabilities
def test_random_programs_equal_eager(capability):
    name, fused = run_seeds("random_kernels.py", 500, capability)
    assert name == NAMES[capability]
    assert int(fused) > 250


@capabilities
def test_random_narrow_layers_are_near_float64(capability):
    assert run_seeds("random_narrow_kernels.py", 300, capability) == [NAMES[capability]]


@capabilities
def test_random_gradients_equal_eager(capability):
    assert run_seeds("random_backward_kernels.py", 200, capability) == [NAMES[capability]]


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


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("index", [torch.int64, torch.int32])
@pytest.mark.parametrize("shape", [(), (1, 1), (3, 50), (2, 1, 700)])
@pytest.mark.parametrize("width", [3, 32, 1500])
def test_embeddings_join_the_norm_of_their_sum(dtype, index, shape, width):
    words, kinds = torch.randn(40, width, dtype=dtype), torch.randn(3, width, dtype=dtype)

    def embed(ids):
        total = torch.embedding(words, ids[..., 0]) + torch.embedding(kinds, ids[..., 1])
        return total, torch.layer_norm(total, [width])

    first, second = (torch.randint(40, (*shape, 2)) % torch.tensor([40, 3]) for _ in range(2))
    lowered = fxx.lower(Call(embed), (first.to(index),))
    assert lowered.plan().startswith("1 steps")
    torch.testing.assert_close(lowered(second.to(index)), embed(second.to(index)))


@pytest.mark.parametrize("position", [-1, 40, 2**24 + 1, 2**40])
@pytest.mark.parametrize("is_used", [True, False])
def test_an_embedding_checks_its_positions(position, is_used):
    table = torch.randn(40, 8)

    def embed(ids, x):
        rows = torch.embedding(table, ids) + 1
        return (rows if is_used else x).sin() * 2

    compiled, ids = fxx.compile(embed), torch.zeros(5000, dtype=torch.int64)
    assert "gather" in [fxx.explain(compiled)(ids, table) for _ in range(3)][-1].plans[0]
    lowered = fxx.lower(Call(embed), (ids, table))
    ids[-1] = position
    for version in (compiled, lowered) if is_used else (compiled,):
        with pytest.raises(IndexError, match="index out of range in self"):
            version(ids, table)
