"""How the command finds a model, and how it ends when it cannot."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from cli_models import net
from torch import nn

import fxx


@pytest.mark.parametrize(
    "name", ["net", "with_kwargs", "with_tensor", "with_dict", "program", "torch_program"]
)
def test_what_a_target_may_return(fxx_json, name):
    shown = fxx_json("show", f"models.py:{name}")
    assert shown["inputs"][0] == {"name": "x", "shape": "f32[3, 8]"}
    assert (shown["model"], shown["parameters"]) == ("Net", 562)


def test_a_plain_function_is_a_model(fxx_json):
    assert fxx_json("show", "models.py:function")["flops"] == 2 * 3 * 8 * 3


@pytest.mark.parametrize("target", ["pkg.main:build", "pkg/main.py:build"])
def test_a_target_in_a_package(fxx_json, tmp_path, target):
    (tmp_path / "pkg").mkdir()
    (tmp_path / "pkg/__init__.py").touch()
    (tmp_path / "models.py").rename(tmp_path / "pkg/parts.py")
    (tmp_path / "pkg/main.py").write_text("from .parts import net as build")
    assert fxx_json("show", target)["model"] == "Net"


def test_siblings_spaces_accents_and_colons(fxx_json, tmp_path):
    folder = tmp_path / "mes modèles: été"
    folder.mkdir()
    (tmp_path / "models.py").rename(folder / "sibling.py")
    (folder / "réseau v1.2.py").write_text("from sibling import net")
    saved = folder / "modèle 1.pt2"
    fxx_json("export", f"{folder}/réseau v1.2.py:net", "-o", saved)
    assert fxx_json("show", saved)["nodes"][0]["source"]["file"] == f"{folder}/sibling.py"


def test_a_script_keeps_out_of_stdout_and_sees_no_arguments(fxx_command, tmp_path):
    (tmp_path / "json.py").write_text(
        "import argparse, os\n"
        "from models import net\n"
        "argparse.ArgumentParser().parse_args()\n"
        "print('from Python')\n"
        "os.write(1, b'from C')\n"
        "assert __name__ not in ('__main__', 'json')\n"
    )
    code, out, err = fxx_command("show", "json.py:net", "--json")
    assert (code, out[0]) == (0, "{")
    assert "from " not in out
    assert "from Python" in err
    assert "from C" in err


@pytest.mark.filterwarnings("ignore:`torch.jit")
@pytest.mark.parametrize(
    ("target", "code", "message"),
    [
        ("missing.pt2", 2, "there is no file 'missing.pt2'"),
        ("missing.py:net", 2, "there is no file 'missing.py'"),
        ("missing.module:net", 2, "there is no module 'missing.module'"),
        ("folder", 2, "'folder' is a folder"),
        ("script.pt2", 2, "it is a TorchScript file"),
        ("state.pt2", 2, "such as a state_dict"),
        ("empty.pt2", 2, "cannot load 'empty.pt2'"),
        ("state.pt2:net", 2, "'state.pt2' is not a Python file"),
        ("models.py", 2, "as in models.py:build"),
        ("models.py:nett", 2, "has no 'nett'. Its functions are branching, "),
        ("models.py:no_inputs", 2, "gave a model without example inputs"),
        ("models.py:number", 2, "gave (int)"),
        ("models.py:needs_argument", 2, "must take no arguments"),
        ("models.py:raising", 1, "raised ValueError: no weights here\n  models.py:"),
        ("models.py:exiting", 1, "raised SystemExit"),
        ("models.py:wrong_inputs", 1, "return x + self.down(self.up(x).relu())"),
        ("models.py:branching", 1, "--draft"),
        ("broken.py:net", 1, "SyntaxError: '(' was never closed\n  broken.py:1:  def net("),
        ("lacking:net", 1, "No module named 'absent'\n  lacking.py:1:  import absent"),
    ],
)
def test_one_message_and_no_traceback(fxx_command, target, code, message):
    os.mkdir("folder")
    Path("empty.pt2").touch()
    Path("broken.py").write_text("def net(")
    Path("lacking.py").write_text("import absent")
    torch.save(nn.Linear(1, 1).state_dict(), "state.pt2")
    if target == "script.pt2":
        if not hasattr(torch.jit, "script"):
            pytest.skip("this torch has no TorchScript")
        torch.jit.script(nn.Linear(1, 1)).save("script.pt2")
    result = fxx_command("show", target, "--json")
    assert (result.code, result.out) == (code, "")
    assert result.err.startswith("fxx: error: ")
    assert message in result.err
    assert "Traceback" not in result.err


def test_a_traceback_on_request(fxx_command):
    assert "in raising" in fxx_command("show", "models.py:raising", "--traceback").err


def test_an_interrupt_is_quiet(fxx_command):
    assert fxx_command("show", "models.py:interrupted") == (130, "", "")


def test_help_version_and_usage(fxx_command):
    code, out, _ = fxx_command("--help")
    assert code == 0
    assert all(f"    {name} " in out for name in ("show", "export", "explain", "bench", "view"))
    assert fxx_command("--version").out.endswith(f"(torch {torch.__version__})\n")
    assert fxx_command().code == 2
    assert fxx_command("profile", "models.py:net", "--runs", "0").code == 2


def test_as_a_module_into_a_closed_pipe(tmp_path):
    fxx.export.save(fxx.export.export(*net()), tmp_path / "net.pt2")
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "fxx", "show", tmp_path / "net.pt2"]
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")
