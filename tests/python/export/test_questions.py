"""What a model asks about its call is captured for each answer, or checked on each call."""

import contextlib
import copy
import operator

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

import fxx
from export_helpers import FORMS, export_dynamic, reloaded
from fxx.export import Dim, ExportError, InputError
from helpers import Call, Stateful, assert_same, export, input_grad, operators

BOTH_WAYS = ["flat", "loaded", "functional", "decomposed"]
MODES = [torch.enable_grad, torch.no_grad, torch.inference_mode]


@contextlib.contextmanager
def setting(set_value, inside, outside):
    set_value(inside)
    try:
        yield
    finally:
        set_value(outside)


@pytest.mark.parametrize("form", BOTH_WAYS)
@pytest.mark.parametrize("exported_under", MODES)
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * 2 if torch.is_grad_enabled() else x * 3,
        lambda x: x * 2 if torch.is_inference_mode_enabled() else x * 3,
        lambda x: x * (1 + torch.is_grad_enabled() + 2 * torch.is_inference_mode_enabled()),
    ],
    ids=["grad", "inference", "both"],
)
def test_a_branch_on_a_mode(function, exported_under, form):
    with exported_under():
        program = export(function, torch.randn(3))
    module = FORMS[form](program)
    for mode in MODES:
        x = torch.randn(3)
        with mode():
            assert_same(module(x), function(x))


@pytest.mark.parametrize("form", BOTH_WAYS)
@pytest.mark.parametrize("example_requires_grad", [False, True])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * 2 if x.requires_grad else x * 3,
        lambda x: x * 2 if x.sin().requires_grad else x * 3,
    ],
    ids=["input", "computed"],
)
def test_a_branch_on_requires_grad(function, example_requires_grad, form):
    module = FORMS[form](export(function, torch.randn(3, requires_grad=example_requires_grad)))
    for mode in MODES[:2]:
        for requires_grad in (False, True):
            x = torch.randn(3, requires_grad=requires_grad)
            with mode():
                assert_same(module(x), function(x))


@pytest.mark.parametrize("form", ["flat", "loaded"])
@pytest.mark.parametrize("ask", [lambda x: x.is_leaf, lambda x: x.grad_fn is None])
def test_a_branch_on_whether_an_input_is_a_leaf(ask, form):
    def function(x):
        return x * 2 if ask(x) else x * 3

    leaf = torch.randn(3, requires_grad=True)
    inputs = [torch.randn(3), leaf, leaf * 2]
    for example in inputs:
        module = FORMS[form](export(function, example))
        for x in inputs:
            assert_same(module(x), function(x))


def test_a_branch_on_whether_the_parameters_are_frozen():
    model = Stateful(lambda self, x: x * self.w if self.w.requires_grad else x + self.w)
    module, x = export(model, torch.randn(3)).module(), torch.randn(3)
    for requires_grad in (True, False):
        module.requires_grad_(requires_grad)
        model.requires_grad_(requires_grad)
        assert_same(module(x), model(x))


def test_each_answer_writes_to_the_same_state():
    def count(self, x):
        self.seen.add_(1 if torch.is_grad_enabled() else 10)
        return x * self.seen

    for form in BOTH_WAYS:
        model, x = Stateful(count, seen=torch.zeros(())), torch.randn(3)
        module = FORMS[form](export(copy.deepcopy(model), x))
        for mode in MODES[:2] * 2:
            with mode():
                assert_same(module(x), model(x))


def test_an_unflattened_module_turns_the_other_answer_away():
    model, x = Call(lambda x: x * 2 if torch.is_grad_enabled() else x * 3), torch.randn(3)
    module = fxx.export.unflatten(export(nn.Sequential(model), x))
    assert_same(module(x), x * 2)
    with torch.no_grad(), pytest.raises(InputError, match="is_grad_enabled"):
        module(x)


def test_lowering_takes_the_way_without_gradients():
    model, x = Call(lambda x: x * 2 if torch.is_grad_enabled() else x * 3), torch.randn(3)
    for lowered in (fxx.lower(model, (x,)), fxx.lower(reloaded(export(model, x)))):
        with torch.no_grad():
            assert_same(lowered(x), model(x))


def test_an_answer_that_cannot_be_exported_is_turned_away():
    def function(x):
        return x * 2 if torch.is_grad_enabled() or x.sum() > 0 else x

    module = export(function, torch.randn(3)).module()
    with torch.no_grad(), pytest.raises(InputError, match=r"test_questions.py:\d+"):
        module(torch.randn(3))


@pytest.mark.parametrize("form", FORMS)
def test_a_question_that_changes_nothing_leaves_no_condition(form):
    def function(x):
        note = "training" if torch.is_grad_enabled() and x.requires_grad else "serving"
        return x * 2 if note else x

    module, x = FORMS[form](export(function, torch.randn(3))), torch.randn(3)
    for mode in MODES:
        with mode():
            assert_same(module(x), x * 2)


def distances(a, b):
    found = torch.cdist(a, b)
    return found + 1e9 * torch.eye(len(a)) if a is b else found


@pytest.mark.parametrize("form", BOTH_WAYS)
@pytest.mark.parametrize("example_is_one", [False, True])
@pytest.mark.parametrize(
    "function",
    [
        distances,
        lambda a, b: a + b if id(a) == id(b) else a - 2 * b,
        lambda a, b: a * len({a, b}) + b,
        lambda a, b: a + b if operator.is_(a, b) else a - 2 * b,
    ],
    ids=["is", "id", "hash", "operator"],
)
def test_whether_two_inputs_are_one(function, example_is_one, form):
    a, b = torch.randn(2, 3, 2)
    module = FORMS[form](export(function, a, a if example_is_one else b))
    a, b = torch.randn(2, 3, 2)
    assert_close(module(a, a), function(a, a))
    assert_close(module(a, b), function(a, b))


def test_whether_an_input_is_the_models_own_tensor():
    model = Stateful(lambda self, x: x * 2 if x is self.w else x * 3)
    module, x = export(model, torch.randn(3)).module(), torch.randn(3)
    assert_same(module(x), model(x))
    with pytest.raises(InputError, match=r"is self\.w"):
        module(module.w)


@pytest.mark.parametrize("is_method", [True, False], ids=["contiguous", "submodule"])
def test_a_tensor_and_its_unchanged_result_as_keys(is_method):
    def count_keys(self, x):
        return x * len({x, x.contiguous() if is_method else self.identity(x)})

    model = Stateful(count_keys)
    model.identity = torch.nn.Identity()
    with pytest.raises(ExportError, match=r"(?s)as keys.*len\(\{x"):
        export(model, torch.randn(3))


def test_an_unchanged_result_as_the_only_key():
    def function(x):
        y = x.contiguous()
        return x * {y: 3}[y]

    x = torch.randn(3)
    assert_same(export(function, torch.randn(3)).module()(x), function(x))


def test_whether_contiguous_has_copied():
    def function(x):
        y = x.contiguous()
        return (y.clone() if y is x else y).add_(1)

    module, x = export(function, torch.zeros(3, 2).t()).module(), torch.zeros(2, 3)
    with pytest.raises(InputError):
        module(x)
    assert_same(x, torch.zeros(2, 3))


def test_a_caught_error_holds_only_for_the_sizes_that_raise_it():
    def pad(x):
        try:
            return F.pad(x, (4, 4), mode="reflect")
        except RuntimeError:
            return F.pad(x, (4, 4))

    module = export_dynamic(pad, torch.randn(1, 3), shapes=(({1: Dim.AUTO},),)).module()
    x = torch.randn(1, 3)
    assert_same(module(x), pad(x))
    with pytest.raises(RuntimeError, match=r"exported with|test_questions.py"):
        module(torch.randn(1, 9))


def test_a_caught_error_holds_only_for_the_strides_that_raise_it():
    def flatten(x):
        try:
            return x.view(-1)
        except RuntimeError:
            return x.flatten() * 2

    x = torch.randn(3, 2).t()
    module = export(flatten, x).module()
    assert_same(module(x), flatten(x))
    with pytest.raises(InputError, match="layout"):
        module(x.contiguous())


@pytest.mark.parametrize(
    ("read", "write", "other"),
    [
        (torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms, True),
        (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "high"),
        (torch.get_default_dtype, torch.set_default_dtype, torch.float64),
        (torch.is_anomaly_enabled, torch.set_anomaly_enabled, True),
        (torch.get_num_threads, torch.set_num_threads, 3),
    ],
    ids=["deterministic", "precision", "dtype", "anomaly", "threads"],
)
@pytest.mark.parametrize("form", ["flat", "loaded", "unflattened"])
def test_a_setting_that_was_read_is_checked(read, write, other, form):
    x = torch.randn(3)
    module = FORMS[form](export(lambda x: x * 2 if read() == other else x * 3, x))
    assert_same(module(x), x * 3)
    with setting(write, other, read()), pytest.raises(InputError, match=r"test_questions.py:\d+"):
        module(x)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(
    "block",
    [
        lambda: setting(torch.set_float32_matmul_precision, "medium", "highest"),
        lambda: setting(torch.set_flush_denormal, True, False),
        lambda: sdpa_kernel(SDPBackend.MATH),
    ],
    ids=["matmul_precision", "flush_denormal", "sdpa_kernel"],
)
def test_a_block_that_chooses_kernels_gives_eagers_bits(block, strict):
    def function(x):
        with block():
            return x @ x, x * 1e-30 * 1e-10, F.scaled_dot_product_attention(x, x, x)

    program = fxx.export.export(Call(function), (torch.randn(1, 1, 64, 64),), strict=strict)
    assert any(name.startswith("fxx.") for name in operators(program))
    x = torch.randn(1, 1, 64, 64)
    for module in (program.module(), reloaded(program).module()):
        assert_same(module(x), function(x))


@pytest.mark.parametrize("strict", [False, True])
def test_hooks_for_saved_tensors_are_refused(strict):
    def square(x):
        with torch.autograd.graph.saved_tensors_hooks(lambda t: t.round(), lambda t: t):
            return x * x

    with pytest.raises(ExportError, match="saved_tensors_hooks"):
        fxx.export.export(Call(square), (torch.randn(2, requires_grad=True),), strict=strict)


def test_hooks_that_only_move_saved_tensors_are_not():
    def square(x):
        with torch.autograd.graph.save_on_cpu():
            return x * x

    module, x = export(square, torch.randn(2, requires_grad=True)).module(), torch.randn(2)
    assert_same(input_grad(module, x), input_grad(square, x))


def with_attribute(value):
    tensor = torch.randn(3)
    tensor.scale = value
    return tensor


@pytest.mark.parametrize("form", ["flat", "loaded", "decomposed", "unflattened"])
@pytest.mark.parametrize(
    ("function", "alike", "unlike"),
    [
        (lambda x: x * x.scale, lambda: with_attribute(2), lambda: with_attribute(3)),
        (lambda x: x * getattr(x, "scale", 1), lambda: torch.randn(3), lambda: with_attribute(3)),
        (lambda x: x * hasattr(x, "scale"), lambda: with_attribute(2), lambda: torch.randn(3)),
        *(
            (function, lambda: torch.randn(3), lambda: nn.Parameter(torch.randn(3), False))
            for function in (
                lambda x: x + isinstance(x, nn.Parameter),
                lambda x: x + isinstance(x, int | nn.Parameter),
                lambda x: x + (type(x) is torch.Tensor),
                lambda x: x + (x.__class__ == torch.Tensor),
            )
        ),
    ],
)
def test_the_class_and_the_attributes_of_an_argument(function, alike, unlike, form):
    for _ in range(20):  # CPython specializes the lookups.
        function(alike())
    module, x = FORMS[form](export(function, alike())), alike()
    assert_same(module(x), function(x))
    with pytest.raises(InputError, match=r"(?s)asked for '\w+\.\w+'.*test_questions.py:\d+"):
        module(unlike())


def test_what_the_model_does_not_ask_of_an_argument_may_vary():
    def function(x):
        x.note = 2
        return x * x.note * isinstance(x, torch.Tensor | nn.Parameter)

    module = export(function, with_attribute(2)).module()
    for x in (with_attribute(3), nn.Parameter(torch.randn(3), False)):
        assert_same(module(x), x * 2)


@pytest.mark.parametrize(
    "ask", [lambda x: x._base is None, lambda x: x._is_view(), lambda x: x._version]
)
def test_how_a_tensor_came_about_is_refused(ask):
    with pytest.raises(ExportError, match=r"test_questions.py:\d+"):
        export(lambda x: x + ask(x), torch.randn(3))


def test_addresses_that_a_builtin_takes():
    def function(a, b):
        return a * len(set(map(id, (a, b))))

    module, a, b = export(function, torch.randn(3), torch.randn(3)).module(), *torch.randn(2, 3)
    assert_same([module(a, b), module(a, a)], [a * 2, a])


@pytest.mark.parametrize("form", ["flat", "loaded", "unflattened"])
@pytest.mark.parametrize(
    "relay", [lambda x: x.contiguous(), lambda x: x.to(memory_format=torch.contiguous_format)]
)
def test_a_tensor_keeps_its_layout_after_a_conversion_that_made_no_copy(relay, form):
    def function(x):
        return relay(x) + 1, x * 2

    module = FORMS[form](export(function, torch.randn(2, 3, 4, 5)))
    x = torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last)
    assert_same(module(x), function(x))
    assert [y.stride() for y in module(x)] == [y.stride() for y in function(x)]


@pytest.mark.parametrize("form", ["flat", "functional"])
def test_a_change_in_place_reaches_both_names_of_a_tensor(form):
    def function(x):
        x = x + 1
        x.contiguous().unsqueeze_(0).mul_(2)
        return x * x.dim()

    x = torch.randn(2, 3)
    assert_same(FORMS[form](export(function, torch.randn(2, 3)))(x), function(x))
