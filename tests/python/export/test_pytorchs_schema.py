"""The operators and arguments of PyTorch's serializer mean the same in both libraries."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import fxx
from export_helpers import FORMS, reloaded, saved
from fxx.export import ExportError, InputError, load
from helpers import Call, Stateful, assert_same, export, peer_fails_before

TORCH_CANNOT_EXPORT = peer_fails_before("2.13", "torch.export fails on such expressions")


def by_torch(function, x, dim=torch.export.Dim.AUTO):
    program = torch.export.export(Call(function), (x,), dynamic_shapes=(({0: dim},),))
    return load(saved(program, torch.export.save))


def on_numbers(x):
    n, k, real, truth = x.shape[0], x[0].long().item(), x[1].item(), (x.sum() > 0).item()
    numbers = [
        *(n & 3, n | 8, k & n, k | -16, n << 2, n >> 1, k >> 1, 1 << n, k << 3),
        *(n + k, n - k, n * k, k // n, k % n, n**2, k / n, -k, +k, -real, +real),
        *(torch.sym_max(n, k), torch.sym_min(n, k), torch.sym_max(n, real), torch.sym_sqrt(n)),
        *(torch.sym_int(real), math.trunc(real * n), torch.sym_float(k), real / n, real**2),
        *(n == k, n != k, n < k, n <= k, n > k, n >= k, truth, torch.sym_not(truth)),
        *((n > 4) & (k > 0), (n > 4) | truth),
        *(torch.sym_ite(n > 4, n, 2 * n), torch.sym_ite(k > 0, real, real * 2)),
        torch.sym_ite(truth, n > 4, k > 0),
    ]
    return [x * number for number in numbers]


def as_arguments(x):
    n, real, table = x.shape[0], x[1].item(), x[:, None] * x
    return [
        x.new_ones((n & 3) + 2),
        x.new_ones(n | 1).cumsum(0),
        x.new_ones(n << 1, n >> 1),
        F.pad(x, (n, 1), value=-math.inf),
        F.leaky_relu(x, n),
        x.clamp(max=real),
        torch.full((n,), real),
        torch.full((2,), n > 4),
        torch.arange(0, n, 0.5),
        torch.add(x, x, alpha=n),
        x * 2j,
        x * math.nan,
        x.long() * 2**53,
        x.div(2, rounding_mode="floor"),
        x.to(torch.bfloat16),
        table[:, x.argsort()],
        table.sum([]),
        table[None, None].contiguous(memory_format=torch.channels_last),
        F.interpolate(table[None, None], scale_factor=2.0),
        *torch._foreach_mul([x, table], [2.0, 0.5]),
    ]


@pytest.mark.parametrize(
    "function", [pytest.param(on_numbers, marks=TORCH_CANNOT_EXPORT), as_arguments]
)
def test_a_file_of_pytorchs(function):
    program = by_torch(function, torch.randn(6))
    modules = {
        form: FORMS[form](program) for form in ("flat", "loaded", "functional", "read_by_torch")
    }
    for name, module in (modules | {"lowered": fxx.lower(program)}).items():
        for size in (4, 6, 13):
            for x in (torch.rand(size) * 20, torch.rand(size) * -20):
                assert_close(module(x), function(x), equal_nan=True, msg=f"{name}: {{}}".format)


@pytest.mark.parametrize(
    "condition",
    [
        lambda n: n & 3 == 2,
        lambda n: n | 1 == 7,
        lambda n: n >> 1 == 3,
        pytest.param(lambda n: 1 << n > 40, marks=TORCH_CANNOT_EXPORT),
        lambda n: torch.sym_not(n < 5),
        lambda n: (n > 4) & (n % 2 == 0),
    ],
)
def test_a_guard_of_pytorchs(condition):
    module = by_torch(lambda x: x + 1 if condition(x.shape[0]) else x - 1, torch.ones(6)).module()
    for size in range(2, 12):
        if condition(size):
            assert_same(module(torch.ones(size)), torch.full((size,), 2.0))
        else:
            with pytest.raises(RuntimeError, match=r"Guard failed|must be"):
                module(torch.ones(size))


@pytest.mark.parametrize("dim", [torch.export.Dim.AUTO, torch.export.Dim("n", min=2)], ids=str)
def test_the_minimum_of_a_dimension_is_checked(dim):
    """PyTorch decides this branch by the minimum, and leaves no guard."""
    program = by_torch(lambda x: x * 2 if x.shape[0] > 1 else x * 3, torch.ones(3), dim)
    for module in (program.module(), reloaded(program).module(), fxx.lower(program)):
        assert module(torch.ones(2)).sum() == 4
        with pytest.raises(InputError, match="at least 2"):
            module(torch.ones(1))
    assert by_torch(torch.neg, torch.ones(3), torch.export.Dim("n")).module()(torch.ones(1)) == -1


@pytest.mark.parametrize("scalars", [[1, 0.5], [True, 2], [True, 0.5], [1, 2j]], ids=str)
def test_each_scalar_of_a_list_keeps_its_type(scalars):
    def function(ids, x):
        return torch._foreach_add([ids, x], scalars)

    for first in (torch.tensor([2**24 + 2]), torch.tensor([True]), torch.ones(1)):
        args = first, torch.ones(1)
        assert_same(reloaded(export(function, *args)).module()(*args), function(*args))


def delay(self, x):
    old, self.a = self.a, self.a + x
    return old


def delayed_view(self, x):
    old, self.a = self.a[1:], x * 1
    return old, old


def shift(self, x):
    self.a, self.b = x * 1, self.a
    return self.b * 2


def swap(self, x):
    self.a.add_(x)
    self.a, self.b = self.b, self.a
    return self.a * 1


@pytest.mark.parametrize("form", ["converted", "read_by_torch", "loaded"])
@pytest.mark.parametrize("step", [delay, delayed_view, shift, swap])
def test_a_rebound_buffer_keeps_its_old_value(step, form):
    model = Stateful(step, a=torch.randn(3), b=torch.randn(3))
    program = export(copy.deepcopy(model), torch.ones(3))
    module = fxx.to_torch(program).module() if form == "converted" else FORMS[form](program)
    inputs = torch.randn(4, 3)
    assert_same([module(x) for x in inputs], [model(x) for x in inputs])
    assert len(reloaded(program).graph.nodes) == len(program.graph.nodes)


def test_buffers_that_become_one_are_not_converted():
    def step(self, x):
        change = self.a.add_(x) - self.b
        self.b = self.a.detach()
        return change

    with pytest.raises(ExportError, match="'b'"):
        fxx.to_torch(export(Stateful(step, a=torch.ones(3), b=torch.ones(3)), torch.ones(3)))


def test_a_rebound_buffer_that_has_a_view_is_not_converted():
    whole = torch.ones(3)
    model = Stateful(lambda self, x: delay(self, x) + self.b, a=whole, b=whole[:1])
    with pytest.raises(ExportError, match="'a'"):
        fxx.to_torch(export(model, torch.ones(3)))
