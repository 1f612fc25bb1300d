"""A copy of any module of fxx's keeps its hooks, as that of an `nn.Module` does."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fxx
from helpers import export


def quantized(model, x):
    quantizer = fxx.quantization.Quantizer(fxx.symbolic_trace(model))
    quantizer.observe((x,))
    return quantizer.quantize()


def pickled(module):
    return pickle.loads(pickle.dumps(module))


def doubled(module, args, result):
    return result * 2


def negated(module, args):
    return -args[0]


KINDS = {
    "traced": lambda model, x: fxx.symbolic_trace(model),
    "int8": quantized,
    "lowered": lambda model, x: fxx.lower(model, (x,)),
    "compiled": lambda model, x: fxx.compile(model),
    "exported": lambda model, x: export(model, x).module(),
    "unflattened": lambda model, x: fxx.export.unflatten(export(model, x)),
}


@pytest.mark.parametrize(
    ("kind", "duplicate"),
    [(kind, duplicate) for kind in KINDS for duplicate in (copy.copy, copy.deepcopy)]
    + [(kind, pickled) for kind in list(KINDS)[:4]],
)
def test_a_copy_keeps_the_hooks(kind, duplicate):
    x = torch.randn(8, 3)
    module = KINDS[kind](nn.Sequential(nn.Linear(3, 3)).eval(), x)
    expected = module(-x) * 2
    module.register_forward_hook(doubled)
    module.register_forward_pre_hook(negated)
    assert_close(module(x), expected)
    assert_close(duplicate(module)(x), expected)
