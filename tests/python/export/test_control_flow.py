"""Branches and loops in the graph, branches that a draft checks, and gradients inside forward."""

import pytest
import torch
from functorch.experimental import control_flow
from torch import nn
from torch.testing import assert_close

import fxx
from export_helpers import FORMS, export_dynamic
from fxx.export import Dim, draft_export
from helpers import Call, Stateful, export, input_grad, operators, refusal

N = ({0: Dim("n")},)


class Router(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(2, 2), nn.Linear(2, 2)

    def inner(self, x):
        return torch.cond(x.mean() > -1, self.b, lambda t: t.flip(0), (x,))

    def forward(self, x):
        shift = x.cos()

        def outer(t):
            return self.a(t).view(t.shape[0], 2) + shift + torch.tensor([1.0, 2.0])

        return torch.cond(x.sum() > 0, outer, self.inner, (x,)) * 2

    def eager(self, x):
        if x.sum() > 0:
            return (self.a(x) + x.cos() + torch.tensor([1.0, 2.0])) * 2
        return (self.b(x) if x.mean() > -1 else x.flip(0)) * 2


@pytest.mark.parametrize("form", FORMS)
def test_cond_keeps_both_branches(form):
    model = Router()
    program = export_dynamic(model, torch.ones(3, 2), shapes=N)
    assert operators(program).count("cond") == 1
    module = FORMS[form](program)
    for x in (torch.rand(5, 2), -torch.rand(4, 2), -torch.rand(2, 2) - 1):
        assert_close(module(x), model.eager(x))
        assert_close(input_grad(module, x), input_grad(model.eager, x))


def test_cond_in_a_recompiled_graph():
    model, x = Router(), -torch.rand(3, 2)
    recompiled = export(model, torch.ones(3, 2)).module()
    recompiled.recompile()
    for module in (recompiled, export(recompiled, -x).module()):
        assert_close(module(x), model.eager(x))


def test_control_flow_in_a_program_of_pytorchs():
    def fn(x):
        y = torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)).abs()
        return torch.while_loop(lambda t: t.sum() < 99, lambda t: (t * 2,), (y,))[0]

    theirs = torch.export.export(Call(fn), (torch.ones(3),))
    for module in (
        fxx.from_torch(theirs).module(),
        export(theirs.module(), torch.ones(3)).module(),
    ):
        assert_close(module(-torch.ones(3)), torch.ones(3).cos() * 64)


def test_cond_on_a_size_with_results_of_other_sizes():
    def fn(x):
        both = torch.cond(x.shape[0] > 3, lambda: {"y": x[:2] * 2}, lambda: {"y": x.repeat(2)})
        return both["y"] + both["y"].shape[0]

    module = export_dynamic(fn, torch.ones(5), shapes=N).module()
    assert_close(module(torch.ones(9)), torch.full((2,), 4.0))
    assert_close(module(torch.ones(3)), torch.full((6,), 7.0))


def test_what_a_branch_assumes_holds_only_there():
    def fn(x):
        y = torch.cond(x.sum() > 0, lambda: x.view(2, 2).sum(), lambda: x.sum())
        return y * x.shape[0]

    assert export_dynamic(fn, torch.ones(4), shapes=N).module()(-torch.ones(3)) == -9


@pytest.mark.parametrize(
    "otherwise", [lambda x: x.long(), lambda x: x[0], lambda x: (x, x), lambda x: None]
)
def test_unlike_branches_are_refused(otherwise):
    def fn(x):
        return torch.cond(x.sum() > 0, torch.sin, otherwise, (x,))

    assert "torch.cond(" in refusal(fn, torch.ones(2), match="the branches of a cond must agree")


@pytest.mark.parametrize("form", FORMS)
def test_while_loop(form):
    def fn(x):
        limit = x.sum() * 20
        start = torch.zeros((), dtype=torch.long), x
        return torch.while_loop(lambda _, t: t.sum() < limit, lambda i, t: (i + 1, t + x), start)

    module = FORMS[form](export_dynamic(fn, torch.ones(3), shapes=N))
    assert_close(module(torch.ones(5)), (torch.tensor(19), torch.full((5,), 20.0)))
    assert_close(module(torch.zeros(2)), (torch.tensor(0), torch.zeros(2)))


@pytest.mark.parametrize("form", ["flat", "loaded", "decomposed"])
def test_while_loop_that_counts_in_python(form):
    def fn(x):
        return torch.while_loop(lambda i, _: i < x.shape[0], lambda i, t: (i + 1, t + x[i]), (0, x))

    module = FORMS[form](export_dynamic(fn, torch.ones(3), shapes=N))
    assert_close(module(torch.arange(5.0)), (5, torch.arange(5.0) + 10))


def test_loop_that_grows_is_refused():
    def fn(x):
        return torch.while_loop(lambda t: t.sum() < 9, lambda t: (t.repeat(2),), (x,))

    refusal(fn, torch.ones(2), match="what its body returns must agree")


@pytest.mark.parametrize("form", FORMS)
def test_map(form):
    def fn(x):
        return control_flow.map(lambda row, top: row.cumsum(0) + top, x, x.max())

    x = torch.randn(5, 2)
    module = FORMS[form](export_dynamic(fn, torch.ones(3, 2), shapes=N))
    assert_close(module(x), x.cumsum(1) + x.max())


DECISIONS = {
    "branch": lambda x: x * 2 if x.sum() > 0 else x,
    "truth_of_a_float": lambda x: x * 2 if x.clamp(min=0).sum() else x,
    "int": lambda x: x[: int((x > 0).sum())],
    "item": lambda x: x * 2 if x.min().item() > 0 else x,
    "len": lambda x: x * len(x[x > 0]),
    "equal": lambda x: x * 2 if torch.equal(x, x.abs()) else x,
    "allclose": lambda x: x * 2 if torch.allclose(x, x.abs()) else x,
    "loop": lambda x: sum(x * i for i in (x > 0).nonzero().flatten().tolist()) + x,
}


@pytest.mark.parametrize("form", ["flat", "loaded", "unflattened", "decomposed", "read_by_torch"])
@pytest.mark.parametrize("name", DECISIONS)
def test_draft_checks_what_it_decided_on_data(name, form):
    fn = DECISIONS[name]
    module = FORMS[form](draft_export(Call(fn), (torch.ones(3),)))
    x = torch.rand(3) + 1
    assert_close(module(x), fn(x))
    with pytest.raises(RuntimeError, match="assertion failed"):
        module(-x)


def test_draft_changes_nothing_real():
    def step(self, x):
        x.add_(1)
        self.seen.add_(torch.rand(3))
        return x if self.seen.sum() >= 0 else -x

    model, x = Stateful(step, seen=torch.zeros(3)), torch.zeros(3)
    state = torch.get_rng_state()
    draft_export(model, (x,))
    assert_close((x, model.seen, torch.get_rng_state()), (torch.zeros(3), torch.zeros(3), state))


def test_draft_runs_a_custom_operator_that_has_no_fake():
    @torch.library.custom_op("draft_test::doubled", mutates_args=())
    def doubled(x: torch.Tensor) -> torch.Tensor:
        return x.repeat(2)

    def fn(x):
        return doubled(x).view(2, -1) + 1

    module = draft_export(Call(fn), (torch.ones(3),), dynamic_shapes=N).module()
    assert_close(module(torch.arange(5.0)), fn(torch.arange(5.0)))


def forces(self, x):
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        energy = (x.sin() * self.w).square().sum()
        force, none = torch.autograd.grad(
            energy, [x, self.idle], create_graph=True, allow_unused=True
        )
    return force if none is None else none


@pytest.mark.parametrize("form", ["flat", "loaded", "unflattened", "decomposed"])
def test_gradient_inside_forward(form):
    model = Stateful(forces)
    model.idle = nn.Parameter(torch.ones(1))
    module = FORMS[form](export_dynamic(model, torch.ones(2, 3), shapes=N))
    x = torch.randn(4, 3)
    with torch.no_grad():
        assert_close(module(x), model(x))
    assert_close(*(torch.autograd.grad(net(x).sum(), net.w) for net in (module, model)))


@pytest.mark.parametrize("form", FORMS)
def test_an_edit_inside_a_branch_takes_effect(form):
    x = torch.rand(3)
    program = export(lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)), x)
    for branch in program.graph_module.children():
        for node in branch.graph.find_nodes(op="call_function", target=torch.ops.aten.sin.default):
            node.target = torch.ops.aten.neg.default
        branch.recompile()
    module = FORMS[form](program)
    assert_close(module(x), -x)
    assert_close(module(-x), x.cos())


def test_an_edit_inside_a_branch_of_the_module_takes_effect():
    x = torch.rand(3)
    module = export(lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)), x).module()
    assert_close(module(x), x.sin())
    for branch in [child for child in module.children() if isinstance(child, fxx.GraphModule)]:
        for node in branch.graph.find_nodes(op="call_function", target=torch.ops.aten.sin.default):
            node.target = torch.ops.aten.neg.default
        branch.recompile()
    assert_close(module(x), -x)
