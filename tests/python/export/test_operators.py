"""Shapes, dtypes, strides and replayed values on torch's own samples of its operators."""

import pytest

from operator_samples import DTYPES, EQUAL, HARMLESS, RESIZED, SKIPPED, module_db, op_db, outcomes

# At least one for each native rule, and some for the composite kernels and the meta kernels.
NAMES = [
    "add",
    "div.floor_rounding",
    "pow",
    "rsub",
    "eq",
    "abs",
    "angle",
    "sin",
    "where",
    "clamp",
    "masked_fill",
    "frexp",
    "floor_divide",
    "polar",
    "view",
    "reshape",
    "transpose",
    "t",
    "permute",
    "expand",
    "squeeze",
    "unsqueeze",
    "select",
    "narrow",
    "unfold",
    "unbind",
    "split",
    "split_with_sizes",
    "as_strided",
    "diagonal",
    "view_as_complex",
    "conj",
    "contiguous",
    "zeros",
    "full",
    "full_like",
    "new_zeros",
    "arange",
    "linspace",
    "eye",
    "repeat",
    "flip",
    "clone",
    "to",
    "sum",
    "mean",
    "prod",
    "amax",
    "var",
    "std_mean",
    "any",
    "all",
    "argmax",
    "max.reduction_with_dim",
    "aminmax",
    "kthvalue",
    "cumsum",
    "cummax",
    "softmax",
    "sort",
    "topk",
    "histc",
    "linalg.vector_norm",
    "logsumexp",
    "mm",
    "addmm",
    "baddbmm",
    "geqrf",
    "istft",
    "dot",
    "matmul",
    "einsum",
    "nn.functional.linear",
    "nn.functional.conv2d",
    "nn.functional.conv3d",
    "nn.functional.conv_transpose2d",
    "nn.functional.batch_norm",
    "nn.functional.layer_norm",
    "nn.functional.group_norm",
    "nn.functional.rms_norm",
    "nn.functional.glu",
    "nn.functional.logsigmoid",
    "nn.functional.adaptive_avg_pool2d",
    "nn.functional.max_pool2d",
    "nn.functional.max_pool3d",
    "nn.functional.avg_pool2d",
    "nn.functional.pad.constant",
    "nn.functional.pad.reflect",
    "nn.functional.pad.replicate",
    "nn.functional.pixel_shuffle",
    "nn.functional.interpolate.bilinear",
    "nn.functional.embedding",
    "nn.functional.embedding_bag",
    "nn.functional.one_hot",
    "nn.functional.dropout",
    "nn.functional.scaled_dot_product_attention",
    "nn.functional.grid_sample",
    "cat",
    "stack",
    "__getitem__",
    "index_select",
    "index_put",
    "gather",
    "scatter_add",
    "tril",
    "roll",
    "searchsorted",
    "nonzero",
    "masked_select",
    "repeat_interleave",
    "linalg.inv",
    "linalg.eig",
    "nn.functional.max_unpool2d",
    "normal",
    "ldexp",
    "nn.functional.conv1d",
    "nn.functional.conv_transpose3d",
    "_batch_norm_with_update",
    "fft.fftn",
    "fft.hfft",
    "fft.hfft2",
    "fft.hfftn",
    "fft.irfft",
    "fft.irfft2",
    "fft.irfftn",
    "fft.rfft2",
    "fft.rfftn",
]
# Their first samples have no tensor with a size, or sizes that other arguments fix.
NOT_RESIZED = [
    *("zeros", "full", "arange", "linspace", "eye", "histc", "linalg.vector_norm", "searchsorted"),
    *("unbind", "split_with_sizes"),
]
MODULES = [
    e for i, e in enumerate(module_db) if (i % 4 == 0 or "Margin" in e.name) and not e.is_lazy
]
OPERATORS = {op.full_name: op for op in op_db}


def assert_equal_to_eager(found):
    assert set(found) <= set(HARMLESS)
    assert found[EQUAL] > 0


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.sweep
def test_operator(name):
    found = outcomes(OPERATORS[name], limit=12)
    assert_equal_to_eager(found)
    assert found[EQUAL] > found[SKIPPED]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.sweep
def test_operator_with_dynamic_sizes(name):
    entry = OPERATORS[name]
    dtype = next(dtype for dtype in DTYPES if dtype in entry.supported_dtypes("cpu"))
    found = outcomes(entry, limit=5, dynamic=True, dtypes=[dtype])
    assert_equal_to_eager(found)
    assert found[RESIZED] > 0 or name in NOT_RESIZED, found


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("entry", MODULES, ids=lambda entry: entry.name)
@pytest.mark.sweep
def test_module(entry, dynamic):
    limit = None if "Margin" in entry.name else 2
    assert_equal_to_eager(outcomes(entry, limit=limit, dynamic=dynamic))
