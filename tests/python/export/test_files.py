"""`.pt2` files: what they keep, PyTorch's reading and writing of them, and damaged ones."""

import collections
import copy
import dataclasses
import io
import json
import os
import pickle
import random
import zipfile
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fxx
import zoo
from export_helpers import FORMS, assert_leaves_close, export_dynamic, reloaded, saved
from fxx.export import ArchiveError, Dim, ExportError, load, save
from helpers import Call, Stateful, export, input_grad, run_python

ARCHIVES = Path(__file__).parents[2] / "archives"


class Everything(nn.Module):
    """The model of the files in `archives`, so its results must never change."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(3, 3, bias=False), nn.Linear(3, 3, bias=False)
        self.second.weight = self.first.weight = nn.Parameter(torch.arange(9.0).view(3, 3) / 9)
        self.register_buffer("calls", torch.zeros(()))
        self.register_buffer("mask", torch.tensor([True, False, True]), persistent=False)
        self.strided = torch.arange(20.0)[4:13:3]

    def forward(self, x, *, label):
        self.calls = self.calls + 1
        y = self.second(self.first(x)).masked_fill(self.mask, -torch.inf).softmax(1) + self.strided
        with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
            rough = F.linear(x, x)
        picked = torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))
        return {
            "y": y * self.calls,
            "more": [rough, picked, x[x > 0] * 2j, x.shape[0] // 2, len(label)],
        }


def everything(tool=fxx.export):
    shapes = {"x": {0: tool.Dim("n", min=2, max=50)}, "label": None}
    return tool.export(Everything(), (torch.ones(4, 3),), {"label": "é"}, dynamic_shapes=shapes)


def assert_is_everything(module):
    model = Everything()
    for x in (torch.rand(5, 3), -torch.rand(9, 3)):
        assert_close(module(x, label="é"), model(x, label="é"))


@pytest.mark.parametrize("form", FORMS)
def test_everything_survives(form):
    assert_is_everything(FORMS[form](reloaded(reloaded(everything()))))


def test_file_of_pytorchs():
    program = load(saved(everything(torch.export), torch.export.save))
    assert_is_everything(fxx.export.unflatten(reloaded(program)))
    assert_is_everything(program.module())
    assert (2, 50) in program.range_constraints.values()


@pytest.mark.parametrize("version", [1, 2])
def test_archives_of_released_versions_open(version):
    path = ARCHIVES / f"version_{version}.pt2"
    assert_is_everything(load(path).module())
    assert_is_everything(fxx.export.unflatten(load(path)))


def test_stored_archive_with_shared_and_rebound_state():
    """`whole` gains the input, and the results are its bits, a column of it, and the last input."""
    module = load(ARCHIVES / "shared_state" / "version_2.pt2").module()
    for calls in (1, 2):
        whole = torch.full((2, 3), 1.5 * calls)
        expected = whole.view(torch.int32), whole[:, 1], torch.full((3,), 1.5 * (calls - 1))
        assert_close(module(torch.full((3,), 1.5)), expected)


def test_what_is_kept_besides_the_graph():
    original, files = everything(), {}
    stream = io.BytesIO()
    save(original, stream, extra_files={"notes.txt": "süß", "blob": b"\xff"})
    program = load(stream, extra_files=files)
    assert files == {"notes.txt": "süß", "blob": b"\xff"}
    assert program.graph_signature == original.graph_signature
    assert program.range_constraints["n"] == (2, 50)
    assert_close(program.example_inputs[0], original.example_inputs[0])
    assert program.state_dict["first.weight"] is program.state_dict["second.weight"]
    assert type(program.state_dict["first.weight"]) is nn.Parameter
    ours, theirs = (
        next(n for n in p.graph.nodes if n.name == "linear") for p in (program, original)
    )
    for key in ("stack_trace", "nn_module_stack"):
        assert ours.meta[key] == theirs.meta[key]
    with pytest.raises(RuntimeError, match="exported in training mode"):
        program.module().eval()
    assert zipfile.ZipFile(stream).testzip() is None


def test_pytorchs_guards_are_checked_without_evaluating_them():
    class Even(nn.Module):
        def forward(self, batch):
            x = batch["xs"][1]
            return x + 1 if x.shape[0] % 2 == 0 else x - 1

    def call(n):
        return {"first": torch.ones(1), "xs": [torch.ones(1), torch.ones(n)]}

    shapes = ({"first": None, "xs": [None, [torch.export.Dim.AUTO]]},)
    theirs = torch.export.export(Even(), (call(4),), dynamic_shapes=shapes)
    module = load(saved(theirs, torch.export.save)).module()
    assert module(call(6)).sum() == 12
    with pytest.raises(RuntimeError, match="Guard failed"):
        module(call(5))


def test_functional_program_of_pytorchs_updates_in_place():
    model = Stateful(lambda self, x: self.total.add_(x.mul_(2)) * 1, total=torch.zeros(3))
    theirs = torch.export.export(model, (torch.ones(3),)).run_decompositions()
    module, x = load(saved(theirs, torch.export.save)).module(), torch.ones(3)
    assert (module(x).sum(), module(x).sum(), x.sum()) == (6, 18, 12)


def test_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    path = tmp_path / "model.pt2"
    path.write_bytes(b"old")
    hooked = export(lambda x: (x.register_hook(print), x + 1)[1], torch.ones(1, requires_grad=True))
    with pytest.raises(ExportError, match="cannot be written"):
        save(hooked, path)

    def full(file, data):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(fxx.export._files, "_write_all", full)
    with pytest.raises(OSError, match=r"No space.*model.pt2"):
        save(everything(), path)
    assert (os.listdir(tmp_path), path.read_bytes()) == (["model.pt2"], b"old")


def test_load_without_the_models_library(tmp_path):
    model = zoo.transformer("BertModel", vocab_size=zoo.VOCAB, **zoo.narrow(1)).eval()
    save(export(model, zoo.tokens(1, 4)), tmp_path / "bert.pt2")
    source = f"""
import sys, torch, fxx
out = fxx.export.load({str(tmp_path / "bert.pt2")!r}).module()(torch.tensor([[5, 6, 7, 8]]))
assert out.pooler_output is out["pooler_output"] is out[1] and "transformers" not in sys.modules
print(out.pooler_output[0, 0].item())
"""
    expected = model(torch.tensor([[5, 6, 7, 8]])).pooler_output[0, 0].item()
    assert float(run_python(source)) == pytest.approx(expected, abs=1e-5)


Point = collections.namedtuple("Point", ["x", "y"])


@dataclasses.dataclass
class Box:
    corner: Point
    label: str


def test_containers_that_are_not_registered():
    def fn(box):
        return Box(Point(box.corner.y, -box.corner.x), box.label)

    box = Box(Point(torch.ones(1), torch.zeros(1)), "a")
    program = export(fn, box)
    assert program.module()(box) == fn(box)
    module = reloaded(reloaded(program)).module()
    assert module(module(box)).corner.x == -1


def test_gradient_through_a_saved_function_is_an_error():
    class Round(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: (x > 0).float())
        backward = staticmethod(lambda ctx, grad: grad)

    model, x = Call(lambda x: Round.apply(x) + x.sin()), torch.randn(4)
    program = export_dynamic(model, torch.ones(2), shapes=([Dim("n")],))
    assert_close(FORMS["read_by_torch"](program)(x), model(x))
    for form in ("loaded", "decomposed"):
        assert_close(FORMS[form](program)(x), model(x))
        with pytest.raises(RuntimeError, match="lost_custom_backward"):
            input_grad(FORMS[form](program), x)


@pytest.mark.parametrize("form", ["loaded_unflattened", "read_by_torch"])
def test_checkpointed_layer(form):
    model = Stateful(lambda self, x: self.last(checkpoint(self.first, x, use_reentrant=False)))
    model.first, model.last, x = nn.Linear(2, 2), nn.Tanh(), torch.randn(2)
    assert_close(FORMS[form](export(model, torch.ones(2)))(x), model(x))


def test_pytorch_unflattens_a_dynamic_program():
    model, x = nn.Sequential(Call(lambda x: x.view(x.shape[0], 2, 2)), nn.Tanh()), torch.ones(5, 4)
    program = export_dynamic(model, torch.ones(3, 4), shapes=({0: Dim("n")},))
    assert_close(torch.export.unflatten(fxx.to_torch(program))(x), model(x))


@pytest.mark.parametrize("form", FORMS)
def test_constant_arguments_are_checked(form):
    model = Call(lambda x, word, nothing: model.last(x))
    model.last = nn.Tanh()
    module, x = FORMS[form](export(model, torch.ones(2), "yes", None)), torch.randn(2)
    assert_close(module(x, "yes", None), x.tanh())
    with pytest.raises((RuntimeError, AssertionError), match="yes"):
        module(x, "no", None)


def rewritten(changes, compression=zipfile.ZIP_STORED):
    """The archive of `everything`, with `changes[name]` of the records whose names end so."""
    source, stream = zipfile.ZipFile(saved(everything())), io.BytesIO()
    with zipfile.ZipFile(stream, "w", compression) as target:
        for name in source.namelist():
            change = next((f for end, f in changes.items() if name.endswith(end)), bytes)
            if (data := change(source.read(name))) is not None:
                target.writestr(name, data)
    return stream.getvalue()


def edit(*path, value, record="model.json"):
    def change(data):
        place = document = json.loads(data)
        for key in path[:-1]:
            place = place[key]
        place[path[-1]] = value
        return json.dumps(document)

    return {record: change}


GRAPH = ("graph_module", "graph")
X_SIZE = (*GRAPH, "tensor_values", "x", "sizes", 0, "as_expr", "expr_str")
WEIGHT = ("config", "first.weight")
CONFIG = {"record": "weights_config.json"}
DAMAGE = {
    "schema version 99.20 is too new": edit("schema_version", "major", value=99),
    "archive version is too new": {"archive_version": lambda _: b"7"},
    "newer version of fxx": edit("fxx", "version", value=99),
    "lacks 'models/model.json'": {"model.json": lambda _: None},
    "malformed at byte": {"model.json": lambda data: data[:999]},
    "nested more than": {"model.json": lambda _: b"[" * 100_000},
    "nothing before has defined": edit(*GRAPH, "nodes", slice(0, 2), value=[]),
    "no operator": edit(*GRAPH, "nodes", 1, "target", value="os.system"),
    "import its library": edit(*GRAPH, "nodes", 1, "target", value="torch.ops.mine.f.default"),
    "not arithmetic": edit(*X_SIZE, value="__import__('os').system('true')"),
    "or is too large": edit(*X_SIZE, value="(" * 9999),
    "is not arithmetic on sizes": edit("guards_code", value=["open('/tmp/x', 'w')"]),
    "is pickled": edit(*WEIGHT, "use_pickle", value=True, **CONFIG),
    "needs more bytes": {"weight_0": lambda data: data[:8]},
    "more bytes than": edit(*WEIGHT, "tensor_meta", "sizes", 0, value={"as_int": 2**62}, **CONFIG),
    "shape and dtype": edit(*WEIGHT, "tensor_meta", "dtype", value=4, **CONFIG),
    "signature has 0 results": edit("graph_module", "signature", "output_specs", value=[]),
    "containers": edit("graph_module", "module_call_graph", 0, "signature", "out_spec", value="[]"),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_damage_is_named_with_the_file(tmp_path, cause):
    (path := tmp_path / "bad.pt2").write_bytes(rewritten(DAMAGE[cause]))
    with pytest.raises(ArchiveError, match=f"bad.pt2.*{cause}"):
        load(path)


def test_other_files(tmp_path):
    weights = saved({"w": torch.ones(1)}, torch.save).getvalue()
    half = saved(everything()).getvalue()[:3000]
    for data, cause in [
        (b"", "empty"),
        (b"x" * 99, "not a zip"),
        (half, "truncated"),
        (weights, "torch.load"),
    ]:
        (path := tmp_path / "other.pt2").write_bytes(data)
        with pytest.raises(ArchiveError, match=f"other.pt2.*{cause}"):
            load(path)
    with pytest.raises(FileNotFoundError):
        load(tmp_path / "missing.pt2")
    with pytest.raises(IsADirectoryError):
        load(tmp_path)
    with pytest.raises(TypeError, match="binary file"):
        load(io.StringIO())


def test_compressed_archive_opens_unless_it_is_a_bomb():
    assert_is_everything(load(io.BytesIO(rewritten({}, zipfile.ZIP_DEFLATED))).module())
    bomb = rewritten({"weight_0": lambda _: bytes(300 << 20)}, zipfile.ZIP_DEFLATED)
    with pytest.raises(ArchiveError, match="too large"):
        load(io.BytesIO(bomb))


def test_pickled_code_does_not_run(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    for payload in (pickle.dumps(Trap()), saved(((Trap(),), {}), torch.save).getvalue()):
        program = load(io.BytesIO(rewritten({"model.pt": lambda _, data=payload: data})))
        assert (program.example_inputs, os.listdir(tmp_path)) == (None, [])


def test_random_edits_load_or_raise_an_archive_error():
    whole = zipfile.ZipFile(saved(everything())).read("archive/models/model.json")
    generator, outcomes = random.Random(0), collections.Counter()
    for _ in range(500):
        text = bytearray(whole)
        text[generator.randrange(len(whole))] = generator.choice(b"0129-abs_\xff")
        data = rewritten({"model.json": lambda _, text=text: bytes(text)})
        try:
            outcomes[type(load(io.BytesIO(data)))] += 1
        except ArchiveError:
            outcomes[ArchiveError] += 1
    assert min(outcomes[ArchiveError], outcomes[fxx.export.ExportedProgram]) > 50


def convolutional():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(16, 2))
    model.eval()
    return model, export_dynamic(model, torch.randn(2, 3, 4, 4), shapes=({0: Dim("n")},))


def test_conversion_shares_the_tensors():
    model, program = convolutional()
    back, x = fxx.from_torch(fxx.to_torch(program)), torch.randn(5, 3, 4, 4)
    assert back.state_dict["0.weight"] is model[0].weight
    assert_leaves_close(copy.deepcopy(back.module())(x), model(x))


def test_onnx_accepts_a_converted_program():
    from onnx.reference import ReferenceEvaluator

    model, program = convolutional()
    converted, x = torch.onnx.export(fxx.to_torch(program), verbose=False), torch.randn(5, 3, 4, 4)
    (actual,) = ReferenceEvaluator(converted.model_proto).run(None, {"input": x.numpy()})
    assert_close(torch.from_numpy(actual), model(x))


def test_inductor_accepts_a_converted_program():
    model, program = convolutional()
    x = torch.randn(5, 3, 4, 4)
    with torch.no_grad():
        assert_close(torch.compile(fxx.to_torch(program).module(), fullgraph=True)(x), model(x))
