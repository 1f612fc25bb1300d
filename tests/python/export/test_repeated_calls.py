"""Modules that are called several times, through export and unflatten."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fxx

PRESERVE = pytest.mark.parametrize("preserve", [(), ("cell",)], ids=["plain", "preserved"])


class Switch(nn.Module):
    """Each value of the flag gives another graph over a buffer and a plain tensor."""

    def __init__(self, level=2.0):
        super().__init__()
        self.register_buffer("gain", torch.full((2,), level))
        self.offset = torch.full((2,), level + 5)

    def forward(self, x, boost):
        return x * self.gain + self.offset if boost else x.sin() - self.offset / self.gain


class Tally(nn.Module):
    def __init__(self, in_place):
        super().__init__()
        self.register_buffer("total", torch.zeros(2))
        self.in_place = in_place

    def forward(self, x, boost):
        step = 3 if boost else 1
        if self.in_place:
            self.total.add_(step)
        else:
            self.total = self.total + step
        return x * self.total


class Twice(nn.Module):
    def __init__(self, cell):
        super().__init__()
        self.cell = cell

    def forward(self, x):
        return self.cell(self.cell(x * 2, True) - 1, False) * 3


def export(model, preserve):
    example = (torch.ones(2),)
    return fxx.export.export(model, example, preserve_module_call_signature=preserve)


@PRESERVE
def test_two_calls_with_different_graphs(preserve):
    """The flat and the unflattened module both agree with eager."""
    model, x = Twice(Switch()), torch.randn(2)
    program = export(model, preserve)
    assert_close(program.module()(x), model(x))
    assert_close(fxx.export.unflatten(program)(x), model(x))


def test_swap_with_the_original_signature():
    """With its signature preserved, one replacement serves both calls."""
    module, x = fxx.export.unflatten(export(Twice(Switch()), ("cell",))), torch.randn(2)
    module.set_submodule("cell", Switch(7.0))
    assert_close(module(x), Twice(Switch(7.0))(x))


def test_swap_each_call_by_name():
    """Without it, the calls are `cell` and `cell@1`, and take tensors alone."""
    module, x = fxx.export.unflatten(export(Twice(Switch()), ())), torch.randn(2)
    module.set_submodule("cell", nn.Tanh())
    module.set_submodule("cell@1", nn.Softplus())
    assert_close(module(x), nn.Softplus()((x * 2).tanh() - 1) * 3)


def test_swap_only_the_second_preserved_call():
    """With its signature preserved, `cell@1` replaces the second call and leaves the first."""
    module, x = fxx.export.unflatten(export(Twice(Switch()), ("cell",))), torch.randn(2)
    module.set_submodule("cell@1", Switch(7.0))
    assert_close(module(x), Switch(7.0)(Switch()(x * 2, True) - 1, False) * 3)


@PRESERVE
@pytest.mark.parametrize("in_place", [True, False], ids=["mutated", "rebound"])
@pytest.mark.parametrize("unflatten", [False, True], ids=["flat", "unflattened"])
def test_buffer_is_shared_by_both_calls(preserve, in_place, unflatten):
    """A child's buffer carries state between its calls and from one run to the next."""
    model = Twice(Tally(in_place))
    program = export(copy.deepcopy(model), preserve)
    module = fxx.export.unflatten(program) if unflatten else program.module()
    for x in torch.randn(3, 2):
        assert_close(module(x), model(x))


def test_swap_a_child_in_the_second_call_of_its_parent():
    class Cell(Switch):
        def __init__(self):
            super().__init__()
            self.act = nn.Tanh()

        def forward(self, x, boost):
            return self.act(super().forward(x, boost))

    module, x = fxx.export.unflatten(export(Twice(Cell()), ())), torch.randn(2)
    module.set_submodule("cell@1.act", nn.Identity())
    assert_close(module(x), Switch()(Cell()(x * 2, True) - 1, False) * 3)
