"""The operators of quantized graphs, against the same arithmetic in float64."""

import platform
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import fxx  # noqa: F401

int8 = torch.ops.fxx_int8
UNIT = torch.tensor([1.0, 0.0])


@pytest.fixture(params=["onednn", "plain"])
def _each_kernel(request):
    with torch.backends.mkldnn.flags(enabled=request.param == "onednn", allow_tf32=None):
        yield


def codes(*sizes):
    return torch.randint(256, sizes, dtype=torch.uint8)


def decoded(tensor, grid):
    return (tensor.double() - grid[1]) * grid[0]


def random_grid(rng, scale):
    return torch.tensor([scale, rng.choice([0, 0, 77, 255])])


def random_layer(rng):
    """An operator, its arguments, and its result before the epilogue."""
    spatial = rng.choice([0, 1, 2, 2, 2, 3])
    groups = rng.choice([1, 1, 2, 5, 16]) if spatial else 1
    inputs, outputs = rng.choice([(1, 1), (1, 2), (3, 5), (4, 8), (8, 4), (17, 33)])
    kernel, stride, dilation = ([rng.randint(1, 3) for _ in range(spatial)] for _ in range(3))
    padding = [rng.choice([0, 1, 1, 4]) for _ in range(spatial)]
    batch = rng.choice([[], [0], [1], [1], [3], [2] if spatial else [2, 3, 2]])
    sizes = [
        max((k - 1) * d + rng.choice([1 - 2 * p, 1, 2, 9]), 1)
        for k, d, p in zip(kernel, dilation, padding, strict=True)
    ]
    x, grid = codes(*batch, groups * inputs, *sizes), random_grid(rng, 0.02)
    weight = torch.randint(-64, 65, (groups * outputs, inputs, *kernel), dtype=torch.int8)
    scale, bias = torch.randn(len(weight)) / 64 / weight[0].numel() ** 0.5, torch.randn(len(weight))
    scale[0] *= rng.choice([0, 1])
    floats = weight * scale.double().view(-1, *[1] * (spatial + 1))
    window = (stride, padding, dilation, groups) if spatial else ()
    function = (F.linear, F.conv1d, F.conv2d, F.conv3d)[spatial]
    expected = function(decoded(x, grid), floats, bias.double(), *window)
    return int8.conv if spatial else int8.linear, (x, grid, weight, scale, bias, *window), expected


def check_random_layer(seed):
    rng = random.Random(seed)
    operator, args, expected = random_layer(rng)
    low, high = rng.choice([(None, None), (0.0, None), (0.0, None), (0.0, 6.0), (-1.0, 1.0)])
    kwargs = {"min": low, "max": high}
    shape = rng.choice([expected.shape] * 4 + [expected.shape[-1:], (2, *expected.shape)])
    if (kind := rng.choice([None, "bytes", "floats"])) == "bytes":
        kwargs |= {"residual": codes(*shape), "residual_grid": random_grid(rng, 0.01)}
        expected = expected + decoded(kwargs["residual"], kwargs["residual_grid"])
    elif kind == "floats":
        kwargs["residual"] = torch.randn(shape)
        expected = expected + kwargs["residual"]
    expected = expected.clamp(-torch.inf if low is None else low, high)
    if gives_bytes := rng.random() < 0.6:
        kwargs["output_grid"] = scale, zero_point = random_grid(rng, 0.02)
        expected = (expected / scale + zero_point).clamp(0, 255)

    residual = kwargs["residual"].clone() if kind else None
    actual = operator(*args, **kwargs)
    assert actual.dtype == (torch.uint8 if gives_bytes else torch.float32)
    assert_close(actual.double(), expected, rtol=0, atol=0.51 if gives_bytes else 1e-4)
    assert_close(kwargs.get("residual"), residual, rtol=0, atol=0)
    on_meta = torch.utils._pytree.tree_map_only(
        torch.Tensor, lambda t: t.to("meta"), (args, kwargs)
    )
    predicted = operator(*on_meta[0], **on_meta[1])
    assert (predicted.shape, predicted.dtype) == (actual.shape, actual.dtype)
    strides = zip(actual.shape, actual.stride(), predicted.stride(), strict=True)
    assert actual.numel() == 0 or all(size == 1 or a == b for size, a, b in strides)


@pytest.mark.usefixtures("_each_kernel")
def test_random_layers():
    for seed in range(300):
        check_random_layer(seed)


@pytest.mark.parametrize(
    ("sizes", "kernel", "stride"),
    [((8, 11, 3), (3, 3), [1, 2]), ((32, 9, 16), (2, 8), [2, 8]), ((48, 7, 32), (3, 4), [3, 4])],
)
def test_strides_that_onednn_gets_wrong_on_amx(sizes, kernel, stride):
    weight = torch.randint(-4, 5, (16, sizes[0], *kernel), dtype=torch.int8)
    rest = (torch.ones(16), torch.zeros(16), stride, [0, 0], [1, 1], 1)
    for x in (codes(2, *sizes).zero_(), codes(2, *sizes)):
        state = torch.get_rng_state()
        actual = int8.conv(x, UNIT, weight, *rest)
        assert_close(actual, F.conv2d(x.float(), weight.float(), stride=stride))
        assert torch.equal(torch.get_rng_state(), state)


def uses_onednn(function, *args):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        function(*args)
    return "onednn::qconv_pointwise" in {event.name for event in profiler.events()}


@pytest.mark.parametrize(
    ("sizes", "kernel", "stride", "padding", "dilation"),
    [
        ((33, 2, 41), (3, 3), [3, 1], [4, 1], [3, 1]),
        ((8, 1, 8, 8), (2, 2, 2), [1, 1, 1], [1, 1, 1], [2, 2, 2]),
        ((8, 9, 2), (1, 2), [1, 1], [0, 2], [1, 3]),
        ((8, 9, 9), (1, 1), [1, 1], [1, 0], [1, 1]),
    ],
)
def test_windows_that_miss_the_input_stay_away_from_onednn(
    sizes, kernel, stride, padding, dilation
):
    """It crashes on them with AMX."""
    x, weight = codes(1, *sizes), torch.randint(-4, 5, (64, sizes[0], *kernel), dtype=torch.int8)
    args = x, UNIT, weight, torch.ones(64), torch.ones(64), stride, padding, dilation, 1
    convolve = F.conv2d if len(kernel) == 2 else F.conv3d
    assert_close(int8.conv(*args), convolve(x.float(), weight.float(), *args[4:]))
    assert not uses_onednn(int8.conv, *args)


def plain_linear(x, weight):
    return int8.linear(x, UNIT, weight, torch.ones(len(weight)), torch.zeros(len(weight)))


@pytest.mark.parametrize("extreme", [64, -64, 127, -128])
def test_the_largest_products_do_not_saturate(extreme):
    x, weight = torch.full((4, 64), 255).byte(), torch.full((8, 64), extreme).char()
    assert (plain_linear(x, weight) == 64 * 255 * extreme).all()


def test_long_sums_do_not_overflow():
    x, weight = torch.full((1, 1 << 18), 128).byte(), torch.full((2, 1 << 18), 64).char()
    assert (plain_linear(x, weight) == 2.0**31).all()


def test_the_kernel_is_onednns():
    x, weight = codes(3, 16), torch.ones(8, 16, dtype=torch.int8)
    is_expected = torch.backends.mkldnn.is_available() and platform.machine() == "x86_64"
    assert uses_onednn(plain_linear, x, weight) == is_expected
    dilated = torch.ones(8, 8, 3, 3).char(), torch.ones(8), torch.ones(8), [1, 1], [2, 2], [2, 2], 1
    assert uses_onednn(int8.conv, codes(1, 8, 9, 9), UNIT, *dilated) == is_expected


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_weight_is_packed_again_when_it_changes(mode):
    with mode():
        x, weight = codes(3, 16), torch.ones(8, 16, dtype=torch.int8)
        changes = (lambda: None, weight.neg_, lambda: weight.set_(weight * 3), weight[2].zero_)
        for change in (*changes, lambda: weight.data.add_(1), lambda: weight.numpy().fill(5)):
            change()
            assert_close(plain_linear(x, weight), x.float() @ weight.float().T)


@pytest.mark.parametrize("alias", [torch.Tensor.numpy, np.from_dlpack])
@pytest.mark.parametrize("is_shared", [False, True])
@pytest.mark.parametrize("is_early", [False, True])
def test_an_array_of_the_weight_may_write_at_any_time(is_early, is_shared, alias):
    x, weight = codes(3, 16), torch.ones(8, 16, dtype=torch.int8)
    weight = weight._lazy_clone() if is_shared else weight
    if not is_early:
        plain_linear(x, weight)
    array = alias(weight)
    for value in (1, 2, 3):
        array.fill(value)
        assert_close(plain_linear(x, weight), x.float() @ weight.float().T)


def test_a_new_weight_is_not_taken_for_a_freed_one():
    x = codes(3, 16)
    for value in range(20):
        assert_close(
            plain_linear(x, torch.full((1, 16), value).char()), x.sum(1, True) * 1.0 * value
        )


def test_threads_share_weights():
    x, weights = codes(5, 32), [torch.randint(-64, 64, (8, 32)).char() for _ in range(4)] * 20
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda weight: plain_linear(x, weight), weights))
    assert_close(results, [x.float() @ weight.float().T for weight in weights])


def test_max_pool():
    rng = random.Random(0)
    for _ in range(100):
        spatial = rng.randint(1, 3)
        kernel, stride, dilation = ([rng.randint(1, 3) for _ in range(spatial)] for _ in range(3))
        window = kernel, stride, [rng.randint(0, size // 2) for size in kernel], dilation
        x = codes(*rng.choice([[], [2]]), 3, *(rng.randint(7, 10) for _ in range(spatial)))
        expected = (F.max_pool1d, F.max_pool2d, F.max_pool3d)[spatial - 1](x.float(), *window)
        assert_close(int8.max_pool(x, *window), expected.byte())


def test_quantize_rounds_and_saturates():
    grid = torch.tensor([0.5, 10])
    x = torch.tensor([0, 0.2, 0.3, -0.3, -9, 1e30, torch.inf, -torch.inf]).repeat(20)
    expected = torch.tensor([10, 10, 11, 9, 0, 255, 255, 0], dtype=torch.uint8).repeat(20)
    assert_close(int8.quantize(x, grid), expected)
    assert_close(int8.quantize(x[::2], grid), expected[::2])


@pytest.mark.parametrize("position", [0, 100, 198])
def test_no_byte_stands_for_nan(position):
    for value, finite in ((torch.nan, False), (-torch.nan, False), (-torch.inf, True)):
        x = torch.randn(200)
        x[position] = value
        for view in (x, x[::2]):
            with pytest.raises(RuntimeError, match="no byte stands"):
                int8.quantize(view, UNIT, finite)


@pytest.mark.usefixtures("_each_kernel")
@pytest.mark.parametrize("low", [None, 0.0, -1.0])
def test_a_nan_in_a_residual_is_not_lost(low):
    layer = codes(3, 16), UNIT, torch.ones(8, 16).char(), torch.ones(8), torch.zeros(8)
    residual = torch.randn(3, 8).index_fill(1, torch.tensor(2), torch.nan)
    assert int8.linear(*layer, residual=residual, min=low).isnan().equal(residual.isnan())
    with pytest.raises(RuntimeError, match="no byte stands"):
        int8.linear(*layer, residual=residual, min=low, output_grid=UNIT)


def test_bad_arguments():
    x, weight, ones = codes(1, 2, 4, 4), torch.ones(3, 2, 3, 3).char(), torch.ones(3)
    good = [x, UNIT, weight, ones, ones, [1, 1], [0, 0], [1, 1], 1]
    for index, value, message in [
        (0, x.float(), "input of an int8 operator must be Byte"),
        (0, x[:, :1], "must have 2 channels"),
        (0, x[..., :2], "too small"),
        (0, x[0, 0], "must have 3 or 4 dimensions"),
        (1, torch.zeros(2), "positive scale"),
        (1, UNIT.double(), "cannot change its dtype"),
        (3, ones[:2], "each of the 3 output channels"),
        (4, ones * torch.nan, "must be finite"),
        (5, [0, 1], "stride must be 2 numbers of at least 1"),
        (8, 2, "cannot convolve 2 groups"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            int8.conv(*good[:index], value, *good[index + 1 :])
