"""The examples that ship with `torch.export`."""

import copy
import warnings

import pytest
from torch._export.db.case import SupportLevel
from torch._export.db.examples import filter_examples_by_support_level

import fxx
from export_helpers import assert_leaves_close

EXAMPLES = filter_examples_by_support_level(SupportLevel.SUPPORTED)


@pytest.mark.parametrize("strict", [False, True], ids=["plain", "strict"])
@pytest.mark.parametrize("name", EXAMPLES)
def test_example(name, strict):
    case = EXAMPLES[name]
    model, kwargs = copy.deepcopy(case.model), case.example_kwargs or {}
    with warnings.catch_warnings(action="ignore"):
        options = {"dynamic_shapes": case.dynamic_shapes, "strict": strict}
        module = fxx.export.export(model, case.example_args, kwargs, **options).module()
        for args in filter(None, (case.example_args, case.extra_args)):
            actual = module(*copy.deepcopy(args), **kwargs)
            assert_leaves_close(actual, model(*copy.deepcopy(args), **kwargs))
