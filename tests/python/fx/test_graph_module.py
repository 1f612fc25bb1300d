"""Generated code, and what can be done with the module."""

import collections
import copy
import enum
import inspect
import operator
import pickle
import traceback
from pathlib import Path

import pytest
import torch
import torch.fx
from torch import nn

import fxx
from fx_helpers import calls, check, from_source, repickled, rows, script
from helpers import assert_same, run_python

X = torch.randn(2, 3)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(3, 3), nn.ReLU())
        self.gain = nn.Parameter(torch.arange(3.0))
        self.register_buffer("shift", torch.ones(3), persistent=False)

    def forward(self, x, mask=None):
        y = self.body(x) * self.gain + self.shift
        return y if mask is None or self.training else y * mask


class Colour(enum.Enum):
    RED = 1


def test_code_is_that_of_torch_fx():
    def fn(input, b=(1, 2)):
        y = -(input[..., None, 1:] ** 2) @ input.t().to(torch.float16)
        return {"k": [torch.nn.functional.relu(y), y.sum(dim=b).real]}

    assert fxx.symbolic_trace(fn).code == torch.fx.symbolic_trace(fn).code


@pytest.mark.parametrize(
    "constant",
    [
        float("-inf"),
        float("nan"),
        -0.0,
        1 - 2j,
        2**70,
        "é'\"\\\n\0",
        "a'b\\\n",
        b"\xff",
        range(3),
        Colour.RED,
        torch.device("cpu"),
        torch.Size([2]),
        torch.channels_last,
        int,
        slice(1, None),
    ],
)
def test_constants_survive_in_code(constant):
    gm = fxx.symbolic_trace(lambda device, inf, slice, range, complex: constant)
    for module in (gm, from_source(gm), repickled(gm)):
        assert repr(module(*"abcde")) == repr(constant)


def test_annotations_script():
    def fn(x: torch.Tensor, mask: torch.Tensor | None = None) -> tuple[torch.Tensor, list[int]]:
        return x + 1, [1]

    assert_same(script(fxx.symbolic_trace(fn))(X), fn(X))


def test_negative_base():
    check(lambda x: (-2) ** x, torch.arange(3))


def test_odd_names_stay_text(tmp_path):
    odd = 'a"); raise SystemExit("'
    model = nn.Sequential()
    for name in (odd, "class", "__private", "é", "self"):
        model.add_module(name, nn.Linear(3, 3))
    graph = fxx.symbolic_trace(model).graph
    output = graph.output_node()
    with graph.inserting_before(output):
        extra = graph.placeholder(odd, default_value=odd)
        output.args = ((output.args[0], graph.call_function(dict, (), {odd: extra, "in": 1})),)
    gm = fxx.GraphModule(model, graph)
    for module in (gm, from_source(gm)):
        assert_same(module(X)[0], model(X))
        assert module(X)[1] == {odd: odd, "in": 1}
    gm.to_folder(tmp_path / "odd")
    script = f"import sys, torch; sys.path.append({str(tmp_path)!r}); import odd\n"
    script += "print(odd.FxModule()(torch.ones(3))[1]['in'])"
    assert run_python(script) == "1"


def test_edits_take_effect_at_recompile_also_in_torchscript():
    gm = fxx.symbolic_trace(lambda x: x + 1)
    assert_same(script(gm)(X), X + 1)
    gm.graph.output_node().prev.target = operator.sub
    assert_same(gm(X), X + 1)
    gm.recompile()
    assert "x - 1" in gm.code
    assert_same((gm(X), script(gm)(X)), (X - 1, X - 1))


def test_traceback_and_signature_are_real():
    gm = fxx.symbolic_trace(lambda input, *rest, k=2, **more: (input + 1).view(k, 7))
    assert str(inspect.signature(gm.forward)) == "(input, *rest, k=2, **more)"
    with pytest.raises(RuntimeError) as caught:
        gm(X)
    assert traceback.extract_tb(caught.tb)[-1].line.startswith("view = add.view(k, 7)")


def test_state_is_shared_and_only_what_is_used():
    model = Net()
    model.unused = nn.Linear(1, 1)
    gm = fxx.symbolic_trace(model)
    assert (type(gm).__name__, list(gm.state_dict())) == (
        "Net",
        ["gain", "body.0.weight", "body.0.bias"],
    )
    assert gm.get_submodule("body.0") is model.body[0]


def test_submodule_editing():
    gm = fxx.symbolic_trace(Net())
    assert gm.add_submodule("new.deep.layer", nn.Tanh())
    assert not gm.add_submodule("gain.layer", nn.Tanh())
    assert (gm.delete_submodule("new.deep"), gm.delete_submodule("new.deep")) == (True, False)
    gm.delete_all_unused_submodules()
    assert [name for name, _ in gm.named_modules()] == ["", "body", "body.0", "body.1"]
    with pytest.warns(UserWarning, match="no underlying reference"):
        gm.graph.get_attr("missing")


def test_bad_roots():
    graph = fxx.symbolic_trace(Net()).graph
    with pytest.raises(RuntimeError, match="nonexistent attribute"):
        fxx.GraphModule(nn.Module(), graph)
    with pytest.raises(RuntimeError, match="which root lacks"):
        fxx.GraphModule({}, graph)
    with pytest.raises(ValueError, match="named 'code'"):
        fxx.symbolic_trace(nn.Sequential(collections.OrderedDict(code=nn.ReLU())))


class Tagged(fxx.GraphModule):
    def __init__(self, root, graph, tag):
        super().__init__(root, graph)
        self.tag = tag


@pytest.mark.parametrize("convert", [copy.copy, copy.deepcopy, repickled])
def test_subclass_survives_copying(convert):
    model = Net().eval()
    gm = Tagged(model, fxx.Tracer().trace(model), "mine")
    clone = convert(gm)
    assert (isinstance(clone, Tagged), clone.tag, rows(clone.graph)) == (
        True,
        "mine",
        rows(gm.graph),
    )
    assert_same(clone(X, X), model(X, X))


@pytest.mark.parametrize(
    "file", sorted((Path(__file__).parent / "stored").glob("*.pickle")), ids=lambda f: f.stem
)
def test_module_stored_by_an_earlier_release_opens(file):
    """See stored/make.py."""
    gm = pickle.loads(file.read_bytes())
    assert_same(gm(torch.ones(3), torch.full((3,), 2.0)), torch.tensor([0.0, 10.0, 20.0]))
    with pytest.raises(AssertionError, match="was not None"):
        gm(torch.ones(3))
    with pytest.raises(AssertionError, match="eval mode"):
        gm.train()(torch.ones(3), torch.ones(3))


def test_folder_runs_without_fxx_from_anywhere(tmp_path):
    model = Net().eval()
    fxx.symbolic_trace(model).to_folder(tmp_path / "first place" / "saved", "Saved")
    (tmp_path / "first place").rename(tmp_path / "moved")
    script = f"""
import sys, torch
sys.path.append({str(tmp_path / "moved")!r})
from saved import Saved
print(Saved()(torch.ones(3), 2).tolist(), "fxx" in sys.modules)"""
    assert run_python(script) == f"{model(torch.ones(3), 2).tolist()} False"


def test_folder_that_cannot_stand_alone_is_not_written(tmp_path):
    graph = fxx.Graph()
    graph.output(graph.call_function(lambda: 1))
    with pytest.raises(ValueError, match="cannot import"):
        fxx.GraphModule({}, graph).to_folder(tmp_path / "saved")
    with pytest.raises(ValueError, match="identifier"):
        fxx.symbolic_trace(Net()).to_folder(tmp_path / "saved", "a(b)")
    assert list(tmp_path.iterdir()) == []


def test_custom_calling_convention():
    class TakesList(fxx.CodeGen):
        def gen_fn_def(self, free_vars, annotation):
            return f"def forward(self, inputs):\n    {', '.join(free_vars)} = inputs"

        def generate_output(self, result):
            return f"return box({result!r})"

        def additional_globals(self):
            return [("box", lambda value: [value])]

    gm = fxx.symbolic_trace(lambda a, b: a - b)
    gm.graph.set_codegen(TakesList())
    gm.recompile()
    assert gm([5, 2]) == fxx.to_torch(gm)([5, 2]) == [3]


def test_pytorchs_tools_see_through_forward():
    model = Net().eval()
    gm = fxx.symbolic_trace(model)
    for module in (
        torch.compile(gm, backend="eager", fullgraph=True),
        torch.export.export(gm, (X, -X)).module(),
        fxx.export.export(gm, (X, X)).module(),
        torch.fx.symbolic_trace(gm),
    ):
        assert_same(module(-X, X), model(-X, X))


class TestConversion:
    def test_round_trip_keeps_everything(self):
        model = Net().eval()
        gm = fxx.symbolic_trace(model)
        gm.labels, gm.spare = ["cat"], nn.Linear(1, 1)
        gm.graph.output_node().prev.meta["note"] = 1
        theirs = fxx.to_torch(gm)
        back = fxx.from_torch(theirs)
        assert (isinstance(theirs, torch.fx.GraphModule), rows(back.graph)) == (
            True,
            rows(gm.graph),
        )
        for module in (theirs, back):
            assert (type(module).__name__, module.labels, module.training) == (
                "Net",
                ["cat"],
                False,
            )
            assert list(module.state_dict()) == list(gm.state_dict())
            assert module.graph.output_node().prev.meta["note"] == 1
            assert_same(module(X, X), model(X, X))

    def test_class_in_an_assumption(self):
        gm = fxx.symbolic_trace(lambda x: x[0] if isinstance(x, list) else -x)
        assert_same(fxx.to_torch(gm)(X), -X)
        assert calls(fxx.from_torch(fxx.to_torch(gm))) == "neg"

    def test_graphs_of_torch_export(self):
        model = Net().eval()
        theirs = torch.export.export(model, (X,)).module()
        ours = fxx.from_torch(theirs)
        assert rows(ours.graph) == rows(theirs.graph) == rows(fxx.to_torch(ours).graph)
        assert_same(ours(-X), model(-X))
