"""Nothing grows with the number of calls, or of models that come and go."""

import ctypes
import gc
import sys

import torch
from torch import nn

import fxx
from compile_helpers import cached_calls


class MallocInfo(ctypes.Structure):
    _fields_ = [(name, ctypes.c_size_t) for name in "a b c d mapped f g used i j".split()]  # noqa: SIM905


def memory():
    """Python's objects, and the bytes in use on C's heap."""
    gc.collect()
    sys._clear_type_cache()  # It holds a few thousand names, which come and go.
    read = ctypes.CDLL(None).mallinfo2
    read.restype = MallocInfo
    info = read()
    return sys.getallocatedblocks(), info.used + info.mapped


def assert_flat(work, rounds):
    for number in range(rounds // 10):
        work(number)
    blocks, size = memory()
    for number in range(rounds):
        work(number)
    more_blocks, more_size = memory()
    # One object or 16 bytes for each round would show. Caches may still fill a little.
    assert more_blocks - blocks < min(rounds // 2, 500)
    assert more_size - size < min(rounds * 16, 100_000)


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.steps = nn.Linear(2, 2), 0

    def halves(self, x):
        yield x[: len(x) // 2]
        yield x[len(x) // 2 :]

    def forward(self, x):
        self.steps += 1
        total = 0.0
        for half in self.halves(x):
            if half.sum() > 0:
                total += self.layer(half).sum().item() / self.steps
        return x * total


INPUTS = [torch.ones(2, 2), -torch.ones(3, 2), torch.ones(5, 2)]


def test_memory_is_flat_over_cached_calls():
    compiled = fxx.compile(Gated())
    assert_flat(lambda number: compiled(INPUTS[number % 3]), rounds=100_000)
    assert cached_calls(compiled) > 100_000


def test_memory_is_flat_over_models_that_are_compiled_and_dropped():
    def work(number):
        compiled = fxx.compile(Gated(), dynamic=True)
        for _ in range(3):
            compiled(INPUTS[0])
        assert cached_calls(compiled) > 0

    assert_flat(work, rounds=1000)
