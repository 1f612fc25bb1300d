"""`program.module()`: arguments, state, autograd, errors, memory and threads."""

import collections
import concurrent.futures
import copy
import dataclasses
import pickle
import sys
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

import fxx
from fxx.export import ExportError, InputError
from helpers import Call, Stateful, assert_same, check, export, input_grad, operators

X = torch.tensor([1.0, -2.0, 3.0])
Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass
class Box:
    content: torch.Tensor


torch.export.register_dataclass(Box)


class Mixer(nn.Module):
    def forward(self, x, batch, gain=1.0, *, mode):
        return (x * gain - batch["a"][0]) / batch["b"]


def batch():
    return {"a": [torch.randn(3)], "b": torch.randn(3)}


@pytest.fixture(scope="module")
def mixer():
    return export(Mixer(), X, batch(), 2.0, mode="fast").module()


def test_arguments_come_by_position_or_by_name(mixer):
    given = batch()
    expected = Mixer()(X, given, 2.0, mode="fast")
    assert_same(mixer(X, given, 2.0, mode="fast"), expected)
    assert_same(mixer(mode="fast", gain=2.0, batch=dict(reversed(given.items())), x=X), expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": torch.ones(4)}, r"'x' has shape \[4\], but .* shape \[3\]"),
        ({"x": X.double()}, "'x' has dtype torch.float64, but .* torch.float32"),
        ({"x": X.to("meta")}, "'x' has device meta, but .* cpu"),
        ({"x": X.to_sparse()}, "'x' has layout torch.sparse_coo"),
        ({"x": None}, "'x' is None, but .* a tensor"),
        ({"x": X.as_subclass(type("Odd", (torch.Tensor,), {}))}, "'x' is a Odd"),
        ({"gain": 3.0}, "'gain' is 3.0, but .* 2.0"),
        ({"gain": 2}, "'gain' is 2, but .* 2.0"),
        ({"gain": X}, "'gain' is a Tensor"),
        ({"mode": "slow"}, "'mode' is 'slow'"),
        ({"batch": [X]}, "'batch' is a list, but .* a dict"),
        ({"batch": {"a": [X]}}, r"'batch' has the keys \['a'\]"),
        ({"batch": {"a": [X, X], "b": X}}, r"'batch\['a'\]' has 2 items"),
        ({"batch": {"a": [X[:2]], "b": X}}, r"'batch\['a'\]\[0\]' has shape"),
        ({"extra": 1}, "argument 'extra', but the program was exported without it"),
    ],
)
def test_argument_that_does_not_fit_is_named(mixer, change, message):
    with pytest.raises(InputError, match=message):
        mixer(**{"x": X, "batch": batch(), "gain": 2.0, "mode": "fast"} | change)


def test_missing_and_repeated_arguments(mixer):
    with pytest.raises(InputError, match="'gain' is missing"):
        mixer(X, batch(), mode="fast")
    with pytest.raises(InputError, match="two values for the argument 'x'"):
        mixer(X, batch(), 2.0, x=X, mode="fast")


def test_pytrees_keep_their_types():
    def fn(pair, box, ordered):
        total = pair.first + pair.second + box.content + ordered["k"]
        return Pair(total, None), [Box(total), total.max(0), total.shape, torch.half, "text", 2**70]

    def inputs():
        a, b, c, d = torch.randn(4, 3)
        return Pair(a, b), Box(c), collections.OrderedDict(k=d)

    given = inputs()
    assert repr(export(fn, *inputs()).module()(*given)) == repr(fn(*given))


def test_cyclic_argument_is_an_error():
    loop = []
    loop.append(loop)
    with pytest.raises(ValueError, match="contains itself"):
        export(lambda x: 1, loop)


def test_one_example_for_two_inputs():
    a, b = torch.randn(2, 3)
    assert_same(export(lambda p, q: p * 3 - q, X, X).module()(a, b), a * 3 - b)


def test_aliasing_and_mutation_of_inputs():
    def fn(a, b):
        a[1:].mul_(2)
        return a, a.view(-1, 1), b + 1

    module = check(fn, X, X).module()
    shared = X.clone()
    same, view, total = module(shared, shared)
    assert same is shared
    assert view._base is shared
    assert_same(total, torch.tensor([2.0, -3.0, 7.0]))


def test_state_dict_has_the_models_keys_in_order():
    shared = nn.Linear(3, 3)
    model = nn.Sequential(nn.BatchNorm1d(3, affine=False), shared, nn.Linear(3, 3), shared)
    model[2].weight = shared.weight
    model[2].register_buffer("scratch", torch.ones(1), persistent=False)
    module = check(model, torch.randn(4, 3)).module()
    assert isinstance(module, nn.Module)
    assert list(module.state_dict()) == list(model.state_dict())
    assert list(dict(module.named_parameters())) == list(dict(model.named_parameters()))
    assert list(dict(module.named_buffers())) == list(dict(model.named_buffers()))


def test_module_reads_its_current_state():
    module = export(nn.Sequential(nn.Linear(3, 3)), X).module()
    other = nn.Sequential(nn.Linear(3, 3))
    assert_same(torch.func.functional_call(module, other.state_dict(), X), other(X))
    module.load_state_dict(other.state_dict(), assign=True)
    assert_same(module(X), other(X))
    with pytest.raises(InputError, match=r"the module's '0\.weight' has dtype torch\.float64"):
        module.double()(X)


def test_copy_has_its_own_state_and_pickling_is_refused():
    model = nn.Linear(3, 3)
    module = export(model, X).module()
    clone = copy.deepcopy(module)
    nn.init.zeros_(clone.weight)
    assert_same(clone(X), model.bias)
    assert_same(module(X), model(X))
    with pytest.raises(TypeError, match="cannot be pickled"):
        pickle.dumps(module)


def test_mode_is_fixed():
    module = export(nn.Dropout().eval(), X).module()
    assert module.eval() is module
    with pytest.raises(RuntimeError, match="exported in eval mode"):
        module.train()


def test_training_equals_eager():
    model = nn.Sequential(nn.Conv1d(2, 4, 3), nn.BatchNorm1d(4), nn.ReLU(True), nn.Flatten())
    twin = copy.deepcopy(model)
    module = export(model, torch.randn(4, 2, 5)).module()
    batches = torch.randn(3, 4, 2, 5)
    for net in (module, twin):
        optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
        for x in batches:
            optimizer.zero_grad()
            net(x).square().mean().backward()
            optimizer.step()
    assert_same(module.state_dict(), twin.state_dict())


def test_module_can_be_exported_again():
    def fn(self, x):
        with torch.no_grad():
            scale = x.abs().amax()
        return x * self.w / scale + torch.tensor([1.0, 2.0, 3.0])

    model = Stateful(fn)
    program = export(model, X)
    with torch.no_grad():
        again = check(program.module(), X)
    assert operators(again) == operators(program)
    assert_same(input_grad(again.module(), X), input_grad(model, X))


def test_failing_operator_names_its_node_and_line():
    class Lookup(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(4, 2)

        def forward(self, ids):
            return self.table(ids + 1)

    module = export(Lookup(), torch.tensor([0])).module()
    with pytest.raises(IndexError) as caught:
        module(torch.tensor([7]))
    cause, node, line = str(caught.value).splitlines()
    assert cause == "index out of range in self"
    assert node == "in node 'embedding' (torch.ops.aten.embedding.default), from"
    assert line.startswith(f"  {__file__}:")
    assert line.endswith("Lookup.forward (table):  return self.table(ids + 1)")


class TestCustomOperators:
    @pytest.fixture
    def define(self, request):
        """Makes a custom operator of `body`, whose result is like its input."""

        def define(body, fake=torch.empty_like):
            name = f"fxx_test::{request.node.name}"
            op = torch.library.custom_op(name, body, mutates_args=(), schema="(Tensor x) -> Tensor")
            if fake:
                op.register_fake(fake)
            return op

        return define

    def test_is_one_node_and_does_not_run_during_export(self, define):
        op = define(lambda x: torch.from_numpy(x.numpy() ** 2))
        op.register_autograd(lambda ctx, grad: grad * 5)
        program = check(lambda x: op(x) + 1, X.clone().requires_grad_())
        assert len(operators(program)) == 2
        assert list(program.graph.nodes)[1].meta["val"].requires_grad
        assert_same(input_grad(program.module(), X), torch.full((3,), 5.0))

    def test_without_a_fake_kernel(self, define):
        op = define(lambda x: x + 1, fake=None)
        with pytest.raises(ExportError, match="register_fake"):
            export(lambda x: op(x), X)

    def test_python_error_keeps_its_type(self, define):
        op = define(lambda x: 1 / 0)
        module = export(lambda x: op(x), X).module()
        with pytest.raises(ZeroDivisionError, match="in node 'test_python_error_keeps_its_type'"):
            module(X)

    def test_values_are_freed_at_their_last_use(self, define):
        storages, alive = [], []

        def body(x):
            alive.append(sum(not storage.expired() for storage in storages))
            storages.append(StorageWeakRef(x.untyped_storage()))
            return x + 1

        op = define(body)
        module = export(lambda x: op(op(op(op(x.sin()).max(0)[0]))), X).module()
        module(X)
        assert alive == [0, 0, 0, 0]


def test_gil_is_released():
    """With switching all but off, the other thread can only run if the executor lets it."""
    module = export(lambda x: x @ x @ x, torch.ones(400, 400)).module()
    x, go, seen = torch.ones(400, 400), threading.Event(), []
    thread = threading.Thread(target=lambda: (go.wait(), seen.append(True)))
    thread.start()
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)
    try:
        go.set()
        ran = any(module(x) is not None and seen for _ in range(200))
    finally:
        sys.setswitchinterval(interval)
        thread.join()
    assert ran


def test_threads_export_and_run_at_once():
    model = nn.Sequential(nn.Linear(3, 8), nn.GELU(), Call(lambda x: F.normalize(x, dim=0) * 2))
    shared = export(model, X).module()
    inputs = torch.randn(64, 3)
    expected = [(model(x), input_grad(model, x)) for x in inputs]

    def work(i):
        module = shared if i % 4 else export(model, X).module()
        return module(inputs[i]), input_grad(module, inputs[i])

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        assert_same(list(pool.map(work, range(64))), expected)


def test_global_hooks_are_recorded():
    model, x = nn.Sequential(nn.Linear(3, 3), nn.ReLU()), torch.randn(2, 3)
    with nn.modules.module.register_module_forward_hook(lambda module, args, out: out + 1):
        program, expected = export(model, torch.randn(2, 3)), model(x)
    torch.testing.assert_close(program.module()(x), expected)


aten = torch.ops.aten


@pytest.mark.parametrize(
    ("edit", "expected", "is_native"),
    [
        (lambda g, y: g.call_function(aten.mul.Tensor, (y, 3)), lambda y: y * 3, True),
        (lambda g, y: g.call_function(aten.sum.dim_IntList, (y, [0])), lambda y: y.sum(0), True),
        (lambda g, y: g.call_function(aten.sum.dim_IntList, (y, 0)), lambda y: y.sum(0), False),
        (lambda g, y: g.call_function(aten.logit.default, (y, 0)), lambda y: y.logit(0), False),
        (lambda g, y: g.call_function(torch.neg, (y,)), torch.neg, False),
        (lambda g, y: g.call_method("neg", (y,)), torch.neg, False),
        (
            lambda g, y: g.call_function(
                aten.mul.Tensor, (y, g.call_function(aten.sym_size.int, (y, 0)))
            ),
            lambda y: y * len(y),
            False,
        ),
    ],
)
def test_an_edited_graph_of_operators_runs_natively(edit, expected, is_native):
    model = nn.Sequential(nn.Linear(3, 3), nn.Sigmoid())
    program = fxx.export.export(model, (torch.randn(2, 3),))
    output = program.graph.output_node()
    with program.graph.inserting_before(output):
        output.args = ((edit(program.graph, output.args[0][0]),),)
    module, x = program.module(), torch.randn(2, 3)
    for each in (module, copy.deepcopy(module)):
        assert torch.equal(each(x), expected(model(x)))
    assert (type(module).forward is fxx.export.exported_program.ExportedModule.forward) == is_native
    assert len(module.graph.find_nodes(op="call_function", target=aten.sigmoid.default)) == 1


def test_an_edit_may_come_with_state_of_another_dtype():
    model = nn.Linear(3, 3, bias=False)
    program = fxx.export.export(model, (torch.randn(2, 3),))
    program.state_dict["weight"] = nn.Parameter(model.weight.detach().half())
    (linear,) = program.graph.find_nodes(op="call_function", target=aten.linear.default)
    with program.graph.inserting_before(linear):
        linear.update_arg(1, program.graph.call_function(aten.type_as.default, linear.args[::-1]))
    x = torch.randn(2, 3)
    assert torch.equal(program.module()(x), F.linear(x, model.weight.half().float()))
