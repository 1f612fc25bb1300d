"""The passes, on traced and on exported graphs."""

import copy
import operator

import pytest
import torch
import torch.fx.passes.shape_prop
import torch.fx.passes.split_module
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import fxx
from fx_helpers import calls, rejects, rows, script
from fxx import passes
from fxx.experimental.const_fold import split_const_subgraphs
from fxx.experimental.optimization import fuse
from fxx.passes.dialect.common.cse_pass import CSEPass
from fxx.passes.infra.pass_manager import pass_result_wrapper, this_before_that_pass_constraint
from fxx.passes.shape_prop import ShapeProp
from fxx.passes.split_module import split_module
from fxx.subgraph_rewriter import replace_pattern_with_filters
from helpers import Call, Stateful

X = torch.randn(3, 3)
aten = torch.ops.aten


def exported(program, *args):
    return fxx.export.export(
        program if isinstance(program, nn.Module) else Call(program), args
    ).module()


BOTH = pytest.mark.parametrize(
    "capture",
    [lambda program, *_: fxx.symbolic_trace(program), exported],
    ids=["traced", "exported"],
)


def count(gm, word):
    return sum(name.partition(".")[0] == word for name in calls(gm).split())


@fxx.has_side_effect
@fxx.wrap
def log(x):
    return None


class TestDeadCode:
    @BOTH
    def test_keeps_effects(self, capture):
        def fn(x):
            y = x.clone()
            x.sin().cos()
            y.add_(1)
            y[0] = 2
            F.relu(y, inplace=True)
            torch.neg(y, out=y)
            torch.rand_like(x)
            return y + torch.rand_like(x)

        gm = capture(fn, X)
        assert (gm.graph.eliminate_dead_code(), gm.graph.eliminate_dead_code()) == (True, False)
        gm.recompile()
        torch.manual_seed(1)
        actual = gm(X)
        torch.manual_seed(1)
        assert_close(actual, fn(X))
        assert count(gm, "sin") == 0

    def test_modules_and_marked_functions(self):
        model = Stateful(lambda self, x: [log(x), *(layer(x) for layer in self.layers), x][-1])
        model.layers = nn.ModuleList([nn.ReLU(), nn.ReLU(inplace=True), nn.BatchNorm1d(3)])
        gm = fxx.symbolic_trace(model)
        gm.graph.eliminate_dead_code()
        assert calls(gm) == "log layers.1 layers.2"


class TestCommonSubexpressions:
    @BOTH
    def test_merges_only_what_is_equal(self, capture):
        def fn(x):
            return (
                x.sin().exp() + x.sin().exp(),
                x.long() * 2,
                x.long() * 2.0,
                torch.rand_like(x) == torch.rand_like(x),
            )

        gm = capture(fn, X)
        result, modified = CSEPass()(gm)
        assert (modified, count(result, "exp"), count(gm, "exp"), count(result, "rand_like")) == (
            True,
            1,
            2,
            2,
        )
        assert_close(result(X), fn(X))

    @BOTH
    def test_respects_writes_and_modes(self, capture):
        def fn(x):
            y = x * 1
            before, first, second = y.sin(), x.cos(), x.cos()
            first.view(-1).add_(1)
            y.mul_(2)
            with torch.no_grad():
                detached = y.sin()
            return before, first, second, detached, y.sin()

        gm = capture(fn, X)
        assert not passes.eliminate_common_subexpressions(gm)


class TestConstantFolding:
    @staticmethod
    def model():
        def forward(self, x):
            self.n.add_(1)
            return (
                x @ (self.w.exp() * 2).diag() * self.w.shape[0]
                + self.n * 2
                + (self.w * 3).add_(x[0])
            )

        return Stateful(forward, n=torch.zeros(()))

    @BOTH
    def test_folds_what_stays_the_same(self, capture):
        model = self.model()
        gm = capture(copy.deepcopy(model), X)
        assert passes.fold_constants(gm)
        assert (count(gm, "exp"), count(gm, "diag")) == (0, 0)
        for _ in range(2):
            assert_close(gm(X), model(X))

    def test_on_first_call(self):
        model = self.model()
        folded = split_const_subgraphs(copy.deepcopy(model), lambda node: node.name == "diag")
        assert calls(folded.const_subgraph_module).startswith("exp mul")
        assert count(folded, "diag") == 1
        assert_close(folded(X), model(X))


class TestBatchNormFolding:
    @staticmethod
    def model():
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.shared, self.conv = (
                    nn.Conv2d(2, 2, 1),
                    nn.Conv2d(2, 2, 3, padding=1, bias=False, groups=2),
                )
                self.norms = nn.ModuleList(nn.BatchNorm2d(2, affine=i != 1) for i in range(3))

            def forward(self, x):
                x = self.norms[1](self.conv(self.norms[0](self.shared(x))))
                y = self.shared(x)
                return self.norms[2](y) + y

        model = Net()
        model(torch.randn(4, 2, 5, 5) * 3 + 1)
        return model.eval(), torch.randn(1, 2, 5, 5)

    @BOTH
    def test_folds_and_leaves_the_model_alone(self, capture):
        model, x = self.model()
        expected, gm = model(x), capture(model, x)
        assert passes.fold_batch_norm(gm)
        assert calls(gm).count("norm") == 1
        assert len(calls(gm).split()) == 5
        assert_close((gm(x), model(x)), (expected, expected))

    def test_lifted_graph(self):
        model, x = self.model()
        program = fxx.export.export(model, (x,))
        assert passes.fold_batch_norm(program.graph_module)
        assert calls(program.module()).count("batch_norm") == 1
        assert_close(program.module()(x), model(x))

    def test_training(self):
        model, x = self.model()
        rejects(fuse(model).train(), x, match="folded")
        assert calls(fuse(model.train())).count("norms") == 3

    @pytest.mark.parametrize(
        ("conv", "shape"), [(nn.Conv1d(3, 3, 1), (3, 3)), (nn.Conv2d(3, 4, 1), (3, 4, 5))]
    )
    def test_norm_over_another_dimension(self, conv, shape):
        """Without a batch, the norm's channels are not the convolution's."""
        model, x = nn.Sequential(conv, nn.BatchNorm1d(shape[1])).eval(), torch.randn(shape)
        model[1].running_mean.normal_()
        program, traced = fxx.export.export(model, (x,)), fxx.symbolic_trace(model)
        ShapeProp(traced).propagate(x)
        for gm in (program.module(), program.graph_module, traced):
            assert not passes.fold_batch_norm(gm)
        assert_close(fxx.lower(program)(x), model(x))

    def test_unknown_rank_is_checked(self):
        model, x = nn.Sequential(nn.Conv1d(3, 3, 1), nn.BatchNorm1d(3)).eval(), torch.randn(2, 3, 3)
        model[1].running_mean.normal_()
        gm = fuse(model)
        assert_close((gm(x), script(gm)(x)), (model(x), model(x)))
        rejects(gm, x[0], match="must have 3 dimensions")


class TestReplacePattern:
    @pytest.mark.parametrize(
        ("fn", "pattern", "replacement"),
        [
            (
                lambda x: x.sin().cos().sin().cos() + x,
                lambda a: a.sin().cos(),
                lambda a: a.tan() * 2,
            ),
            (lambda x: x.neg().neg().neg(), lambda a: a.neg().neg(), lambda a: a),
            (lambda x: (y := x.sin()).cos() + y, lambda a: a.sin().cos(), lambda a: a.tan()),
            (lambda x: x.sum(0) + x.sum(1), lambda a, dim: a.sum(dim), lambda a, dim: a.mean(dim)),
            (lambda x: (x + 1) * (x + 1.0), lambda a: a + 1, lambda a: a - 1),
            (
                lambda x: (y := x.sin()) + y.cos(),
                lambda a: (b := a.sin(), b.cos()),
                lambda a: (a.tan(), a.exp()),
            ),
            (lambda x: x.max(0)[0] * x.min(), lambda a: a.max(0)[0], lambda a: a.amax(0)),
        ],
    )
    def test_acts_as_in_torch_fx(self, fn, pattern, replacement):
        outcomes = []
        for fx in (fxx, torch.fx):
            gm = fx.symbolic_trace(fn)
            matches = fx.replace_pattern(gm, pattern, replacement)
            outcomes.append((rows(gm.graph), str(matches)))
        assert outcomes[0] == outcomes[1]

    @BOTH
    def test_any_spelling(self, capture):
        def fn(x):
            return (
                torch.matmul(x @ x.t(), x.matmul(other=aten.matmul.default(x, -x)))
                .softmax(dim=1)
                .view(1, 9)
            )

        gm = capture(fn, X)
        assert (
            len(fxx.replace_pattern(gm, lambda a, b: a @ b, lambda a, b: a * b, any_spelling=True))
            == 4
        )
        assert not fxx.replace_pattern(
            gm, lambda a: F.softmax(a, 0), lambda a: a, any_spelling=True
        )
        assert fxx.replace_pattern(
            gm, lambda a: F.softmax(a, 1).view([1, 9]), lambda a: a, any_spelling=True
        )
        assert_close(gm(X), X * X.t() * X * X * -X)

    def test_spellings_with_other_meanings_do_not_match(self):
        gm = fxx.symbolic_trace(lambda a, b: (torch.add(a, b, alpha=2), a.where(b, 1)))
        assert not fxx.replace_pattern(gm, lambda a, b: a + b, lambda a, b: a, any_spelling=True)
        assert not fxx.replace_pattern(
            gm, lambda a, b: torch.where(a, b, 1), lambda a, b: a, any_spelling=True
        )

    def test_does_not_move_past_a_write(self):
        def fn(x):
            y = x * 1
            early, split = y.sin().cos(), y.sin()
            y.view(-1).add_(1)
            return early, split.cos()

        gm = fxx.symbolic_trace(fn)
        assert (
            len(fxx.replace_pattern(gm, lambda a: a.sin().cos(), lambda a: torch.cos(torch.sin(a))))
            == 1
        )
        assert_close(gm(X), fn(X))

    def test_constants_match_by_value_and_get_names_of_their_own(self):
        gm = fxx.symbolic_trace(lambda x: (x + torch.zeros(3)) + torch.ones(3))
        matches = fxx.replace_pattern(
            gm, lambda a: a + torch.ones(3), lambda a: a * torch.full((3,), 2.0)
        )
        assert len(matches) == 1
        assert_close(gm(X), X * 2)

    def test_modules(self):
        gm = fxx.symbolic_trace(nn.Sequential(nn.ReLU(), nn.Tanh()))
        replacement = Stateful(lambda self, x: self.new(x) * self.w)
        replacement.new = nn.Sigmoid()
        fxx.replace_pattern(gm, nn.Sequential(nn.ReLU()), replacement)
        assert [name for name, _ in gm.named_children()] == ["1", "new"]
        assert_close(gm(X), (X.sigmoid() * replacement.w).tanh())

    def test_filters_literals_and_callback(self):
        def choose(match, graph, pattern):
            number = match.returning_nodes[0].args[1]
            return fxx.symbolic_trace(lambda a: a * number).graph

        gm = fxx.symbolic_trace(lambda x: x + 2 + 3 + 4)
        accept = [lambda match, *_: match.placeholder_nodes[0].op != "placeholder"]
        done = replace_pattern_with_filters(gm, lambda a: a + 0, None, accept, True, choose)
        assert ([str(d.replacements) for d in done], gm(1)) == (["[mul]", "[mul_1]"], 36)

    @pytest.mark.parametrize(
        ("pattern", "replacement", "match"),
        [
            (lambda a: -a, lambda a, b: a, "1 inputs, but the replacement has 2"),
            (lambda a: -a, lambda a: (a, a), "1 results, but the replacement has 2"),
            (lambda a, b: -a, lambda a, b: a, "does not use its input 'b'"),
            (lambda a: a, lambda a: a, "computes nothing"),
        ],
    )
    def test_misfit_changes_nothing(self, pattern, replacement, match):
        gm = fxx.symbolic_trace(lambda x: -x)
        with pytest.raises(ValueError, match=match):
            fxx.replace_pattern(gm, pattern, replacement)
        assert calls(gm) == "neg"


def layers():
    model = Stateful(lambda self, x: (y := self.body(x * self.w)).max(0)[0] + y)
    model.body = nn.Sequential(nn.Linear(3, 3), nn.ReLU())
    return model


class TestSplit:
    def test_acts_as_in_torch_fx(self):
        model, results = layers(), []
        for fx in (fxx, torch.fx):
            gm, paths = fx.symbolic_trace(model), {}
            split = fx.passes.split_module.split_module(
                gm, model, lambda n: int(n.name[0] in "mb" and n.name != "max_1"), paths
            )
            results.append(
                ([rows(m.graph) for m in (split, split.submod_0, split.submod_1)], paths)
            )
            assert_close(split(X), model(X))
        assert results[0] == results[1]

    @BOTH
    def test_each_node_in_a_part_of_its_own(self, capture):
        def fn(x):
            with torch.no_grad():
                y = x * 2
            return y.add_(1) * x

        gm, x = capture(fn, X), X.clone().requires_grad_()
        split = split_module(gm, None, lambda node: node.name)
        assert_close(torch.autograd.grad(split(x).sum(), x), torch.autograd.grad(fn(x).sum(), x))

    def test_order_of_writes_is_kept(self):
        def fn(x):
            y, _ = x * 1, x.cos()
            before = y.sin()
            y.add_(1)
            return before

        gm = fxx.symbolic_trace(fn)
        parts = {"mul": 0, "cos": 1, "sin": 2, "add_": 1}
        assert_close(split_module(gm, None, lambda node: parts[node.name])(X), fn(X))
        with pytest.raises(RuntimeError, match="cycle"):
            split_module(gm, None, lambda node: node.name == "sin")


def test_shape_prop_acts_as_in_torch_fx():
    results = []
    model = layers()
    for fx in (fxx, torch.fx):
        gm = fx.symbolic_trace(model)
        fx.passes.shape_prop.ShapeProp(gm).propagate(X)
        results.append([(n.meta["type"], tuple(n.meta["tensor_meta"])) for n in gm.graph.nodes])
    assert results[0] == results[1]


@BOTH
def test_interpreter_and_transformer(capture):
    class Swap(fxx.Transformer):
        def call_function(self, target, args, kwargs):
            if target in (operator.add, aten.add.Tensor):
                return args[0] - args[1]
            return super().call_function(target, args, kwargs)

    model = layers()
    gm, y = capture(model, X), model.body(X * model.w)
    assert_close(ShapeProp(gm).propagate(X), model(X))
    assert 'add: "f32[3, 3]"' in gm.print_readable(False)
    assert_close(Swap(gm).transform()(X), y.max(0)[0] - y)


def test_interpreter_names_the_node_that_fails():
    gm = fxx.symbolic_trace(lambda x, n=7: x.view(n))
    with pytest.raises(RuntimeError, match="While executing %view"):
        fxx.Interpreter(gm).run(X)
    assert (
        fxx.Interpreter(gm).run(
            initial_env={gm.graph.output_node().prev: 5, next(iter(gm.graph.nodes)): 0}
        )
        == 5
    )


def test_edits_of_an_exported_program_reach_its_module():
    program = fxx.export.export(Call(lambda x: {"y": x.sin()}), (X,))
    before = program.module()
    passes.graph_manipulation.replace_target_nodes_with(
        program.graph_module, "call_function", aten.sin.default, "call_function", aten.cos.default
    )
    assert_close((before(X), program.graph_module(X)), ({"y": X.sin()}, (X.cos(),)))
    for module in (
        program.module(),
        copy.deepcopy(program.module()),
        fxx.to_torch(program.module()),
    ):
        assert_close(module(X), {"y": X.cos()})
    with pytest.raises(fxx.export.InputError, match="has shape"):
        program.module()(X[0])


def test_pass_managers():
    log = []
    first, second = (
        pass_result_wrapper(lambda gm, n=n: log.append(n) or len(log) < 3) for n in "ab"
    )
    gm = fxx.symbolic_trace(lambda x: x)
    manager = passes.PassManager(
        [second, first], [this_before_that_pass_constraint(first, second)], steps=5
    )
    assert (manager(gm).modified, "".join(log)) == (True, "abab")
    manager.add_constraint(this_before_that_pass_constraint(second, first))
    with pytest.raises(RuntimeError, match="Circular"):
        manager(gm)
    with pytest.raises(RuntimeError, match="when running the '<lambda>' pass"):
        passes.PassManager([lambda gm: gm])(gm)
    simple = passes.pass_manager
    assert simple.PassManager([simple.loop_pass(lambda n: n * 2, 3), operator.neg])(1) == -8


def test_dead_code_elimination_keeps_profiler_ranges():
    graph, ops = fxx.Graph(), torch.ops.profiler
    opened = graph.call_function(ops._record_function_enter_new, ("step",))
    graph.call_function(ops._record_function_exit, (opened,))
    graph.call_function(ops._record_function_enter_new.default, ("left open",))
    graph.call_function(torch.ones, (1,))
    graph.output(None)
    graph.eliminate_dead_code()
    assert len(graph.nodes) == 4
