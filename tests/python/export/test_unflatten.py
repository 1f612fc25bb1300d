"""The restored hierarchy: its graphs, state, hooks and signatures."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fxx
from export_helpers import export_dynamic, reloaded
from fxx.export import Dim, ExportError, InputError, unflatten
from helpers import Call, export

N = ({0: Dim("n")},)


class Norm(nn.Module):
    def forward(self, x):
        return x.float().view(x.shape[0], 2, 2).softmax(-1).flatten(1)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.proj, self.skip = Norm(), nn.Linear(4, 4), nn.Identity()
        self.register_buffer("scale", torch.rand(4), persistent=False)
        self.shift = torch.rand(4)

    def forward(self, x, gain=1):
        return x + self.skip(self.proj(self.norm(x))) * self.scale * gain + self.shift


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks, self.unused = nn.ModuleList([Block(), Block()]), nn.Linear(1, 1)

    def forward(self, x):
        return {"out": self.blocks[1](self.blocks[0](x), gain=3)}


@pytest.fixture(params=[lambda p: p, reloaded], ids=["fresh", "loaded"])
def restore(request):
    def run(model, shapes=N, **options):
        program = export_dynamic(copy.deepcopy(model), torch.ones(2, 4), shapes=shapes, **options)
        return unflatten(request.param(program))

    return run


def calls(module):
    return [node.target for node in module.graph.nodes if node.op == "call_module"]


def test_hierarchy_is_the_models(restore):
    model, x = Net(), torch.randn(5, 4)
    module = restore(model)
    for listing in ("named_modules", "named_parameters", "named_buffers"):
        assert list(dict(getattr(module, listing)())) == list(dict(getattr(model, listing)()))
    assert list(module.state_dict()) == list(model.state_dict())
    assert (calls(module), calls(module.blocks[0])) == (
        ["blocks.0", "blocks.1"],
        ["norm", "proj", "skip"],
    )
    assert "linear" in module.print_readable(print_output=False)
    assert_close(module(x), model(x))
    assert_close(module.blocks[0](x), model.blocks[0](x))
    assert_close(copy.deepcopy(module)(x), model(x))


@pytest.mark.parametrize("path", ["blocks.0.norm", "blocks.1.skip", "blocks.1"])
def test_any_submodule_can_be_replaced(restore, path):
    model, x = Net(), torch.randn(5, 4)
    module = restore(model)
    for net in (model, module):
        net.set_submodule(path, Call(lambda x, gain=None: x.cos()))
    assert_close(module(x), model(x))


def test_hooks_fire(restore):
    model, x = Net(), torch.randn(3, 4)
    module = restore(model)
    for net in (model, module):
        net.get_submodule("blocks.0.proj").register_forward_hook(lambda _, args, y: y + args[0])
        net.get_submodule("blocks.1.skip").register_forward_pre_hook(lambda _, args: -args[0])
    assert_close(module(x), model(x))
    seen = []
    with nn.modules.module.register_module_forward_hook(lambda m, *_: seen.append(m)):
        module(x)
    assert len(seen) == 9


def test_training_step_equals_eagers(restore):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.ReLU(True)), torch.randn(6, 4)
    module = restore(model)
    for net in (model, module):
        net(x).square().sum().backward()
        torch.optim.SGD(net.parameters(), 0.1).step()
    assert_close(module.state_dict(), model.state_dict())
    assert module.train() is module
    with pytest.raises(RuntimeError, match="exported in training mode"):
        module.eval()


def test_calls_with_one_graph_share_a_name(restore):
    layer = nn.Linear(4, 4)
    module = restore(nn.Sequential(layer, nn.Tanh(), layer))
    assert calls(module) == ["0", "1", "0"]


def test_tied_weight_is_read_under_its_own_name(restore):
    model = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False))
    model[1].weight = model[0].weight
    module, x = restore(model), torch.randn(2, 4)
    assert module[1].weight is module[0].weight
    module.set_submodule("0", nn.Identity())
    assert_close(module(x), model[1](x))


class Leaky(nn.Module):
    """Hands a tensor to a sibling behind its caller's back, and reads a sibling's weight."""

    def __init__(self, box):
        super().__init__()
        self.box = box

    def forward(self, x):
        self.box.append(x.sin())
        with torch.no_grad():
            return self.box.pop(0) * self.box.weight() if len(self.box) > 1 else x.cos()


def leaky_net():
    box = type("Box", (list,), {"weight": lambda _: model[1].weight.sum()})()
    model = nn.Sequential(
        nn.Sequential(Leaky(box)), nn.Linear(4, 4), Leaky(box), Call(lambda x: x + box.pop())
    )
    return model


def test_values_that_cross_modules():
    model, x = leaky_net(), torch.randn(2, 4)
    assert_close(unflatten(export(model, torch.ones(2, 4)))(x), model(x))
    program = export_dynamic(model, x, shapes=None, preserve_module_call_signature=("0",))
    with pytest.raises(ExportError, match="'0' shares a tensor"):
        unflatten(program)


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("n", torch.zeros(()))
        self.plain = torch.zeros(())

    def forward(self, x):
        old, self.n = self.n, self.n + 1
        self.plain = self.plain + 2
        return x * old + self.n + self.plain


def test_rebound_state_is_shared(restore):
    class Outer(nn.Module):
        def __init__(self):
            super().__init__()
            self.counter = Counter()

        def forward(self, x):
            before = self.counter.n
            return self.counter(self.counter(x) * self.counter.n) + before

    model = Outer()
    module = restore(model)
    for x in torch.randn(3, 2, 4):
        assert_close(module(x), model(x))
    assert_close(module.state_dict(), model.state_dict())


def test_preserved_signature(restore):
    model, x = Net(), torch.randn(5, 4)
    module = restore(model, preserve_module_call_signature=("blocks.1",))
    assert_close(module.blocks[1](x, gain=3), model.blocks[1](x, gain=3))
    with pytest.raises(InputError, match="'gain' is 2"):
        module.blocks[1](x, gain=2)
    seen = []
    module.blocks[1].register_forward_pre_hook(lambda _, a, k: seen.append(k), with_kwargs=True)
    assert_close(module(x), model(x))
    assert seen == [{"gain": 3}]


def test_preserved_signature_from_and_to_torch():
    model, x, options = Net(), torch.randn(2, 4), {"preserve_module_call_signature": ("blocks.1",)}
    ours = unflatten(fxx.from_torch(torch.export.export(model, (x,), **options)))
    theirs = torch.export.unflatten(fxx.to_torch(fxx.export.export(model, (x,), **options)))
    for module in (ours, theirs):
        module.set_submodule("blocks.1", model.blocks[1])
        assert_close(module(-x), model(-x))


def test_submodule_alone_checks_its_input(restore):
    module = restore(Net(), shapes=None)
    with pytest.raises(
        InputError, match=r"'blocks.0.norm' got an argument that has shape \[3, 4\]"
    ):
        module.blocks[0].norm(torch.ones(3, 4))
    with pytest.raises(InputError, match="takes 1 values"):
        module.blocks[0](torch.ones(2, 4), 3)
    with pytest.raises(NotImplementedError, match="did not call"):
        module.unused(torch.ones(1))


def test_export_again_keeps_the_hierarchy(restore):
    model, x = Net(), torch.randn(5, 4)
    again = unflatten(export_dynamic(restore(model), torch.ones(3, 4), shapes={"x": N[0]}))
    assert calls(again.blocks[1]) == ["norm", "proj", "skip"]
    assert_close(again(x), model(x))


def test_edit_to_a_graph_takes_effect(restore):
    module, x = restore(nn.Sequential(nn.ReLU(), nn.Tanh())), torch.randn(2, 4)
    (node,) = module[0].graph.find_nodes(op="call_function", target=torch.ops.aten.relu.default)
    node.target = torch.ops.aten.neg.default
    assert_close(module(x), (-x).tanh())


def test_bad_arguments():
    with pytest.raises(TypeError, match="ExportedProgram"):
        unflatten(Net())
    with pytest.raises(ValueError, match=r"names \['nope'\]"):
        export_dynamic(
            Net(), torch.ones(2, 4), shapes=None, preserve_module_call_signature=("nope",)
        )


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.adapter = nn.Identity()

    def forward(self, x):
        hidden = x * 1
        return self.adapter(hidden) + 2 * hidden


@pytest.mark.parametrize("through", [lambda program: program, reloaded], ids=["memory", "file"])
def test_replacing_an_identity_leaves_the_residual_alone(through):
    model, x = Residual(), torch.randn(3)
    module = unflatten(through(export(model, torch.randn(3))))
    assert_close(module(x), model(x))
    model.adapter = module.adapter = Call(lambda t: t * 10)
    assert_close(module(x), model(x))


def test_a_replacement_of_another_size_is_checked_where_the_size_was_read():
    x = torch.randn(4)
    for last, reads_size in ((lambda t: t.sum() / t.shape[0], True), (torch.sum, False)):
        model = nn.Sequential(nn.ReLU(), Call(last))
        module = unflatten(export(model, x))
        for each in (model, module):
            each.set_submodule("0", Call(lambda t: t[:2]))
        if reads_size:
            with pytest.raises(RuntimeError, match="shape"):
                module(x)
        else:
            assert_close(module(x), model(x))


def test_replacing_a_submodule_that_a_branch_calls():
    class Gate(nn.Module):
        def __init__(self):
            super().__init__()
            self.activation = nn.Tanh()

        def forward(self, x):
            return torch.cond(x.sum() > 0, lambda x: self.activation(x), lambda x: x * 0, (x,))

    x = torch.rand(3)
    module = unflatten(export(Gate(), x))
    assert_close(module(x), x.tanh())
    module.set_submodule("activation", nn.ReLU())
    with pytest.raises(InputError, match="'activation' is called inside a cond"):
        module(x)


def test_each_unflattened_module_has_buffers_of_its_own():
    model = nn.Sequential(nn.BatchNorm1d(3))
    program = export(model, torch.randn(4, 3))
    first, second = unflatten(program), unflatten(program)
    first(torch.randn(4, 3))
    assert first.state_dict()["0.num_batches_tracked"] == 1
    assert second.state_dict()["0.num_batches_tracked"] == 0
