"""The recorder and the executor on each device. The CPU runs these too, so that they stay right."""

import copy

import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map_only

import fxx
import zoo
from compile_helpers import cached_calls
from fxx.export import InputError
from helpers import Call, export, operators, other_inputs
from stress_helpers import CAPTURES, Net, check_capture

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])


def moved(tree, device):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), tree)


def both_ways(model, *args):
    compiled = fxx.compile(model, fullgraph=True)
    compiled(*args), compiled(*args)
    assert cached_calls(compiled) == 1
    return compiled, export(model, *args).module()


@on_each_device
@pytest.mark.parametrize("name", CAPTURES)
def test_every_capture(name, device):
    check_capture(name, Net().to(device), device)


@on_each_device
@pytest.mark.parametrize("name", ["resnet18", "llama"])
@torch.no_grad()
def test_real_model(name, device):
    case = zoo.MODELS[name]()
    model = case.module.to(device)
    (args, kwargs), (others, other_kwargs) = moved((case.inputs(2, 16), other_inputs(case)), device)
    compiled = fxx.compile(model, fullgraph=True)
    compiled(*args, **kwargs)
    expected = tree_leaves(model(*others, **other_kwargs))
    for module in (compiled, fxx.export.export(model, args, kwargs).module()):
        assert_close(tree_leaves(module(*others, **other_kwargs)), expected, rtol=1e-3, atol=1e-3)
    assert cached_calls(compiled) == 1


@on_each_device
def test_factories_and_transfers_keep_their_devices(device):
    def mixed(x):
        ramp = torch.arange(4, device=x.device) * torch.tensor(2.0) + torch.ones(4).to(x.device)
        return x + ramp, (x * 2).cpu(), torch.tensor([1.0, 2.0], device=x.device)

    x = torch.randn(4, device=device)
    for module in both_ways(mixed, torch.randn_like(x)):
        assert_close(module(x), mixed(x))


@on_each_device
def test_gradients_under_autocast(device):
    model, x = Net().to(device), torch.randn(3, 4, device=device)
    mixed = Call(torch.autocast(device, torch.bfloat16)(lambda x: model(x)))
    mixed.model = model

    def gradients(module):
        return torch.autograd.grad(module(x).float().sum(), list(module.parameters()))

    for module in both_ways(mixed, torch.randn_like(x)):
        assert_close(gradients(module), gradients(mixed))


@on_each_device
def test_random_numbers_come_from_the_devices_generator(device):
    def noisy(x):
        return torch.nn.functional.dropout(x) + torch.rand_like(x)

    x = torch.ones(64, device=device)
    for module in both_ways(noisy, x):
        results = [(torch.manual_seed(1), call(x), call(x))[1:] for call in (module, noisy)]
        assert_close(*results)


@on_each_device
def test_sizes_and_numbers_from_data(device):
    def positive(x):
        return x[x > 0] * x.max().item()

    example, x = torch.randn(2, 9, device=device)
    assert "item" in operators(export(positive, example))
    for module in both_ways(positive, example):
        assert_close(module(x), positive(x))


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=needs_gpu)])
def test_another_device_is_captured_anew_or_refused(device):
    model, x = Net(), torch.randn(3, 4)
    compiled = fxx.compile(lambda x: x + torch.ones(4, device=x.device), fullgraph=True)
    for given in (x, x, x.to(device), x.to(device)):
        assert compiled(given).device == given.device
    assert cached_calls(compiled) == 2
    program = export(copy.deepcopy(model).to(device), x.to(device))
    with pytest.raises(InputError, match=device):
        program.module()(x)


@pytest.mark.parametrize("name", ["resnet18", "swin_t", "vit", "lstm_tagger"])
@pytest.mark.parametrize("needs_gradients", [False, True])
def test_nothing_reads_the_values_on_a_device(name, needs_gradients):
    """On a GPU that would make the host wait, and on the meta device it raises."""
    case = zoo.MODELS[name]()
    model, (args, _) = case.module.to("meta").train(), moved(case.inputs(2, 16), "meta")
    with torch.set_grad_enabled(needs_gradients):
        expected = model(*args)
        for module in both_ways(model, *args):
            assert_close(module(*args), expected, check_stride=True)


def test_writes_on_a_device_are_taken_back_without_reading_it():
    def grow(state, x):
        state.add_(1)
        return x * 2 if len(x + 1) > 3 else x

    compiled, state = fxx.compile(grow, dynamic=True), torch.zeros(2, device="meta")
    for size in (2, 3, 5, 6):
        assert compiled(state, torch.ones(size, device="meta")).shape == (size,)
    assert (state._version, cached_calls(compiled)) == (4, 2)


@needs_gpu
def test_graphs_run_on_the_callers_stream():
    model, x = Net().cuda(), torch.zeros(3, 4, device="cuda")
    modules = both_ways(model, x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)  # Work on any other stream would read the zeros.
        x.normal_()
        for module in modules:
            assert_close(module(x), model(x))
