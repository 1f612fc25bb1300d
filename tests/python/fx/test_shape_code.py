"""Shape code traces as written, without examples, and stays right for other sizes.

PYTEST_DONT_REWRITE: the assert statements here are what is traced.
"""

import math

import numpy as np
import pytest
import torch
from torch import nn

import fxx
from fx_helpers import calls, check, refusal, rejects, script
from helpers import Stateful, assert_same

SHAPES = [torch.randn(4, 6), torch.randn(2, 3, 8)]


def leading(x):
    *batch, width = x.shape
    return x.reshape(*batch, 2, width // 2).sum(-2)


def kept_shape(x):
    shape = (*x.shape[:-1], -1, 2)
    return x.view(shape) * len(shape)


def inner_generator(x):
    def halves():
        yield x[: len(x) // 2]
        yield x[len(x) // 2 :]

    try:
        return sum(half.sum() for half in halves())
    finally:
        x.neg_()


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x.sum(0) / len(x),
        lambda x: x * len(x.shape),
        lambda x: x[: int(x.shape[0] * 0.5)],
        lambda x: x / float(x.size(-1)),
        lambda x: x[: min(x.shape[0], 3), : max([x.shape[1], 1])],
        lambda x: x * round(x.shape[-1] / 4) * divmod(x.shape[-1], 4)[1],
        lambda x: x / math.sqrt(x.shape[-1]) + math.prod(x.shape) + sum(x.shape),
        lambda x: x + torch.zeros(x.shape[-2], x.shape[-1]),
        lambda x: x + torch.ones(x.shape[-1]) + torch.full((x.shape[-1],), 2.0),
        lambda x: x @ torch.eye(x.shape[-1]) + torch.linspace(0, 1, x.shape[-1]),
        lambda x: x * torch.tensor(x.shape[0]) * torch.tensor([x.shape[0], 2]).sum(),
        lambda x: x + torch.randn(*x.shape, dtype=x.dtype),
        lambda x: x.clamp(min=torch.finfo(x.dtype).eps),
        lambda x: x.view(*x.shape[:-1], 2, -1),
        lambda x: x.reshape(-1, *x.shape[1:]).expand(2, *x.size()),
        lambda x: x.new_zeros(*x.shape[:-1], 1) + x.view([*x.shape[:1], *x.shape[1:]]),
        lambda x: x.view(x.shape[:-1] + (2, -1)),  # noqa: RUF005
        lambda x: x.view(torch.Size([x.shape[0], -1])).view(tuple(x.shape)),
        lambda x: x * torch.eye(*x.shape[-2:]),
        lambda x: torch.cat([*x.unbind(0), x[0]]),
        lambda x: torch.ones(1).expand(x.shape[0], -1) + torch.arange(9.0)[: x.shape[0], None],
        lambda x: torch.ones(1).repeat(*x.shape),
        lambda x: x.view(int(np.prod(x.shape))) / np.sqrt(x.shape[-1]) * np.float32(2),
        leading,
        kept_shape,
        inner_generator,
    ],
)
def test_follows_the_sizes(fn):
    assert calls(check(fn, *SHAPES))


def test_starred_shape_scripts():
    gm = fxx.symbolic_trace(lambda x: x.view(*x.shape[:-1], 2, -1))
    assert [script(gm)(x).shape for x in SHAPES] == [(4, 2, 3), (2, 3, 2, 4)]


def test_buffer_takes_traced_sizes():
    model = Stateful(
        lambda self, x: x + self.table[: x.shape[-1]].view(x.shape[-1]), table=torch.randn(9)
    )
    check(model, *SHAPES)


def asserted(x):
    assert x.dim() == 2, f"got {x.shape}"


def either(x):
    assert x.dim() == 1 or x.dim() == 2


def both(x):
    if x.dim() != 2 or x.shape[0] != 4:
        raise ValueError("bad " + ", ".join(str(n) for n in (1, 2)))


def neither(x):
    if x.shape[0] != 4 and x.shape[0] != 1:
        raise ValueError


def nested(x, strict=True):
    if x.dim() > 2:  # noqa: SIM102
        if strict:
            raise ValueError


def member(x):
    if x.dim() not in {1, 2}:
        raise ValueError


def pair(x):
    if (x.shape[0], x.shape[1]) != (4, 6):
        raise ValueError


def chained(x):
    if not 3 < len(x) < 5:
        raise ValueError


def otherwise(x):
    if x.ndim == 2:
        return
    raise ValueError


def looped(x):
    for dim, size in enumerate((4, 6)):
        if x.shape[dim] != size and size > 0:
            raise ValueError


def on_data(x):
    assert (x.sum(-1) > -1e9).all() and x.numel() == 24  # noqa: PT018


@pytest.mark.parametrize(
    "require",
    [asserted, either, both, neither, nested, member, pair, chained, otherwise, looped, on_data],
)
def test_check_is_left_to_the_graph(require):
    def fn(x):
        require(x)
        return x + 1

    gm = check(fn, SHAPES[0])
    gm.graph.eliminate_dead_code()
    gm.recompile()
    rejects(
        gm,
        SHAPES[1],
        match=rf"check of the model fails:\n.*test_shape_code.py:\d+ in {require.__name__}",
    )


def test_excused_check_does_not_fire():
    def fn(x):
        neither(x)
        either(x)
        return x

    gm = fxx.symbolic_trace(fn)
    assert [gm(torch.ones(shape)).shape for shape in ((4, 2), (1,))] == [(4, 2), (1,)]
    rejects(gm, torch.ones(1, 1, 1), match="either")


def branch(x):
    if x.shape[0] > 2:
        x = x * 2
    return x


def branch_with_a_check(x):
    if x.dim() == 2:
        x.mul_(2)
        assert len(x) == 4
    return x


def swallowed(x):
    try:
        return branch(x)
    except Exception:
        return x


def search(x):
    for size in (2, 4):
        if len(x) == size:
            continue
        return x
    raise ValueError


@pytest.mark.parametrize(
    ("fn", "match"),
    [
        (branch, "control flow\n.*in branch:  if x.shape\\[0\\] > 2:\n.*example_inputs"),
        (branch_with_a_check, "control flow"),
        (search, "control flow"),
        (swallowed, "control flow"),
        (lambda x: x * {torch.float32: 2}.get(x.dtype, 3), "plain Python object"),
        (lambda x: x if "float" in str(x.dtype) else -x, "control flow"),
        (lambda x: [row * 2 for row in x], "cannot be iterated"),
        (lambda x: [x for _ in range(len(x))], "plain Python object"),
        (lambda x: (lambda *sizes: len(sizes))(*x.shape), "cannot be iterated"),
    ],
)
def test_real_decision_is_refused_with_the_line(fn, match):
    refusal(fn, match)


def test_sizes_of_parameters_may_be_branched_on():
    class Net(nn.Linear):
        def forward(self, x):
            return x @ (self.weight.t() if self.weight.shape[0] == 2 else self.weight)

    model, x = Net(6, 2), SHAPES[0]
    assert_same(fxx.symbolic_trace(model)(x), model(x))
    assert (
        calls(fxx.GraphModule(model, fxx.Tracer(param_shapes_constant=True).trace(model)))
        == "t matmul"
    )
