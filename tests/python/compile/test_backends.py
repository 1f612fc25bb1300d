"""Backends that compile, given graphs whose sizes and numbers vary."""

import copy
import math
import subprocess
import sys

import pytest
import torch
from test_dynamic import DATA_PROGRAMS, SIZE_PROGRAMS, matrices
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import fxx
import zoo
from compile_helpers import Backend, assert_same, cached_calls, check_story, outcome
from fxx.compiler import EagerWarning
from fxx.compiler._backends import MAX_VARIANTS
from helpers import run_python

pytestmark = pytest.mark.filterwarnings("error::fxx.compiler.EagerWarning")


class Tracer:
    """Traces through AOTAutograd, as Inductor does, and counts forward graphs and their runs."""

    def __init__(self):
        self.forward = Backend()
        self.calls = 0

    @property
    def graphs(self):
        return self.forward.graphs

    def __call__(self, gm, example_inputs):
        self.calls += 1
        return aot_autograd(
            fw_compiler=lambda *args: make_boxed_func(self.forward(*args)),
            bw_compiler=lambda gm, _: make_boxed_func(gm),
        )(gm, example_inputs)


def agree(fn, calls, backend=None, **options):
    """Require eager's results and writes, and at last no call outside the cache."""
    backend = backend or Tracer()
    compiled = fxx.compile(fn, backend=backend, **{"dynamic": True, "fullgraph": True, **options})
    for _ in range(2):
        before = cached_calls(compiled)
        for args in calls:
            ours, theirs = copy.deepcopy(args), copy.deepcopy(args)
            assert_same((compiled(*ours), ours), (fn(*theirs), theirs), exact=False)
    assert cached_calls(compiled) == before + len(calls)
    return backend


def layouts():
    wide = [torch.randn(n, 9) for n in (3, 50, 7)]
    return [
        (x,) for x in (*(w[:, 2:6] for w in wide), torch.randn(4, 5).t(), torch.randn(4, 6).t())
    ]


def test_one_compilation_serves_all_lengths():
    backend = agree(lambda x: x.view(-1).cumsum(0) / len(x), matrices(4, 2, 9, 300))
    assert (backend.calls, backend.graphs, backend.forward.runs) == (1, 1, 7)


def test_only_the_sizes_that_vary_are_symbols():
    seen = []

    def backend(gm, example_inputs):
        sizes = next(iter(gm.graph.nodes)).meta["example_value"].shape
        seen.append([type(size) for size in sizes])
        return gm

    fn = fxx.compile(torch.sin, backend=backend)
    for (x,) in matrices(3, 4, 5):
        fn(x)
    assert seen == [[int, int], [torch.SymInt, int]]


@pytest.mark.parametrize("first", [0, 1, 3])
def test_sizes_zero_and_one_are_compiled_apart(first):
    backend = agree(lambda x: (x + torch.ones(1, 4)).t().reshape(-1), matrices(first, 3, 1, 0, 8))
    assert backend.graphs == 3


def test_other_strides_are_compiled_apart():
    backend = agree(lambda x: (x.reshape(-1) * 2, x[1:]), matrices(3, 5) + layouts())
    assert backend.graphs == 3


def test_equal_sizes_are_not_taken_to_stay_equal():
    calls = [(torch.randn(a), torch.randn(b), n) for a, b, n in [(3, 3, 3), (2, 5, 7), (4, 2, 2)]]
    assert agree(lambda x, y, n: x[:, None] * y + n, calls).graphs == 1


@pytest.mark.parametrize("name", SIZE_PROGRAMS)
def test_programs_on_sizes(name):
    empty = () if name == "assertions" else (0,)
    agree(SIZE_PROGRAMS[name], matrices(3, 2, 1, *empty, 5, 9, 4))


@pytest.mark.parametrize("name", DATA_PROGRAMS)
@pytest.mark.parametrize("dynamic", [False, True])
def test_programs_on_numbers_from_data(name, dynamic):
    values = [[1.0, 2.0, 3.0], [-1.0, 0.5, -2.0], [-4.0, -1.0, -3.0], [2.0, 1.0, -3.0]]
    agree(DATA_PROGRAMS[name], [(torch.tensor(v),) for v in values], "aot_eager", dynamic=dynamic)


def test_wrong_guess_costs_no_compilation():
    def fn(x):
        x.add_(1)
        return x.sum(0) if len(x.relu()) > 4 else x * 2

    assert agree(fn, matrices(2, 3, 5, 4, 9, 6)).calls == 2


def test_error_that_a_size_causes_is_eagers_and_costs_no_compilation():
    def fn(x):
        return x.add_(1).view(3, -1)

    backend = Tracer()
    compiled = fxx.compile(fn, backend=backend, dynamic=True)
    for n in (6, 7, 9):
        x, y = torch.zeros(n), torch.zeros(n)
        assert_same((outcome(compiled, x), x), (outcome(fn, y), y))
    assert backend.calls == 1


def test_step_counter_is_compiled_once():
    calls = [(torch.randn(3), n) for n in (0, 1, 2, -5, 3, 2**40)]
    assert agree(lambda x, n: (x * n, len(x + 1) + n), calls).graphs == 1


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, f: (x / f, x * f, f - x, x - f, x + math.cos(f), x > f, x.sum() * f),
        lambda x, f: (x.long() * f, x.half() * f, x.double() + f, x.long() <= f),
        lambda x, f: x.mul_(f).add_(x.sin(), alpha=-f).addcmul_(x, x, value=f),
        lambda x, f: (x.sub(x.sin(), alpha=f), torch.addcdiv(x, x, x.exp(), value=f)),
        lambda x, f: (x * (f / len(x + 1)), x[: int(f / len(x + 1)) + 2] + 1),
        lambda x, f: (x.sin().clamp(max=f).cos(), torch.full((2,), f), x.abs() ** f),
    ],
)
def test_floats_are_neither_baked_in_nor_compiled_for(fn):
    calls = [(torch.randn(3) * 3, 0.3 + i / 10) for i in range(MAX_VARIANTS + 2)]
    assert agree(fn, calls).graphs == agree(fn, calls[:2]).graphs <= 3


def test_item_splits_the_graph_once():
    calls = matrices(*range(2, MAX_VARIANTS + 4))
    assert agree(lambda x: x.sin() * math.exp(x.mean().item()) + 1, calls).graphs == 2


def test_python_function_of_a_size_is_kept_outside_only_if_the_size_varies():
    calls = matrices(*range(2, MAX_VARIANTS + 4))
    assert agree(lambda x: x * math.log(len(x + 1)), calls).graphs == 2
    assert agree(lambda x: x * math.log((x @ torch.ones(4, 5)).size(1)), calls).graphs == 1


def test_sizes_vary_on_both_sides_of_a_break():
    def fn(x):
        y = x.sin()
        return y.view(-1) if y.abs().sum() > 0 else y

    assert agree(fn, matrices(3, 5, 2, 8), fullgraph=False).graphs == 2


def test_input_that_is_reshaped_in_place():
    agree(lambda x: x.unsqueeze_(0) + 1, matrices(3, 5, 1, 2, 1))


def test_inputs_that_come_to_overlap():
    def fn(a, b):
        a.add_(1)
        return b * 2

    compiled = fxx.compile(fn, backend=Tracer(), dynamic=True)
    for n in (2, 3, 6, 2, 6):
        x, y = torch.zeros(12), torch.zeros(12)
        assert_same((compiled(x[:n], x[4 : 4 + n]), x), (fn(y[:n], y[4 : 4 + n]), y))


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.sin()

    @staticmethod
    def backward(ctx, grad):
        return -grad


def check_gradients(backend, middle, rows):
    layer = nn.Linear(4, 4)

    def fn(x, gain):
        with torch.no_grad():
            shift = x.sum(0)
        return (middle(layer(x)) * gain + shift).tanh().view(-1) / (len(x) + 1)

    compiled = fxx.compile(fn, backend=backend, dynamic=True, fullgraph=True)
    for step, n in enumerate(rows):
        x = torch.randn(n + 1, 4, requires_grad=True)
        seen = []
        for version in (compiled, fn):
            y = version(x[:n], 0.5 + step)
            seen.append((y, torch.autograd.grad(y.square().sum(), [x, *layer.parameters()])))
        assert_same(*seen, exact=False)
    assert cached_calls(compiled) == len(rows) - 1


@pytest.mark.parametrize(("middle", "pieces"), [(torch.relu, 1), (Reverse.apply, 3)])
def test_gradients(middle, pieces):
    backend = Tracer()
    check_gradients(backend, middle, (3, 5, 1, 0, 1, 0, 40))
    assert backend.graphs == 3 * pieces


def test_too_many_variants_run_without_the_backend():
    def picky(gm, example_inputs):
        rows = int(next(iter(gm.graph.nodes)).meta["example_value"].shape[0])
        calls.append(rows)
        return lambda x, *sizes: (x * rows,)

    calls = []
    with pytest.warns(EagerWarning, match="without its backend"):
        agree(lambda x: x * len(x), matrices(*range(2, MAX_VARIANTS + 5)), picky)
    assert len(calls) == MAX_VARIANTS


def test_backend_that_fails_on_a_piece_is_not_asked_again():
    def backend(gm, example_inputs):
        tracer(gm, example_inputs)
        raise ValueError("unsupported")

    tracer = Tracer()
    with pytest.warns(EagerWarning, match="unsupported"):
        agree(lambda x: x.sum().item(), matrices(3, 5, 2), backend)
    assert tracer.graphs == 1


@pytest.mark.parametrize("tracing_mode", ["real", "fake"])
def test_backend_that_traces_without_the_symbols_is_called_for_each_size(tracing_mode):
    def backend(gm, example_inputs):
        inputs = (x if isinstance(x, torch.Tensor) else 0 for x in example_inputs)
        with torch._guards.tracing(None):
            return make_fx(gm, tracing_mode=tracing_mode)(*inputs)

    agree(lambda x: x.view(len(x), 2, -1) + len(x), matrices(3, 5, 2), backend)


def test_backend_that_runs_the_graph_writes_to_no_input_twice():
    def backend(gm, example_inputs):
        gm(*example_inputs)
        return Tracer()(gm, example_inputs)

    agree(lambda x: x.add_(1) * 2, matrices(3, 1, 1, 5), backend)


@pytest.mark.parametrize("runs_it", [False, True])
@pytest.mark.parametrize("first", [1, 3])
def test_plain_backend_is_called_once(runs_it, first):
    def backend(gm, example_inputs):
        if runs_it:
            gm(*example_inputs)
        return counter(gm, example_inputs)

    def fn(x, n, f):
        return x * n + f * x.sum().item(), x[x > 0], math.log1p(len(x + 1))

    counter = Backend()
    tensors = matrices(first, 0, 1, 5) + layouts()
    agree(fn, [(x, i, i / 2) for i, (x,) in enumerate(tensors)], backend)
    assert counter.graphs == 1


def test_graph_in_which_nothing_varies_needs_no_sympy():
    code = (
        "import sys, torch, fxx;"
        "fxx.compile(torch.sin, backend=lambda gm, _: gm)(torch.ones(2));"
        "assert 'sympy' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@torch.no_grad()
def test_transformer_is_compiled_once_for_all_lengths():
    case = zoo.text_case("GPT2LMHeadModel", n_embd=16, n_head=2, n_layer=1)
    backend = Tracer()
    compiled = fxx.compile(case.module.eval(), backend=backend, fullgraph=True)
    for length in (8, 9, 12, 5, 30):
        args, kwargs = case.inputs(2, length)
        assert_close(compiled(*args, **kwargs).logits, case.module(*args, **kwargs).logits)
    assert (backend.graphs, backend.forward.runs) == (2, 3)


@pytest.fixture
def inductor(tmp_path, monkeypatch):
    from torch._dynamo.backends.registry import lookup_backend

    def backend(gm, example_inputs):
        compiled = lookup_backend("inductor")(gm, example_inputs)
        backend.graphs += 1
        return compiled

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    backend.graphs = 0
    return backend


def test_inductor_with_sizes_and_numbers(inductor):
    def fn(x, step, heat):
        y = (x / heat).softmax(1).reshape(-1) * step
        return y / math.sqrt(len(y) + 1), len(y) + step, len(y) / 8

    tensors = matrices(3, 5, 40, 1, 0) + layouts()[3:]
    agree(fn, [(x, i - 1, 0.5 + i) for i, (x,) in enumerate(tensors)], inductor)
    assert inductor.graphs == 4


def test_inductor_keeps_its_guards_when_it_finds_the_graph_in_its_cache(inductor):
    for _ in range(2):
        agree(lambda x: x[:4] * 2, matrices(6, 9, 3, 2), inductor)
    assert inductor.graphs == 4


def test_inductor_compiles_again_for_more_threads(tmp_path, monkeypatch):
    """It sizes the arrays of a sum by the number of threads, and writes past them with more."""
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    printed = run_python(
        "import os, torch, fxx\n"
        "total, x = fxx.compile(lambda x: (x * 2).sum(), backend='inductor'), torch.ones(1 << 18)\n"
        "for factor in (1, 2):\n"
        "    torch.set_num_threads(factor * max(os.cpu_count(), 2))\n"
        "    assert [total(x).item() for _ in range(3)] == [1 << 19] * 3\n"
        "print(total._hits())"
    )
    assert printed == "4"


def test_inductor_with_gradients_and_item(inductor):
    check_gradients(inductor, lambda x: x / x.abs().max().item(), (3, 5, 40))
    assert inductor.graphs == 3


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "make",
    [
        lambda x: torch.ones(2, requires_grad=True),
        lambda x: x.detach().requires_grad_(),
        lambda x: (x * 2).requires_grad_(),
        lambda x: torch.tensor([1.0, 2.0], requires_grad=True),
    ],
)
def test_a_new_leaf_gets_its_gradient(make, dynamic):
    def fn(x):
        leaf = make(x)
        return leaf, (leaf * x).square().sum()

    compiled = fxx.compile(fn, backend="aot_eager", fullgraph=True, dynamic=dynamic)
    for x in torch.randn(3, 2):
        assert_same(*(torch.autograd.grad(*reversed(f(x))) for f in (compiled, fn)))
        assert not x.requires_grad
    assert cached_calls(compiled) == 2


@torch.library.custom_op("backends::double_", mutates_args=("x",))
def double_(x: torch.Tensor) -> None:
    x.mul_(2)


@pytest.mark.parametrize("target", [lambda x: x + 1, lambda x: x, lambda x: (x + 1)[1:]])
def test_a_custom_operator_that_writes_while_sizes_vary(target):
    def fn(x):
        double_(y := target(x))
        return y + 1

    assert agree(fn, matrices(3, 4, 7)).forward.runs > 0


@pytest.mark.parametrize(
    ("read", "write", "other"),
    [
        (torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms, True),
        (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "high"),
        (torch.get_num_threads, torch.set_num_threads, torch.get_num_threads() + 1),
        (torch.backends.cuda.math_sdp_enabled, torch.backends.cuda.enable_math_sdp, False),
    ],
)
def test_code_runs_only_under_the_settings_it_was_made_for(read, write, other):
    made_under = []

    def backend(gm, examples):
        then = read()
        return lambda *inputs: (made_under.append(then), gm(*inputs))[1]

    square, x, usual = fxx.compile(lambda x: x @ x, backend=backend), torch.ones(2, 2), read()
    try:
        for value in (usual, usual, other, other, usual):
            write(value)
            square(x)
    finally:
        write(usual)
    assert made_under == [usual, other, usual]


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("between", [lambda b: 1, lambda b: b[0].item()])
def test_windows_that_overlap_at_new_places(dynamic, between):
    def double(a, b):
        shift = between(b)
        a.mul_(2)
        return b + shift

    compiled = fxx.compile(double, backend="aot_eager", dynamic=dynamic)
    for size, start in [(8, 0), (8, 0), (8, 4), (8, 4), (12, 4), (12, 4), (8, 0)]:
        ours, theirs = (torch.arange(float(size)) for _ in range(2))
        results = [
            (f(data[start : start + 3], data[start + 1 : start + 4]), data)
            for f, data in ((compiled, ours), (double, theirs))
        ]
        assert_same(*results)
    assert cached_calls(compiled) >= 4


def counting(calls):
    class Counted(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            calls.append(1)
            return x + 1

    return lambda a, b: Counted.apply(a.add_(1)) + b


@pytest.mark.parametrize(
    "make",
    [
        lambda calls: lambda a, b: a.add_(1)[0] + b,
        lambda calls: lambda a, b: a.add_(b[0].item()) + torch.rand(len(b)),
        lambda calls: lambda a, b: a.add_(1).unsqueeze_(0) + torch.rand(1),
        counting,
    ],
)
@pytest.mark.parametrize("inner", ["eager", "aot_eager"])
def test_a_backend_that_runs_its_examples_repeats_nothing(make, inner):
    def backend(gm, examples):
        gm(*examples)
        return torch._dynamo.lookup_backend(inner)(gm, examples)

    def story(wrap):
        calls, seen = [], []
        fn = wrap(make(calls))
        for size in (4, 4, 5, 5, 4):
            data = torch.ones(size + 1)
            seen.append((fn(data[:-1], data[1:]), data))
        return seen, calls

    check_story(story, backend=backend, dynamic=True)
