"""A program that asks about gradients is traced in both grad modes, and runs in either."""

import copy
import os

import pytest
import torch
from torch import nn

import fxx
from fx_helpers import calls, rejects, repickled, script
from helpers import assert_same

X = torch.randn(2, 3)


class Net(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body, self.cache = body, {}
        self.a, self.b = nn.Linear(3, 3), nn.Linear(3, 3)
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, x):
        return self.body(self, self.a(x)).tanh()


def other_number(self, x):
    return x * (2 if torch.is_grad_enabled() else 3)


def in_place_for_inference(self, x):
    return x.relu() + x if torch.is_grad_enabled() and x.requires_grad else x.relu_() + x


def other_layer(self, x):
    return self.a(x) if torch.is_grad_enabled() else self.b(x).clamp(max=0.5)


def counted(self, x):
    if torch.is_grad_enabled():
        self.seen.add_(1)
        x = x + torch.rand_like(x)
    return x * self.seen + torch.rand_like(x)


def other_constant(self, x):
    return x + torch.tensor([1.0, 2.0, 3.0] if torch.is_grad_enabled() else [0.0, 2.0, 3.0])


def augmented(self, x):
    low = x.half()
    if not torch.is_grad_enabled() and isinstance(low, torch.Tensor):
        low += x
    return low


def kept_block(self, x):
    with torch.set_grad_enabled(torch.is_grad_enabled()):
        return x * self.b.bias


def cached_by_device(self, x):
    if torch.is_grad_enabled():
        return x + self.b.bias.exp()
    key = str(x.device)
    if key not in self.cache:
        self.cache[key] = self.b.bias.exp()
    return x + self.cache[key]


RUNNERS = {
    "module": lambda gm: gm,
    "pickled": repickled,
    "interpreted": lambda gm: fxx.Interpreter(gm).run,
    "converted": fxx.to_torch,
    "cleaned": lambda gm: (gm.graph.eliminate_dead_code(), gm.recompile(), gm)[-1],
}


@pytest.mark.filterwarnings("ignore::fxx.export.DroppedEffectWarning")
@pytest.mark.parametrize("runner", RUNNERS)
@pytest.mark.parametrize("traced_with_grad", [True, False])
@pytest.mark.parametrize(
    "body",
    [
        other_number,
        in_place_for_inference,
        other_layer,
        counted,
        other_constant,
        augmented,
        kept_block,
        cached_by_device,
    ],
)
def test_each_mode_gets_its_own_calls(body, traced_with_grad, runner):
    model = Net(body)
    with torch.set_grad_enabled(traced_with_grad):
        gm = fxx.symbolic_trace(copy.deepcopy(model), example_inputs=(X,))
    run = RUNNERS[runner](gm)
    for enabled in (True, False, True, False):
        x, results = torch.randn(4, 3), []
        for each in (run, model):
            torch.manual_seed(0)
            with torch.set_grad_enabled(enabled):
                results.append(each(x))
        assert_same(*results)
        assert results[0].requires_grad == enabled


@pytest.mark.parametrize("is_warm", [False, True])
def test_a_cache_for_each_device_needs_no_examples(is_warm):
    model = Net(cached_by_device)
    with torch.no_grad():
        expected = (model if is_warm else copy.deepcopy(model))(X)
    attributes = set(vars(model))
    gm = fxx.symbolic_trace(model)
    assert set(vars(model)) == attributes
    with torch.no_grad():
        assert_same(gm(X), expected)


def test_the_same_calls_leave_the_graph_as_it_is():
    gm = fxx.symbolic_trace(lambda x: x.sin() if torch.is_grad_enabled() else (x,)[0].sin())
    assert calls(gm) == "sin"
    with torch.no_grad():
        assert_same(script(gm)(X), X.sin())


def test_a_mode_that_cannot_be_traced_raises():
    gm = fxx.symbolic_trace(lambda x: x if torch.is_grad_enabled() or x.sum() > 0 else -x)
    with torch.no_grad():
        rejects(gm, X, match=r"is_grad_enabled\(\) was True")


def test_where_the_model_is_installed_does_not_matter():
    file = os.path.join(os.path.dirname(os.path.dirname(torch.__file__)), "library", "model.py")
    source = "lambda x: x * 2 if torch.is_grad_enabled() else x * 3"
    gm = fxx.symbolic_trace(eval(compile(source, file, "eval"), {"torch": torch}))
    with torch.no_grad():
        assert_same(gm(X), X * 3)
