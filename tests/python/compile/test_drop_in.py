"""A program that was written for `torch.compile` needs no edits."""

import logging
import os
import subprocess
import sys
import zlib

import pytest
import torch
from torch import nn
from torch.nn.attention.flex_attention import flex_attention
from torch.testing import assert_close

import fxx
from compile_helpers import Backend, cached_calls, refusal, thrice, thrice_cached
from fxx.compiler import CompiledFunction, CompiledModule, CompileError


@pytest.fixture
def installed():
    fxx.install()
    yield
    fxx.uninstall()


def wave(x):
    return x.sin() + 1


@pytest.mark.parametrize(
    "options",
    [
        {"mode": None},
        {"mode": "reduce-overhead"},
        {"mode": "max-autotune"},
        {"options": {}},
        {"options": {"triton.cudagraphs": True}},
        {"name": "wave", "isolate_recompiles": True, "recompile_limit": 4},
        {"dynamic_shapes": {"x": None}},
    ],
    ids=str,
)
def test_the_arguments_of_torch_compile(options):
    x = torch.randn(2)
    for compiled in (fxx.compile(wave, **options), fxx.compile(**options)(wave)):
        assert_close(thrice_cached(compiled, x), [wave(x)] * 3)


def test_disabling_gives_the_model_back(monkeypatch):
    assert fxx.compile(wave, disable=True) is wave
    monkeypatch.setenv("TORCH_COMPILE_DISABLE", "1")
    assert fxx.compile(wave) is wave


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"mode": "fastest"}, ValueError, "no mode 'fastest'"),
        ({"mode": "default", "options": {}}, RuntimeError, "either mode or options"),
        ({"recompile_limit": -1}, ValueError, "recompile_limit"),
        ({"full_graph": True}, TypeError, "full_graph"),
    ],
)
def test_wrong_arguments(options, error, text):
    with pytest.raises(error, match=text):
        fxx.compile(wave, **options)


@pytest.mark.parametrize("options", [{"mode": "quick"}, {"options": {"level": 3}}], ids=str)
def test_a_backend_gets_its_settings(options):
    seen = []
    backend = lambda gm, inputs, **settings: seen.append(settings) or gm  # noqa: E731
    thrice_cached(fxx.compile(wave, backend=backend, **options), torch.ones(1))
    assert seen == [options]


def test_stances():
    compiled, x = fxx.compile(lambda x: x + fxx.is_compiling()), torch.zeros(1)
    with torch.compiler.set_stance("eager_on_recompile"):
        assert compiled(x) == 0
    assert compiled(x) == 1
    with torch.compiler.set_stance("force_eager"):
        assert compiled(x) == 0
    with torch.compiler.set_stance("eager_on_recompile"):
        assert (compiled(x), compiled(x.double())) == (1, 0)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert compiled(x) == 1
        with pytest.raises(CompileError, match=r"fail_on_recompile.*x is a tensor of size"):
            compiled(x.double())


def test_is_dynamo_compiling():
    compiled = fxx.compile(lambda: torch.compiler.is_dynamo_compiling(), fullgraph=True)
    assert thrice_cached(compiled) == [True] * 3


def test_a_result_that_is_assumed_constant():
    calls = []

    @torch.compiler.assume_constant_result
    def scale(base):
        calls.append(os.getpid())
        return base + 1, torch.full((1,), 2.0)

    def fn(x, base):
        number, tensor = scale(base)
        return x * number * tensor

    compiled = fxx.compile(fn, fullgraph=True)
    assert [compiled(torch.ones(1), base) for base in (1, 1, 2, 2, 3, 3)] == [4, 4, 6, 6, 8, 8]
    assert len(calls) == 3


def test_a_substitute_for_a_function_in_c():
    fn = lambda x: x + zlib.adler32(b"")  # noqa: E731
    refusal(fn, torch.ones(1), match="adler32")
    torch.compiler.substitute_in_graph(zlib.adler32, skip_signature_check=True)(lambda data: 1)
    assert thrice_cached(fxx.compile(fn, fullgraph=True), torch.ones(1)) == [2] * 3


def with_break(x):
    y = x.sin()
    torch._dynamo.graph_break()
    return y.cos()


def test_an_explicit_graph_break():
    import torch._dynamo

    backend, x = Backend(), torch.ones(1)
    assert_close(thrice_cached(fxx.compile(with_break, backend=backend), x), [with_break(x)] * 3)
    assert backend.graphs == 2
    refusal(with_break, x, match="asks for a graph break")


def test_logs(caplog):
    caplog.set_level(logging.DEBUG, "fxx")
    compiled = fxx.compile(lambda x, n: x + n if x.sum() > 0 else x, name="shift")
    for dtype in (torch.float, torch.float, torch.double):
        compiled(torch.ones(1, dtype=dtype), 2)
    first, second = caplog.records[:2]
    assert (first.name, second.name) == ("fxx.graph_breaks", "fxx.recompiles")
    assert first.message.startswith("Graph break in shift: this branch")
    assert "x is a tensor of size [1], strides [1], float32" in second.message


def test_a_printed_explanation_fits_a_screen():
    model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(100)))
    explain = fxx.explain(model)
    for dtype in (torch.float, torch.double, torch.half, torch.bfloat16):
        model.to(dtype)
        report = explain(torch.ones(2, dtype=dtype))
    assert len(str(report).splitlines()) <= 24
    assert "linear_99" in report.details()


def test_install(installed):
    model, x = nn.Linear(2, 2), torch.ones(2)
    expected = model(x)
    assert isinstance(torch.compile(model, backend="inductor", mode="default"), CompiledModule)
    assert isinstance(torch.compile(fullgraph=True)(wave), CompiledFunction)
    model.compile()
    assert_close(thrice(model, x), [expected] * 3)
    assert cached_calls(model._compiled_call_impl) == 2


def test_uninstall():
    before = torch.compile
    fxx.install()
    kept = torch.compile
    fxx.install()
    fxx.uninstall()
    fxx.uninstall()
    assert torch.compile is before
    assert not isinstance(kept(wave, backend="eager"), CompiledFunction)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_pytorch_keeps_dynamo_for_itself(installed):
    q = torch.randn(1, 2, 16, 16)
    assert_close(flex_attention(q, q, q), nn.functional.scaled_dot_product_attention(q, q, q))
    assert_close(torch.cond(q.sum() > -1e9, torch.sin, torch.cos, (q,)), q.sin())


def test_the_command_runs_a_script(tmp_path):
    (tmp_path / "beside.py").write_text("STATUS = 7\n")
    (tmp_path / "script.py").write_text(
        "import sys, torch, beside\n"
        "fn = torch.compile(lambda x: x + 1 if x.sum() > 0 else x)\n"
        "print(__name__, sys.argv[1:], type(fn).__name__, fn(torch.ones(())).item())\n"
        "sys.exit(beside.STATUS)\n"
    )
    done = subprocess.run(
        [sys.executable, "-m", "fxx", "run", tmp_path / "script.py", "--help", "-m", "a b"],
        env={**os.environ, "FXX_LOGS": "graph_breaks, recompiles"},
        capture_output=True,
        text=True,
    )
    assert done.stdout == "__main__ ['--help', '-m', 'a b'] CompiledFunction 2.0\n"
    assert done.returncode == 7
    assert "[fxx.graph_breaks] Graph break in <lambda>: this branch" in done.stderr
