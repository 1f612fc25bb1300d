"""Real architectures, each in one graph."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import fxx
import zoo
from compile_helpers import cached_calls
from helpers import other_inputs


@pytest.mark.parametrize("name", [name for name in zoo.MODELS if name != "nn_transformer"])
@torch.no_grad()
def test_model_is_one_graph_that_is_reused_and_equals_eager(name):
    case = zoo.MODELS[name]()
    explain = fxx.explain(fxx.compile(case.module, fullgraph=True))
    args, kwargs = case.inputs(2, 16)
    first = explain(*args, **kwargs).result
    args, kwargs = other_inputs(case)
    report, expected = explain(*args, **kwargs), case.module(*args, **kwargs)
    assert (report.graph_count, report.cached_calls) == (1, 1)
    assert type(report.result) is type(expected)
    assert_close(report.result, expected)
    assert not torch.equal(tree_leaves(report.result)[0], tree_leaves(first)[0])


def test_check_of_a_mask_runs_eagerly():
    case = zoo.MODELS["nn_transformer"]()
    args, kwargs = case.inputs(2, 16)
    report = fxx.explain(case.module)(*args, **kwargs)
    assert_close(report.result, case.module(*args, **kwargs))
    assert "_detect_is_causal_mask" in report.reasons[0]


@pytest.mark.parametrize(
    ("name", "checkpointing"),
    [("resnet18", False), ("lstm_tagger", False), ("gpt2", False), ("gpt2", True)],
)
def test_gradients_in_training_mode_equal_eagers(name, checkpointing):
    case = zoo.MODELS[name]()
    if checkpointing:
        case.module.gradient_checkpointing_enable()
    compiled = fxx.compile(case.module.train(), fullgraph=True)
    args, kwargs = other_inputs(case)
    gradients = []
    for net in (compiled, compiled, compiled, case.module):
        torch.manual_seed(1)
        loss = tree_leaves(net(*args, **kwargs))[0].square().mean()
        gradients.append(torch.autograd.grad(loss, list(case.module.parameters())))
    assert cached_calls(compiled) > 0
    assert_close(gradients[2], gradients[3])


@torch.no_grad()
def test_cache_and_hidden_states_as_results():
    case = zoo.MODELS["llama"]()
    compiled = fxx.compile(case.module, fullgraph=True)
    options = {"use_cache": True, "output_hidden_states": True}
    case.module(zoo.tokens(2, 5), **options)  # The first such call installs hooks.
    for seed in range(3):
        ids = zoo.tokens(2, 5, seed=seed)
        actual, expected = compiled(ids, **options), case.module(ids, **options)
        assert_close(actual.hidden_states, expected.hidden_states)
        step = ids[:, :1]
        assert_close(
            compiled(step, past_key_values=actual.past_key_values).logits,
            case.module(step, past_key_values=expected.past_key_values).logits,
        )
        assert_close(actual.past_key_values.layers[3].keys, expected.past_key_values.layers[3].keys)
    assert cached_calls(compiled) == 4
