"""Real architectures: their graphs beside torch.fx's, and their results beside eager's."""

import pytest
import torch
import torch.fx
import torchvision

import fxx
import zoo
from fx_helpers import rows
from helpers import assert_same


@pytest.mark.parametrize("name", torchvision.models.list_models(torchvision.models))
@pytest.mark.filterwarnings("ignore:The default weight initialization")
def test_torchvision_graph_is_that_of_torch_fx(name, monkeypatch):
    for initializer in (
        "kaiming_uniform_",
        "kaiming_normal_",
        "normal_",
        "trunc_normal_",
        "xavier_uniform_",
    ):
        monkeypatch.setattr(torch.nn.init, initializer, lambda tensor, *args, **kwargs: tensor)
    model = torchvision.models.get_model(name)
    for training in (True, False):
        ours = fxx.symbolic_trace(model.train(training))
        attributes = set(vars(model))
        assert rows(ours.graph) == rows(torch.fx.symbolic_trace(model).graph)
        for constant in set(vars(model)) - attributes:
            delattr(model, constant)


def test_model_with_an_optional_mask_is_called_without_it():
    case = zoo.MODELS["vit"]()
    (x,), _ = case.inputs(2, 16)
    assert_same(fxx.symbolic_trace(case.module)(x), case.module(x))


@pytest.mark.parametrize("name", zoo.MODELS)
def test_zoo_model_traces_with_examples_and_takes_other_sizes(name):
    case = zoo.MODELS[name]()
    args, kwargs = case.inputs(2, 16)
    gm = fxx.symbolic_trace(case.module, example_inputs=args, example_kwargs=kwargs)
    assert len(gm.graph.find_nodes(op="call_module")) >= 2
    args, kwargs = case.inputs(3, 11)
    with torch.no_grad():
        actual, expected = gm(*args, **kwargs), case.module(*args, **kwargs)
    assert type(actual) is type(expected)
    assert_same(actual, expected)
