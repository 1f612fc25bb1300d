"""Real architectures, and PyTorch's own samples of operators, when lowered."""

import pytest
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db

import fxx
import lowered_samples
import zoo
from export_helpers import assert_leaves_close
from helpers import is_torch_before, other_inputs
from operator_samples import EQUAL, HARMLESS, name_of

EXPORTABLE = [name for name in zoo.MODELS if name != "nn_transformer"]
LAYERS = ("linear", "addmm", "conv", "norm", "softmax", "attention", "pool")


@pytest.mark.parametrize("name", EXPORTABLE)
@torch.no_grad()
def test_model_equals_eager_on_native_kernels(name):
    case = zoo.MODELS[name]()
    static = fxx.lower(case.module, *case.inputs(2, 16))
    dynamic = fxx.lower(case.module, *case.inputs(2, 16), case.dynamic_shapes(fxx.export.Dim))
    calls = [(static, other_inputs(case)), *((dynamic, case.inputs(*n)) for n in ((3, 9), (1, 21)))]
    for lowered, (args, kwargs) in calls:
        actual, expected = lowered(*args, **kwargs), case.module(*args, **kwargs)
        assert type(actual) is type(expected)
        # On resnet50, eager itself is 1e-4 away from float64.
        assert_leaves_close(actual, expected, rtol=1e-4, atol=3e-4 if name == "resnet50" else 1e-4)
        assert ": product" in lowered.plan()
        ordinary = [line.split()[-1] for line in lowered.plan().splitlines() if ": call" in line]
        assert not [call for call in ordinary if any(layer in call for layer in LAYERS)]


@pytest.mark.parametrize("name", ["resnet18", "gpt2"])
@torch.no_grad()
def test_decomposed_program_is_lowered_too(name):
    case = zoo.MODELS[name]()
    lowered = fxx.lower(fxx.export.export(case.module, *case.inputs(2, 16)).run_decompositions())
    args, kwargs = other_inputs(case)
    assert_leaves_close(
        lowered(*args, **kwargs), case.module(*args, **kwargs), rtol=1e-3, atol=1e-4
    )
    assert not any(word in lowered.plan() for word in ("aten.addmm", "aten.conv", "aten.native_"))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("entry", [*op_db, *module_db][::12], ids=name_of)
def test_sample_calls_equal_eager(entry):
    if not lowered_samples.has_values(entry):
        pytest.skip("it has no samples with defined values on the CPU")
    if getattr(entry, "is_lazy", False) or entry.name.startswith("jiterator"):
        pytest.skip("export refuses lazy layers, and jiterator needs CUDA")
    found = lowered_samples.outcomes(entry, 2, dynamic=False)
    if is_torch_before("2.13") and name_of(entry) == "nn.BatchNorm3d":
        # Only there is it among the entries. Its sample without a momentum reads a tensor's value.
        assert found.pop("refused") == 1
    assert set(found) <= set(HARMLESS)
    assert found[EQUAL] > 0
