"""What torch.fx silently freezes or loses is traced, refused, or checked on each call."""

import copy
import random
import sys
import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fxx
from fx_helpers import calls, check, refusal, rejects, repickled, rows, script
from fxx.export import DroppedEffectWarning
from helpers import Stateful, assert_same, input_grad

XS = tuple(torch.randn(3, 3))
X = XS[0]


class Drops(nn.Module):
    def forward(self, x):
        return F.dropout(x, 0.5, self.training)


def masked(x, mask=None):
    return x if mask is None else x * mask


COPIES = pytest.mark.parametrize(
    "convert",
    [
        lambda gm: gm,
        copy.deepcopy,
        repickled,
        fxx.symbolic_trace,
        fxx.to_torch,
        lambda gm: fxx.from_torch(fxx.to_torch(gm)),
        lambda gm: fxx.Transformer(gm).transform(),
        lambda gm: fxx.passes.split_module.split_module(gm, None, lambda _: 0),
    ],
)


class TestAssumptions:
    @COPIES
    def test_mode(self, convert):
        gm = convert(fxx.symbolic_trace(nn.Sequential(nn.Identity(), Drops()).eval()))
        assert_same(gm(X), X)
        rejects(gm.train(), X, match="was traced in eval mode.*\n.*self.training")

    def test_mode_of_one_part(self):
        model = nn.Sequential(nn.Sequential(nn.Linear(3, 3), Drops()))
        model[0].eval()
        gm = fxx.symbolic_trace(model)
        assert_same(gm(X), model(X))
        rejects(gm.train(), X, match="eval mode")

    def test_mode_that_only_leaves_read_is_free(self):
        assert_same(fxx.symbolic_trace(nn.Sequential(nn.Dropout())).eval()(X), X)

    @COPIES
    def test_none(self, convert):
        gm = convert(fxx.symbolic_trace(masked))
        assert_same(gm(X, X), X * X)
        rejects(gm, X, match="'mask' was not None")

    @COPIES
    def test_defaults_are_accepted_where_they_give_the_same_calls(self, convert):
        def fn(x, dim=None, keep=False):
            return x.argmax(dim, keep) if dim is not None else x.argmax(None, False)

        gm = convert(fxx.symbolic_trace(fn))
        assert_same((gm(X), gm(X, 0, True)), (fn(X), fn(X, 0, True)))
        rejects(gm, X, None, True, match="'dim' was not None")

    def test_nodes_and_code_are_those_of_torch_fx(self):
        for program in (masked, Drops()):
            ours, theirs = fxx.symbolic_trace(program), torch.fx.symbolic_trace(program)
            assert (rows(ours.graph), ours.code) == (rows(theirs.graph), theirs.code)

    def test_script_checks_too(self):
        scripted = script(fxx.symbolic_trace(Drops()))
        with pytest.raises(torch.jit.Error, match="training mode"):
            scripted.eval()(X)

    def test_none_from_a_layer(self):
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.attention = nn.MultiheadAttention(3, 1)

            def forward(self, x):
                y, weights = self.attention(x, x, x, need_weights=False)
                return y + 1 if weights is not None else y

        rejects(fxx.symbolic_trace(Net()), X[None], match="was not None")

    @pytest.mark.parametrize(
        ("ask", "other"),
        [
            (torch.is_tensor, [X]),
            (callable, abs),
            (lambda x: isinstance(x, (list, tuple)), [X]),
            (lambda x: isinstance(x, int | float), 2),
            (lambda x: type(x) is torch.Tensor, nn.Parameter(X)),
            (lambda x: hasattr(x, "keys"), {}),
            (lambda x: getattr(x, "keys", None) is None, {}),
            (lambda x: x.dtype is torch.float64, X.double()),
        ],
    )
    def test_type(self, ask, other):
        gm = check(lambda x: (x, int(ask(x))), X)
        rejects(gm, other, match="when this module was traced")

    def test_annotations_defaults_and_sizes_guide_the_guess(self):
        def fn(x, parts: list[torch.Tensor], scale=2.0):
            facts = (parts, list), (scale, float), (x.shape, tuple), (x.size(0) * 2, int)
            return x * sum(isinstance(*fact) for fact in facts)

        check(fn, (X, [X]))

    def test_identity_of_inputs(self):
        gm = check(lambda a, b: a if a is b else a - b, (X, -X))
        rejects(gm, X, X, match="was False")

    @pytest.mark.parametrize(
        "function",
        [
            lambda a, b: a if id(a) == id(b) else a - b,
            lambda a, b: a * len(set(map(id, (a, b)))),
            lambda a, b: a * len({a: 1, b: 2}),
        ],
    )
    def test_addresses_of_inputs(self, function):
        gm = check(function, (X, -X))
        rejects(gm, X, X, match="was False")

    def test_matching_a_class(self):
        def fn(x):
            match x:
                case int() | (_, _, _):
                    return x
                case torch.Tensor(ndim=rank):
                    match rank:
                        case int(n):
                            return x * n
            return -x

        check(fn, X, example_inputs=(X,))

    def test_reading_grad_mode(self):
        gm = fxx.symbolic_trace(lambda x: x * (2 if torch.is_grad_enabled() else 3))
        assert_same(gm(X), X * 2)
        with torch.no_grad():
            assert_same(gm(X), X * 3)


class TestBlocks:
    @pytest.mark.parametrize(
        "block", [torch.no_grad, torch.inference_mode, lambda: torch.set_grad_enabled(False)]
    )
    @pytest.mark.parametrize("traced_with_grad", [True, False])
    def test_without_grad(self, block, traced_with_grad):
        def fn(x):
            with block():
                scale = x * 2
            return x * scale.clone()

        with torch.set_grad_enabled(traced_with_grad):
            gm = fxx.symbolic_trace(fxx.symbolic_trace(fn))
        gm.graph.eliminate_dead_code()
        for module in (gm, script(gm), repickled(gm)):
            assert_same(input_grad(module, X), input_grad(fn, X))

    def test_decorator_and_enable_grad(self):
        @torch.enable_grad()
        def fn(x):
            return x * 2

        with torch.no_grad():
            assert fxx.symbolic_trace(fn)(X.clone().requires_grad_()).requires_grad

    def test_autocast(self):
        def fn(x):
            with torch.autocast(x.device.type, torch.bfloat16):
                low = x @ x
                with torch.autocast("cpu", enabled=False):
                    return low, x @ x

        check(fn, torch.randn(3, 3))

    def test_failure_inside_restores_the_mode(self):
        gm = fxx.symbolic_trace(torch.no_grad()(lambda x: x @ x.t()[:1]))
        with pytest.raises(RuntimeError):
            gm(torch.ones(2, 3))
        assert torch.is_grad_enabled()


def add_to_input(x):
    x += 1
    return x * 2


def add_to_alias(x):
    y = x * 2
    z = y
    y += 1
    return y * z


def add_to_view(x):
    y = x * 2
    head = y[:2]
    head *= 3
    y[2] -= 1
    return y


def add_to_base(x):
    y = x * 2
    view = y.view(-1, 1)
    y += 1
    return view


def add_to_number(x):
    n = m = x.shape[0] + 1
    n += 1
    return x * n + m


def add_wider(x):
    y = (x * 1).half()
    y += x.double()
    return y


class TestAugmentedAssignment:
    @pytest.mark.parametrize(
        "fn", [add_to_input, add_to_alias, add_to_view, add_to_base, add_to_number, add_wider]
    )
    def test_equals_eager(self, fn):
        gm = check(fn, *XS)
        assert_same(script(gm)(X.clone()), fn(X.clone()))

    def test_is_plain_addition_where_nothing_can_tell(self):
        assert calls(fxx.symbolic_trace(add_wider)) == "mul half double add"
        assert calls(fxx.symbolic_trace(add_to_alias)) == "mul iadd mul"


def fill(x):
    out = torch.zeros(2, 3)
    out[0] = x
    out[1] += out[0] * 2
    return out


def change_after_use(x):
    step = torch.ones(3)
    y = x + step
    step += 1
    return y * step * (step + 1)


def write_through_view(x):
    table = torch.zeros(2, 3)
    table[1].add_(x)
    return table.sum(0)


def write_through_proxy(x):
    return torch.zeros(3).to(x.dtype).add_(x)


def from_numpy(x):
    total = torch.from_numpy(np.zeros(3, np.float32))
    total += x
    return total


def seeded(x):
    torch.manual_seed(3)
    return x + torch.rand(3)


class TestTensorsMadeInForward:
    @pytest.mark.parametrize(
        "fn",
        [
            fill,
            change_after_use,
            write_through_view,
            write_through_proxy,
            from_numpy,
            seeded,
            lambda x: torch.add(x, torch.ones(3), out=torch.empty(3)),
            lambda x: torch.Tensor([1, 2, 3]).mul_(x),
            lambda x: x + torch.randn(3) * 2,
            lambda x: x + torch.empty(3).normal_(),
            lambda x: x + F.dropout(torch.ones(3)),
        ],
    )
    def test_equals_eager_on_every_call(self, fn):
        check(fn, *XS)

    def test_literals_are_constants_and_the_model_gains_none(self):
        model = Stateful(lambda self, x: x * (torch.arange(3) * 2)[torch.tensor(1).item()])
        before, state = dict(vars(model)), torch.get_rng_state()
        assert calls(check(model, X)) == "mul"
        torch.set_rng_state(state)
        fxx.symbolic_trace(model)
        fxx.symbolic_trace(seeded)
        assert vars(model) == before
        assert torch.equal(torch.get_rng_state(), state)

    def test_layer_without_state_is_traced_through(self):
        assert (
            calls(check(lambda x: nn.Sequential(nn.ReLU(), nn.Softmax(0))(x), X)) == "relu softmax"
        )

    def test_layer_with_state_is_refused(self):
        stray = nn.Linear(3, 3)
        refusal(lambda x: stray(x), "Linear module is not installed")
        refusal(lambda x: nn.Linear(3, 3)(x), "not a member.*\n.*nn.Linear\\(3, 3\\)")
        refusal(lambda x: x * nn.Parameter(torch.ones(3)), "not a member")

    @pytest.mark.parametrize("draw", [random.random, lambda: random.uniform(0, 1), np.random.rand])
    def test_python_randomness_is_refused(self, draw):
        refusal(lambda x: x * draw(), "random number")


def count(self, x):
    self.n += 1
    return x * self.n


def average(self, x):
    with torch.no_grad():
        self.n.mul_(0.5).add_(x.mean())
        self.w.data = self.w.data * 2
    return x * self.w - self.n


def rebind(self, x):
    self.n = self.n + x.sum()
    return x


class TestState:
    @pytest.mark.parametrize("fn", [count, average])
    def test_buffer_is_updated_by_each_call_and_not_by_tracing(self, fn):
        model = Stateful(fn, n=torch.zeros(()))
        check(model, *XS)
        fxx.symbolic_trace(model)
        assert model.n == 0

    def test_what_is_computed_from_state_follows_it(self):
        model = Stateful(
            lambda self, x: (
                x * (self.n + 1) * self.n.item() + sum(p.sum() for p in self.parameters())
            ),
            n=torch.ones(()),
        )
        gm = fxx.symbolic_trace(model)
        gm.load_state_dict({"w": torch.ones(3), "n": torch.tensor(2.0)})
        assert_same(gm(X), X * 6 + 3)

    def test_branch_on_a_buffer_is_checked(self):
        gm = check(Stateful(lambda self, x: x * 2 if self.n else x, n=torch.ones(())), X)
        gm.n.zero_()
        rejects(gm, X, match="was True")

    def test_rebinding_is_refused(self):
        model = Stateful(rebind, n=torch.zeros(()))
        refusal(model, "assigns to 'n'.*\n.*self.n = self.n")
        model = Stateful(count)
        model.n = 0
        refusal(model, "assigns to 'n'.*\n.*self.n \\+= 1")
        assert model.n == 0

    def test_changing_a_leaf_is_refused(self):
        model = Stateful(lambda self, x: self.drop.eval()(x))
        model.drop = nn.Dropout()
        refusal(model, "'drop.training'")
        assert model.drop.training

    def test_stored_value_is_warned_of_and_undone(self):
        def keep(self, x):
            self.last = x + 1
            self.seen.append(x)
            return x

        model = Stateful(keep)
        model.seen = []
        with pytest.warns(DroppedEffectWarning, match="'last', 'seen.0'"):
            fxx.symbolic_trace(model)
        assert (hasattr(model, "last"), model.seen) == (False, [])


class TestHooks:
    def test_hooks_of_a_submodule_fire_on_each_call(self):
        model, seen = nn.Sequential(nn.Sequential(nn.Linear(3, 3)), nn.Tanh()), []
        model[0].register_forward_hook(lambda _, args, out: seen.append(type(out)) or out * 2)
        model[0].register_full_backward_hook(lambda _, grads, __: (grads[0] * 0,))
        gm = fxx.symbolic_trace(model)
        assert seen == []
        assert_same(gm(X), model(X))
        assert seen == [torch.Tensor] * 2
        assert not input_grad(gm, X).any()

    @COPIES
    def test_hooks_of_the_root(self, convert):
        model = nn.Sequential(nn.Linear(3, 3))
        model.register_forward_pre_hook(double_input)
        assert_same(convert(fxx.symbolic_trace(model))(X), model(X))

    def test_hook_added_in_forward_is_refused(self):
        model = Stateful(lambda self, x: self.act.register_forward_hook(print) and self.act(x))
        model.act = nn.ReLU()
        refusal(model, "adds a hook")

    def test_tensor_hook(self):
        def fn(x):
            y = x * 2
            y.register_hook(torch.neg)
            return y

        assert_same(input_grad(fxx.symbolic_trace(fn), X), input_grad(fn, X))


def double_input(module, args):
    return args[0] * 2


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gain):
        ctx.gain = gain
        return torch.from_numpy(x.detach().numpy().copy())

    @staticmethod
    def backward(ctx, grad):
        return grad * -ctx.gain, None


reverse = Reverse.apply


@COPIES
def test_autograd_function_is_one_node_with_its_backward(convert):
    gm = fxx.symbolic_trace(lambda x: reverse(Reverse.apply(x, 2.0), 3.0))
    assert calls(gm) == "apply apply"
    assert "test_nothing_frozen.Reverse.apply(x, 2.0)" in gm.code
    assert_same(input_grad(convert(gm), X), torch.full((3,), 6.0))


def test_checkpoint_is_traced_through():
    assert calls(check(lambda x: checkpoint(torch.sin, x, use_reentrant=True), X)) == "sin"


def test_failure_leaves_everything_as_it_was():
    def fail(self, x):
        self.flag = True
        torch.set_grad_enabled(False)
        raise KeyboardInterrupt

    model, hook = Stateful(fail), sys_state()
    with pytest.raises(KeyboardInterrupt):
        fxx.symbolic_trace(model)
    assert (hasattr(model, "flag"), torch.is_grad_enabled(), sys_state()) == (False, True, hook)
    assert not torch.overrides.has_torch_function((X,))


def sys_state():
    return sys.gettrace(), nn.Module.__call__, nn.Module.__getattr__


def test_other_threads_run_and_trace_as_usual():
    model, results = nn.Sequential(nn.Linear(3, 3), nn.ReLU()), []

    def meanwhile():
        results.extend(
            [model(X), model[0].weight, torch.rand(1), len(X), fxx.symbolic_trace(model)(X)]
        )

    def fn(self, x):
        thread = threading.Thread(target=meanwhile)
        thread.start()
        thread.join()
        return self.inner(x) * len(x)

    outer = Stateful(fn)
    outer.inner = model
    assert calls(fxx.symbolic_trace(outer)) == "inner.0 inner.1 len mul"
    assert [type(r) for r in results] == [
        torch.Tensor,
        nn.Parameter,
        torch.Tensor,
        int,
        torch.Tensor,
    ]
