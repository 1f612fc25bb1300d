"""The everyday contract of symbolic tracing, graphs and graph modules."""

import copy
import importlib
import operator
import pickle
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxx
from fx_helpers import script
from helpers import assert_same


def whole(value: float) -> int:
    return int(value)


class Halves(nn.Module):
    def forward(self, x):
        return x[: whole(x.shape[0] / 2)]


class Shifted(nn.Module):
    def __init__(self):
        super().__init__()
        self.shift = nn.Parameter(torch.randn(3))
        self.plain = torch.randn(2, 3)

    def forward(self, x):
        return x + self.shift


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.dense = Shifted(), nn.Linear(3, 3)

    def forward(self, x, y):
        mixed = self.inner(self.dense(x)).data // 2 - y.mul(x).neg() + -y
        peak, where = torch.max(F.linear(mixed, self.inner.plain), dim=1)
        return peak + torch.ones(4), where


def subtract(a, b):
    return a - b


def pair():
    return torch.randn(4, 3), torch.randn(4, 3)


def test_graph_has_the_nodes_that_torch_fx_gives():
    """Opcodes, names and targets agree, with attributes and constants as get_attr."""

    def rows(fx):
        graph = fx.symbolic_trace(Nested()).graph
        graph.lint()
        return [(node.op, node.name, node.target) for node in graph.nodes]

    assert rows(fxx) == rows(importlib.import_module("torch.fx"))


@pytest.mark.parametrize(
    "convert",
    [
        lambda gm: gm,
        copy.deepcopy,
        lambda gm: pickle.loads(pickle.dumps(gm)),
        script,
    ],
    ids=["itself", "deepcopy", "pickle", "script"],
)
def test_traced_module_equals_the_original(convert):
    """The traced module, its copies and its scripted form give eager's results."""
    model, inputs = Nested(), pair()
    assert_same(convert(fxx.symbolic_trace(model))(*inputs), model(*inputs))


def test_editing_a_copy_leaves_the_original_alone():
    """A deep copy has its own graph and its own forward."""
    gm, (a, b) = fxx.symbolic_trace(subtract), pair()
    clone = copy.deepcopy(gm)
    fxx.passes.graph_manipulation.replace_target_nodes_with(
        clone, "call_function", operator.sub, "call_function", operator.truediv
    )
    assert_same((gm(a, b), clone(a, b)), (a - b, a / b))


def test_proxies_extend_a_copied_graph():
    """Arithmetic on a Proxy appends uniquely named nodes, which run on plain numbers."""
    graph = fxx.Graph()
    result = fxx.Proxy(graph.graph_copy(fxx.symbolic_trace(subtract).graph, {}))
    graph.output((result - 1 - 1).node)
    names = [node.name for node in graph.nodes]
    assert len(set(names)) == len(names) == 6
    assert fxx.GraphModule(nn.Module(), graph)(9, 2) == 5


def test_node_of_another_graph_is_reported():
    """Copying nodes without mapping their arguments is reported."""
    graph, other = fxx.Graph(), fxx.symbolic_trace(subtract).graph
    with pytest.raises(RuntimeError, match="does not belong to this Graph"):
        graph.node_copy(other.output_node())


def test_node_names_never_shadow_builtins():
    """Attribute chains and sums do not take the names getattr and sum."""
    gm = fxx.symbolic_trace(lambda x: x.mT.real.sum())
    assert not {"getattr", "sum"} & {node.name for node in gm.graph.nodes}
    assert_same(gm(torch.ones(2, 3)), torch.tensor(6.0))


def test_printed_forms():
    """The graph prints arguments and user counts; the module prints its code."""
    gm = fxx.symbolic_trace(lambda x: torch.flatten(x * 2.5, start_dim=1))
    assert all(word in str(gm.graph) for word in ("args", "kwargs", "users", "start_dim"))
    assert "torch.flatten" in str(gm)


def test_variadic_and_keyword_only_parameters():
    """Defaults, *rest, keyword-only parameters and **options keep their meaning."""

    def fn(x, *rest, gain=3.0, **options):
        return x * gain + rest[1] - options["bias"]

    a, b = pair()
    assert_same(fxx.symbolic_trace(fn)(a, None, b, bias=1), fn(a, None, b, bias=1))


@pytest.mark.parametrize("fn", [lambda xs: subtract(*xs), lambda xs: subtract(**xs)])
def test_unpacking_an_input_is_a_trace_error(fn):
    """An input of unknown length cannot be spread over a Python function's parameters."""
    with pytest.raises(fxx.proxy.TraceError, match="Proxy"):
        fxx.symbolic_trace(fn)


def test_dispatcher_operators_take_lists_and_tuples():
    """torch.ops calls are nodes, with traced values inside either kind of sequence."""

    def fn(x):
        rows = torch.ops.aten.stack([x, torch.ops.aten.tanh(x)])
        return torch.ops.aten.stack((rows, rows))

    x = torch.randn(3)
    assert_same(fxx.symbolic_trace(fn)(x), fn(x))


def test_assertion_fires_when_the_module_runs():
    """torch._assert on a size is a node, not a decision made while tracing."""

    def fn(x):
        torch._assert(x.shape[0] % 2 == 0, "need an even count")
        return x + 1

    gm = fxx.symbolic_trace(fn)
    assert_same(gm(torch.zeros(2)), torch.ones(2))
    with pytest.raises(AssertionError, match="need an even count"):
        gm(torch.zeros(3))


def test_autowrapped_function_is_one_scriptable_node():
    """autowrap_functions makes a call of int() traceable, and the result scripts."""
    tracer = fxx.Tracer(autowrap_functions=(whole,))
    graph = tracer.trace(Halves())
    assert sum(node.target is whole for node in graph.nodes) == 1
    scripted = script(fxx.GraphModule(tracer.root, graph, "Halves"))
    assert [len(scripted(torch.ones(n))) for n in (4, 7)] == [2, 3]


def test_function_of_another_package_keeps_its_dotted_name(tmp_path, monkeypatch):
    """Generated code calls a wrapped library function by a name that can be imported."""
    (tmp_path / "meshlib").mkdir()
    (tmp_path / "meshlib" / "__init__.py").write_text("")
    (tmp_path / "meshlib" / "ops.py").write_text("def flip(x):\n    return x[range(len(x))[::-1]]")
    (tmp_path / "meshnet.py").write_text(
        "from meshlib.ops import flip\ndef net(x):\n    return flip(x) * 2"
    )
    monkeypatch.syspath_prepend(tmp_path)
    meshnet = importlib.import_module("meshnet")
    tracer = fxx.Tracer(autowrap_functions=(meshnet.flip,))
    gm = fxx.GraphModule(nn.Module(), tracer.trace(meshnet.net))
    assert "meshlib.ops.flip(" in gm.code

    gm.to_folder(tmp_path / "saved", "Saved")
    script = "import saved, torch; print(saved.Saved()(torch.arange(3)).tolist())"
    run = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True
    )
    assert run.stdout.strip() == "[4, 2, 0]"


def test_resnet_in_training_mode():
    """A real network traces and scripts with its batch-norm updates intact."""
    from torchvision.models import resnet18

    model, x = resnet18().train(), torch.randn(2, 3, 64, 64)
    gm = fxx.symbolic_trace(copy.deepcopy(model))
    expected = model(x)
    assert_same(gm(x), expected)
    assert_same(gm.state_dict(), model.state_dict())
    assert_same(script(gm)(x), expected)
