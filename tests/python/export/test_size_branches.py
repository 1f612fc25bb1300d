"""A model that branches on a dynamic size is recorded both ways."""

import io
import json
import math
import pickle
import zipfile

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import fxx
from fxx.export import ArchiveError, Dim, ExportError, InputError
from helpers import Call, Stateful, assert_same
from language_models import prompt, tiny, with_static_cache


def exported(model, *args, shapes=None, **bounds):
    model = model if isinstance(model, nn.Module) else Call(model)
    shapes = shapes or [{0: Dim("n", **bounds)}]
    return fxx.export.export(model, args, dynamic_shapes=tuple(shapes))


def saved(program):
    fxx.export.save(program, file := io.BytesIO())
    file.seek(0)
    return file


FORMS = {
    "module": lambda program: program.module(),
    "loaded": lambda program: fxx.export.load(saved(program)).module(),
    "decomposed": lambda program: program.run_decompositions().module(),
    "lowered": fxx.lower,
    "loaded and lowered": lambda program: fxx.lower(fxx.export.load(saved(program))),
    "lowered and pickled": lambda program: pickle.loads(pickle.dumps(fxx.lower(program))),
}
forms = pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)

BRANCHES = {
    "greater": lambda x: x.sin() if x.size(0) > 1 else x.cos(),
    "equal": lambda x: x.sin() if x.size(0) == 7 else x.cos(),
    "empty": lambda x: x.amax(0) if x.numel() else x.new_ones(3),
    "parity": lambda x: x.view(-1, 2, 3).sum(1) if x.size(0) % 2 == 0 else x[1:] * 2,
    "fraction": lambda x: x.sin() if x.size(0) * 0.3 < 2.5 else x + torch.tensor([1.0, 2, 3]),
    "ladder": lambda x: x + 1 if x.size(0) < 3 else x + 2 if x.size(0) < 10 else x * x.size(0),
    "flag": lambda x: F.scaled_dot_product_attention(*[x[None]] * 3, is_causal=x.size(0) > 2),
    "two in a row": lambda x: (x + 1 if x.size(0) > 5 else x) * (2 if x.size(0) % 3 else 3),
}


@forms
@pytest.mark.parametrize("example", [1, 4, 7])
@pytest.mark.parametrize("name", BRANCHES)
def test_every_size_in_the_range_is_served(name, example, form):
    module = form(exported(BRANCHES[name], torch.randn(example, 3), max=12))
    for n in range(13):
        x = torch.randn(n, 3)
        assert_close(module(x), BRANCHES[name](x))
    with pytest.raises((InputError, RuntimeError)):
        module(torch.randn(13, 3))


@forms
def test_sizes_of_two_inputs_and_an_integer(form):
    def model(x, y, k):
        longer = x if x.size(0) > y.size(0) else y
        return longer.sum() + 1 if k > 100 else longer.mean()

    shapes = {0: 2 * Dim("half", min=1) + 1}, {0: Dim("m", min=1)}, Dim.DYNAMIC
    module = form(exported(model, torch.randn(5), torch.randn(8), 3, shapes=shapes))
    for n, m, k in [(3, 2, 0), (3, 3, 100), (9, 20, 101), (21, 20, 500)]:
        x, y = torch.randn(n), torch.randn(m)
        assert_close(module(x, y, k), model(x, y, k))


def test_sizes_that_operators_make_equal_change_together():
    def model(x, y):
        return torch.stack([x * 2 if x.size(0) > 1 else x - 1, y])

    module = exported(model, torch.randn(4), torch.randn(4), shapes=[{0: Dim.AUTO}] * 2).module()
    for n in (1, 2, 9):
        x, y = torch.randn(n), torch.randn(n)
        assert_same(module(x, y), model(x, y))


@pytest.mark.parametrize("example", [1, 6])
def test_the_range_is_that_of_all_ways(example):
    program = exported(BRANCHES["greater"], torch.randn(example, 3), min=1, max=31)
    for each in (program, fxx.export.load(saved(program))):
        assert [(r.lower, r.upper) for r in each.range_constraints.values()] == [(1, 31)]
    unbounded = exported(BRANCHES["ladder"], torch.randn(example, 3)).range_constraints["n"]
    assert (unbounded.lower, unbounded.upper) == (0, math.inf)


@forms
def test_state_carries_over_from_one_way_to_the_other(form):
    def step(self, x):
        self.total.add_(x.sum(0) if x.size(0) > 1 else x[0] * self.w.detach())
        return self.total * 2

    def step_or_peek(self, x):
        return self.total.add_(x.sum(0)) * 2 if x.size(0) > 1 else self.total + x[0]

    for fn in (step, step_or_peek):
        model = Stateful(fn, total=torch.zeros(3))
        twin = Stateful(fn, total=torch.zeros(3))
        twin.load_state_dict(model.state_dict())
        module = form(exported(model, torch.randn(4, 3), min=1))
        for n in (3, 1, 1, 5, 1):
            x = torch.randn(n, 3)
            assert_close(module(x), twin(x))


def test_each_way_has_a_graph_for_each_grad_mode():
    def model(x):
        x = x + 1 if torch.is_grad_enabled() else x - 1
        return x.sin() if x.size(0) > 2 else x.cos()

    program = exported(model, torch.randn(4))
    module, lowered = program.module(), fxx.lower(program)
    for x in (torch.randn(2), torch.randn(3)):
        assert_same(module(x), model(x))
        with torch.no_grad():
            assert_same(module(x), model(x))
            assert_close(lowered(x), model(x))


def test_a_program_inside_a_model_keeps_its_ways():
    inner = exported(BRANCHES["greater"], torch.randn(4, 3), min=1).module()
    outer = exported(nn.Sequential(inner, nn.ReLU()), torch.randn(5, 3), min=1).module()
    for x in (torch.randn(1, 3), torch.randn(2, 3)):
        assert_same(outer(x), BRANCHES["greater"](x).relu())


def fail():
    raise ValueError("too long")


def test_a_way_that_fails_is_refused_if_the_range_promised_it():
    def model(x):
        return x + 1 if x.size(0) <= 8 else fail()

    with pytest.raises(ExportError, match=r"Dim\('n', min=0, max=8\)") as caught:
        exported(model, torch.randn(4), max=20)
    assert str(caught.value.__cause__) == "too long"
    with pytest.raises(RuntimeError, match="n <= 8"):
        exported(model, torch.randn(4)).module()(torch.randn(9))


def test_sizes_beyond_the_recorded_ways_are_turned_away():
    def model(x):
        n = x.size(0)
        while n > 0:
            x, n = x * 2, n - 1
        return x

    module, served = exported(model, torch.randn(3), shapes=[{0: Dim.AUTO}]).module(), 0
    for n in range(20):
        x = torch.randn(n)
        try:
            result = module(x)
        except InputError:
            continue
        assert_same(result, model(x))
        served += 1
    assert served == 8


def test_pytorch_and_an_unflattened_module_serve_the_examples_way_alone():
    model = nn.Sequential(nn.Linear(3, 3), Call(BRANCHES["greater"]))
    program = exported(model, torch.randn(4, 3), min=1)
    for module in (torch.export.load(saved(program)).module(), fxx.export.unflatten(program)):
        assert_same(module(x := torch.randn(2, 3)), model(x))
        with pytest.raises((InputError, RuntimeError, AssertionError)):
            module(torch.randn(1, 3))


@pytest.mark.parametrize("words", [[], ["le"], ["1", "2"], ["%x.0", "1", "getitem"], [""]])
def test_a_malformed_question_in_a_file_is_refused(words):
    source = zipfile.ZipFile(saved(exported(BRANCHES["greater"], torch.randn(4, 3))))
    with zipfile.ZipFile(file := io.BytesIO(), "w") as target:
        for name in source.namelist():
            data = source.read(name)
            if name.endswith("models/model.json"):
                model = json.loads(data)
                model["fxx"]["conditions"][0]["subjects"] = words
                data = json.dumps(model)
            target.writestr(name, data)
    file.seek(0)
    with pytest.raises(ArchiveError, match="malformed question"):
        fxx.export.load(file)


@forms
@pytest.mark.parametrize("example", [1, 6])
@torch.no_grad()
def test_one_program_reads_the_prompt_and_decodes(form, example):
    model, ids = tiny(), prompt(1, 9)
    expected = model(ids).logits
    module = form(with_static_cache(model, example=example))
    for start, end in [(0, 5), (5, 6), (6, 7), (7, 9), (0, 1)]:
        logits = module(input_ids=ids[:, start:end], cache_position=torch.arange(start, end))
        assert_close(logits, expected[:, start:end], rtol=1e-4, atol=1e-4)


@torch.no_grad()
def test_lowered_ways_share_their_weights_and_write_the_cache_in_place():
    model = tiny()
    lowered = fxx.lower(with_static_cache(model))
    for length in (4, 1):
        lowered(input_ids=prompt(1, length), cache_position=torch.arange(length))
        assert lowered.plan().count("which writes in place") == 4, lowered.plan()
    frozen = lowered.program()
    held = sum(t.nbytes for t in {**frozen.state_dict, **frozen.constants}.values())
    assert held < 1.1 * sum(p.nbytes for p in model.parameters())
