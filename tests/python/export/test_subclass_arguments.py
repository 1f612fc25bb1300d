"""Arguments and results that are tensor subclasses with a `__torch_dispatch__`."""

import copy
import dataclasses
import enum
import io
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._pytree import tree_map_only

import fxx
from fxx.export import Dim, ExportError, InputError, export

BATCH = ({0: Dim("batch")},)


class Rounding(enum.Enum):
    NEAREST = 1
    DOWN = 2


@dataclasses.dataclass(frozen=True)
class Recipe:
    dtype: torch.dtype = torch.float32
    shift: float = 0.5
    rounding: Rounding = Rounding.NEAREST
    extra: object = (1, [float("inf")], {"on": torch.device("cpu")})


class Rows(torch.Tensor):
    """Stands for `codes * scale + shift`, with a scale for each row."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, codes, scale, recipe):
        return cls._make_wrapper_subclass(cls, codes.shape, dtype=recipe.dtype)

    def __init__(self, codes, scale, recipe):
        self.codes, self.scale, self.recipe = codes, scale, recipe

    def __tensor_flatten__(self):
        return ["codes", "scale"], self.recipe

    @staticmethod
    def __tensor_unflatten__(parts, recipe, size, stride):
        return Rows(parts["codes"], parts["scale"], recipe)

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        if op is torch.ops.aten.clone.default:
            return cls(args[0].codes.clone(), args[0].scale.clone(), args[0].recipe)
        plain = tree_map_only(cls, lambda t: t.codes * t.scale + t.recipe.shift, args)
        return op(*plain, **(kwargs or {}))


def rows(count, **recipe):
    codes = torch.randint(-9, 9, (count, 4), dtype=torch.int8)
    return Rows(codes, torch.rand(count, 1), Recipe(**recipe))


def two(count):
    return TwoTensor(torch.randn(count, 4), torch.randn(count, 4))


def nested(count):
    return TwoTensor(two(count), two(count))


def quantized(count):
    from torchao.quantization import Int8Tensor, PerRow

    return Int8Tensor.from_hp(torch.randn(count, 4), PerRow())


class Model(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.layer, self.body = nn.Linear(4, 3), body

    def forward(self, x):
        return self.body(self.layer, x)


def plain(count):
    return torch.randn(count, 4)


CASES = {
    "in": (rows, lambda layer, x: layer(x).relu() * x.shape[0]),
    "through": (two, lambda layer, x: {"y": layer(x).relu() * x.shape[0], "x": x}),
    "views": (two, lambda layer, x: (x.t(), x[:, ::2], x.reshape(-1), x.sum())),
    "nested": (nested, lambda layer, x: layer(x).sin()),
    "out": (plain, lambda layer, x: TwoTensor(layer(x), layer(-x)).sin()),
    "made": (plain, lambda layer, x: Rows(x.to(torch.int8), x[:, :1], Recipe(shift=2.0))),
    "sized by data": (plain, lambda layer, x: TwoTensor(y := x[x > 0], -y)),
    "torchao": (quantized, lambda layer, x: nn.functional.linear(layer.weight, x)),
}


def assert_same(actual, expected):
    if isinstance(expected, (dict, tuple)):
        assert type(actual) is type(expected)
        assert len(actual) == len(expected)
        for key in expected if isinstance(expected, dict) else range(len(expected)):
            assert_same(actual[key], expected[key])
    elif hasattr(expected, "__tensor_flatten__"):
        assert type(actual) is type(expected)
        assert actual.shape == expected.shape
        # A lowered module leaves no gaps.
        assert actual.stride() in (expected.stride(), expected.clone().stride())
        assert actual.__tensor_flatten__() == expected.__tensor_flatten__()
        for name in expected.__tensor_flatten__()[0]:
            assert_same(getattr(actual, name), getattr(expected, name))
    else:
        assert type(actual) is torch.Tensor
        assert_close(actual, expected)


def saved(program):
    fxx.export.save(program, file := io.BytesIO())
    file.seek(0)
    return file


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", CASES)
@torch.no_grad()
def test_every_later_step_takes_the_program(name, dynamic):
    make, body = CASES[name]
    model, shapes = Model(body), BATCH if dynamic else None
    program = export(model, (make(2),), dynamic_shapes=shapes)
    x = make(5 if dynamic else 2)
    for module in (
        program.module(),
        copy.deepcopy(program).module(),
        program.run_decompositions().module(),
        fxx.export.unflatten(program),
        fxx.lower(program),
        pickle.loads(pickle.dumps(fxx.lower(program))),
        fxx.export.load(saved(program)).module(),
        export(program.module(), (make(2),), dynamic_shapes=shapes).module(),
    ):
        assert_same(module(x), model(x))


@torch.no_grad()
def test_pytorch_sees_a_dict_of_the_parts():
    model, x = Model(lambda layer, x: layer(x)), two(2)
    theirs = torch.export.load(saved(export(model, (two(2),)))).module()
    assert_close(theirs({"a": x.a, "b": x.b}), {"a": model(x).a, "b": model(x).b})


def test_a_write_reaches_the_argument():
    module = export(Model(lambda layer, x: x.mul_(2) + 1), (two(2),)).module()
    x = two(2)
    expected = x * 2
    assert_same(module(x), expected + 1)
    assert_same(x, expected)


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        (plain(2), "is a Tensor"),
        (two(2), "is a TwoTensor"),
        (rows(2, shift=1.0), "shift=1.0"),
        (rows(2, rounding=Rounding.DOWN), "DOWN"),
        (rows(3), "shape"),
        (rows(2).requires_grad_(), "requires a gradient"),
    ],
    ids=range(6),
)
def test_an_argument_of_another_kind_is_rejected(argument, message):
    program = export(Model(CASES["in"][1]), (rows(2),))
    for module in (program.module(), fxx.export.load(saved(program)).module()):
        with pytest.raises(InputError, match=message):
            module(argument)


def test_strides_that_the_model_could_have_read_are_checked():
    module = export(Model(lambda layer, x: x * (2 if x.is_contiguous() else 3)), (two(4),)).module()
    with pytest.raises(InputError, match="strides"):
        module(two(4).t())


def test_no_gradient_is_lost_in_silence():
    model = Model(CASES["out"][1])
    result = export(model, (plain(2),)).module()(x := plain(2))
    assert_close(result.a, model(x).a)
    with pytest.raises(RuntimeError, match="no gradient flows back"):
        result.sum().backward()
    with pytest.raises(InputError, match="'x' requires a gradient"):
        export(Model(CASES["in"][1]), (two(2).requires_grad_(),))


@torch.no_grad()
def test_each_way_to_name_a_dimension():
    model, example, batch = Model(CASES["in"][1]), rows(2), Dim("batch")
    collection, more = fxx.export.ShapesCollection(), fxx.export.AdditionalInputs()
    collection[example] = {0: batch}
    more.add((rows(3),))
    by_part = {"x": {"codes": {0: batch}, "scale": {0: batch}}}
    for shapes in (collection, more, by_part, ([Dim.AUTO, Dim.AUTO],), ({-2: Dim.DYNAMIC},)):
        module = export(model, (example,), dynamic_shapes=shapes).module()
        assert_same(module(x := rows(7)), model(x))
    with pytest.raises(InputError, match="no tensor inside it has its dimension 2"):
        export(model, (example,), dynamic_shapes=({2: batch},))


def test_metadata_that_needs_a_pickle_is_not_saved():
    program = export(Model(CASES["in"][1]), (rows(2, extra=len),))
    with pytest.raises(ExportError, match="metadata <built-in function len>"):
        saved(program)


@torch.no_grad()
def test_a_result_whose_class_is_not_defined_is_a_record(monkeypatch):
    model, x = Model(CASES["out"][1]), plain(2)
    file, expected = saved(export(model, (x,))), model(x)
    monkeypatch.setattr(TwoTensor, "__module__", "another")
    result = fxx.export.load(file).module()(x)
    assert isinstance(result, fxx.export.Record)
    assert_close((result.a, result.b), (expected.a, expected.b))
