"""NumPy, the insides of tensors, and whatever else watches operators."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import fxx
from compile_helpers import (
    assert_same,
    cached_calls,
    check_dynamic,
    check_segments,
    check_story,
    refusal,
    thrice,
)

TABLE = np.arange(6, dtype=np.float32).reshape(2, 3)

NUMPY_PROGRAMS = {
    "operators": lambda x: torch.from_numpy(-((x.numpy() * 2 + 1) ** 2) / 3) + x,
    "ufuncs": lambda x: torch.as_tensor(np.maximum(np.exp(x.sin().numpy()), TABLE)),
    "functions": lambda x: torch.tensor(np.concatenate([x.numpy(), np.ones((1, 3))]).cumsum(0)),
    "methods": lambda x: torch.from_numpy(x.numpy().reshape(-1).astype(np.float64).clip(0, 1)),
    "subscripts": lambda x: torch.from_numpy(np.where(TABLE > 2, x.numpy(), 0)[:, 1:].T.copy()),
    "facts": lambda x: x.view((a := x.numpy() @ TABLE.T).shape[0], -1) * a.ndim * len(a),
    "scalars": lambda x: x * x.numpy().max() + float(np.sqrt(np.abs(x.numpy()).sum())),
    "factories": lambda x: x + torch.from_numpy(np.arange(3, dtype=TABLE.dtype) + np.zeros(3)),
    "constants": lambda x: x / np.sqrt(np.prod(x.shape)) * np.pi,
}


@pytest.mark.parametrize("name", NUMPY_PROGRAMS)
def test_pure_numpy_needs_no_break(name):
    check_dynamic(NUMPY_PROGRAMS[name], *((torch.randn(2, 3),) for _ in range(3)), graphs=1)


def test_arrays_as_arguments_and_results():
    def fn(a, b):
        return a * 2 + b, (a - b).mean()

    compiled = fxx.compile(fn, fullgraph=True)
    rng = np.random.default_rng(0)
    for shape, dtype in [(3, "f4"), (3, "f4"), (3, "f8"), ((2, 2), "f4"), (3, "f4")]:
        a, b = rng.random(shape, dtype), rng.random(shape, dtype)
        for actual, expected in zip(compiled(a, b), fn(a, b), strict=True):
            assert (type(actual), actual.dtype) == (type(expected), expected.dtype)
            np.testing.assert_array_equal(actual, expected)
    assert cached_calls(compiled) == 2


def test_array_shares_memory_with_its_tensor():
    def story(wrap):
        table = np.zeros(3, np.float32)

        @wrap
        def fn(x):
            y = x + 1
            view = y.numpy()
            y.mul_(2)
            return torch.tensor(view + table)

        results = []
        for step in range(4):
            table[0] = step
            results.append(fn(torch.ones(3) * step))
        return results

    check_story(story)


def write_through_array(x):
    y = x * 2
    a = y.numpy()
    a += 1
    a[0] = 5
    np.add(a, 1, out=a)
    np.multiply(a, 2, a)
    return y + 1


def write_through_tensor(x):
    a = x.numpy() * 2
    torch.from_numpy(a).add_(1)
    return torch.tensor(a) + 1


@pytest.mark.parametrize(
    "fn",
    [
        write_through_array,
        write_through_tensor,
        lambda x: x + 1 if x.numpy().sum() > 0 else x - 1,
        lambda x: x + 1 if (x.numpy() > 0).all() else x - 1,
        lambda x: x * 2 + sum(x.numpy().tolist()),
    ],
)
def test_writes_and_decisions_in_numpy_are_breaks(fn):
    check_segments(fn, (torch.ones(3),), (-torch.ones(3),), outside=0.7)
    refusal(fn, torch.ones(3), match=".")


def total(values: list[float]):
    return torch.tensor(sum(values))


class Total(nn.Module):
    def forward(self, values):
        return sum(values)


@pytest.mark.parametrize("reader", ["numpy", "nested", "script", "program"])
def test_c_code_sees_an_earlier_write_to_its_argument(reader):
    script = torch.jit.script(total) if reader == "script" else None
    program = fxx.export.export(Total(), ([torch.ones(()), torch.ones(())],)).module()

    def story(wrap):
        values = [1.0, 2.0]
        tensors, rows = [torch.ones(()), torch.ones(())], [values]
        read = {
            "numpy": lambda: torch.from_numpy(np.array(values)),
            "nested": lambda: torch.from_numpy(np.array(rows)),
            "script": lambda: script(values),
            "program": lambda: program(tensors),
        }[reader]

        @wrap
        def fn(x):
            values[0], tensors[0] = 5.0, x * 2
            return read() + x

        results = []
        for step in range(5):
            values[0], tensors[0] = 1.0, torch.ones(())
            results.append(fn(torch.tensor(float(step))))
        return results

    check_story(story, captured=False)


def test_array_whose_shape_follows_its_data():
    def fn(x):
        a = x.numpy()
        kept = a[a > 0]
        return torch.from_numpy(kept) * kept.shape[0]

    compiled = fxx.compile(fn)
    for values in ([1.0, 2.0], [1.0, -2.0], [-1.0, -2.0], [3.0, 4.0]):
        assert_same(compiled(torch.tensor(values)), fn(torch.tensor(values)))
    assert cached_calls(compiled) > 0


def test_assigning_data_grad_and_requires_grad():
    def story(wrap):
        weight = nn.Parameter(torch.ones(2))

        @wrap
        def fn(x):
            weight.data = torch.cat([weight.data * 2, x[:1]])[-3:]
            weight.grad = weight.detach() + 1
            y = x * 2
            y.requires_grad = True
            (y.sum() * weight).sum().backward()
            weight.requires_grad = False
            z = weight * 2
            weight.requires_grad = True
            return y.grad, weight.grad * 1, z

        return [fn(torch.full((2,), float(step))) for step in range(6)], weight.data

    check_story(story, captured=False)


class Doubling(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs)
        return result * 2 if function is torch.sin else result


class Negating(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        return -result if function is torch.sin else result


class Shifting(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        return result + 1 if function is torch.ops.aten.sin.default else result


def under(context):
    def inner(x):
        with context():
            return torch.sin(x) + torch.ones(3).sum()

    return inner


@pytest.mark.parametrize(
    "inner",
    [
        lambda x: (torch.sin(x.as_subclass(Doubling)) + 1).as_subclass(torch.Tensor),
        under(Negating),
        under(Shifting),
        under(lambda: torch.device("cpu")),
        torch.func.vmap(lambda row: row.sin() * 2),
        torch.func.grad(lambda row: row.sin().sum()),
        lambda x: torch.func.jvp(torch.sin, (x,), (x * 2,))[1],
        lambda x: torch.func.jacrev(torch.sin)(x).sum(0),
        lambda x: x.to_sparse().mul(2).to_dense(),
    ],
)
def test_capture_resumes_after_what_must_see_each_operator(inner):
    def fn(x):
        return torch.sin(inner(torch.sin(x) + 1)) * 3

    compiled = fxx.compile(fn, backend="exact")
    for x in torch.randn(5, 3):
        assert_same(compiled(x), fn(x))
    graphs = [gm.code for gm in fxx.explain(compiled)(x).graphs]
    assert any("add" in code for code in graphs)
    assert any("mul" in code and "3" in code for code in graphs)


class Counting(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function in (torch.ops.aten.sin.default, torch.ops.aten.addmm.default):
            self.seen.append(function)
        return Shifting.__torch_dispatch__(self, function, types, args, kwargs)


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_a_dispatch_mode_that_allows_graphs_gets_each_operator(backend):
    def story(wrap):
        layer = nn.Linear(3, 3).requires_grad_(False)
        fn = wrap(lambda x: layer(x).sin() + layer(x).sin())
        results = []
        for x in torch.randn(3, 2, 3):
            with Counting() as mode:
                results += thrice(fn, x)
            results += [fn(x).round(decimals=2), mode.seen]
        return results

    check_story(story, **({"backend": backend} if backend else {}))


def test_subclass_as_an_argument():
    def story(wrap):
        fn = wrap(lambda x, y: torch.sin(x) + torch.sin(y))
        plain = torch.ones(2)
        return [thrice(fn, x, plain) for x in (plain, plain.as_subclass(Doubling), plain)]

    check_story(story, captured=False)
