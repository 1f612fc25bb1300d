"""Each kernel and each change of layout against float64, beside eager's own error."""

import copy
import math
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import fxx
from helpers import Call


def sprinkled(value):
    def make(shape):
        x = torch.randn(shape)
        x.view(-1)[torch.randint(x.numel(), (2,))] = value
        return x

    return make


DATA = {
    "normal": torch.randn,
    "constant": lambda shape: torch.full(shape, 1000.1),
    "constant rows": lambda shape: (torch.rand(*shape[:-1], 1) * 10).expand(shape).contiguous(),
    "large mean": lambda shape: torch.randn(shape) + 1e4,
    "bright": lambda shape: torch.rand(shape) * 0.1 + 0.9,
    "huge": lambda shape: torch.randn(shape) * 1e15,
    "tiny": lambda shape: torch.randn(shape) * 1e-20,
    "nan": sprinkled(math.nan),
    "inf": sprinkled(math.inf),
    "-inf": sprinkled(-math.inf),
}


def assert_as_accurate(actual, eager, exact, what):
    """A few times eager's error passes, and so do a few roundings of the largest result."""
    finite = eager.isfinite() & exact.isfinite()
    assert actual[finite].isfinite().all(), f"{what}: not finite where eager is"
    lost = ~eager.isfinite() & ~exact.isfinite()
    assert not actual[lost].isfinite().any(), f"{what}: finite where eager is not"
    if finite.any():
        ours, theirs = ((y.double() - exact)[finite].abs().max() for y in (actual, eager))
        limit = 4 * theirs + 32 * torch.finfo(eager.dtype).eps * exact[finite].abs().max()
        assert ours <= limit + 1e-37, f"{what}: an error of {ours:.2g}, and eager's is {theirs:.2g}"


@torch.no_grad()
def audit(model, shape, step, dtype=torch.float32):
    model = (model if isinstance(model, nn.Module) else Call(model)).to(dtype)
    lowered = fxx.lower(model, (torch.randn(shape, dtype=dtype),))
    assert step in lowered.plan(), lowered.plan()
    wide = copy.deepcopy(model).double()
    for name, make in DATA.items():
        x = make(shape).to(dtype)
        assert_as_accurate(lowered(x), model(x), wide(x.double()), name)


def positive(layer):
    """Its roundings then add up, and do not cancel."""
    nn.init.constant_(layer.weight, 0.1)
    return layer


ROWS = {
    "layer norm": (lambda x: F.layer_norm(x, x.shape[-1:], eps=1e-12), "row_mean"),
    "rms norm": (lambda x: F.rms_norm(x, x.shape[-1:], eps=1e-6), "row_sum"),
    "sum": (lambda x: x.sum(-1), "row_sum"),
    "mean": (lambda x: x.mean(-1), "row_mean"),
    "centred": (lambda x: x - x.mean(-1, keepdim=True), "row_mean"),
    "amax": (lambda x: x.amax(-1), "row_max"),
    "softmax": (lambda x: x.softmax(-1), "row_max"),
    "log softmax": (lambda x: x.log_softmax(-1), "row_max"),
}


@pytest.mark.parametrize("length", [3, 100, 768, 50_001])
@pytest.mark.parametrize("name", ROWS)
def test_rows(name, length):
    function, step = ROWS[name]
    audit(function, (16 if length < 1000 else 4, length), step)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", ROWS)
def test_rows_of_16_bits(name, dtype):
    function, step = ROWS[name]
    audit(function, (16, 300), step, dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize("length", [7, 768, 4099])
def test_layer_norm_of_equal_numbers_is_zero(length, dtype):
    norm = nn.LayerNorm(length, eps=1e-12, dtype=dtype)
    values = torch.cat([torch.randn(60) * 100, torch.tensor([0.1, 1000.1, 1e-30, 1e37])])
    x = values.to(dtype)[:, None].repeat(1, length)
    program = fxx.export.export(norm, (torch.randn_like(x),))
    for lowered in map(fxx.lower, (program, program.run_decompositions())):
        assert not lowered(x).any()
        assert "row_mean" in lowered.plan()


def with_statistics(norm):
    norm.running_mean.normal_(1e4)
    return norm.eval()


LAYERS = {
    "linear": (lambda: nn.Linear(300, 20), (9, 300), "product"),
    "deep linear": (lambda: positive(nn.Linear(30_000, 20)), (9, 30_000), "product"),
    "deep product": (lambda: Call(lambda x: x @ x.mT), (8, 30_000), "product"),
    "activation": (lambda: nn.Sequential(nn.Linear(8, 24), nn.ReLU()), (7, 8), "relu"),
    "convolution": (lambda: nn.Conv2d(3, 20, 3, padding=1), (2, 3, 9, 9), "product"),
    "deep convolution": (lambda: positive(nn.Conv2d(512, 8, 5)), (1, 512, 7, 7), "product"),
    "Winograd": (lambda: nn.Conv2d(40, 33, 3, padding=1), (2, 40, 9, 9), "Winograd"),
    "deep Winograd": (lambda: positive(nn.Conv2d(512, 32, 3)), (1, 512, 12, 12), "Winograd"),
    "depthwise strips": (
        lambda: nn.Conv2d(17, 17, 7, padding=3, groups=17),
        (2, 17, 9, 9),
        "window",
    ),
    "depthwise": (lambda: nn.Conv2d(9, 9, 5, padding=2, groups=9), (2, 9, 9, 9), "window"),
    "narrow groups": (lambda: nn.Conv2d(8, 8, 3, groups=4), (2, 8, 9, 9), "call"),
    "batch norm": (lambda: with_statistics(nn.BatchNorm1d(5)), (8, 5, 7), "fused"),
    "folded batch norm": (
        lambda: nn.Sequential(nn.Conv1d(5, 5, 1), with_statistics(nn.BatchNorm1d(5))),
        (8, 5, 7),
        "product",
    ),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layers(name):
    make, shape, step = LAYERS[name]
    audit(make(), shape, step)


AFTER_CONVOLUTION = {
    "group norm": lambda x: F.group_norm(x, 8),
    "wide group norm": lambda x: F.group_norm(x, 2),
    "instance norm": F.instance_norm,
    "batch statistics": lambda x: F.batch_norm(x, None, None, training=True),
    "layer norm of images": lambda x: F.layer_norm(x, x.shape[1:]),
    "layer norm of pixels": lambda x: F.layer_norm(x.movedim(1, -1), x.shape[1:2]),
    "local response norm": lambda x: F.local_response_norm(x, 3),
    "normalize": lambda x: F.normalize(x.flatten(2), dim=2),
    "variance": lambda x: x.var((2, 3)),
    "deviation": lambda x: torch.stack(torch.std_mean(x, (0, 2, 3))),
    "vector norm": lambda x: torch.linalg.vector_norm(x, dim=(2, 3)),
    "sum": lambda x: x.sum((2, 3)),
    "sum of lines": lambda x: x.sum(3),
    "mean": lambda x: x.mean((2, 3), keepdim=True),
    "mean of a part": lambda x: x[..., :64, :64].mul(1).mean((2, 3), keepdim=True),
    "logsumexp": lambda x: x.logsumexp((2, 3)),
    "cumsum": lambda x: x.flatten(2).cumsum(2),
    "spatial softmax": lambda x: x.flatten(2).softmax(2),
    "spatial log softmax": lambda x: x.flatten(2).log_softmax(2),
    "channel softmax": lambda x: x.softmax(1),
    "gram": lambda x: x.flatten(2) @ x.flatten(2).mT,
    "max pool": lambda x: F.max_pool2d(x, 3, 2, 1),
    "mean pool": lambda x: F.avg_pool2d(x, 32),
    "uneven pool": lambda x: F.adaptive_avg_pool2d(x, 3),
    "bilinear": lambda x: F.interpolate(x, (50, 50), mode="bilinear"),
    "bicubic": lambda x: F.interpolate(x, (50, 50), mode="bicubic"),
}


@pytest.mark.parametrize("name", AFTER_CONVOLUTION)
def test_what_follows_a_convolution(name):
    """The plan has the channels last by then, and eager has not."""
    exact = nn.Conv2d(8, 8, 1, groups=8, bias=False)
    nn.init.ones_(exact.weight)
    audit(nn.Sequential(exact, Call(AFTER_CONVOLUTION[name])), (1, 8, 128, 128), "window")


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("decomposes", [False, True])
def test_group_norm_of_a_bright_image(decomposes, layout):
    model = nn.Sequential(nn.Conv2d(3, 32, 3), nn.GroupNorm(32, 32)).requires_grad_(False)
    x = DATA["bright"]((1, 3, 256, 256))
    program = fxx.export.export(model, (torch.randn_like(x, memory_format=layout),))
    lowered = fxx.lower(program.run_decompositions() if decomposes else program)
    assert_close(lowered(x), model(x), rtol=0, atol=1e-3)


def attend(kind):
    def run(q, k, v):
        allowed = torch.ones(q.size(2), k.size(2), dtype=torch.bool).tril(-1)  # Row 0 has no key.
        masks = {"bool": allowed, "float": allowed.to(q.dtype).log()}
        return F.scaled_dot_product_attention(q, k, v, masks.get(kind), is_causal=kind == "causal")

    return run


@pytest.mark.parametrize("kind", ["none", "causal", "bool", "float"])
def test_attention(kind):
    audit(
        lambda x: attend(kind)(x[0] / x[0].abs().nanmedian(), x[1].sin(), x[2]),
        (3, 1, 2, 70, 8),
        "attention",
    )


@pytest.mark.parametrize(
    ("queries", "keys"), [(4, 4), (4, 6), (6, 4), (70, 70), (4, 600), (530, 530)]
)
@pytest.mark.parametrize("kind", ["causal", "bool", "float"])
def test_attention_with_an_unwritten_slot(kind, queries, keys):
    """A cache may hold anything where no query looks."""
    model = Call(attend(kind))
    inputs = [torch.randn(1, 2, length, 16) for length in (queries, keys, keys)]
    lowered = fxx.lower(model, tuple(inputs))
    assert ": call" not in lowered.plan()
    for part in (1, 2):
        for value in (math.nan, math.inf, -math.inf):
            dirty = [torch.randn_like(tensor) for tensor in inputs]
            dirty[part][:, :, -1] = value
            actual = lowered(*dirty)
            assert_close(actual, model(*dirty), equal_nan=True)
            if kind == "causal" and (part == 1 or keys > 512):
                assert actual[:, :, : min(keys - 1, 512)].isfinite().all()


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x @ torch.eye(x.shape[1]),
        lambda x: torch.ones(2, x.shape[0]) @ x,
        lambda x: F.pad(torch.ones(x.shape[1]), (1, 1)) + x.sum(),
        lambda x: x.long() / 3,
        lambda x: x.long().sqrt(),
    ],
)
def test_another_default_dtype_gives_eagers_result_or_an_error(function, dtype):
    shapes = (({0: fxx.export.Dim.AUTO, 1: fxx.export.Dim.AUTO},),)
    lowered = fxx.lower(Call(function), (torch.ones(2, 3),), dynamic_shapes=shapes)
    inputs = torch.rand(2, 3) * 9, torch.rand(5, 4) * 9
    torch.set_default_dtype(dtype)
    try:
        for x in inputs:
            try:
                actual = lowered(x)
            except RuntimeError as error:
                assert re.search("dtype|scalar type|exported with", str(error))  # noqa: PT017
                continue
            assert_close(actual, function(x))
    finally:
        torch.set_default_dtype(torch.float32)
    for x in inputs:
        assert_close(lowered(x), function(x))
        assert " steps on " in lowered.plan()
