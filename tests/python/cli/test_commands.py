"""show, export, explain, profile and bench."""

import itertools
import json
import os
from pathlib import Path

import pytest
import torch
from cli_models import Net, flow
from torch import nn
from torch.testing import assert_close

import fxx
from fxx.cli import _timing

WITHOUT_TORCH = ["--skip", "torch.export", "--skip", "torch.compile", "--skip", "inductor"]


def by(key, rows):
    return {row[key]: row for row in rows}


def test_show(fxx_command):
    assert fxx_command("show", "models.py:net", "--depth", 2).out == (
        "Net: 562 parameters, 10 nodes, 3.17 k FLOPs\n"
        "\n"
        "Signature  Name    Shape\n"
        "input      x       f32[3, 8]\n"
        "output     output  f32[3, 2]\n"
        "\n"
        "Operator  Nodes   FLOPs\n"
        "linear        5  3.17 k\n"
        "add           2       0\n"
        "relu          2       0\n"
        "mul           1       0\n"
        "\n"
        "Module    Type    Parameters   FLOPs  Output\n"
        "(model)   Net            562  3.17 k  f32[3, 2]\n"
        "  blocks                 544  3.07 k  f32[3, 8]\n"
        "    0     Block          272  1.54 k  f32[3, 8]\n"
        "    1     Block          272  1.54 k  f32[3, 8]\n"
        "  head    Linear          18      96  f32[3, 2]\n"
        "\n"
        "4 deeper modules not shown; see --depth.\n"
    )


def test_show_with_dynamic_shapes(fxx_json):
    fxx_json("export", "models.py:dynamic", "-o", "dynamic.pt2")
    shown = fxx_json("show", "dynamic.pt2")
    assert shown["outputs"][0]["shape"] == "f32[batch, 2]"
    assert shown["ranges"] == {"batch": [0, 64]}
    assert shown["flops"] == fxx_json("show", "models.py:net")["flops"]


def test_show_looks_inside_control_flow(fxx_json):
    shown = fxx_json("show", "models.py:flow")
    assert {"cond", "linear", "cos", "tanh", "sin"} <= by("operator", shown["operators"]).keys()
    assert by("path", shown["modules"])["layer"]["flops"] == 2 * 3 * 4 * 4
    assert shown["notes"] == ["FLOPs count each branch and each loop body once."]


@pytest.mark.parametrize("save", [False, True])
def test_tied_weights_count_once(fxx_json, tmp_path, save):
    (tmp_path / "tied.py").write_text(
        "import torch\n"
        "model = torch.nn.Sequential(torch.nn.Embedding(9, 4), torch.nn.Linear(4, 9))\n"
        "model[1].weight = model[0].weight\n"
        "target = model, torch.tensor([1])\n"
    )
    target = "tied.py:target"
    if save:
        target = fxx_json("export", target, "-o", "tied.pt2")["output"]
    assert [m["parameters"] for m in fxx_json("show", target)["modules"]] == [45, 36, 45]


def test_names_do_not_steer_the_terminal(fxx_command):
    out = fxx_command("show", "models.py:odd_names", "--nodes").out
    assert "\x1b" not in out
    assert "red\\x1b[31m" in out


def test_export_writes_what_pytorch_reads(fxx_json):
    written = fxx_json("export", "models.py:net", "-o", "net.pt2")
    assert written["bytes"] == os.path.getsize("net.pt2")
    program, model, x = torch.export.load("net.pt2"), Net(), torch.randn(3, 8)
    model.load_state_dict(program.state_dict)
    assert_close(program.module()(x), model(x))


def test_export_as_a_draft(fxx_json):
    fxx_json("export", "models.py:branching", "--draft", "-o", "draft.pt2")
    x = torch.rand(3)
    assert_close(fxx.export.load("draft.pt2").module()(x), x.sin())


@pytest.mark.parametrize(
    ("target", "output", "message"),
    [
        ("models.py:net", "models.py", "is the target itself"),
        ("net.pt2", "./net.pt2", "is the target itself"),
        ("net.pt2", "link.pt2", "is the target itself"),
        ("models.py:net", ".", "is a folder"),
        ("models.py:net", "nowhere/net.pt2", "there is no folder 'nowhere'"),
        ("models.py:on_meta", "net.pt2", "meta"),
    ],
)
def test_a_failed_export_changes_no_file(fxx_command, target, output, message):
    def files():
        return {path: path.read_bytes() for path in Path().iterdir() if path.is_file()}

    fxx_command("export", "models.py:net", "-o", "net.pt2")
    os.symlink("net.pt2", "link.pt2")
    before = files()
    code, _, err = fxx_command("export", target, "-o", output)
    assert code != 0
    assert message in err
    assert files() == before


def test_explain_a_model_that_is_captured_whole(fxx_json):
    explained = fxx_json("explain", "models.py:dynamic", "--check")
    assert (len(explained["compile"]["graphs"]), explained["compile"]["breaks"]) == (1, [])
    assert explained["export"]["conditions"] == ["x is f32[batch, 8]", "0 <= batch <= 64"]


def test_explain_a_break_and_a_refusal(fxx_command):
    code, out, _ = fxx_command("explain", "models.py:branching", "--verbose")
    compiled, exported = out.split("export: refused")
    assert code == 0
    assert "1 break" in compiled
    assert "aten.sin" in compiled
    assert "if x.sum() > 0:" in compiled
    assert "if x.sum() > 0:" in exported
    assert fxx_command("explain", "models.py:branching", "--check").code == 1


def test_explain_a_file_lists_its_checks(fxx_json):
    fxx_json("export", "models.py:branching", "--draft", "-o", "draft.pt2")
    explained = fxx_json("explain", "draft.pt2")
    assert explained["compile"] is None
    assert "if x.sum() > 0:" in explained["export"]["conditions"][-1]


def test_explain_a_model_that_raises(fxx_command):
    assert fxx_command("explain", "models.py:wrong_inputs")[:2] == (1, "")


@pytest.fixture
def ticking(monkeypatch):
    """Whatever is timed takes one second."""
    monkeypatch.setattr(_timing, "perf_counter", itertools.count().__next__)


def test_profile_adds_up_by_module_operator_and_line(fxx_json, ticking):
    profile = fxx_json("profile", "models.py:net", "--runs", 2)
    assert (profile["runs"], profile["seconds"], profile["call_seconds"]) == (2, 10, 1)
    modules = {m["path"]: m["seconds"] for m in profile["modules"]}
    assert (modules["blocks"], modules["blocks.1"], modules["blocks.1.up"]) == (8, 4, 1)
    assert profile["operators"][0] == {"operator": "linear", "nodes": 5, "seconds": 5}
    assert [(line["source"]["code"], line["seconds"]) for line in profile["lines"]] == [
        ("return x + self.down(self.up(x).relu())", 8),
        ("return self.head(x) * scale", 2),
    ]


def test_profile_follows_branches_and_loops(fxx_json, ticking):
    operators = by("operator", fxx_json("profile", "models.py:flow")["operators"])
    seconds = [operators[name]["seconds"] for name in ("linear", "cos", "lt", "tanh", "sin")]
    assert seconds == [1, 0, 4, 3, 3]


def test_profile_as_text(fxx_command, ticking):
    out = fxx_command("profile", "models.py:net", "--top", 1).out
    assert " 8 s   80.0%    blocks\n" in out
    assert " 5 s  50.0%      5  linear\n" in out
    assert "relu\n" not in out
    assert "    5  product\n" in out


def test_profile_says_what_is_left_to_aten(fxx_json):
    calls = fxx_json("profile", "models.py:flow", "--runs", 1)["fused"]["calls"]
    assert "torch.ops.higher_order.cond, since fxx has no kernel for it" in calls


def test_the_stopwatch_computes_what_the_model_does():
    model, x = flow()
    program = fxx.export.export(model, (x,))
    state = [*program.state_dict.values(), *program.constants.values()]
    stopwatch = _timing._Stopwatch(program.graph_module, _timing.defaultdict(float))
    assert_close(stopwatch.run(*state, x)[0], program.module()(x))


@pytest.mark.filterwarnings("default")
@pytest.mark.parametrize("command", ["profile", "bench"])
def test_a_file_without_example_inputs(fxx_command, command):
    model, shapes = nn.Sequential(nn.Embedding(9, 4)), ({0: fxx.export.Dim("length")},)
    program = fxx.export.export(model, (torch.tensor([1, 2, 3]),), dynamic_shapes=shapes)
    program.example_inputs = None
    fxx.export.save(program, "bare.pt2")
    code, out, err = fxx_command(command, "bare.pt2", "--runs", 1, "--json")
    assert code == 0, err
    assert json.loads(out)["runs"] == 1
    assert "fxx: warning: the program has no example inputs" in err


@pytest.mark.parametrize("command", ["profile", "bench"])
def test_a_model_without_weights_is_shown_but_not_timed(fxx_command, fxx_json, command):
    assert fxx_json("show", "models.py:on_meta")["parameters"] == 562
    code, _, err = fxx_command(command, "models.py:on_meta")
    assert code == 2
    assert "is on the meta device" in err


@pytest.mark.filterwarnings("default")
def test_training_mode_gets_a_warning(fxx_command):
    Path("noisy.py").write_text("import torch\ntarget = torch.nn.Dropout(), torch.ones(3)")
    assert (
        "fxx: warning: the model is in training mode" in fxx_command("show", "noisy.py:target").err
    )


def test_bench(fxx_command):
    code, out, err = fxx_command(
        "bench", "models.py:net", "--skip", "inductor", "--runs", 2, "--json"
    )
    eager, *others = json.loads(out)["tools"]
    assert (code, eager["tool"], len(others)) == (0, "eager", 5)
    assert all(row["capture_seconds"] > 0 and row["call_seconds"] > 0 for row in others), others
    assert "fxx: [6/6] fxx.lower\n" in err


def test_bench_gives_each_tool_its_own_state_and_inputs(fxx_json):
    rows = fxx_json("bench", "models.py:counting", *WITHOUT_TORCH, "--runs", 1)["tools"]
    assert [row["error"] for row in rows] == [None] * 4


def test_bench_does_not_time_wrong_results(fxx_command):
    code, out, _ = fxx_command("bench", "models.py:drifting", *WITHOUT_TORCH, "--runs", 1)
    rows = {line.split()[0]: line.split()[1:] for line in out.splitlines()[1:5]}
    assert code == 1
    assert rows["fxx.export"] == ["failed"]
    assert rows["fxx.compile"][-1].endswith("x")
    assert "fxx.export: the results differ from those of eager" in out
