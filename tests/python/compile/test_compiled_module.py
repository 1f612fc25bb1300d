"""To any library, a compiled module is the model."""

import copy
import functools
import inspect
import pickle
import types

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.testing import assert_close

import fxx
from compile_helpers import cached_calls, thrice, thrice_cached


class Net(nn.Module):
    def __init__(self, width=3):
        super().__init__()
        self.layer, self.norm = nn.Linear(width, width), nn.BatchNorm1d(width).eval()

    def forward(self, x, *, gain=2):
        return self.norm(self.layer(x)) * gain

    def roll_out(self, x):
        return self.forward(self(x))

    @classmethod
    def wide(cls):
        return cls(5)


def doubled(self, x):
    return type(self).forward(self, x) * 2


CLONES = [copy.copy, copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))]


def test_it_has_the_class_and_the_signature_of_the_model():
    compiled = fxx.compile(Net())
    assert isinstance(compiled, Net)
    assert (compiled.__class__, type(compiled).__name__) == (Net, "Net")
    assert inspect.signature(type(compiled).forward) == inspect.signature(Net.forward)
    assert [*inspect.signature(compiled.forward).parameters] == ["x", "gain"]
    assert type(compiled.wide()) is Net
    assert type(compiled) is type(fxx.compile(Net()))


def test_its_methods_run_the_compiled_forward():
    net, x = Net(), torch.randn(2, 3)
    compiled = fxx.compile(net, fullgraph=True)
    with torch.no_grad():
        assert_close(thrice(compiled.roll_out, x), [net.roll_out(x)] * 3)
    assert cached_calls(compiled) == 5


def test_a_wrapped_forward_calls_the_compiled_one_and_leaves_the_model_alone():
    net, x = Net(), torch.randn(2, 3)
    compiled, expected = fxx.compile(net), net(x)
    inner = compiled.forward
    compiled.forward = lambda x: inner(x) * 2
    assert_close(thrice_cached(compiled, x), [expected * 2] * 3)
    assert_close(fxx.compile(compiled)(x), expected * 2)
    assert_close(net(x), expected)
    del compiled.forward
    assert_close(compiled(x), expected)


def test_it_follows_a_forward_that_is_assigned_to_the_model():
    net, x = Net(), torch.randn(2, 3)
    compiled, expected = fxx.compile(net), net(x)
    compiled(x)
    net.forward = types.MethodType(doubled, net)
    assert_close(thrice(compiled, x), [expected * 2] * 3)
    assert cached_calls(compiled) == 2


@pytest.mark.parametrize("clone", CLONES[:2])
def test_a_copy_keeps_a_wrapped_forward(clone):
    net, x = Net(), torch.randn(2, 3)
    compiled = fxx.compile(net)
    compiled.forward = types.MethodType(doubled, compiled)
    assert_close(clone(compiled)(x), net(x) * 2)


@pytest.mark.parametrize("clone", CLONES)
def test_a_copy_keeps_its_options(clone):
    twin = clone(fxx.compile(nn.Tanh(), dynamic=False, recompile_limit=1, fullgraph=True))
    twin(torch.ones(1))
    with pytest.raises(fxx.compiler.CompileError, match="captured 1 times"):
        twin(torch.ones(2))


@pytest.mark.parametrize("side", ["model", "compiled"])
def test_a_new_class_holds_for_both(side):
    model, x = nn.Linear(3, 3), torch.randn(2, 3)
    compiled = fxx.compile(model)
    compiled(x)
    parametrize.register_parametrization(
        model if side == "model" else compiled, "weight", nn.Tanh()
    )
    expected = x @ model.parametrizations.weight.original.tanh().T + model.bias
    assert_close([*thrice(compiled, x), model(x)], [expected] * 4)
    assert cached_calls(compiled) > 0
    assert isinstance(compiled, type(model))


def test_a_hook_gets_the_module_that_was_called():
    net, seen = Net(), []
    compiled = fxx.compile(net)
    compiled.register_forward_hook(lambda module, *_: seen.append(module))
    thrice_cached(compiled, torch.randn(2, 3))
    net(torch.randn(2, 3))
    assert [module is compiled for module in seen] == [True, True, True, False]


@pytest.mark.parametrize("nest", [lambda module: module, nn.Sequential])
def test_it_loads_a_checkpoint_of_torch_compile(nest):
    source, target, x = Net(), fxx.compile(Net()), torch.randn(2, 3)
    saved = nest(torch.compile(source, backend="eager")).state_dict()
    nest(target).load_state_dict(saved)
    assert_close(target(x), source(x))
    assert all("_orig_mod" in key for key in saved)


def test_a_library_does_not_hear_of_a_new_subclass():
    names = []

    class Registered(nn.Module):
        def __init_subclass__(cls, *, name):
            names.append(name)

    class Layer(Registered, name="layer"):
        def __call__(self, x):
            return x.sin() + 1

    compiled = fxx.compile(Layer(), fullgraph=True)
    assert_close(thrice_cached(compiled, torch.zeros(1)), [torch.ones(1)] * 3)
    assert names == ["layer"]


@pytest.mark.parametrize("nest", [lambda module: module, nn.Sequential])
def test_a_lazy_layer_gets_its_weights_in_the_first_call(nest):
    model, x = nest(nn.LazyLinear(3)), torch.rand(2, 4)
    compiled = fxx.compile(model, fullgraph=True)
    assert_close(thrice(compiled, x), [model(x)] * 3)
    assert cached_calls(compiled) > 0


@pytest.mark.parametrize("capture", ["export", "trace", "compile"])
def test_another_capture_takes_it_in(capture):
    net, x = Net(), torch.randn(2, 3)
    parent = nn.Sequential(fxx.compile(net), nn.Tanh())
    captured = {
        "export": lambda: fxx.export.export(parent, (x,)).module(),
        "trace": lambda: fxx.symbolic_trace(parent),
        "compile": lambda: fxx.compile(parent, fullgraph=True),
    }[capture]()
    assert_close(thrice(captured, -x), [net(-x).tanh()] * 3)
    assert captured.state_dict().keys() == parent.state_dict().keys()


def test_forward_that_is_made_anew_for_each_use():
    class Scaled(nn.Module):
        factor = 2

        @property
        def forward(self):
            return functools.partial(torch.mul, other=self.factor)

    model, x = Scaled(), torch.randn(3)
    compiled = fxx.compile(model, fullgraph=True)
    for factor in (2, 2, 3, 3):
        model.factor = factor
        assert torch.equal(compiled(x), x * factor)
    assert cached_calls(compiled) == 2


def test_hooks_of_a_disabled_module_are_not_captured():
    layer, seen = nn.Linear(3, 3), []
    layer.register_forward_hook(lambda *_: seen.append(fxx.is_compiling()))
    disabled, x = fxx.disable(layer), torch.randn(3)
    compiled = fxx.compile(lambda x: disabled(x + 1) * 2)
    for _ in range(3):
        assert torch.equal(compiled(x), layer(x + 1) * 2)
    assert seen == [False] * 6
    assert cached_calls(compiled) == 2
