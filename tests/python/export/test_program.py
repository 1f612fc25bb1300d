"""The exported program: its graph, signature and text, beside torch.export's."""

import gc
import operator
import weakref

import pytest
import torch
from torch import nn

import fxx
from fxx.export.graph_signature import ConstantArgument, InputKind
from helpers import Call, assert_same, export, operators, run_python


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.proj = nn.Linear(3, 4)
        self.register_buffer("scale", torch.rand(4))
        self.register_buffer("shift", torch.rand(4), persistent=False)
        self.table = torch.rand(4)
        self.unused = torch.rand(4)

    def forward(self, x):
        return self.proj(x) * self.scale + self.shift - self.table


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Block()])

    def forward(self, input, batch, *, dim):
        y = self.blocks[0](input) + self.blocks[0](batch["rows"][0])
        values, _ = y.max(dim)
        return {"values": values, "ones": torch.ones(2, dtype=torch.int32), "dim": dim}


@pytest.fixture(scope="module")
def both():
    arguments = Net(), (torch.randn(2, 3), {"rows": [torch.randn(2, 3)]}), {"dim": 1}
    return fxx.export.export(*arguments), torch.export.export(*arguments)


def test_graph_is_torch_exports(both):
    ours, theirs = both
    assert str(ours.graph) == str(theirs.graph)
    for mine, other in zip(ours.graph.nodes, theirs.graph.nodes, strict=True):
        for field in ("op", "name", "target"):
            assert getattr(mine, field) == getattr(other, field)
        for field in ("args", "kwargs", "all_input_nodes"):
            assert str(getattr(mine, field)) == str(getattr(other, field))
        assert sorted(map(str, mine.users)) == sorted(map(str, other.users))


def test_signature_is_torch_exports(both):
    ours, theirs = (program.graph_signature for program in both)
    assert list(map(str, ours.input_specs)) == list(map(str, theirs.input_specs))
    assert list(map(str, ours.output_specs)) == list(map(str, theirs.output_specs))
    for name in [
        "parameters",
        "buffers",
        "non_persistent_buffers",
        "lifted_tensor_constants",
        "user_inputs",
        "user_outputs",
        "inputs_to_parameters",
        "inputs_to_buffers",
        "inputs_to_lifted_tensor_constants",
        "buffers_to_mutate",
    ]:
        assert getattr(ours, name) == getattr(theirs, name)
    assert ours.input_specs[-1].kind is InputKind.USER_INPUT
    assert ours.input_specs[-1].arg == ConstantArgument("dim", 1)


def test_state_is_torch_exports(both):
    ours, theirs = both
    assert_same(ours.state_dict, dict(theirs.state_dict))
    assert_same(ours.constants, theirs.constants)
    assert_same(dict(ours.named_parameters()), dict(theirs.named_parameters()))
    assert_same(list(ours.buffers()), list(theirs.buffers()))


def test_meta_is_torch_exports(both):
    for mine, other in zip(*(program.graph.nodes for program in both), strict=True):
        if isinstance(other.meta.get("val"), torch.Tensor):
            a, b = mine.meta["val"], other.meta["val"]
            assert (a.shape, a.stride(), a.dtype, a.device) == (
                b.shape,
                b.stride(),
                b.dtype,
                b.device,
            )
        if mine.op == "call_function":
            assert mine.meta["nn_module_stack"] == other.meta["nn_module_stack"]
            assert mine.meta["stack_trace"] == other.meta["stack_trace"]


def test_printed_program(both):
    text = str(both[0])
    assert text.startswith("ExportedProgram:\n    class GraphModule(torch.nn.Module):\n")
    assert 'p_blocks_0_proj_weight: "f32[4, 3]"' in text
    assert (
        'mul: "f32[2, 4]" = torch.ops.aten.mul.Tensor(linear, b_blocks_0_scale);  linear = None'
        in text
    )
    assert "in forward, code: values, _ = y.max(dim)" in text
    assert "b_blocks_0_shift: BUFFER target='blocks.0.shift' persistent=False" in text
    assert repr(next(iter(both[0].graph.nodes)).meta["val"]) == "FakeTensor(..., size=(4, 3))"


def test_graph_module_takes_the_lifted_inputs(both):
    state = both[0].state_dict | both[0].constants
    specs = both[0].graph_signature.input_specs
    inputs = [state[s.target] for s in specs if s.target] + [*torch.randn(2, 2, 3), 1]
    assert_same(both[0].graph_module(*inputs), both[1].graph_module(*inputs))
    with pytest.raises(fxx.export.InputError, match="takes 8 inputs"):
        both[0].graph_module(*inputs[1:])


def test_code_is_python_that_computes_the_same():
    def fn(x):
        y = torch.div(x, -float("inf"), rounding_mode="floor").to(torch.float64) + 1e-7
        return y.split(2)[1], x.contiguous(memory_format=torch.contiguous_format) * 1e16

    x = torch.randn(3)
    scope = {"torch": torch, "operator": operator, "inf": float("inf"), "device": torch.device}
    exec(export(fn, x).graph_module.code, scope)
    assert_same(scope["forward"](None, x), fn(x))


def test_odd_names_and_strings_stay_text():
    model = Call(lambda x: torch._assert(x.any(), 'it\'s\n\\ "odd"') or x * model._buffers["a-b é"])
    model.register_buffer("a-b é", torch.ones(1))
    model.register_buffer("A_b___", torch.ones(1))
    program = export(model, torch.ones(1))
    names = [node.name for node in program.graph.nodes]
    assert len(set(names)) == len(names)
    compile(program.graph_module.code, "<graph>", "exec")
    assert list(program.module().state_dict()) == ["a-b é", "A_b___"]


def test_nodes_keep_their_identity_and_their_meta():
    graph = export(lambda x: x.sin() + x, torch.ones(2)).graph
    x, sin, add, output = graph.nodes
    assert add.args == (sin, x)
    assert list(x.users) == [sin, add]
    assert (sin.prev, sin.next, sin.graph, output) == (x, add, graph, graph.output_node())
    sin.meta["mine"] = 1
    assert graph.find_nodes(op="call_function", target=torch.ops.aten.sin.default)[0].meta["mine"]
    graph.lint()


def test_node_outlives_its_program_and_graphs_are_collected():
    class Token:
        pass

    model = nn.Linear(2, 2)
    weight = weakref.ref(model.weight)
    node = list(export(model, torch.ones(2)).graph.nodes)[3]
    del model
    gc.collect()
    assert weight() is None
    assert node.args[1].name == "p_weight"
    node.meta["cycle"] = token = Token()
    token.node, alive = node, weakref.ref(token)
    del node, token
    gc.collect()
    assert alive() is None


def test_model_on_the_meta_device():
    with torch.device("meta"):
        model = nn.Sequential(nn.Embedding(10**6, 10**5), nn.LayerNorm(10**5), nn.GELU())
        program = export(model, torch.zeros(4, 7, dtype=torch.long))
    assert operators(program) == ["embedding", "layer_norm", "gelu"]
    result = program.module()(torch.zeros(4, 7, dtype=torch.long, device="meta"))
    assert (result.shape, result.device.type) == ((4, 7, 10**5), "meta")


def test_export_does_no_arithmetic():
    program = export(
        lambda x: (x @ x.t()).softmax(0) + torch.ones(10**7, 10**7),
        torch.ones(1, 1).expand(10**7, 10**7),
    )
    assert program.graph.output_node().args[0][0].meta["val"].shape == (10**7, 10**7)


def test_deep_graph_needs_no_recursion():
    source = """
import threading, torch, fxx

class Chain(torch.nn.Module):
    def forward(self, x):
        number = x.sum().item()
        for _ in range(20_000):
            x, number = (x * 1.0).view(-1), number + 1
        return x + number

def main():
    x = torch.ones(2, requires_grad=True)
    program = fxx.export.export(Chain(), (x,))
    with torch.no_grad():
        print(len(program.graph.nodes), program.module()(x)[0].item(), len(str(program)) > 0)

threading.stack_size(512 * 1024)
thread = threading.Thread(target=main)
thread.start()
thread.join()
"""
    assert run_python(source) == "60005 20003.0 True"


def test_ordinary_layers_import_neither_sympy_nor_dynamo():
    source = """
import sys, torch, fxx
from torch import nn

layers = [
    nn.Conv2d(3, 8, 3, padding="same"), nn.Conv2d(8, 8, 3, padding=1, padding_mode="reflect"),
    nn.ConvTranspose2d(8, 8, 2, 2), nn.BatchNorm2d(8), nn.GroupNorm(2, 8), nn.InstanceNorm2d(8),
    nn.LocalResponseNorm(2), nn.ReLU(True), nn.ReLU6(), nn.LeakyReLU(inplace=True), nn.PReLU(),
    nn.ELU(), nn.SELU(), nn.GELU(), nn.SiLU(), nn.Mish(), nn.Hardswish(), nn.Hardsigmoid(),
    nn.Softplus(), nn.LogSigmoid(), nn.Tanh(), nn.RReLU(), nn.MaxPool2d(2), nn.AvgPool2d(1),
    nn.LPPool2d(2, 1), nn.Upsample(scale_factor=2), nn.Upsample(scale_factor=1, mode="bilinear"),
    nn.PixelShuffle(2), nn.PixelUnshuffle(2), nn.ChannelShuffle(2), nn.ZeroPad2d(1),
    nn.ReplicationPad2d(1), nn.CircularPad2d(1), nn.Dropout2d(), nn.AdaptiveMaxPool2d(6),
    nn.AdaptiveAvgPool2d(4), nn.Conv3d(2, 2, 1), nn.MaxPool3d(1), nn.AvgPool3d(1), nn.Flatten(2),
    nn.Conv1d(8, 8, 1), nn.MaxPool1d(2), nn.AvgPool1d(2), nn.AdaptiveAvgPool1d(1), nn.Flatten(),
    nn.Dropout(), nn.Linear(8, 8), nn.BatchNorm1d(8), nn.LayerNorm(8), nn.RMSNorm(8), nn.GLU(),
    nn.LogSoftmax(1),
]
x = torch.randn(2, 3, 8, 8)
for layer in layers:
    for training in (True, False):
        with torch.set_grad_enabled(training):
            result = fxx.export.export(layer.train(training), (x,)).module()(x)
        assert not {"sympy", "torch._dynamo"} & set(sys.modules), layer
    x = result
print(tuple(x.shape))
"""
    assert run_python(source) == "(2, 4)"


def test_other_version_of_torch_gets_a_clear_message():
    source = """
import torch
torch.__version__ = "2.1.0"
try:
    import fxx
except ImportError as error:
    print(error)
"""
    assert "but torch 2.1.0 is installed" in run_python(source)


def test_clash_over_the_dispatch_key_is_explained():
    source = """
import torch, fxx
library = torch.library.Library("_", "IMPL")
library.fallback(torch.library.fallthrough_kernel, "CustomRNGKeyId")
for _ in range(2):
    try:
        fxx.export.export(torch.nn.ReLU(), (torch.ones(1),))
    except RuntimeError as error:
        print("another library in this process" in str(error))
"""
    assert run_python(source).split() == ["True", "True"]


NESTED = torch.nested.nested_tensor([torch.ones(1), torch.ones(2)])


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        ((torch.relu, (torch.ones(1),)), {}, TypeError, "needs an nn.Module"),
        ((nn.ReLU(), torch.ones(1)), {}, TypeError, "must be a tuple"),
        ((nn.ReLU(), (), [1]), {}, TypeError, "must be a dict"),
        ((nn.ReLU(), ()), {}, TypeError, "missing 1 required positional argument"),
        ((nn.ReLU(), (torch.ones(1),)), {"dynamic_shapes": 1}, fxx.export.InputError, "a dict or"),
        ((nn.Linear(2, 2), (torch.ones(3),)), {}, RuntimeError, "cannot be multiplied"),
        ((nn.LazyLinear(2), (torch.ones(3),)), {}, fxx.export.ExportError, "uninitialized"),
        ((nn.ReLU(), (object(),)), {}, fxx.export.ExportError, "'input', a builtins.object,"),
        ((Call(lambda: [{"a": set()}]), ()), {}, fxx.export.ExportError, r"output\[0\]\['a'\]"),
        ((nn.ReLU(), (NESTED,)), {}, fxx.export.ExportError, "'input' cannot"),
        ((Call(lambda: export(nn.ReLU(), 1)), ()), {}, fxx.export.ExportError, "itself being"),
    ],
)
def test_bad_request(arguments, options, error, message):
    with pytest.raises(error, match=message):
        fxx.export.export(*arguments, **options)
