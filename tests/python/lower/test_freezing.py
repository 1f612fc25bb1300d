"""Each pass of lowering acts where it may, and holds back where it must."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import fxx
from helpers import Call, operators, other_values


def lowered_like_eager(function, *args):
    lowered = fxx.lower(Call(function), args)
    inputs = other_values(args)
    assert_close(lowered(*inputs), function(*inputs), rtol=1e-4, atol=1e-5, equal_nan=True)
    return lowered


def graph_of(function, *args):
    return operators(lowered_like_eager(function, *args).program())


def steps_of(function, *args):
    lines = lowered_like_eager(function, *args).plan().splitlines()[1:]
    return [line.partition(": ")[2] for line in lines]


def norm(kind, channels, **options):
    module = kind(channels, **options).eval()
    for tensor in (*module.parameters(), module.running_mean, module.running_var):
        tensor.data.uniform_(0.5, 2)
    return module


def test_constants_repeats_and_no_ops_go():
    w = torch.randn(4)

    def function(x):
        y = F.dropout(x.float().contiguous(), training=False).detach()
        return y.sin() * (w.exp() + torch.arange(4)) + x.sin()

    assert graph_of(function, torch.randn(4)) == ["sin", "mul.Tensor", "add.Tensor"]


def test_random_numbers_are_drawn_on_each_call():
    lowered = fxx.lower(Call(lambda x: x + torch.rand(8) - torch.rand(8)), (torch.zeros(8),))
    first, second = lowered(torch.zeros(8)), lowered(torch.zeros(8))
    assert first.any()
    assert not torch.equal(first, second)


@pytest.mark.parametrize(
    ("layer", "kind", "shape", "folds"),
    [
        (nn.Conv2d(4, 4, 3, bias=False), nn.BatchNorm2d, (2, 4, 5, 5), True),
        (nn.Conv1d(4, 4, 3, groups=2), nn.BatchNorm1d, (2, 4, 5), True),
        (nn.Linear(3, 4), nn.BatchNorm1d, (2, 3), True),
        (nn.Linear(3, 4), nn.BatchNorm1d, (2, 4, 3), False),
        (nn.Conv1d(4, 4, 2), nn.BatchNorm1d, (4, 5), False),
        (nn.ConvTranspose2d(4, 4, 3), nn.BatchNorm2d, (2, 4, 5, 5), False),
    ],
)
@pytest.mark.parametrize("affine", [False, True])
def test_batch_norm(layer, kind, shape, folds, affine):
    after = norm(kind, 4, affine=affine)
    graph = graph_of(lambda x: after(layer(x)), torch.randn(shape))
    assert graph[1:] == ([] if folds else ["mul.Tensor", "add.Tensor"])


def test_batch_norm_leaves_a_layer_that_has_other_readers():
    conv, after = nn.Conv2d(4, 4, 1), norm(nn.BatchNorm2d, 4)
    assert "mul.Tensor" in graph_of(lambda x: (after(conv(x)), conv(x)), torch.randn(2, 4, 3, 3))


def test_linear_layers_on_one_input_are_merged():
    layers = nn.Linear(8, 4), nn.Linear(8, 6, bias=False), nn.Linear(8, 2)
    steps = steps_of(lambda x: [layer(x).view(-1) for layer in layers], torch.randn(3, 8))
    assert [step for step in steps if "product" in step] == ["product 3 x 8 x 12, packed, bias"]


def test_layer_does_its_residual_and_activation():
    first, second = nn.Conv2d(8, 8, 1), nn.Conv2d(8, 8, 1)
    steps = steps_of(lambda x: (second(y := F.silu(first(x))) + y).relu_(), torch.randn(1, 8, 4, 4))
    assert [step.partition("bias")[2] for step in steps[1:3]] == [", silu", ", residual, relu"]


def test_chain_with_views_and_reductions_is_one_step():
    def function(x, w):
        y = x.t()[1:].unsqueeze(0).mT * w
        return F.layer_norm(y * y.pow(2).mean(-1, keepdim=True).rsqrt(), (4,)).softmax(-1).half()

    assert len(steps_of(function, torch.randn(6, 5), torch.randn(4))) == 1


def test_buffers_are_reused():
    layers = nn.Sequential(*(nn.Linear(64, 64) for _ in range(20)))
    assert "an arena of 2048 bytes" in lowered_like_eager(layers, torch.randn(4, 64)).plan()


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="libtorch has no oneDNN")
def test_narrow_groups_go_to_onednn():
    steps = steps_of(nn.Conv2d(16, 16, 3, groups=4), torch.randn(2, 16, 5, 5))
    assert steps[1].startswith("call torch.ops.mkldnn._convolution_pointwise.default")
