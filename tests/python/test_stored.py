"""Lowered, compiled and int8 modules that a release stored still open. See stored/make.py."""

import pickle
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import fxx
from deployment_helpers import run_on
from stored.make import Net


def each_file(pattern):
    files = sorted((Path(__file__).parent / "stored").glob(pattern))
    assert files
    return pytest.mark.parametrize("file", files, ids=lambda file: file.name)


def assert_near_float(result, x):
    expected = Net()(x)
    assert 0 < (result - expected).norm() / expected.norm() < 0.1


@each_file("lowered_*.pickle")
def test_lowered_module(file):
    module, x = pickle.loads(file.read_bytes()), torch.randn(2, 4, 4, 4)
    assert_close(module(x), Net()(x), rtol=1e-4, atol=1e-4)
    assert "product" in str(module)


@each_file("compiled_*.pickle")
def test_compiled_module(file):
    module, x = pickle.loads(file.read_bytes()), torch.randn(3)
    reports = [fxx.explain(module)(x) for _ in range(4)]
    assert_close(reports[-1].result, x.tanh().relu())
    assert reports[-1].cached_calls > 0
    assert "marked with disable" in reports[-1].breaks[0]


@each_file("int8_*.pickle")
def test_int8_module(file):
    module, x = pickle.loads(file.read_bytes()), torch.randn(2, 4, 4, 4)
    assert_near_float(module(x), x)


@each_file("int8_*.pt2")
def test_int8_program_in_python_and_without_it(file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x = torch.randn(2, 4, 4, 4)
    result = fxx.export.load(file).module()(x)
    assert_near_float(result, x)
    for words in ([], ["--lower"]):
        assert_close(run_on(file, {"x": x}, *words), {"output": result})
