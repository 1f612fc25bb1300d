"""Long sums, long loops and many sizes."""

import subprocess
import sys
import textwrap
from pathlib import Path

import torch
from torch import nn
from torch.testing import assert_close

import fxx
from helpers import Call

PRELUDE = """
import ctypes, gc, math, torch, fxx
import torch.nn.functional as F
from helpers import Call
torch.set_num_threads(1)

def megabytes(key):
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith(key)) / 1024

def resident():
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return megabytes("VmRSS")

def attend(x):
    mask = torch.full((x.shape[2], x.shape[2]), -math.inf).triu(1)
    return F.scaled_dot_product_attention(x, x, x, mask)
"""


def number_from(code):
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(code)]
    return float(subprocess.check_output(command, cwd=Path(__file__).parents[1], timeout=300))


def test_a_long_product_is_as_accurate_as_eagers():
    def gram(x):
        return x @ x.mT

    x = torch.rand(2, 1 << 20)
    exact = gram(x.double())
    results = fxx.lower(Call(gram), (x,))(x), gram(x)
    ours, theirs = ((result.double() - exact).abs().max() / exact.max() for result in results)
    assert ours <= 10 * theirs + 1e-6


def test_folding_frees_what_it_has_used():
    peak = number_from("""
        def function(x):
            table = torch.zeros(500, 512)
            for row in range(500):
                table[row] = row
            return x + table
        before = megabytes("VmHWM")
        fxx.lower(Call(function), (torch.randn(512),))
        print(megabytes("VmHWM") - before)
    """)
    assert peak < 150


def test_folding_a_write_leaves_the_old_table_to_its_other_readers():
    def function(x):
        table = torch.arange(6.0).view(2, 3) + 1
        before, row = x + table, table[0].clone()
        table[0] = 7
        table[:, 1:] = table[:, :2] * 2
        return before, x + row, x + table

    x = torch.randn(3)
    torch.testing.assert_close(fxx.lower(Call(function), (x * 2,))(x), function(x))


def test_the_plans_of_64_lengths_do_not_keep_64_masks():
    kept = number_from("""
        shapes = (({2: fxx.export.Dim("n")},),)
        lowered = fxx.lower(Call(attend), (torch.randn(1, 1, 9, 4),), dynamic_shapes=shapes)
        before = resident()
        for length in range(1536, 1472, -1):
            lowered(torch.randn(1, 1, length, 4))
        print(resident() - before)
    """)
    assert kept < 300


def test_nor_do_those_of_a_compiled_function():
    kept = number_from("""
        compiled = fxx.compile(attend, dynamic=True)
        before = resident()
        for length in sorted([*range(1496, 1536)] * 3):
            compiled(torch.randn(1, 1, length, 4))
        assert ": attention" in fxx.explain(compiled)(torch.randn(1, 1, length, 4)).plans[0]
        print(resident() - before)
    """)
    assert kept < 200


def test_a_loop_writes_its_rows_in_place():
    def fill(x):
        out, h = torch.zeros(20, 8), x
        for t in range(20):
            h = (h + out[t - 1]).tanh()
            out[t] = h
        return out

    lowered, x = fxx.lower(Call(fill), (torch.randn(8),)), torch.randn(8)
    assert_close([lowered(x), lowered(x)], [fill(x)] * 2)
    assert ": call" not in lowered.plan()
    assert lowered.plan().count("1 x 160") == 1


def test_a_write_leaves_the_old_values_to_their_readers():
    def fn(x):
        y = x.exp()
        early, view = y.sin() * 2, y[1]
        z = y.select_scatter(x[0], 0, 1)
        w = z.slice_scatter(z[:1], 0, 2)
        return early, view + 1, w.slice_scatter(x[:, :2].cos(), 1, 0, 4, 2) + w

    x = torch.randn(3, 4)
    assert_close(fxx.lower(Call(fn), (torch.randn(3, 4),))(x), fn(x))


def test_the_profiler_shows_the_steps():
    x = torch.randn(4, 8)
    lowered = fxx.lower(nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8)), (x,))
    with torch.profiler.profile() as profile:
        lowered(x)
    assert {"fxx::product", "fxx::fused"} <= {event.name for event in profile.events()}


def test_weights_are_held_once():
    share = number_from("""
        layers = (torch.nn.Linear(1024, 2048 if i % 2 else 1024) for i in range(16))
        model = Call(lambda x: [layer(x) for layer in model.layers])
        model.layers = torch.nn.ModuleList(layers)
        fxx.lower(torch.nn.Linear(2, 2), (torch.ones(2),))
        before, x = resident(), torch.randn(40, 1024)
        lowered = fxx.lower(model, (x,))
        assert lowered.plan().count("packed") == 16
        print((resident() - before) / (8 * 12))
    """)
    assert 0.9 < share < 1.15


def test_a_weight_that_is_only_held_packed_comes_back_whole():
    model = nn.Sequential(nn.Conv2d(37, 70, 3), nn.Flatten(), nn.Linear(280, 19))
    x = torch.randn(2, 37, 4, 4)
    lowered = fxx.lower(model, (x,), dynamic_shapes=({0: fxx.export.Dim("batch")},))
    assert_close(dict(lowered.program().state_dict), dict(model.state_dict()), rtol=0, atol=0)
    assert lowered(x[:0]).shape == (0, 19)
    with torch.no_grad():
        assert_close(torch.vmap(fxx.lower(model, (x,)))(x[None])[0], model(x))


def test_a_large_result_is_not_reused_while_it_lives():
    x = torch.randn(1 << 20)
    lowered = fxx.lower(Call(lambda x: x * 2 + 1), (x,))
    view = lowered(x)[:5]
    addresses = {lowered(-x).data_ptr() for _ in range(3)}
    assert len(addresses) == 1
    del lowered
    assert_close(view, x[:5] * 2 + 1)


def test_a_large_result_can_be_shared_until_a_write():
    x = torch.randn(1 << 20)
    result = fxx.lower(Call(lambda x: x * 2), (x,))(x)
    twin = torch._lazy_clone(result)
    result.zero_()
    assert_close(twin, x * 2)
