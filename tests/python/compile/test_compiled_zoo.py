"""Real architectures."""

import pytest
import torch
import torchvision
from torch import nn
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import fxx
import zoo
from compile_helpers import cached_calls, operators_in_graphs
from helpers import assert_same, other_inputs, other_values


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
    assert_same(report.result, expected)
    assert not torch.equal(tree_leaves(report.result)[0], tree_leaves(first)[0])


@pytest.mark.parametrize("name", [name for name in zoo.MODELS if name != "nn_transformer"])
@torch.no_grad()
def test_model_runs_on_kernels_at_fixed_and_at_varying_sizes(name):
    case = zoo.MODELS[name]()
    compiled = fxx.compile(case.module)
    for sizes in [(2, 16), (3, 9)]:
        args, kwargs = case.inputs(*sizes)
        for _ in range(3):
            compiled(*args, **kwargs)
        args, kwargs = other_values((args, kwargs))
        with torch.profiler.profile() as profile:
            actual = tree_leaves(compiled(*args, **kwargs))
        assert "fxx::product" in {event.name for event in profile.events()}
        for ours, theirs in zip(actual, tree_leaves(case.module(*args, **kwargs)), strict=True):
            assert_close(ours, theirs, rtol=0, atol=2e-4 * theirs.abs().max(), check_stride=True)


SIZES = [(2, 16), (3, 9), (1, 5), (4, 1), (1, 1), (5, 12), (2, 20), (3, 2), (6, 7), (1, 31)]


@pytest.mark.parametrize("name", zoo.MODELS)
@torch.no_grad()
def test_ten_sizes_take_at_most_three_graphs_per_segment(name):
    case = zoo.MODELS[name]()
    compiled = fxx.compile(case.module, backend="exact")
    for sizes in SIZES:
        args, kwargs = case.inputs(*sizes)
        assert_same(compiled(*args, **kwargs), case.module(*args, **kwargs))
    report = fxx.explain(compiled)(*args, **kwargs)
    assert report.reasons == report.breaks
    assert len(report.breaks) == (name == "nn_transformer")  # It compares its mask with another.
    assert report.graph_count <= 3 * (1 + len(report.breaks))
    assert report.cached_calls >= len(SIZES) + 1 - 3


@torch.no_grad()
def test_detector_runs_mostly_in_graphs():
    torch.manual_seed(0)
    model = torchvision.models.detection.fasterrcnn_mobilenet_v3_large_320_fpn(
        weights_backbone=None, num_classes=4, min_size=96, max_size=128, rpn_score_thresh=0.0
    ).eval()
    calls = [([torch.rand(3, 60 + 7 * i, 80 - 3 * i), torch.rand(3, 64, 64)],) for i in range(3)]
    share, _ = operators_in_graphs(model, *calls[:2])
    assert share >= 0.9
    compiled = fxx.compile(model, backend="exact")
    for args in calls * 2:
        expected = model(*args)
        assert len(expected[0]["boxes"]) > 0
        assert_same(compiled(*args), expected)
    assert cached_calls(compiled) > 0


class Experts(nn.Module):
    """Each token goes to two of six experts, and an expert that gets none is skipped."""

    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(16, 6)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16)) for _ in range(6)
        )

    def forward(self, x):
        weights, chosen = self.gate(x).softmax(-1).topk(2)
        result = torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            token, rank = torch.where(chosen == number)
            if token.numel() > 0:
                result.index_add_(0, token, expert(x[token]) * weights[token, rank, None])
        return x + result


class ListedExperts(Experts):
    def forward(self, x):
        weights, chosen = self.gate(x).softmax(-1).max(-1)
        result = x.clone()
        for number in chosen.unique().tolist():
            mask = chosen == number
            result[mask] += self.experts[number](x[mask]) * weights[mask].unsqueeze(-1)
        return result


@pytest.mark.parametrize("kind", [Experts, ListedExperts])
@torch.no_grad()
def test_mixture_that_routes_in_python_runs_mostly_in_graphs(kind):
    torch.manual_seed(0)
    model = nn.Sequential(kind(), kind(), kind())
    calls = [(torch.randn(tokens, 16),) for tokens in (2, 9, 30, 1)]
    share, compiled = operators_in_graphs(model, *calls)
    assert share >= 0.9
    for version in (compiled, fxx.compile(model, backend="exact")):
        for tokens in (3, 12, 1, 40, 7, 5):
            x = torch.randn(tokens, 16)
            assert_same(version(x), model(x))
        assert cached_calls(version) > 0


@pytest.mark.parametrize("name", ["llama", "gpt2"])
@torch.no_grad()
def test_generate_with_a_compiled_forward(name):
    model = zoo.MODELS[name]().module
    options = {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False, "use_cache": True}
    prompts = [zoo.tokens(batch, length) for batch, length in [(1, 5), (1, 9), (2, 4)]]
    expected = [model.generate(ids, **options) for ids in prompts]
    model.forward = compiled = fxx.compile(model.forward, dynamic=True, fullgraph=True)
    assert_same([model.generate(ids, **options) for ids in prompts], expected)
    assert cached_calls(compiled) == 3 * 6 - 2


@pytest.mark.parametrize(
    ("name", "checkpointing"),
    [("resnet18", False), ("lstm_tagger", False), ("gpt2", False), ("gpt2", True)],
)
def test_gradients_in_training_mode_equal_eagers(name, checkpointing):
    case = zoo.MODELS[name]()
    if checkpointing:
        case.module.gradient_checkpointing_enable()
    compiled = fxx.compile(case.module.train(), backend="exact", fullgraph=True)
    args, kwargs = other_inputs(case)
    gradients = []
    for net in (compiled, compiled, compiled, case.module):
        torch.manual_seed(1)
        loss = tree_leaves(net(*args, **kwargs))[0].square().mean()
        gradients.append(torch.autograd.grad(loss, list(case.module.parameters())))
    assert cached_calls(compiled) > 0
    assert_same(gradients[2], gradients[3])


@torch.no_grad()
def test_cache_and_hidden_states_as_results():
    case = zoo.MODELS["llama"]()
    compiled = fxx.compile(case.module, backend="exact", fullgraph=True)
    options = {"use_cache": True, "output_hidden_states": True}
    case.module(zoo.tokens(2, 5), **options)  # The first such call installs hooks.
    for seed in range(3):
        ids = zoo.tokens(2, 5, seed=seed)
        actual, expected = compiled(ids, **options), case.module(ids, **options)
        assert_same(actual.hidden_states, expected.hidden_states)
        step = ids[:, :1]
        assert_same(
            compiled(step, past_key_values=actual.past_key_values).logits,
            case.module(step, past_key_values=expected.past_key_values).logits,
        )
        assert_same(actual.past_key_values.layers[3].keys, expected.past_key_values.layers[3].keys)
    assert cached_calls(compiled) == 4
