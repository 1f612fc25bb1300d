"""Gradients through compiled calls, and the calls that stay in Python."""

import types

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

import fxx
from compile_helpers import Backend, cached_calls, check_one_graph, check_story, outcome, thrice
from helpers import assert_same

BACKENDS = pytest.mark.parametrize("backend", [None, Backend(), "aot_eager"], ids=str)


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, options):
        ctx.gain = options["gain"]
        ctx.save_for_backward(x)
        return x.sin(), x.argmax()

    @staticmethod
    def backward(ctx, grad, _):
        return -ctx.gain * grad * ctx.saved_tensors[0], None


class Clip(torch.autograd.Function):
    @staticmethod
    def forward(x, limit=0.1):
        return x.view_as(x)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.limit = inputs[1]

    @staticmethod
    def backward(ctx, grad):
        return grad.clamp(-ctx.limit, ctx.limit), None


def train(fn, *modules):
    """The results and gradients of a few steps."""
    seen = []
    for _ in range(3):
        x = torch.randn(2, 3, requires_grad=True)
        y = fn(x)
        y.square().sum().backward()
        seen.append((y, x.grad, [p.grad.clone() for m in modules for p in m.parameters()]))
    return seen


def network():
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(0.5), nn.Linear(4, 3))


@BACKENDS
def test_training_steps(backend):
    def story(wrap):
        model = network()
        return train(wrap(model), model), dict(model.named_buffers())

    check_story(story, backend=backend)


@BACKENDS
def test_autograd_function_keeps_its_backward(backend):
    def story(wrap):
        return train(wrap(lambda x: Clip.apply(Reverse.apply(x * 2, {"gain": 3})[0] + 1) * 5))

    check_story(story, backend=backend)


@BACKENDS
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoint_recomputes(backend, reentrant):
    def story(wrap):
        model, calls = network(), []

        def fn(x):
            shift = x.mean()

            def block(y):
                calls.append(1)
                return model(y) + (0 if reentrant else shift)

            y = checkpoint(block, x.sin(), use_reentrant=reentrant)
            return checkpoint_sequential(model, 2, y, use_reentrant=reentrant) * 2

        return train(wrap(fn), model), len(calls), dict(model.named_buffers())

    check_story(story, backend=backend)


def test_compiled_function_inside_a_checkpoint():
    def story(wrap):
        model = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3))
        inner = wrap(model)
        return train(lambda x: checkpoint(inner, x, use_reentrant=False), model)

    check_story(story)


@BACKENDS
def test_tensor_hooks(backend):
    def story(wrap):
        seen = []

        def fn(x):
            y = x * 2
            y.register_hook(lambda grad: seen.append(grad) or grad * scale)
            y.register_hook(lambda grad: grad * 100).remove()
            scale = y.detach().sum()
            return y.sin()

        return train(wrap(fn)), seen

    check_story(story, backend=backend)


def test_hook_on_a_parameter_is_added_on_every_call():
    def story(wrap):
        layer = nn.Linear(3, 3)

        def fn(x):
            layer.weight.register_hook(lambda grad: grad * 2)
            return layer(x)

        return train(wrap(fn), layer)

    check_story(story)


def test_module_backward_hook():
    def story(wrap):
        layer = nn.Linear(3, 3)
        layer.register_full_backward_hook(lambda module, given, out: (given[0] * 3,))
        fn = wrap(layer)
        return train(fn, layer), train(fn, layer)

    # Such a hook is a break, so no call comes from the cache alone.
    check_story(story, captured=False, cached=False)


def test_retained_gradient():
    def story(wrap):
        kept = []

        def fn(x):
            y = x * 2
            y.retain_grad()
            kept.append(y)
            return y.sin()

        return train(wrap(fn)), [y.grad for y in kept]

    check_story(story)


def test_opaque_call_sees_earlier_writes():
    def story(wrap):
        state = types.SimpleNamespace(gain=1.0)

        def fn(x):
            state.gain = x.detach().sum()
            return checkpoint(lambda y: y * state.gain, x, use_reentrant=False)

        return train(wrap(fn))

    check_story(story, captured=False)


def test_effects_of_an_opaque_call_are_not_doubled_by_a_later_error():
    def story(wrap):
        calls = []

        class Noted(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                calls.append(1)
                return x + 1

        fn = wrap(lambda x, i: Noted.apply(x)[i])
        return [outcome(fn, torch.ones(2), torch.tensor([i])) for i in (0, 1, 5, 0)], calls

    check_story(story, captured=False)


def test_allowed_function_is_one_node_and_runs_on_every_call():
    @fxx.allow_in_graph
    def clipped(x, limit):
        return x / float(x.abs().max()) * limit

    backend = Backend()
    check_one_graph(lambda x: clipped(x + 1, 2).sin() + clipped(x, limit=3))
    fxx.compile(lambda x: clipped(x, 2), backend=backend)(torch.ones(2))
    assert clipped in [node.target for node in backend.modules[0].graph.nodes]


@torch.library.custom_op("fxx_compile_tests::positive", mutates_args=())
def positive(x: torch.Tensor) -> torch.Tensor:
    return x[x > 0].clone()


def test_custom_operator_whose_size_changes():
    def story(wrap):
        fn = wrap(lambda x: positive(x).sum() / len(positive(x)))
        return [thrice(fn, torch.tensor(values)) for values in ([1.0, 2.0], [-1.0, 4.0])]

    check_story(story)


def test_graph_learns_that_a_custom_operator_is_sized_by_data():
    def fn(x):
        return positive(x)[:3].sum() / len(positive(x.abs()))

    compiled = fxx.compile(fn, fullgraph=True)
    inputs = [torch.arange(8.0) - shift for shift in range(8)]
    for x in inputs:
        assert_same(compiled(x), fn(x))
    assert cached_calls(compiled) == len(inputs) - 3
