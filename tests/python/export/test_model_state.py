"""Export leaves the model as it was, and the program carries state as the model does."""

import collections
import contextlib
import copy
import types

import pytest
import torch
from torch import nn

from fxx.export import DroppedEffectWarning, ExportError
from helpers import Stateful, assert_same, check, export, operators, refusal

X = torch.tensor([1.0, -2.0, 3.0])


class Messy(nn.Module):
    def __init__(self, ending):
        super().__init__()
        self.norm = nn.BatchNorm1d(3)
        self.register_buffer("cache", None)
        self.history, self.seen, self.recent = [1], {1}, collections.deque([1])
        self.helper = types.SimpleNamespace(calls=0, tables={"a": torch.ones(3)})
        self.doomed = 1
        self.ending = ending

    def forward(self, x):
        self.cache = self.norm(x).cumsum(0)
        self.extra = nn.Linear(3, 3)
        self.helper.calls += 1
        self.helper.tables["a"].add_(1)
        self.helper.tables["b"] = x
        self.history.append(x)
        self.seen.add(2)
        self.recent.append(x)
        self.norm.eval().register_forward_hook(lambda *_: None)
        del self.doomed
        torch.set_grad_enabled(False)
        return self.ending(x)


def interrupt(x):
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("ending", "outcome"),
    [
        (torch.relu, lambda: pytest.warns(DroppedEffectWarning, match="'cache'")),
        (lambda x: x if x.any() else -x, lambda: pytest.raises(ExportError)),
        (lambda x: 1 / 0, lambda: pytest.raises(ZeroDivisionError)),
        (interrupt, lambda: pytest.raises(KeyboardInterrupt)),
    ],
)
def test_model_and_torch_are_left_as_they_were(ending, outcome):
    def fingerprint():
        modules = [
            (name, list(vars(m)), dict(m._forward_hooks)) for name, m in model.named_modules()
        ]
        held = model.history, model.seen, model.recent, model.helper, model.norm.training
        ids = [id(t) for t in model.state_dict(keep_vars=True).values()]
        patched = torch.no_grad.__enter__, torch._check_with, hash(torch.tensor)
        return repr((modules, held, model.state_dict(), ids, patched, torch.is_grad_enabled()))

    model, x = Messy(ending), torch.randn(4, 3)
    before, example = fingerprint(), x.clone()
    with outcome():
        export(model, x)
    assert fingerprint() == before
    assert_same(x, example)
    assert not torch.compiler.is_compiling()


def test_cache_filled_in_forward_stays_usable():
    def fn(self, x):
        if self.cache is None:
            self.cache = self.w.detach().cumsum(0)
        return x + self.cache

    model = Stateful(fn, cache=None)
    with pytest.warns(DroppedEffectWarning):
        module = export(model, X).module()
    assert model.cache is None
    assert_same(module(X), model(X))


def test_cache_in_a_buffer_of_another_shape_is_made_on_each_call():
    def fn(self, x):
        if len(self.table) != len(x):
            self.table = torch.arange(len(x))
        return x + self.table

    model = Stateful(fn, table=torch.zeros(1))
    with pytest.warns(DroppedEffectWarning, match="'table'"):
        module = export(model, X).module()
    for x in torch.randn(3, 3):
        assert_same(module(x), model(x))


def test_changed_argument_is_reported_and_left_alone():
    batch = {"x": X}
    with pytest.warns(DroppedEffectWarning, match=r"'args\[0\]'"):
        export(lambda b: b.setdefault("y", b["x"] + 1), batch)
    assert list(batch) == ["x"]


def test_buffer_updated_in_place():
    def fn(self, x):
        self.seen += x.abs()
        return x / (1 + self.seen)

    assert "add_.Tensor" in operators(check(Stateful(fn, seen=torch.zeros(3)), X))


def test_rebound_buffer_of_a_child_called_twice():
    def fn(self, x):
        self.total = self.total + x
        return self.total * 2

    cell = Stateful(fn, total=torch.zeros(3))
    program = check(nn.Sequential(cell, cell), X)
    assert [s.target for s in program.graph_signature.output_specs] == ["0.total", "1.total", None]


def test_swapped_buffers():
    def fn(self, x):
        self.a, self.b = self.b, self.a
        return x * self.a

    check(Stateful(fn, a=torch.ones(3), b=torch.zeros(3)), X)


def test_rebound_plain_tensors_at_any_depth():
    def fn(self, x):
        result = x + self.lagged
        self.lagged = self.memory["h"][0]
        self.memory["h"][0] = x.tanh()
        return result

    model = Stateful(fn)
    model.lagged, model.memory = torch.zeros(3), {"h": [torch.ones(3)]}
    assert sorted(check(model, X, calls=5).constants) == ["lagged", "memory.h.0"]


def test_replacing_a_container_of_state_is_not_silent():
    def fn(self, x):
        self.state = (self.state[0] + x, self.state[1] * 2)
        return self.state[0] * self.state[1]

    model = Stateful(fn)
    model.state = (torch.zeros(3), torch.ones(3))
    check(model, X)


def test_rebinding_one_of_two_names_is_refused():
    def fn(self, x):
        self.a = self.a + x
        return self.a + self.b

    shared = torch.zeros(3)
    refusal(Stateful(fn, a=shared, b=shared), X, match="another attribute holds the same tensor")


def test_reshaping_an_outer_tensor_is_refused():
    outer = torch.ones(3)
    refusal(lambda x: x + outer.unsqueeze_(0), X, match="changes the shape")
    assert outer.shape == (3,)


@pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")
@pytest.mark.parametrize(
    "wrap",
    [
        nn.utils.weight_norm,
        nn.utils.spectral_norm,
        nn.utils.parametrizations.weight_norm,
        nn.utils.parametrizations.spectral_norm,
    ],
)
def test_reparametrized_weights(wrap):
    model, twin = wrap(nn.Linear(3, 3)), wrap(nn.Linear(3, 3))
    twin.load_state_dict(model.state_dict())
    module = export(model, X).module()
    for x in torch.randn(3, 3):
        assert_same(module(x), twin(x))


def test_forward_hooks_are_part_of_the_graph():
    model = nn.Sequential(nn.Linear(3, 3))
    model[0].register_forward_pre_hook(lambda _, args: args[0].cos())
    model.register_forward_hook(lambda _, args, result: result.sigmoid())
    assert operators(check(model, X)) == ["cos", "linear", "sigmoid"]


def test_parameters_keep_their_class_and_attributes():
    def fn(self, x):
        assert isinstance(self.w, nn.Parameter)
        return x * self.w * self.w.gain

    model = Stateful(fn)
    model.w.gain = 3
    assert_same(export(model, X).module()(X), model(X))


def test_module_that_links_to_its_parent():
    model = nn.Sequential(nn.Linear(3, 3))
    model[0].parent = model
    assert_same(export(model, X).module()(X), model(X))


def test_printing_and_profiling_in_forward(capsys):
    def fn(x):
        with torch.profiler.record_function("step"), contextlib.nullcontext():
            print(x, f"{x.sum()}" != "")
        return copy.copy(x.shape)[0] * x

    assert_same(export(fn, X).module()(X), X * 3)
    assert capsys.readouterr().out == "FakeTensor(..., size=(3,)) True\n"
