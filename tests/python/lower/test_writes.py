"""Writes, and the aliases that they reach, in lowered modules."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import fxx
from fxx.export import Dim
from helpers import Call, Stateful

BATCH = (({0: Dim.AUTO},),)


def twin_of(x):
    """Unlike a clone, it has the same gaps and offset."""
    return copy.deepcopy(x)


@torch.no_grad()
def assert_like_eager(lowered, model, inputs):
    for x in inputs:
        twin = twin_of(x)
        torch.manual_seed(1)
        expected = model(twin)
        torch.manual_seed(1)
        assert_close((lowered(x), x), (expected, twin))


def after_contiguous(x):
    hidden = x + 1
    return hidden[:, -1].contiguous().relu_() + hidden.mean(1), hidden


def after_reshape(x):
    hidden = x + 1
    flat = hidden.transpose(0, 1).reshape(-1)
    hidden.mul_(2)
    return flat


COPIES = {
    "itself": lambda lowered: lowered,
    "deepcopy": copy.deepcopy,
    "pickle": lambda lowered: pickle.loads(pickle.dumps(lowered)),
}


@pytest.mark.parametrize("duplicate", COPIES)
@pytest.mark.parametrize("example", [1, 3])
@pytest.mark.parametrize("function", [after_contiguous, after_reshape])
def test_view_or_copy_follows_the_batch_size(function, example, duplicate):
    lowered = fxx.lower(Call(function), (torch.randn(example, 5, 4),), dynamic_shapes=BATCH)
    inputs = [torch.randn(batch, 5, 4) for batch in (1, 0, 4, 2)]
    assert_like_eager(COPIES[duplicate](lowered), function, inputs)
    assert_like_eager(lowered, function, inputs)
    assert " steps on " in lowered.plan()


@pytest.mark.parametrize("example", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.reshape(-1).mul_(2),
        lambda x: x.flatten(1).relu_().sum(1) + x.mean((1, 2, 3)),
        lambda x: ((y := x * 2).ravel().add_(1), y),
        lambda x: F.dropout(x.sin(), 0.5),
    ],
    ids=["reshape", "flatten", "ravel", "random"],
)
def test_view_or_copy_follows_the_strides(function, example):
    lowered = fxx.lower(Call(function), (torch.randn(2, 3, 2, 2).to(memory_format=example),))
    assert " steps on " in lowered.plan()
    x = torch.randn(2, 3, 2, 2)
    others = x.to(memory_format=torch.channels_last), torch.randn(2, 3, 2, 3)[..., 1:]
    assert_like_eager(lowered, function, [x, *others])


def through_einsum(x):
    gram = x @ x.T
    torch.einsum("ii->i", gram).add_(1)
    return gram


def through_meshgrid(x):
    y = x + 1
    torch.meshgrid(y[0], y[1], indexing="ij")[1][0].mul_(2)
    return y


def overlapping_foreach(x):
    y = x.clone()
    torch._foreach_add_([y, y[0]], 1.0)
    torch._foreach_mul_([y[1], y[2]], [y[2], y[1]])
    return y


@pytest.mark.parametrize(
    "function",
    [
        through_einsum,
        through_meshgrid,
        overlapping_foreach,
        lambda x: (torch.atleast_2d(x[0], y := x + 1)[1].neg_(), y),
        lambda x: ((y := x + 1)[0].as_strided((2, 2), (3, 1)).zero_(), y),
    ],
)
def test_write_reaches_a_hidden_alias(function):
    assert_like_eager(
        fxx.lower(Call(function), (torch.randn(4, 3),)), function, [torch.randn(4, 3)]
    )


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.sum(x, 1, out=torch.empty(2)),
        lambda x: torch.cumsum(x, 1, out=torch.empty(2, 100)),
        lambda x: torch.prod(x[:, :2], 1, out=torch.empty(2)),
        lambda x: torch.mul(x, x, out=torch.empty(2, 100)),
        lambda x: torch.cat([x, x], out=torch.empty(0, dtype=torch.float64)),
    ],
)
def test_out_decides_the_dtype_as_in_eager(function):
    x = torch.full((2, 100), 1000.0, dtype=torch.half)
    assert_like_eager(fxx.lower(Call(function), (x - 1000,)), function, [x])


@pytest.mark.filterwarnings("ignore:.*training mode")
@pytest.mark.parametrize("kind", [nn.InstanceNorm1d, nn.BatchNorm1d])
def test_statistics_are_read_after_their_update(kind):
    model = Stateful(lambda m, x: m.norm(x) + m.norm.running_mean[:, None] * 2)
    model.norm = kind(3, track_running_stats=True)
    lowered = fxx.lower(model, (torch.randn(2, 3, 5),))
    assert_like_eager(lowered, model, torch.randn(3, 2, 3, 5) + 3)
    assert " steps on " in lowered.plan()


@pytest.mark.parametrize("alias", [lambda t: t, torch.detach, lambda t: t.view(3)])
def test_buffers_that_become_one_tensor_stay_so(alias):
    def step(m, x):
        m.total.add_(x)
        change = m.total - m.seen
        m.seen = alias(m.total)
        return change

    model = Stateful(step, total=torch.randn(3), seen=torch.randn(3))
    assert_like_eager(fxx.lower(model, (torch.randn(3),)), model, torch.randn(3, 3))
