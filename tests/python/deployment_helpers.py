"""What the tests of fxx-run and of the CMake package share."""

import subprocess
import sysconfig
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

import fxx

FXX_RUN = Path(sysconfig.get_path("scripts")) / "fxx-run"
FAILED, USAGE, FILE, INPUT = 1, 2, 3, 4


def fxx_run(*words, **options):
    """The environment is empty, so nothing in it can help the program find its libraries."""
    command = [FXX_RUN, *map(str, words)]
    return subprocess.run(
        command, capture_output=True, text=True, errors="replace", env={}, timeout=120, **options
    )


def succeed(*words):
    done = fxx_run(*words)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def fail(status, part, *words, **options):
    """Require one line of complaint, and that no file in the working folder appears or changes."""
    before = {path: path.stat().st_mtime_ns for path in Path().iterdir()}
    done = fxx_run(*words, **options)
    assert (done.returncode, done.stdout) == (status, ""), done.stderr
    assert done.stderr.startswith("fxx-run: ")
    assert done.stderr.count("\n") == 1
    assert part in done.stderr
    assert {path: path.stat().st_mtime_ns for path in Path().iterdir()} == before


def save_model(model, *args, library=fxx, path="model.pt2", **options):
    library.export.save(library.export.export(model, args, **options), path)
    return path


def run_on(model, inputs, *words):
    """The outputs for a dict of tensors, by way of safetensors files."""
    save_file({name: torch.as_tensor(value) for name, value in inputs.items()}, "in.safetensors")
    succeed(model, "in.safetensors", "-o", "out.safetensors", *words)
    return load_file("out.safetensors")
