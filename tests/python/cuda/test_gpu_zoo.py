"""Real architectures on a GPU, through every way to run them."""

import copy
import io

import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import fxx
import gpu
import zoo
from compile_helpers import cached_calls
from cuda_helpers import on_gpu
from fxx.export import Dim
from helpers import other_inputs

# It branches on the values of its mask, so it fits no single graph.
WHOLE = [name for name in zoo.MODELS if name != "nn_transformer"]


def assert_agrees(module, model, inputs):
    args, kwargs = on_gpu(inputs)
    actual, expected = (tree_leaves(each(*args, **kwargs)) for each in (module, model))
    assert_close(actual, expected, rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize("name", zoo.MODELS)
def test_compile(name):
    case = zoo.MODELS[name]()
    model = case.module.cuda()
    for options in ({"backend": "exact"}, {}):
        compiled = fxx.compile(model, fullgraph=name in WHOLE, **options)
        for _ in range(7):
            assert_agrees(compiled, model, other_inputs(case))
        assert cached_calls(compiled) > 0
    for _ in range(5):
        assert_agrees(compiled, model, case.inputs(3, 9))


@pytest.mark.parametrize("name", WHOLE)
@pytest.mark.parametrize("way", ["static", "dynamic", "lower"])
def test_export(name, way):
    case = zoo.MODELS[name]()
    model, (args, kwargs) = case.module.cuda(), on_gpu(case.inputs(2, 16))
    shapes = case.dynamic_shapes(lambda _: Dim.AUTO) if way == "dynamic" else None
    program = fxx.export.export(model, args, kwargs, dynamic_shapes=shapes)
    inputs = case.inputs(3, 9) if shapes else other_inputs(case)
    if way == "lower":
        assert_agrees(fxx.lower(program), model, inputs)
        return
    file = io.BytesIO()
    fxx.export.save(program, file)
    for each in (program, fxx.export.load(io.BytesIO(file.getvalue()))):
        assert_agrees(each.module(), model, inputs)


@pytest.mark.parametrize("name", ["resnet18", "bert", "lstm_tagger"])
@pytest.mark.parametrize("uses_autocast", [False, True])
@torch.enable_grad()
def test_training(name, uses_autocast):
    """Backward runs on the GPU's own thread."""
    case = zoo.MODELS[name]()
    args, kwargs = on_gpu(case.inputs(2, 16))

    def gradients(wrap):
        torch.manual_seed(0)
        model = copy.deepcopy(case.module).cuda().train()

        def step():
            with torch.autocast("cuda", torch.bfloat16, enabled=uses_autocast):
                tree_leaves(model(*args, **kwargs))[0].float().square().mean().backward()

        step = wrap(step)
        for _ in range(4):
            step()
        return step, [p.grad for p in model.parameters()]

    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        step, actual = gradients(fxx.compile)
        assert_close(actual, gradients(lambda fn: fn)[1], rtol=1e-3, atol=1e-4)
    assert cached_calls(step) > 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_decoding_step_is_one_graph(dtype):
    model = zoo.MODELS["llama"]().module.to("cuda", dtype)
    compiled = fxx.compile(model, fullgraph=True)
    steps = [gpu.decoder(model, call) for call in (compiled, model)]
    tolerance = 1e-4 if dtype == torch.float32 else 3e-2
    assert_close(*([step() for _ in range(12)] for step in steps), rtol=tolerance, atol=tolerance)
    assert cached_calls(compiled) == 11


def test_generate_with_a_static_cache():
    model = zoo.MODELS["llama"]().module.cuda()
    compiled = fxx.compile(model)
    options = {"cache_implementation": "static", "disable_compile": True, "use_cache": True}
    for length in (5, 5, 9):
        prompt = torch.randint(3, zoo.VOCAB, (2, length), device="cuda")
        results = [
            each.generate(prompt, min_new_tokens=20, max_new_tokens=20, **options)
            for each in (compiled, model)
        ]
        assert torch.equal(*results)
    assert cached_calls(compiled) > 30
