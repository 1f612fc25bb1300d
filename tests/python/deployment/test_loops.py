"""fxx-run with outputs that feed inputs, and from token ids to token ids."""

import json

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fxx
from deployment_helpers import FAILED, INPUT, USAGE, fail, fxx_run, run_on, save_model, succeed
from fxx.cli import main
from helpers import Call
from language_models import greedy, prompt, tiny, with_growing_cache, with_static_cache

lowered_or_not = pytest.mark.parametrize("words", [[], ["--lower"]], ids=["plain", "lowered"])
STATIC = ("static.pt2", "--positions", "cache_position")


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def generated(*words):
    return torch.tensor([[*map(int, line.split())] for line in succeed(*words).splitlines()])


def row(ids):
    return "".join(f"{token}," for token in ids[0].tolist())


@lowered_or_not
@pytest.mark.parametrize("length", [1, 7])
def test_a_static_cache(words, length):
    model, ids = tiny(), prompt(1, length)
    expected = greedy(model, ids, 20)
    fxx.export.save(with_static_cache(model), "static.pt2")
    assert_close(generated(*STATIC, row(ids), "--generate", 20, *words), expected)


@lowered_or_not
def test_a_growing_cache_and_a_batch_whose_rows_stop_one_by_one(words):
    model, ids = tiny(), prompt(3, 4)
    expected = greedy(model, ids, 12)
    fxx.export.save(with_growing_cache(model), "model.pt2")
    np.save("ids.npy", ids.numpy())
    command = ("model.pt2", "ids=ids.npy", "--feed", "cache=output.cache", "--generate", 12, *words)
    assert succeed(*command, "-o", "new.npy") == ""
    assert_close(torch.from_numpy(np.load("new.npy")), expected)

    stops = [int(expected[0, 2]), int(expected[1, 5]), int(expected[2, 8])]
    ends = [next(i for i, t in enumerate(tokens) if t in stops) for tokens in expected.tolist()]
    for tokens, end in zip(expected, ends, strict=True):
        tokens[end:] = int(tokens[end])
    stopped = generated(*command, *(f"--stop={token}" for token in stops))
    assert_close(stopped, expected[:, : max(ends) + 1])


def test_a_model_without_a_cache_gets_the_whole_text():
    model, ids = tiny(use_cache=False), prompt(1, 3)
    shapes = ({1: fxx.export.Dim("length", min=1)},)
    save_model(model, prompt(1, 5), dynamic_shapes=shapes)
    assert_close(generated("model.pt2", row(ids), "--generate", 6), greedy(model, ids, 6))


def test_a_full_cache_ends_the_run_with_an_error():
    fxx.export.save(with_static_cache(tiny(), room=8), "static.pt2")
    done = fxx_run(*STATIC, "1,2,3", "--generate", 20, "--lower")
    assert (done.returncode, len(done.stdout.split())) == (FAILED, 6)
    assert "out of bounds" in done.stderr


class Cell(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.LSTMCell(3, 4)

    def forward(self, x, state, count):
        count.add_(1)
        return self.cell(x, state), count * 1


@lowered_or_not
def test_steps_feed_containers_and_keep_what_is_written(words):
    model, x, state = Cell(), torch.randn(2, 3), (torch.zeros(2, 4), torch.zeros(2, 4))
    save_model(model, x, state, torch.zeros(()))
    outputs = run_on("model.pt2", {"x": x}, "--steps", 5, "--feed", "state=output.0", *words)
    for _ in range(5):
        state = model.cell(x, state)
    assert_close([*outputs.values()], [*state, torch.tensor(5.0)])


@pytest.mark.parametrize(
    ("status", "part", "words"),
    [
        (USAGE, "needs --steps", ["--feed", "state=output.0"]),
        (USAGE, "INPUT=OUTPUT", ["--steps", 2, "--feed", "state"]),
        (USAGE, "need --generate", ["--stop", 2]),
        (INPUT, "no input 'stat'", ["--steps", 2, "--feed", "stat=output.0"]),
        (INPUT, "cannot feed the 2", ["--steps", 2, "--feed", "state=output"]),
        (INPUT, "cannot feed x", ["--steps", 2, "--feed", "x=output.1"]),
        (INPUT, "must take token ids", ["1,2,3", "--generate", 2]),
        (INPUT, "needs token ids", ["--generate", 2]),
    ],
)
def test_mistakes(status, part, words):
    save_model(Cell(), torch.randn(2, 3), (torch.zeros(2, 4), torch.zeros(2, 4)), torch.zeros(()))
    fail(status, part, "model.pt2", *words)


def test_show_and_fxx_run_use_the_same_names(capsys):
    fxx.export.save(with_growing_cache(tiny()), "model.pt2")
    assert main(["show", "model.pt2", "--json"]) == 0
    shown = json.loads(capsys.readouterr().out)
    lines = [line.split() for line in succeed("model.pt2", "--info").splitlines()]
    for kind in ("input", "output"):
        names = [words[1].rstrip(":") for words in lines if words[0] == kind]
        assert [value["name"] for value in shown[f"{kind}s"]] == names
    assert "output.cache.1.0" in names


def test_an_unknown_input_among_many_is_reported_briefly():
    save_model(Call(sum), [torch.ones(1) for _ in range(90)])
    fail(INPUT, "and 84 more", "model.pt2", "wrong=1")
    assert len(fxx_run("model.pt2", "wrong=1").stderr) < 500
