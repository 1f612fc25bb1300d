"""Export, unflatten, save and load of everyday models, checked against eager."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import fxx
from export_helpers import reloaded
from helpers import Call, export, input_grad


def test_padding_to_a_multiple_with_dynamic_length():
    """A model that pads its input to whole blocks accepts any length in range."""

    def fn(x):
        padded = F.pad(x, (0, -x.shape[-1] % 4))
        return padded.reshape(2, -1, 4).amax(-1)

    shapes = ({1: fxx.export.Dim("length", min=5, max=64)},)
    program = fxx.export.export(Call(fn), (torch.randn(2, 10),), dynamic_shapes=shapes)
    for length in (5, 12, 31):
        x = torch.randn(2, length)
        assert_close(program.module()(x), fn(x))


def test_recurrent_layer_with_dynamic_length():
    """An LSTM exports with a dynamic number of time steps."""
    model = nn.LSTM(3, 2).eval()
    shapes = ({0: fxx.export.Dim("steps", min=2, max=32)},)
    program = fxx.export.export(model, (torch.randn(4, 2, 3),), dynamic_shapes=shapes)
    for steps in (4, 7):
        x = torch.randn(steps, 2, 3)
        assert_close(program.module()(x), model(x))


def test_one_example_tensor_for_two_inputs():
    """Inputs stay separate when one example was given for both."""

    class Net(nn.Module):
        def forward(self, query, key):
            return query * 3 - key

    example = torch.randn(4)
    module = export(Net(), example, example).module()
    query, key = torch.randn(4), torch.randn(4)
    assert_close(module(query, key), Net()(query, key))


def test_export_leaves_cached_attribute_usable():
    """Exporting a model that fills a cache in forward leaves that model working."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Parameter(torch.randn(3))
            self.register_buffer("cache", None)

        def forward(self, x):
            if self.cache is None:
                self.cache = self.table.detach().cumsum(0)
            return x + self.cache

    model = Net()
    twin = copy.deepcopy(model)
    x = torch.randn(3)
    with pytest.warns(fxx.export.DroppedEffectWarning):
        export(model, x)
    result = model(x)
    assert type(result) is torch.Tensor
    assert_close(result, twin(x))


def test_buffer_updated_with_augmented_assignment():
    """`self.buffer += x` carries state from one call to the next."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("seen", torch.zeros(3))

        def forward(self, x):
            self.seen += x.abs()
            return x / (1 + self.seen)

    module = fxx.export.export(Net(), (torch.randn(3),)).module()
    twin = Net()
    for x in torch.randn(3, 3):
        assert_close(module(x), twin(x))


def test_save_with_complex_literal():
    """A program that multiplies by a complex literal can be saved and loaded."""

    def fn(x):
        return torch.exp(x * 2j).real

    program = fxx.export.export(Call(fn), (torch.randn(4),))
    x = torch.randn(4)
    assert_close(reloaded(program).module()(x), fn(x))


def test_save_with_tied_weights():
    """Tied input and output weights give eager results after save and load."""
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5, bias=False))
    model[1].weight = model[0].weight
    program = fxx.export.export(model, (torch.tensor([0, 1]),))
    tokens = torch.tensor([4, 2])
    assert_close(reloaded(program).module()(tokens), model(tokens))


def test_straight_through_backward_survives():
    """A custom backward gives eager gradients after export."""

    class Round(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return (x * 4).round() / 4

        @staticmethod
        def backward(ctx, grad):
            return grad

    model = Call(lambda x: Round.apply(x) + x.sin())
    x = torch.randn(4)
    module = export(model, x.clone().requires_grad_()).module()
    assert_close(module(x), model(x))
    assert_close(input_grad(module, x), input_grad(model, x))


def test_index_computed_from_data():
    """Indexing with a zero-dimensional tensor follows the data of each call."""

    def fn(x):
        return x[x.sum(1).argmax()] * 2

    example = torch.tensor([[9.0, 9.0], [1.0, 2.0], [0.0, 1.0]])
    module = fxx.export.export(Call(fn), (example,)).module()
    for x in (example, example.flip(0)):
        assert_close(module(x), fn(x))


def test_unflatten_root_buffer_passed_to_sliced_layers():
    """Layers taken from a ModuleList slice can be handed a buffer of the root."""

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.proj = nn.Linear(3, 3)

        def forward(self, x, phase):
            return self.proj(x) * phase

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("phase", torch.randn(3))
            self.blocks = nn.ModuleList(Block() for _ in range(3))

        def forward(self, x):
            for block in self.blocks[1:]:
                x = block(x, self.phase)
            return x

    model = Net()
    module = fxx.export.unflatten(fxx.export.export(model, (torch.randn(2, 3),)))
    x = torch.randn(2, 3)
    assert_close(module(x), model(x))
    assert sorted(module.state_dict()) == sorted(model.state_dict())


def test_unflatten_child_called_twice_in_a_row():
    """A child applied twice in a row is still one application when called alone."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.step = nn.Linear(3, 3)

        def forward(self, x):
            for _ in range(2):
                x = self.step(x)
            return x

    model = Net()
    module = fxx.export.unflatten(fxx.export.export(model, (torch.randn(2, 3),)))
    x = torch.randn(2, 3)
    assert_close(module(x), model(x))
    assert_close(module.step(x), model.step(x))


def test_export_again_after_unflatten():
    """An unflattened module exports again with the same dynamic shapes."""
    model = nn.Sequential(nn.Linear(3, 3), nn.Tanh())
    args = (torch.randn(4, 3),)
    shapes = ({0: fxx.export.Dim("batch", min=2, max=32)},)
    module = fxx.export.unflatten(fxx.export.export(model, args, dynamic_shapes=shapes))
    again = fxx.export.export(module, args, dynamic_shapes=shapes)
    x = torch.randn(7, 3)
    assert_close(again.module()(x), model(x))
