"""Torch function modes and tensor subclasses."""

import copy
import math
import weakref
from typing import ClassVar

import pytest
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._pytree import tree_map_only

import fxx
from compile_helpers import (
    Backend,
    assert_same,
    cached_calls,
    check_story,
    outcome,
    ran_kernels,
    refusal,
    thrice,
    thrice_cached,
)


class Scaling(TorchFunctionMode):
    def __init__(self, factor=2):
        self.factor = factor

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        is_scaled = function in (torch.sin, Tensor.add, Tensor.__getitem__, functional.relu)
        return result * self.factor if is_scaled else result


class Logging(TorchFunctionMode):
    def __init__(self):
        self.names = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.names.append(function.__name__)
        return function(*args, **(kwargs or {}))


class Bare(Tensor):
    pass


class Doubling(Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs)
        return result * 2 if function is torch.sin else result


class Tagged(Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs)
        if isinstance(result, Tagged):
            result.tag = max(getattr(each, "tag", 0) for each in args) + 1
        return result


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return torch.sin(x) * x

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0]


@torch.library.custom_op("fxx_overrides::sine", mutates_args=())
def sine(x: Tensor) -> Tensor:
    return torch.sin(x)


def write(x):
    y = x.clone()
    y[0] = x[1]
    y[:, 1:] += 1
    return y.mul_(2)


PROGRAMS = {
    "operators": lambda x: torch.sin(x) + 1 - x.cos() * (2 - x) ** 2,
    "keywords": lambda x: torch.sum(torch.sin(x), dim=1, keepdim=True),
    "python functions": lambda x: functional.relu(functional.softmax(x, -1) - 0.3),
    "lists": lambda x: torch.cat([torch.sin(x), x]).split(1),
    "sizes": lambda x: x.view(x.size(0) * x.shape[1], 1) * x.ndim * len(x),
    "subscripts": lambda x: x[1:, : x.shape[1] - 1] + x[0, None, 1:],
    "writes": write,
    "iteration": lambda x: [torch.sin(row) for row in x],
    "factories": lambda x: x + torch.ones(x.shape[1], dtype=x.dtype) + torch.tensor([1.0]),
    "properties": lambda x: (x.T, x.data, x.grad, x.requires_grad, x.device.type),
    "numbers": lambda x: x * x.sum().item(),
    "return types": lambda x: x.max(1).values,
    "function": lambda x: Square.apply(torch.sin(x)) + 1,
    "custom operator": lambda x: sine(x.detach()) + 1,
    "overload": lambda x: torch.ops.aten.add.Tensor(x, x),
    "grad mode": torch.no_grad()(lambda x: torch.sin(x)),
}
each_program = pytest.mark.parametrize("program", PROGRAMS.values(), ids=PROGRAMS)
each_backend = pytest.mark.parametrize(
    "options", [{}, {"backend": Backend()}], ids=["own", "other"]
)


def inputs():
    return [torch.randn(size) for size in [(2, 3)] * 3 + [(4, 5), (3, 7), (5, 4)]]


@each_program
@each_backend
def test_call_under_a_mode(program, options):
    def story(wrap):
        fn, given = wrap(program), inputs()
        results = [fn(given[0])]
        for factor in (2, 3):
            with Scaling(factor):
                results += [fn(x) for x in given]
        with Scaling(2), Scaling(5):
            results += thrice_cached(fn, given[0])
        return results, fn(given[0])

    check_story(story, **options)


@each_program
def test_mode_entered_inside(program):
    def fn(x):
        with Scaling(3):
            y = program(x)
        return y, torch.sin(x)

    def story(wrap):
        compiled = wrap(fn)
        return [compiled(x) for x in inputs()], _get_current_function_mode_stack()

    check_story(story)


@pytest.mark.parametrize("name", sorted(set(PROGRAMS) - {"function"}))
def test_a_mode_sees_each_call_once(name):
    def story(wrap):
        fn, given = wrap(PROGRAMS[name]), inputs()
        with Logging() as mode:
            results = [fn(x) for x in given]
        return results, mode.names

    check_story(story)


@each_program
@each_backend
@pytest.mark.parametrize("subclass", [Bare, Doubling, Tagged])
def test_subclass_as_an_argument(program, subclass, options):
    def story(wrap):
        fn, given = wrap(program), inputs()
        results = [fn(given[0]), *(fn(x.as_subclass(subclass)) for x in given), fn(given[0])]
        return results, tree_map_only(Tensor, vars, results)

    check_story(story, **options)


def test_sizes_stay_dynamic():
    def fn(x):
        return torch.sin(x[: x.shape[0] - 1]).view(-1, x.size(1)) * x.size(0)

    backend = Backend()
    compiled = fxx.compile(fn, fullgraph=True, backend=backend)
    with Scaling():
        for rows in range(2, 8):
            x = torch.randn(rows, 3).as_subclass(Doubling)
            assert_same(compiled(x), fn(x))
    assert backend.graphs == 2


def test_subclass_made_inside_has_its_gradient():
    def story(wrap):
        fn = wrap(lambda x: torch.sin(x.as_subclass(Doubling)))
        x = torch.randn(3, requires_grad=True)
        results = thrice_cached(fn, x)
        return results, [torch.autograd.grad(y.sum(), x) for y in results]

    check_story(story)


def test_subclass_with_a_constructor():
    class Named(Tensor):
        def __new__(cls, data, name):
            result = Tensor._make_subclass(cls, data)
            result.name_given = name
            return result

    def story(wrap):
        results = thrice_cached(wrap(lambda x: Named(x + 1, "a")), torch.randn(3))
        return results, [y.name_given for y in results]

    check_story(story)


def test_object_that_is_no_tensor():
    class Diagonal:
        def __init__(self, value):
            self.value = value

        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            return args[0] * args[1].value * kwargs["alpha"]

    def story(wrap):
        fn = wrap(lambda x, d: torch.add(x, d, alpha=2))
        return [thrice_cached(fn, torch.randn(3), Diagonal(value)) for value in (2, 3)]

    check_story(story)


@pytest.mark.parametrize(
    "use", [lambda n: [10, 20, 30][n], lambda n: len(range(n)), math.sqrt, lambda n: 1 if n else 2]
)
def test_a_number_that_c_code_takes_from_a_handler_is_not_frozen(use):
    def story(wrap):
        fn = wrap(lambda x, n: x * use(n))
        given = [torch.tensor(n) for n in (1, 1, 2, 0, 2, 1) * 2]
        results = [fn(torch.ones(2), n.as_subclass(Bare)) for n in given]
        with Scaling():
            return results, [fn(torch.ones(2), n) for n in given]

    check_story(story, captured=False, cached=False)


def test_a_handler_that_is_replaced():
    class Changing(Scaling):
        pass

    def story(wrap):
        fn, x = wrap(lambda x: torch.sin(x)), torch.randn(3)
        with Changing():
            before = thrice_cached(fn, x)
            Changing.__torch_function__ = lambda self, f, types, args=(), kwargs=None: -f(*args)
            after = thrice_cached(fn, x)
            del Changing.__torch_function__
        return before, after

    check_story(story)


def test_a_handler_on_the_instance_runs_eagerly():
    mode = Scaling()
    compiled, x = fxx.compile(lambda x: torch.sin(x)), torch.randn(3)
    with mode:
        thrice_cached(compiled, x)
        mode.__torch_function__ = Scaling(7).__torch_function__
        with torch._C.DisableTorchFunction():
            expected = torch.sin(x) * 7
        result = outcome(compiled, x), outcome(torch.sin, x)
    assert_same(result[0], result[1])
    assert isinstance(result[0], tuple) or torch.equal(result[0], expected)


@pytest.mark.parametrize("context", [Scaling, lambda: torch.device("meta")])
def test_break_inside_a_mode(context):
    def fn(x):
        with context():
            y = torch.sin(x), torch.ones(2).device
            torch._dynamo.graph_break()
            z = torch.sin(x), torch.ones(2).device
        return y, z, torch.sin(x), torch.ones(2).device

    def story(wrap):
        compiled = wrap(fn)
        return [compiled(x) for x in torch.randn(5, 3)], _get_current_function_mode_stack()

    check_story(story, captured=False)


def test_break_inside_a_handler():
    class Branching(Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            with torch._C.DisableTorchFunctionSubclass():
                result = function(*args, **(kwargs or {}))
                return -result if result.sum() > 0 else result

    def story(wrap):
        fn = wrap(lambda x: functional.relu(x.as_subclass(Branching)).exp() + torch.sin(x))
        results = [fn(x) for x in torch.randn(12, 2)]
        return results, torch._C._is_torch_function_enabled()

    check_story(story, captured=False)


def test_an_error_leaves_no_mode_behind():
    def fn(x, index):
        with Scaling():
            return torch.sin(x)[index]

    def story(wrap):
        compiled, x = wrap(fn), torch.randn(3)
        results = [outcome(compiled, x, torch.tensor([i])) for i in (0, 1, 5, 2)]
        return results, _get_current_function_mode_stack()

    check_story(story)


def test_default_device_entered_inside():
    def fn(x):
        with torch.device("meta"):
            y = Square.apply(torch.ones(2)), functional.relu(torch.zeros(3)).shape
        return y[0].device, y[1], x + torch.ones(3)

    check_story(lambda wrap: thrice_cached(wrap(fn), torch.randn(3)))


@pytest.mark.parametrize(
    "misuse",
    [
        lambda x: list(sequence=x),
        lambda x: len(obj=[x]),
        lambda x: torch.Size(sizes=x.shape),
        lambda x: getattr(obj=x, name="T"),
        lambda x: weakref.ref(ob=x),
        lambda x: Tensor.as_subclass(1, Bare),
        lambda x: x.as_subclass(int),
        lambda x: Tensor._make_subclass(1, x),
        lambda x: torch._C.DisableTorchFunction.__enter__(self=x),
    ],
)
def test_a_call_with_wrong_arguments_raises_as_in_eager(misuse):
    compiled, x = fxx.compile(misuse), torch.ones(2)
    assert outcome(misuse, x)[0] == "TypeError"
    assert thrice(outcome, compiled, x) == [outcome(misuse, x)] * 3


def test_print_shows_the_class(capsys):
    def fn(x):
        print(x + 1, f"{x * 2}")

    def story(wrap):
        thrice_cached(wrap(fn), torch.ones(2).as_subclass(Bare))
        return capsys.readouterr().out

    check_story(story)


def test_kernels_serve_a_subclass():
    def story(wrap):
        model = wrap(nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Linear(8, 2)))
        return [model(x.as_subclass(Bare)) for x in torch.randn(4, 3, 4)]

    check_story(story, on_kernels=True)


class Scaled(Tensor):
    """A wrapper, whose operators give `scale` times the usual result."""

    calls: ClassVar = []

    def __new__(cls, inner, scale):
        result = Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
        result.inner, result.scale = inner, scale
        return result

    def __tensor_flatten__(self):
        return ["inner"], self.scale

    @staticmethod
    def __tensor_unflatten__(tensors, scale, sizes, strides):
        return Scaled(tensors["inner"], scale)

    def value(self):
        return self.inner * self.scale

    @property
    def is_large(self):
        return self.scale > 2

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        cls.calls.append(function)
        scale = next(each.scale for each in args if isinstance(each, Scaled))
        result = function(*tree_map_only(Scaled, lambda t: t.inner, args), **(kwargs or {}))
        if function._schema.is_mutable:
            return args[0]
        return result if scale == 0 else Scaled(result, scale + 1)


WRAPPER_PROGRAMS = {
    "operators": lambda w, x: (torch.sin(w) * x + 1).value(),
    "equal calls": lambda w, x: (w.exp(), w.exp(), w.cos())[0].inner,
    "attributes": lambda w, x: x * (w + 1).scale if (w + 1).is_large else w.inner,
    "missing attribute": lambda w, x: x * getattr(w + 1, "offset", 2) * hasattr(w + 1, "inner"),
    "construction": lambda w, x: (Scaled(x * 2, w.scale) + w).value(),
    "write": lambda w, x: (w.inner + 1, w.mul_(x).inner + 1, w.inner + 1),
    "calls that may fail": lambda w, x: (w + 1).inner[x.argsort(0)[0]][torch.tensor([0])],
    "sizes": lambda w, x: (w * x).view(x.shape[0] * x.shape[1]).inner * (w * x).shape[0],
}


@pytest.mark.parametrize("program", WRAPPER_PROGRAMS.values(), ids=WRAPPER_PROGRAMS)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@each_backend
def test_wrapper(program, mode, options):
    def story(wrap):
        fn, Scaled.calls = wrap(program), []
        with mode():
            results = [fn(Scaled(x + 1, scale), x) for scale in (1, 2) for x in inputs()]
        return results, Scaled.calls

    check_story(story, **options)


def test_metadata_decides_what_a_wrapper_gives():
    def story(wrap):
        fn = wrap(lambda w, x: x * isinstance(w + 1, Scaled))
        return [thrice_cached(fn, Scaled(x, scale), x) for scale in (1, 0) for x in inputs()[:1]]

    check_story(story)


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_gradients_of_wrappers(backend):
    def story(wrap):
        fn = wrap(lambda x, y: (x @ y).sin())
        x = TwoTensor(torch.randn(2, 3), torch.randn(2, 3)).requires_grad_()
        results = thrice_cached(fn, x, torch.randn(3, 4))
        gradients = [torch.autograd.grad(y.sum(), x)[0] for y in results]
        return [(each.a, each.b) for each in (*results, *gradients)]

    check_story(story, **({"backend": backend} if backend else {}))


def test_wrapper_that_hides_its_metadata_is_a_break():
    class Secret(Scaled):
        def __tensor_flatten__(self):
            raise NotImplementedError

    def fn(w, x):
        return (w + x.sin()).inner * 2

    refusal(fn, Secret(torch.ones(2), 1), torch.ones(2), match="__tensor_flatten__")
    compiled = fxx.compile(fn)
    for x in torch.randn(5, 2):
        assert_same(compiled(Secret(x, 1), x), fn(Secret(x, 1), x))
    assert cached_calls(compiled) > 0


def torchao_configs():
    from torchao import quantization

    return {
        "int8": quantization.Int8WeightOnlyConfig(),
        "int8 activations": quantization.Int8DynamicActivationInt8WeightConfig(),
        "int4": quantization.IntxWeightOnlyConfig(torch.int4, quantization.PerGroup(32)),
    }


@pytest.mark.parametrize("name", ["int8", "int8 activations", "int4"])
@torch.no_grad()
def test_weights_of_torchao(name):
    from torchao.quantization import quantize_

    model = nn.Sequential(nn.Linear(64, 32), nn.GELU(), nn.Linear(32, 8))
    other = copy.deepcopy(model).apply(lambda m: getattr(m, "reset_parameters", int)())
    for each in (model, other):
        quantize_(each, torchao_configs()[name])
    exact, fused = (fxx.compile(model, fullgraph=True, backend=b) for b in ("exact", None))
    for _ in range(2):
        for x in torch.randn(3, 5, 64):
            assert_same(exact(x), model(x))
            torch.testing.assert_close(fused(x), model(x), atol=1e-2, rtol=1e-2)
        model.load_state_dict(other.state_dict())
    assert cached_calls(exact) >= 4
    assert ran_kernels(fused)
