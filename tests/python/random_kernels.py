"""Seeded random programs for the native kernels, compared with eager.

`random_kernels.py FIRST COUNT` runs a range of seeds on the instruction set that ATen chose.
"""

import itertools
import math
import random
import sys
import warnings

import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import fxx
from compile_helpers import ran_kernels
from helpers import Call

SPECIAL = [0.0, -0.0, math.nan, math.inf, -math.inf, 1.0, -1.0, 0.5, 2.5, -3.0, 1e-20, 90.0, -110.0]
FLOATS = [torch.float32] * 4 + [torch.float64, torch.bfloat16, torch.float16]

# These round as eager does, so any chain of them must agree with it to the bit.
EXACT = [
    lambda a, b: a + b,
    lambda a, b: a - b,
    lambda a, b: a * b,
    lambda a, b: a / b,
    lambda a, b: -a,
    lambda a, b: a.abs(),
    lambda a, b: a.relu(),
    lambda a, b: a.floor() + b.round(),
    lambda a, b: a * 0.3,
    lambda a, b: a + 1.7,
    lambda a, b: 2 - a,
    lambda a, b: a / 3,
    lambda a, b: a**2,
    lambda a, b: a.clamp(-0.75, 1.5),
    lambda a, b: torch.where(a > b, a, b),
    lambda a, b: torch.where((a <= 0.1) | ~(b != b), a, 4.0),
    lambda a, b: a * (b >= 0.3),
    lambda a, b: a.masked_fill(a < 0, -math.inf),
    lambda a, b: a.double(),
    lambda a, b: a.bfloat16().float(),
    lambda a, b: a.clone().mul_(2),
    lambda a, b: torch.cat([a, -a], -1)[..., 1::2] if a.dim() else a,
    lambda a, b: a.flatten().view(a.shape),
]
POINTWISE = {
    **{
        name: lambda a, b, name=name: getattr(torch, name)(a)
        for name in (
            *("sqrt", "rsqrt", "exp", "expm1", "log", "log1p", "sin", "cos", "tanh", "erf"),
            *("sigmoid", "ceil", "trunc", "reciprocal", "square", "isnan"),
        )
    },
    **{
        name: lambda a, b, name=name: getattr(F, name)(a)
        for name in (
            *("silu", "hardswish", "hardsigmoid", "relu6", "hardtanh", "leaky_relu", "elu"),
            *("softplus", "mish"),
        )
    },
    **{f"pow {n}": lambda a, b, n=n: a**n for n in (0, 1, 3, 0.5, -0.5, -1, -2, 1.3)},
    "gelu": lambda a, b: F.gelu(a),
    "gelu tanh": lambda a, b: F.gelu(a, approximate="tanh"),
    "pow": lambda a, b: a**b,
    "alpha": lambda a, b: torch.sub(a, b, alpha=2),
    "maximum": torch.maximum,
    "minimum": torch.minimum,
    "bool": lambda a, b: a.bool(),
}
ROWS = [
    lambda a, d: a.softmax(d),
    lambda a, d: a.log_softmax(d),
    lambda a, d: a.sum(d),
    lambda a, d: a - a.mean(d, keepdim=True),
    lambda a, d: a.amax(d, keepdim=True) * 2,
    lambda a, d: a * (a.pow(2).mean(d, keepdim=True) + 1).rsqrt(),
    lambda a, d: a.sum(d, keepdim=True) + a.sum(0, keepdim=True),
    lambda a, d: F.layer_norm(a, a.shape[-1:], eps=0.1),
    lambda a, d: F.rms_norm(a, a.shape[-1:]),
]
TOLERANCES = {torch.float64: 1e-11, torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def scattered(rng, tensor):
    """The same values in another layout, perhaps with gaps."""
    order = rng.sample(range(tensor.dim()), tensor.dim())
    gap = rng.choice([1, 1, 2])
    room = torch.empty([*(tensor.shape[d] for d in order), gap], dtype=tensor.dtype)[..., -1]
    return room.permute([order.index(d) for d in range(tensor.dim())]).copy_(tensor)


def numbers(rng, shape, dtype, special):
    tensor = torch.randn(shape) * 2
    if dtype.is_floating_point:
        odd = torch.tensor(SPECIAL)[torch.randint(len(SPECIAL), shape)]
        tensor = torch.where(torch.rand(shape) < special, odd, tensor)
    tensor = tensor.abs() if dtype == torch.uint8 else tensor
    return scattered(rng, tensor.to(dtype)) if rng.random() < 0.4 else tensor.to(dtype)


def random_shape(rng):
    shape = [rng.choice([1, 2, 3, 5, 8]) for _ in range(rng.randint(0, 3))]
    return [*shape, rng.choice([1, 3, 8, 16, 17, 100, 300, 1500, 0 if rng.random() < 0.3 else 64])]


def assert_near(actual, expected, factor=1):
    tolerance = TOLERANCES.get(expected.dtype, 0) * factor
    assert_close(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True)


def assert_identical(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(actual.signbit() & (actual == 0), expected.signbit() & (expected == 0))


def compare(model, make_inputs, agree, native=True):
    """Lowers and compiles on one draw of the inputs, and calls on others. Gives the first plan."""
    model = model if isinstance(model, nn.Module) else Call(model)
    lowered, compiled = fxx.lower(model.eval(), make_inputs()), fxx.compile(model)
    for _ in range(2):
        inputs = make_inputs()
        with torch.no_grad():
            results = [lowered(*inputs), [compiled(*inputs) for _ in range(3)][-1]]
            expected = model(*inputs)
        for actual in results:
            for pair in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
                agree(*pair)
    assert not native or ran_kernels(compiled)
    assert " steps on " in lowered.plan(), lowered.plan()
    assert not native or ": call" not in lowered.plan(), lowered.plan()
    return lowered.plan()


def chain(rng):
    shape = random_shape(rng)
    shapes = [shape] + [
        [rng.choice([n, n, 1]) for n in shape[rng.choice([0, 0, 1, 9]) :]] for _ in range(3)
    ]
    dtype = rng.choice(FLOATS)
    dtypes = [dtype, *rng.choices([dtype] * 4 + FLOATS[-3:], k=2)]
    dtypes.append(rng.choice([torch.int64, torch.uint8, torch.int32, torch.bool]))
    count = rng.choice([1, 3, 8, 20, 120])
    steps = [(rng.choice(EXACT), rng.randrange(1, 4), rng.randrange(99)) for _ in range(count)]
    kept = rng.sample(range(count), min(count, 2))

    def run(*inputs):
        values = [*inputs[:3], inputs[3] * inputs[0]]
        for step, recent, other in steps:
            values.append(step(values[-recent], values[other % len(values)]))
        return [values[-1], *(values[4 + i] for i in kept)]

    def make():
        return tuple(numbers(rng, s, d, 0.2) for s, d in zip(shapes, dtypes, strict=True))

    return compare(run, make, assert_identical, native=False)


def rows(rng):
    shape, dtype = random_shape(rng), rng.choice(FLOATS[:5])
    function, dim = rng.choice(ROWS), rng.choice([-1, -1, rng.randrange(len(shape))])
    shape[-1] = shape[-1] or 2
    special = rng.choice([0, 0.01])
    plan = compare(
        lambda a, b: function(a * 0.5 + b, dim),
        lambda: (numbers(rng, shape, dtype, special), numbers(rng, shape[-1:], dtype, 0)),
        lambda *pair: assert_near(*pair, factor=10),
        native=False,
    )
    # The product and the sum before it are fused in any case.
    is_covered = shape[dim] > 1 and shape[-1] > 1 and math.prod(shape) <= 4096
    assert not is_covered or " row_" in plan or " column_sum" in plan, plan
    return plan


class Layer(nn.Module):
    """A layer, perhaps with a residual and an activation."""

    def __init__(self, rng, layer):
        super().__init__()
        self.layer, self.adds = layer, rng.random() < 0.5
        self.activation = rng.choice([F.relu, F.silu, F.hardswish, F.relu6, torch.positive])

    def forward(self, x):
        y = self.layer(x * 2).neg() if self.adds else None
        return self.activation(y + self.layer(x) if self.adds else self.layer(x))


def near_with_nan(rng, model, shape, **options):
    def make():
        x = numbers(rng, shape, torch.float32, 0)
        x[tuple(rng.randrange(n) for n in shape)] = rng.choice([1, 1, math.nan])
        return (x,)

    return compare(model, make, lambda *pair: assert_near(*pair, factor=5), **options)


def linear(rng):
    depth, columns = rng.choice([1, 3, 8, 37, 200, 700]), rng.choice([1, 7, 8, 16, 25, 32, 70])
    batch = [rng.choice([1, 2, 5, 7, 23]) for _ in range(rng.randint(0, 2))]
    model = Layer(rng, nn.Linear(depth, columns, bias=rng.random() < 0.7))
    return near_with_nan(rng, model, [*batch, depth])


def convolution(rng):
    rank, groups = rng.choice([1, 2, 2, 2, 3]), rng.choice([1, 1, 2, 5, 27, 64])
    inputs, outputs = rng.choice([(1, 1), (1, 1), (1, 2), (3, 9), (4, 20), (37, 70)])
    groups = min(groups, 2) if inputs > 4 else groups
    taps, stride, dilation = ([rng.randint(1, n) for _ in range(rank)] for n in (4, 2, 2))
    padding = rng.choice([[rng.randint(0, 2) for _ in range(rank)]] * 3 + ["same", "valid"])
    stride = 1 if padding == "same" else stride
    kind = (nn.Conv1d, nn.Conv2d, nn.Conv3d)[rank - 1]
    arguments = (groups * inputs, groups * outputs, taps, stride, padding, dilation, groups)
    model = Layer(rng, kind(*arguments, bias=rng.random() < 0.7))
    shape = [rng.randint(1, 2), groups * inputs, *(rng.randint(7, 11) for _ in range(rank))]
    is_depthwise = rank < 3 and outputs == 1
    return near_with_nan(rng, model, shape, native=groups == 1 or outputs >= 8 or is_depthwise)


def winograd(rng):
    groups, inputs, outputs = rng.choice([1, 1, 2]), *rng.choices([32, 37, 70, 130], k=2)
    layer = nn.Conv2d(groups * inputs, groups * outputs, 3, 1, rng.randint(0, 2), groups=groups)
    norm = rng.choice([nn.BatchNorm2d(groups * outputs), nn.GroupNorm(groups, groups * outputs)])
    shape = [rng.randint(1, 2), groups * inputs, rng.randint(12, 19), rng.randint(12, 19)]
    plan = near_with_nan(rng, Layer(rng, nn.Sequential(layer, norm)), shape)
    assert "Winograd" in plan, plan
    return plan


def depthwise(rng):
    channels, taps = rng.choice([8, 16, 27, 64]), (rng.randint(1, 7), rng.choice([3, 5, 7]))
    layer = nn.Conv2d(
        channels, channels, taps, rng.randint(1, 2), rng.randint(0, 3), groups=channels
    )
    shape = [2, channels, rng.randint(7, 9), rng.randint(7, 40)]
    return near_with_nan(rng, Layer(rng, nn.Sequential(layer, nn.BatchNorm2d(channels))), shape)


def pool(rng):
    taps = rng.randint(2, 4)
    common = {"stride": rng.choice([None, 1, (2, 3)]), "ceil_mode": rng.random() < 0.5}
    common["padding"] = rng.randint(0, taps // 2)
    layer = rng.choice(
        [
            nn.MaxPool2d(taps, dilation=rng.randint(1, 2), **common),
            nn.AvgPool2d(taps, count_include_pad=rng.random() < 0.5, **common),
            nn.AdaptiveAvgPool2d((1, None)),
        ]
    )
    shape = [2, rng.randint(7, 12), rng.randint(7, 12), rng.choice([4, 9, 16, 107])]
    return compare(
        lambda x: layer(x.contiguous().permute(0, 3, 1, 2)),
        lambda: (numbers(rng, shape, torch.float32, 0.01).contiguous(),),
        assert_near,
    )


def attention(rng):
    batch, groups, share = rng.randint(1, 2), rng.randint(1, 3), rng.randint(1, 2)
    length, keys, width, out = (rng.choice([1, 2, 5, 16, 19, 40, 70, 131]) for _ in range(4))
    kind = rng.choice(["none", "causal", "bool", "float"])
    scale, never = rng.choice([None, 0.2]), rng.choice([-math.inf, torch.finfo().min])
    reach = rng.choice([3, 30, 999])

    def run(q, k, v, mask):
        shown = (mask > 0).tril(reach).triu(-reach)
        mask = {"bool": shown, "float": mask.masked_fill(~shown, never)}.get(kind)
        options = {"is_causal": kind == "causal", "scale": scale, "enable_gqa": share > 1}
        return [F.scaled_dot_product_attention(q, k, v, mask, **options), k.mT @ v[0]]

    shapes = [[batch, groups * share, length, width], [batch, groups, keys, width]]
    shapes += [[batch, groups, keys, out], [rng.choice([1, batch]), 1, length, keys]]
    plan = compare(
        run,
        lambda: tuple(numbers(rng, shape, torch.float32, 0) for shape in shapes),
        lambda *pair: assert_near(*pair, factor=5),
        native=False,
    )
    assert ": attention" in plan, plan
    return plan


def every_operator():
    """On every pair of special values."""
    pairs = torch.tensor(list(itertools.product([*SPECIAL, 1e-3, 0.4, -7.3], repeat=2)))
    for dtype in FLOATS[3:]:
        # With gaps eager takes its scalar kernels. Its vector ones differ from them here and there.
        a, b = pairs.to(dtype).t()
        lowered = fxx.lower(Call(lambda a, b: [f(a, b) for f in POINTWISE.values()]), (b, a))
        assert ": fused" in lowered.plan(), lowered.plan()
        # Powers and scaled sums of 16 bits are left to ATen.
        assert dtype.itemsize == 2 or ": call" not in lowered.plan(), lowered.plan()
        for (name, function), actual in zip(POINTWISE.items(), lowered(a, b), strict=True):
            expected, tolerance = function(a, b), TOLERANCES[dtype]
            # For these, eager's own error near zero is not relative.
            is_coarse = "elu" in name or (name, dtype) == ("erf", torch.bfloat16)
            absolute = tolerance / 10 if is_coarse else 1e-37
            what = f"{name} on {dtype}: {{}}".format
            assert_close(actual, expected, rtol=tolerance, atol=absolute, equal_nan=True, msg=what)
            if expected.is_floating_point() and name not in ("maximum", "minimum"):
                zeros = (expected == 0) & (actual == 0)
                assert torch.equal(actual.signbit()[zeros], expected.signbit()[zeros]), what("sign")


KINDS = [chain, chain, chain, rows, linear, convolution, pool, attention, winograd, depthwise]


def run_seed(seed):
    torch.manual_seed(seed)
    try:
        return KINDS[seed % len(KINDS)](random.Random(seed))
    except Exception as error:
        error.add_note(f"seed {seed}")
        raise


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    every_operator()
    first, count = map(int, sys.argv[1:])
    plans = [run_seed(seed) for seed in range(first, first + count)]
    print(plans[0].split()[3], sum(": fused" in plan for plan in plans))
