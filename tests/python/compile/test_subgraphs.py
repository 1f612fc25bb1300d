"""What is inside checkpointed blocks, branches and loops, and compiled calls inside checkpoints."""

import functools
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils import checkpoint as checkpointing
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

import fxx
from compile_helpers import Backend, cached_calls, check_story

REENTRANT = pytest.mark.parametrize("reentrant", [False, True])


def network():
    return nn.Sequential(nn.Linear(3, 4), nn.Dropout(0.5), nn.GELU(), nn.Linear(4, 3), nn.Tanh())


def steps(fn, model, lengths=(2, 2, 2, 2)):
    seen = []
    for length in lengths:
        x = torch.randn(length, 3, requires_grad=True)
        y = fn(x)
        y.square().sum().backward()
        seen.append((y, x.grad, [p.grad.clone() for p in model.parameters()]))
    return seen


def operators(report):
    return " ".join(gm.code for gm in report.graphs)


@REENTRANT
@pytest.mark.parametrize("backend", [None, Backend(), "aot_eager"], ids=str)
def test_checkpointed_block_runs_as_a_graph(reentrant, backend):
    model = network()
    compiled = fxx.compile(
        lambda x: checkpoint(model, x * 2, use_reentrant=reentrant), fullgraph=True, backend=backend
    )
    steps(compiled, model)
    report = fxx.explain(compiled)(torch.randn(2, 3, requires_grad=True))
    (inside,) = report.subgraphs
    assert (report.graph_count, inside.graph_count, inside.cached_calls) == (1, 1, 3)
    assert "gelu" in operators(inside)
    assert "gelu" in report.details()


def test_checkpointed_block_keeps_no_activations():
    made = []

    class Noted(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            made.append(weakref.ref((y := x + 1).untyped_storage()))
            return y

        @staticmethod
        def backward(ctx, grad):
            return grad

    def block(x, index):
        return Noted.apply(x[index]).sin().cos()

    compiled = fxx.compile(lambda *inputs: checkpoint(block, *inputs, use_reentrant=False))
    for _ in range(4):
        y = compiled(torch.randn(3, requires_grad=True), torch.tensor([1]))
        gc.collect()
        assert y.requires_grad
        assert made[-1]() is None


def uneven(model, note):
    """It decides on a size after it has saved tensors."""

    def block(x):
        note()
        y = model(x)
        return y.sin().exp() if y.shape[0] % 2 else y.cos()

    return block


LENGTHS = (2, 2, 4, 6, 8, 3, 5, 10, 7, 12, 3)


@REENTRANT
def test_checkpointed_block_with_changing_sizes(reentrant):
    def story(wrap):
        model = network()
        block = uneven(model, lambda: None)
        fn = wrap(lambda x: checkpoint(block, x, use_reentrant=reentrant))
        seen = steps(fn, model, LENGTHS)
        if isinstance(fn, fxx.compiler.CompiledFunction):
            report = fxx.explain(fn)(torch.randn(14, 3, requires_grad=True))
            assert (report.graph_count, report.subgraphs[-1].graph_count) == (2, 3)
        return seen

    check_story(story, backend="exact")


@pytest.mark.parametrize("backend", ["exact", "aot_eager"])
@pytest.mark.parametrize("lengths", [(2, 2, 2), LENGTHS])
def test_compiled_function_in_a_checkpoint(backend, lengths):
    def story(wrap):
        model, calls = network(), []
        block = wrap(uneven(model, lambda: calls.append(1)))
        return steps(lambda x: checkpoint(block, x, use_reentrant=False), model, lengths), calls

    check_story(story, backend=backend)


def test_nested_checkpoints_and_keywords():
    def story(wrap):
        model = network()

        def outer(x, *, gain):
            y = checkpoint_sequential(model, 2, x, use_reentrant=False)
            return y.sin() * gain if len(y) % 2 else y.exp()

        fn = wrap(lambda x: checkpoint(outer, x, gain=3, use_reentrant=False, early_stop=False))
        return steps(fn, model, LENGTHS)

    check_story(story, backend="exact")


@pytest.mark.skipif(not hasattr(checkpointing, "_checkpoint_impl"), reason="a newer form")
def test_checkpoint_as_a_decorator():
    @checkpoint(use_reentrant=False)
    def block(x, debug):
        return x.sin().exp() * debug

    def story(wrap):
        return steps(wrap(lambda x: block(x, debug=3)), nn.Identity())

    check_story(story, backend="exact")
    compiled = fxx.compile(block, fullgraph=True)
    for x in torch.randn(3, 2, requires_grad=True).unbind():
        report = fxx.explain(compiled)(x, 2)
    assert "sin" in operators(report.subgraphs[0])


def test_selective_checkpointing():
    def policy(context, operator, *args, **kwargs):
        return operator is torch.ops.aten.addmm.default

    contexts = functools.partial(checkpointing.create_selective_checkpoint_contexts, policy)

    def story(wrap):
        model = network()
        fn = wrap(lambda x: checkpoint(model, x, use_reentrant=False, context_fn=contexts))
        return steps(fn, model)

    check_story(story, backend="exact")


def test_a_block_and_its_recomputation_take_the_same_branch():
    def block(x):
        return x.sin() if torch.compiler.is_compiling() else x.cos().exp()

    def story(wrap):
        return steps(wrap(lambda x: checkpoint(block, x, use_reentrant=False)), nn.Identity())

    check_story(story, backend="exact")


@torch.no_grad()
def test_without_gradients_the_block_joins_the_graph():
    model = network().eval()
    compiled = fxx.compile(lambda x: checkpoint(model, x, use_reentrant=False), fullgraph=True)
    for x in torch.randn(3, 2, 3):
        report = fxx.explain(compiled)(x)
        assert_close(report.result, model(x))
    assert "run_python" not in operators(report)
    assert "gelu" in report.plans[0]


@torch.no_grad()
def test_branches_run_on_kernels_and_see_changes():
    left, right = network().eval(), nn.Linear(3, 3)

    def fn(x):
        return torch.cond(x.sum() > 0, lambda y: left(y), lambda y: right(y).relu(), (x,))

    compiled = fxx.compile(fn, fullgraph=True)
    for step in range(10):
        x = torch.rand(2, 3) * (-1) ** step
        right.weight.data.add_(1)
        left[2].approximate = "tanh" if step > 6 else "none"
        report = fxx.explain(compiled)(x)
        assert_close(report.result, right(x).relu() if step % 2 else left(x))
    (inside,) = report.subgraphs
    assert inside.cached_calls == 6
    assert sum(" steps on " in plan for plan in inside.plans) == 2


def test_loop_body_runs_as_a_graph():
    def fn(x, count):
        start = (torch.tensor(0), x)
        return torch.while_loop(lambda i, _: i < count, lambda i, y: (i + 1, y.sin()), start)[1]

    compiled = fxx.compile(fn, fullgraph=True)
    for count in (2, 3, 0, 4):
        expected = x = torch.randn(3)
        for _ in range(count):
            expected = expected.sin()
        report = fxx.explain(compiled)(x, torch.tensor(count))
        assert_close(report.result, expected)
    assert [inside.cached_calls for inside in report.subgraphs] == [9, 6]


def test_one_call_is_warm_up_enough_for_a_stance():
    compiled = fxx.compile(lambda x: checkpoint(torch.sin, x, use_reentrant=False))
    x = torch.randn(3, requires_grad=True)
    compiled(x)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_close(compiled(x), x.sin())
    assert cached_calls(compiled) == 1
