"""FLOPs against PyTorch's counter, which sees the products that eager really runs."""

import contextlib

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

import fxx
import zoo
from fxx._viewer.outline import Outline


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def modules_of(model, args, kwargs=None):
    return Outline(fxx.export.export(model, args, kwargs)).modules


def counted_by_torch(model, args, kwargs=None):
    """It has no formula for oneDNN's LSTM, nor in every version for the CPU's attention."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.backends.mkldnn.flags(enabled=False, allow_tf32=None))
        stack.enter_context(nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH))
        counter = stack.enter_context(FlopCounterMode(display=False))
        model(*args, **kwargs or {})
    return {name: sum(flops.values()) for name, flops in counter.get_flop_counts().items()}


def einsum(equation):
    return lambda *operands: torch.einsum(equation, *operands)


def grouped_attention(*args):
    return functional.scaled_dot_product_attention(*args, enable_gqa=True)


CASES = [
    (nn.Linear(5, 7), (2, 3, 5)),
    (nn.Conv1d(4, 6, 3, stride=2), (2, 4, 11)),
    (nn.Conv2d(4, 6, (3, 2), groups=2, padding=1), (4, 9, 8)),
    (nn.Conv3d(2, 3, 2, dilation=2), (1, 2, 5, 6, 7)),
    (nn.ConvTranspose2d(4, 6, 3, stride=2, groups=2), (2, 4, 5, 6)),
    (nn.LSTM(4, 6, 2, bidirectional=True, proj_size=3), (5, 2, 4)),
    (nn.GRU(4, 6, batch_first=True), (2, 5, 4)),
    (nn.RNN(4, 6), (5, 4)),
    (nn.LSTMCell(4, 6), (2, 4)),
    (nn.MultiheadAttention(8, 2), (5, 2, 8), (7, 2, 8), (7, 2, 8)),
    (torch.matmul, (2, 1, 3, 4), (5, 4, 6)),
    (torch.addmm, (6,), (3, 4), (4, 6)),
    (torch.baddbmm, (2, 3, 6), (2, 3, 4), (2, 4, 6)),
    (torch.inner, (2, 3, 4), (5, 4)),
    (torch.tensordot, (2, 3, 4), (3, 4, 5)),
    (grouped_attention, (2, 4, 5, 8), (2, 2, 7, 8), (2, 2, 7, 3)),
    (einsum("bhid, bhjd -> bhij"), (2, 3, 4, 5), (2, 3, 6, 5)),
    (einsum("...ij,...jk"), (2, 1, 4, 5), (3, 5, 6)),
    (einsum("ijx,jk->ik"), (2, 3, 7), (3, 4)),
    (einsum("i,j->ij"), (3,), (4,)),
]


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("case", CASES, ids=range(len(CASES)))
def test_operators(case):
    model, args = Calls(case[0]), tuple(torch.randn(shape) for shape in case[1:])
    expected = counted_by_torch(model, args).get("Global", 0)
    assert modules_of(model, args)[""].flops == expected


@pytest.mark.parametrize("name", ["resnet18", "gpt2", "lstm_tagger"])
def test_each_module_of_a_model(name):
    case = zoo.MODELS[name]()
    modules, root = modules_of(case.module, *case.inputs(2, 8)), type(case.module).__name__
    expected = counted_by_torch(case.module, *case.inputs(2, 8))
    del expected["Global"]
    assert {
        f"{root}.{path}".rstrip("."): module.flops
        for path, module in modules.items()
        if module.flops and module.type
    } == expected
    for path, module in modules.items():
        held = case.module.get_submodule(path).parameters()
        assert module.parameters == sum(parameter.numel() for parameter in held)


def test_int8_layers_count_as_float_ones():
    model, x = nn.Sequential(nn.Conv2d(4, 6, 3), nn.Linear(5, 3)).eval(), torch.randn(2, 4, 7, 7)
    quantizer = fxx.quantization.Quantizer(fxx.symbolic_trace(model))
    quantizer.observe((x,))
    root = modules_of(quantizer.quantize(), (x,))[""]
    assert {"fxx_int8.conv", "fxx_int8.linear"} <= {step.operator for step in root.steps}
    assert root.flops == counted_by_torch(model, (x,))["Global"]


def test_experts_count_only_the_rows_that_they_get():
    def experts(x, weights, ends):
        return torch._grouped_mm(x, weights, ends)

    x, weights = torch.randn(6, 8), torch.randn(3, 8, 16)
    args = x.bfloat16(), weights.bfloat16(), torch.tensor([1, 4, 6], dtype=torch.int32)
    expected = counted_by_torch(Calls(torch.mm), (x, weights[0]))["Global"]
    assert modules_of(Calls(experts), args)[""].flops == expected


def test_sizes_that_depend_on_data_are_not_guessed():
    steps = modules_of(Calls(lambda x: x[x[:, 0] > 0] @ x), (torch.randn(3, 3),))[""].steps
    assert [step.flops for step in steps if step.operator == "matmul"] == [None]
