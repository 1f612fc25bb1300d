"""Weights that are tensor subclasses with a `__torch_dispatch__`."""

import io

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils._pytree import tree_map_only

import fxx
from fxx.export import Dim, ExportError, export


class Scaled(torch.Tensor):
    """Stands for `codes * scale`. A transpose keeps it whole."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, codes, scale):
        return cls._make_wrapper_subclass(cls, codes.shape, strides=codes.stride())

    def __init__(self, codes, scale):
        self.codes, self.scale = codes, scale

    def __tensor_flatten__(self):
        return ["codes", "scale"], None

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        if op in (torch.ops.aten.t.default, torch.ops.aten.detach.default):
            return cls(op(args[0].codes), args[0].scale)
        return op(*tree_map_only(cls, lambda t: t.codes * t.scale, args), **(kwargs or {}))


def scaled():
    model = nn.Sequential(nn.Linear(32, 8), nn.ReLU())
    weight = Scaled(torch.randint(-9, 9, (8, 32), dtype=torch.int8), torch.tensor(0.25))
    model[0].weight = nn.Parameter(weight, requires_grad=False)
    return model


def quantized(config):
    from torchao import quantization

    model = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 8)).eval()
    quantization.quantize_(model, getattr(quantization, config)())
    return model


MODELS = {
    "scaled": scaled,
    "int8": lambda: quantized("Int8WeightOnlyConfig"),
    "groups": lambda: quantized("IntxWeightOnlyConfig"),
}


def saved(program):
    fxx.export.save(program, file := io.BytesIO())
    file.seek(0)
    return file


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_every_later_step_takes_the_program(name):
    model = MODELS[name]()
    weight, x = model[0].weight, torch.randn(5, 32)
    expected = model(x)
    program = export(model, (torch.randn(2, 32),), dynamic_shapes=({0: Dim("batch")},))
    assert model[0].weight is weight
    assert {type(tensor) for tensor in program.state_dict.values()} <= {torch.Tensor, nn.Parameter}
    for module in (
        model,
        program.module(),
        program.run_decompositions().module(),
        fxx.export.unflatten(program),
        fxx.lower(program),
        fxx.export.load(saved(program)).module(),
        torch.export.load(saved(program)).module(),
    ):
        assert_close(module(x), expected)


@torch.no_grad()
def test_pytorchs_program_converts():
    model, x = MODELS["int8"](), torch.randn(2, 32)
    theirs = torch.export.export(model, (torch.randn(2, 32),))
    assert_close(fxx.export.load(saved(fxx.from_torch(theirs))).module()(x), model(x))
    assert_close(fxx.lower(theirs)(x), model(x))
    assert_close(theirs.module()(x), model(x))


def test_the_parts_stay_live():
    model, x = scaled(), torch.randn(2, 32)
    module = export(model, (x,)).module()
    assert sorted(module.state_dict()) == ["0.bias", "0.weight.codes", "0.weight.scale"]
    model[0].weight.scale.mul_(3)
    assert_close(module(x), model(x))


def test_autocast_is_refused_and_checked():
    model, x = scaled(), torch.randn(2, 32)
    module = export(model, (x,)).module()
    with torch.autocast("cpu"):
        with pytest.raises(ExportError, match="autocast"):
            export(model, (x,))
        with pytest.raises(fxx.export.InputError, match="autocast"):
            module(x)


class Returns(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = scaled()

    def forward(self, x):
        return self.inner[0].weight.t()


def test_a_subclass_that_cannot_be_rebuilt_is_refused():
    with pytest.raises(ExportError, match="cannot be exported"):
        export(Returns(), (torch.ones(1),))
    with pytest.raises(ExportError, match="cannot be exported"):
        export(nn.ReLU(), (scaled()[0].weight,))
