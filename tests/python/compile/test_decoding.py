"""`generate` on compiled models: caches, batches, beams, experts and quantized weights."""

import copy
import ctypes
import re

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torchao import quantization
from torchao.utils import unwrap_tensor_subclass

import fxx
from compile_helpers import cached_calls
from language_models import prompt, tiny
from measure import peak_bytes

INT8 = quantization.Int8WeightOnlyConfig()
INT4 = quantization.IntxWeightOnlyConfig(torch.int4, quantization.PerGroup(32))


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


def generate(model, ids, **options):
    """The tokens and the scores."""
    options |= {"max_new_tokens": 12, "return_dict_in_generate": True, "output_logits": True}
    result = model.generate(ids, attention_mask=ids != 0, do_sample=False, **options)
    return result.sequences, torch.stack(result.logits)


def compiled(model):
    twin = copy.deepcopy(model)
    twin.forward = fxx.compile(twin.forward)
    return twin


def steps_of(work):
    """How often each kind of step or operator runs."""
    with torch.profiler.profile(acc_events=True) as profiler:
        work()
    return {event.key: event.count for event in profiler.key_averages()}


def padded():
    ids = prompt(3, 7)
    ids[0, :4] = ids[2, :1] = 0
    return ids


CALLS = {
    "growing": (lambda: prompt(1, 5), {}),
    "static": (lambda: prompt(1, 5), {"cache_implementation": "static"}),
    "padded": (padded, {}),
    "padded and static": (padded, {"cache_implementation": "static"}),
    "beams": (lambda: prompt(2, 4), {"num_beams": 3}),
}


@pytest.mark.parametrize("name", CALLS)
def test_every_token_runs_on_kernels(name):
    model, (make, options) = tiny(), CALLS[name]
    fast = compiled(model)
    for _ in range(4):
        ids = make()
        assert_close(*(generate(m, ids, **options) for m in (fast, model)), rtol=1e-4, atol=1e-4)
    steps = steps_of(lambda: generate(fast, ids, **options))
    assert steps["fxx::product"] == 12 * 15
    assert not steps.keys() & {"aten::linear", "aten::scaled_dot_product_attention"}


def test_a_length_that_is_new_needs_no_plan():
    model = tiny()
    fast = compiled(model)
    for length in (3, 4, 3):
        generate(fast, prompt(1, length))
    ids = prompt(1, 50)
    steps = steps_of(lambda: generate(fast, ids))
    assert steps["fxx::product"] >= 11 * 15
    assert_close(generate(fast, ids), generate(model, ids), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("config", [None, INT8, INT4], ids=["plain", "int8", "int4"])
def test_narrow_weights_are_as_near_to_float64_as_eagers(config, dtype):
    model, ids = tiny().to(dtype), prompt(1, 14)
    exact = copy.deepcopy(model).double()
    if config is not None:
        quantization.quantize_(model, config)
        for layer, twin in zip(model.modules(), exact.modules(), strict=True):
            if isinstance(layer, nn.Linear):
                twin.weight.data = layer.weight.dequantize().double()

    def scores(module):
        result = module(ids[:, :4], use_cache=True)
        steps = [module(ids[:, [i]], cache=result.cache, use_cache=True) for i in range(4, 14)]
        return torch.cat([step.logits for step in steps], 1).double()

    fast, expected = fxx.compile(model, options={"freezing": True}), exact(ids).logits[:, 4:]
    ours = [scores(fast) for _ in range(4)][-1]
    assert (ours - expected).norm() <= 1.5 * (scores(model) - expected).norm() + 1e-4
    assert steps_of(lambda: scores(fast))["fxx::product"] == 11 * 15


def test_only_the_chosen_experts_are_read():
    model, ids = tiny("Mixtral", num_local_experts=8, num_hidden_layers=1), prompt(1, 1)
    fast, chosen = fxx.compile(model), []
    hook = model.model.layers[0].mlp.gate.register_forward_hook(lambda *c: chosen.append(c[2][2]))
    expected = model(ids).logits
    hook.remove()
    idle = [expert for expert in range(8) if expert not in chosen[0]]
    for weight in model.model.layers[0].mlp.experts.parameters():
        weight[idle] = torch.nan
    for _ in range(4):
        assert_close(fast(ids).logits, expected, rtol=1e-4, atol=1e-4)


def quantized_layer(config):
    model = nn.Sequential(nn.Linear(64, 48), nn.ReLU(), nn.Linear(48, 32, bias=False))
    quantization.quantize_(model, config, lambda layer, _: layer is model[0])
    return model


CHANGES = {
    "codes": lambda weight: weight.qdata.data[3].fill_(-7),
    "codes of more bits": lambda weight: weight.qdata.data[3].fill_(100),
    "scales": lambda weight: weight.scale.data.mul_(3),
    "zeros": lambda weight: weight.zero_point.data.add_(2),
    "through NumPy": lambda weight: weight.qdata.numpy().fill(1),
    "other memory": lambda weight: weight.qdata.set_(torch.ones_like(weight.qdata)),
}


@pytest.mark.parametrize("freezing", [False, True])
def test_only_freezing_packs_a_weight(freezing):
    model, x = quantized_layer(INT4), torch.randn(1, 64)
    fast = fxx.compile(model, options={"freezing": freezing})
    for _ in range(5):
        assert_close(fast(x), model(x), rtol=1e-4, atol=1e-4)
    assert torch._C._is_cow_tensor(model[0].weight.qdata) == freezing


def test_a_pointer_that_was_taken_earlier_still_writes():
    model, x = quantized_layer(INT4), torch.ones(1, 64)
    fast, codes = fxx.compile(model), model[0].weight.qdata
    alias, last = (
        torch.from_dlpack(codes),
        ctypes.c_int8.from_address(codes.data_ptr() + 48 * 64 - 1),
    )
    for code in (7, -8, 3):
        for _ in range(5):
            assert_close(fast(x), model(x), rtol=1e-4, atol=1e-4)
        alias[::2].fill_(code)
        last.value = code
    assert "in groups of 32" in fxx.explain(fast)(x).plans[0]


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_packed_weight_follows_every_change(change):
    model, x = quantized_layer(INT4), torch.randn(1, 64)
    fast = fxx.compile(model, options={"freezing": True})
    for _ in range(3):
        for _ in range(5):
            assert_close(fast(x), model(x), rtol=1e-4, atol=1e-4)
        change(model[0].weight)
    assert "in groups of 32" in fxx.explain(fast)(x).plans[0]


def test_an_array_that_was_taken_earlier_still_writes():
    model, x = quantized_layer(INT4), torch.randn(1, 64)
    fast, codes = fxx.compile(model, options={"freezing": True}), model[0].weight.qdata.numpy()
    for code in (1, -3):
        for _ in range(5):
            assert_close(fast(x), model(x), rtol=1e-4, atol=1e-4)
        codes.fill(code)


@pytest.mark.parametrize("unwraps", [False, True])
@pytest.mark.parametrize("config", [INT8, INT4], ids=["int8", "int4"])
def test_lowering_keeps_quantized_weights_small(config, unwraps):
    model = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 8)).eval()
    quantization.quantize_(model, config)
    expected = model(x := torch.randn(2, 32))
    lowered = fxx.lower(unwrap_tensor_subclass(model) if unwraps else model, (torch.randn(2, 32),))
    assert_close(lowered(x), expected)
    assert len(re.findall("product.*int8 weights", lowered.plan())) == 2
    program = lowered.program()
    state = {**program.state_dict, **program.constants}
    assert sum(tensor.nbytes for tensor in state.values()) < 2 * (32 * 32 + 32 * 8)


WRITES = {
    "index_copy_": lambda cache, at, x: cache.index_copy_(1, at, x),
    "subscript": lambda cache, at, x: cache.__setitem__((slice(None), at), x),
    "twice, through a view": lambda cache, at, x: [
        cache[row].index_put_((at,), x[0], accumulate=True) for row in (0, 0, 1)
    ],
    "and all of it": lambda cache, at, x: cache.index_copy_(1, at, x).mul_(2),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_failure_after_a_write_to_a_cache_takes_it_back(write):
    def step(cache, at, x, row):
        try:
            before = cache.sum()
            write(cache, at, x)
            at += 1
            return cache.index_select(0, row).sum() + before
        except IndexError:
            return before

    outcomes = []
    for version in (step, fxx.compile(step, fullgraph=True)):
        torch.manual_seed(0)
        cache, at = torch.randn(2, 6), torch.tensor([0, 0])[:1]
        rows = [torch.tensor([row]) for row in (0, 1, 0, 9, 1, 9, 0, 0)]
        results = [version(cache, at, torch.randn(2, 1), row) for row in rows]
        outcomes.append((results, cache, at))
    assert_close(*outcomes)
    assert cached_calls(version) >= 3


def test_a_step_does_not_copy_its_cache():
    def step(cache, at, x, row):
        cache.index_copy_(0, at, x)
        return cache[:4].index_select(0, row)

    fast, arguments = fxx.compile(step), (torch.tensor([1]), torch.ones(1, 8), torch.tensor([1]))
    cache = torch.zeros(10_000, 8)
    for _ in range(3):
        assert_close(fast(cache, *arguments), torch.ones(1, 8))
    assert peak_bytes(fast, ((cache, *arguments), {})) < cache.nbytes / 10
