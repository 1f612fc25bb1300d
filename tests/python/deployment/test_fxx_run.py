"""Programs from fxx and from PyTorch in fxx-run, and its command line."""

import collections
import importlib.metadata
import re
import resource
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fxx
from deployment_helpers import (
    FAILED,
    FILE,
    INPUT,
    USAGE,
    fail,
    fxx_run,
    run_on,
    save_model,
    succeed,
)
from helpers import Call

libraries = pytest.mark.parametrize("library", [fxx, torch], ids=["fxx", "torch"])
lowered_or_not = pytest.mark.parametrize("words", [[], ["--lower"]], ids=["plain", "lowered"])


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Everything(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(10, 4)
        self.linear = nn.Linear(4, 3)

    def forward(self, batch, factor, steps, *, bias, mode):
        hidden = self.linear(self.embed(batch["ids"]) * batch["weights"][0]) * factor + bias
        hidden = hidden.relu() if mode == "relu" else hidden
        return {"hidden": hidden, "more": (hidden.argmax(-1) + steps, None, hidden.shape[0] * 2)}


def batch_of(rows):
    return {"ids": torch.randint(10, (rows, 5)), "weights": [torch.randn(rows, 5, 1)]}


def save_everything(model, library=fxx):
    dim = library.export.Dim
    rows = {0: dim("rows", max=9)}
    return save_model(
        model,
        batch_of(2),
        0.5,
        3,
        library=library,
        kwargs={"bias": torch.randn(3), "mode": "relu"},
        dynamic_shapes=({"ids": rows, "weights": [rows]}, None, dim.DYNAMIC, None, None),
    )


@libraries
@lowered_or_not
def test_nested_keyword_constant_and_integer_inputs(library, words):
    model, batch, bias = Everything(), batch_of(7), torch.randn(3)
    inputs = {"batch.ids": batch["ids"], "batch.weights.0": batch["weights"][0], "bias": bias}
    outputs = run_on(save_everything(model, library), inputs, "steps=6", *words)
    expected = model(batch, 0.5, 6, bias=bias, mode="relu")
    assert_close(
        outputs,
        {
            "output.hidden": expected["hidden"],
            "output.more.0": expected["more"][0],
            "output.more.2": torch.tensor(14),
        },
    )


def test_inputs_by_position_and_outputs_by_name():
    model, batch, bias = Everything(), batch_of(3), torch.randn(3)
    for name, tensor in {"ids": batch["ids"], "w=1": batch["weights"][0], "b": bias}.items():
        np.save(name, tensor)
    words = [save_everything(model), "ids.npy", "bias=b.npy", "w=1.npy", 4]
    succeed(*words, "factor=0.5", "--output=output.more.0=more.npy")
    expected = model(batch, 0.5, 4, bias=bias, mode="relu")["more"][0]
    assert_close(torch.from_numpy(np.load("more.npy")), expected)
    assert succeed(*words).endswith(" ...\noutput.more.1 = None\noutput.more.2 = 6\n")

    fail(INPUT, "'factor' is 0.25, but the program was exported with 0.5", *words, "factor=0.25")
    fail(INPUT, "'steps' is 1.5, but", *words[:-1], 1.5)
    fail(INPUT, "'steps' is missing", *words[:-1])
    fail(INPUT, "too many", *words, 1)
    fail(INPUT, "'bias' is given twice", *words, "bias=b.npy")
    fail(INPUT, "no input 'bais'", *words, "bais=b.npy")
    fail(USAGE, "one .npy file for each output", *words, "-o", "out.npy")
    fail(USAGE, "no output 'logits'", *words, "-o", "logits=out.npy")


def test_info_and_graph():
    lines = succeed(save_everything(Everything()), "--info", "--graph").splitlines()
    assert lines[:7] == [
        "input   batch.ids: int64[rows, 5]",
        "input   batch.weights.0: float32[rows, 5, 1]",
        "input   factor = 0.5",
        "input   steps: int64",
        "input   bias: float32[3]",
        "input   mode = 'relu'",
        "output  output.hidden: float32[rows, 5, 3]",
    ]
    assert {"size    rows from 0 to 9", "state   3 tensors, 220 bytes", "graph():"} <= set(lines)


def test_fields_of_a_named_tuple_name_the_outputs():
    pair = collections.namedtuple("pair", "low high")
    model = save_model(Call(lambda x: pair(x - 1, x + 1)), torch.ones(2))
    assert run_on(model, {"any": torch.ones(2)}).keys() == {"output.low", "output.high"}


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("written", torch.zeros(1, dtype=torch.int64))
        self.register_buffer("rebound", torch.zeros(1, dtype=torch.int64))

    def forward(self, table):
        self.written += 1
        self.rebound = self.rebound + 1
        return table.index_select(0, self.written + self.rebound)


@libraries
@lowered_or_not
@pytest.mark.parametrize("functional", [False, True])
def test_buffers_keep_their_updates_between_calls(library, words, functional):
    program = library.export.export(Counter(), (torch.randn(7),))
    library.export.save(program.run_decompositions() if functional else program, "model.pt2")
    table = torch.randn(7)
    assert_close(run_on("model.pt2", {"table": table}, "--runs", 2, *words)["output"], table[2:3])
    # The fourth call reads beyond the table.
    done = fxx_run("model.pt2", "in.safetensors", "--runs", 3, *words)
    assert done.returncode == FAILED
    assert "out of range" in done.stderr


@lowered_or_not
def test_a_model_that_differentiates(words):
    def force(x):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(x.sin().sum(), x)[0]

    x = torch.randn(3)
    assert_close(
        run_on(save_model(Call(force), torch.randn(3)), {"x": x}, *words)["output"], x.cos()
    )


@lowered_or_not
def test_inputs_that_do_not_fit(words):
    model = save_model(
        nn.Embedding(5, 2),
        torch.zeros(2, 3, dtype=torch.int64),
        dynamic_shapes=({0: fxx.export.Dim("rows", max=4)},),
    )
    for status, part, array in [
        (INPUT, "rows must be at most 4", np.zeros((5, 3), np.int64)),
        (INPUT, "has shape [2, 2]", np.zeros((2, 2), np.int64)),
        (INPUT, "has dtype torch.float64", np.zeros((2, 3))),
        (FAILED, "out of range", np.full((2, 3), 5)),
    ]:
        np.save("x.npy", array)
        fail(status, part, model, "x.npy", "-o", "y.npy", *words)


@lowered_or_not
def test_timing(words):
    model = save_model(nn.Linear(3, 2), torch.randn(3))
    text = succeed(model, "--runs=7", "-j", 2, *words)
    assert re.search(r"^median +\d+\.\d+ ms$", text, re.MULTILINE)
    assert text.endswith("7 calls after the first, 2 threads\n")


def test_command_line():
    assert "--threads N" in succeed("--help")
    assert importlib.metadata.version("fxx") in succeed("--version")
    model = save_model(nn.ReLU(), torch.randn(3))
    fail(USAGE, "which model")
    fail(USAGE, "no option '--fast'", model, "--fast")
    fail(USAGE, "needs a value", model, "-o")
    fail(USAGE, "not '0'", model, "--threads", 0)
    fail(USAGE, "must end in .npy or .safetensors", model, "-o", model)
    fail(USAGE, "two outputs go to", model, "-o", "y.safetensors", "-o", "./y.safetensors")
    fail(INPUT, "takes input: float32[3]", model)


def test_models_that_cannot_be_loaded():
    whole = Path(save_model(nn.Linear(3, 2), torch.randn(3))).read_bytes()
    fail(FILE, "No such file", "other.pt2")
    fail(FILE, "not a regular file", ".")
    for part, data in [("empty", b""), ("not a zip", b"text"), ("truncated", whole[:-100])]:
        Path("model.pt2").write_bytes(data)
        fail(FILE, part, "model.pt2")


def test_paths_with_spaces_and_accents():
    folder = Path("mes données")
    folder.mkdir()
    model = save_model(nn.ReLU(), torch.randn(3), path=folder / "modèle 1.pt2")
    np.save(folder / "entrée 1.npy", np.float32([-1, 0, 2]))
    succeed(model, folder / "entrée 1.npy", "-o", folder / "résultat 1.npy")
    assert np.load(folder / "résultat 1.npy").tolist() == [0, 0, 2]


def test_no_output_is_replaced_unless_all_are_whole():
    model = save_model(Call(lambda x: (x + 1, x.repeat(1000), x.bfloat16())), torch.randn(3))
    np.save("x.npy", np.zeros(3, np.float32))
    Path("a.npy").write_text("precious")
    words = [model, "x.npy", "-o", "output.0=a.npy", "-o"]

    def limit_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))

    fail(FILE, "File too large", *words, "output.1=b.npy", preexec_fn=limit_size)
    fail(FILE, "No such file", *words, "nowhere/b.safetensors")
    fail(FILE, "Write to a .safetensors file", *words, "output.2=b.npy")
    assert Path("a.npy").read_text() == "precious"


def test_weights_are_verified_unless_they_are_mapped():
    model, x = nn.Linear(8, 8), torch.randn(8)
    path = Path(save_model(model, torch.ones(8)))
    assert_close(run_on(path, {"input": x}, "--mmap")["output"], model(x))
    path.write_bytes(path.read_bytes().replace(model.weight.detach().numpy().tobytes(), bytes(256)))
    fail(FILE, "fails its checksum", path, "in.safetensors")
    assert_close(run_on(path, {"input": x}, "--mmap")["output"], model.bias)


def test_an_output_is_as_private_as_the_file_that_it_replaces():
    path = save_model(Call(torch.sin), torch.ones(2))
    (output := Path("y.npy")).touch(0o600)
    np.save("x.npy", np.zeros(2, "f4"))
    succeed(path, "x.npy", "-o", output)
    assert (output.stat().st_mode & 0o777, np.load(output).tolist()) == (0o600, [0, 0])


def test_a_library_that_cannot_be_loaded():
    Path("operators.so").write_text("no library")
    fail(
        FILE, "cannot load the library", save_model(nn.Tanh(), torch.ones(2)), "-l", "operators.so"
    )
