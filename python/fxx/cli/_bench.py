"""compare fxx with PyTorch: the time to capture, and the time of a call"""

from __future__ import annotations

import contextlib
import copy
import gc
import statistics
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor, nn

import fxx
from fxx import _C
from fxx._viewer.text import counted, duration, paragraphs, positive, table
from fxx.cli import _target
from fxx.cli._outcome import CommandError, Exit, Report, describe
from fxx.cli._target import Target
from fxx.cli._timing import fresh, rounds, steady, timed
from fxx.export import ExportedProgram
from fxx.export._files import program_to_torch

_Tool = Callable[[Target, Any], Callable[..., Any]]
"""From a copy of the model, or of the program, to something that is called like it."""

_MODEL_TOOLS: dict[str, _Tool] = {
    "eager": lambda target, model: model,
    "torch.export": lambda target, model: torch.export.export(model, *target.inputs).module(),
    "fxx.export": lambda target, model: target.export(model).module(),
    "torch.compile": lambda target, model: torch.compile(model, backend="eager"),
    "fxx.compile": lambda target, model: fxx.compile(model),
    "inductor": lambda target, model: torch.compile(model),
    "fxx.lower": lambda target, model: fxx.lower(target.export(model)),
}
_PROGRAM_TOOLS: dict[str, _Tool] = {
    "torch.export": lambda target, program: program_to_torch(program).module(),
    "fxx.export": lambda target, program: program.module(),
    "fxx.lower": lambda target, program: fxx.lower(program),
}
_TOLERANCES = {torch.float64: 1e-7, torch.float16: 1e-2, torch.bfloat16: 5e-2}
_TOLERANCE = 1e-3


@dataclass
class _Row:
    tool: str
    capture_seconds: float | None = None
    call_seconds: float | None = None
    error: str | None = None


def add_options(parser: ArgumentParser) -> None:
    add, tools = parser.add_argument, list(_MODEL_TOOLS)[1:]
    listed = f"leave out a tool; may be repeated ({', '.join(tools)})"
    add("--skip", action="append", default=[], choices=tools, metavar="TOOL", help=listed)
    add("--runs", type=positive, metavar="N", help="calls to time (default: a second's worth)")


def run(options: Namespace) -> Report:
    _progress(f"loading {options.target}")
    target = _target.load(options.target, options.draft)
    target.require_weights()
    # PyTorch's export is given static shapes, so fxx's is too.
    target.dynamic_shapes = None
    tools = _MODEL_TOOLS if isinstance(target.subject, nn.Module) else _PROGRAM_TOOLS
    baseline = next(iter(tools))
    if baseline in options.skip:
        raise CommandError(f"{baseline} cannot be skipped: a program is checked against it")
    rows = [_Row(name) for name in tools if name not in options.skip]
    with torch.no_grad():
        modules = _capture_all(target, tools, rows)
    _progress("timing calls")
    calls = _time_calls(target, modules, options.runs)
    for row in rows:
        row.call_seconds = statistics.median(calls[row.tool]) if row.tool in calls else None
    data = {
        "baseline": baseline,
        "runs": len(calls[baseline]),
        "threads": torch.get_num_threads(),
        "tools": [asdict(row) for row in rows],
    }
    has_failed = any(row.error and row.tool.startswith("fxx") for row in rows)
    return Report(data, _render(data, rows), Exit.FAILURE if has_failed else Exit.SUCCESS)


def _progress(text: str) -> None:
    print(f"fxx: {text}", file=sys.stderr, flush=True)


def _capture_all(target: Target, tools: dict[str, _Tool], rows: list[_Row]) -> dict[str, Any]:
    """The modules whose results are those of the first row. The other rows get an error."""
    modules, expected = {}, []
    for number, row in enumerate(rows, start=1):
        _progress(f"[{number}/{len(rows)}] {row.tool}")
        try:
            module, results, seconds = _capture(target, tools[row.tool])
            if row is rows[0]:
                expected = results
            else:
                _compare(results, expected, rows[0].tool)
                row.capture_seconds = seconds
            modules[row.tool] = module
        except Exception as error:
            if row is rows[0]:
                raise
            row.error = describe(error)
    return modules


def _capture(target: Target, tool: _Tool) -> tuple[Any, list[Any], float]:
    """The module, the leaves of its first two results, and the time up to the first."""
    _warm_up(tool, isinstance(target.subject, nn.Module))
    subject, inputs = _copy(target.subject), fresh(target.inputs)
    gc.collect()
    module, capture_seconds = timed(tool, (target, subject), {})
    torch.manual_seed(0)
    first, call_seconds = timed(module, *inputs)
    results = _leaves(first)
    args, kwargs = fresh(target.inputs)  # The first compiled call is eager, so it proves little.
    return module, results + _leaves(module(*args, **kwargs)), capture_seconds + call_seconds


def _warm_up(tool: _Tool, takes_model: bool) -> None:
    """What a tool imports on first use is no part of capturing this model."""
    small = Target("", None, nn.Sequential(nn.Linear(2, 2), nn.Tanh()), ((torch.ones(2, 2),), {}))
    with contextlib.suppress(Exception):  # The real attempt will report it.
        tool(small, small.subject if takes_model else small.program)(*small.inputs[0])


def _copy(subject: nn.Module | ExportedProgram) -> Any:
    """Each tool gets buffers of its own to write to. Parameters are large, and are shared."""
    shared = {id(parameter): parameter for parameter in subject.parameters()}
    if isinstance(subject, nn.Module):
        return copy.deepcopy(subject, shared)
    subject = subject._as_edited()
    state, constants = copy.deepcopy((subject.state_dict, subject.constants), shared)
    return ExportedProgram(subject._program, state, constants, subject.example_inputs)


def _leaves(result: Any) -> list[Any]:
    return [leaf.clone() if isinstance(leaf, Tensor) else leaf for leaf in _C.flatten(result)[0]]


def _compare(results: list[Any], expected: list[Any], baseline: str) -> None:
    """Fused kernels round differently, so the bound is a share of each result's largest value."""
    ours, theirs = (
        [torch.as_tensor(v) for v in leaves if isinstance(v, (Tensor, int, float))]
        for leaves in (results, expected)
    )
    try:
        if len(ours) != len(theirs):
            raise AssertionError(f"There are {len(ours) // 2}, and not {len(theirs) // 2}.")
        for actual, wanted in zip(ours, theirs, strict=True):
            bound = 0.0
            if wanted.numel() and (wanted.is_floating_point() or wanted.is_complex()):
                largest = float(wanted.abs().nan_to_num(posinf=0).max())
                bound = largest * _TOLERANCES.get(wanted.dtype, _TOLERANCE)
            torch.testing.assert_close(actual, wanted, rtol=0, atol=bound, equal_nan=True)
    except AssertionError as error:
        detail = "\n".join(filter(None, str(error).splitlines()[:4]))
        raise CommandError(f"the results differ from those of {baseline}. {detail}") from None


def _time_calls(
    target: Target, modules: dict[str, Any], runs: int | None
) -> dict[str, list[float]]:
    """The tools take turns, so that a busy moment of the machine falls on all of them."""
    calls: dict[str, list[float]] = {name: [] for name in modules}
    with steady():
        for _ in rounds(runs, seconds=len(modules)):
            for name, module in modules.items():
                calls[name].append(timed(module, *fresh(target.inputs))[1])
    return calls


def _render(data: dict[str, Any], rows: list[_Row]) -> str:
    def cells(row: _Row) -> tuple[str, ...]:
        if row.call_seconds is None:
            return row.tool, "failed", "", ""
        capture = "" if row.capture_seconds is None else duration(row.capture_seconds)
        speed = (rows[0].call_seconds or 0) / row.call_seconds
        return row.tool, capture, duration(row.call_seconds), f"{speed:.2f}x"

    errors = [(row.tool, row.error.splitlines()[:6]) for row in rows if row.error]
    return paragraphs(
        table(("Tool", ">Capture", ">Call", ">Speed"), map(cells, rows)),
        f"Capture lasts until the first result. A call is the median of {data['runs']}, without "
        f"gradients, on {counted(data['threads'], 'thread')}.\n"
        f"Each tool with times gave the results of {data['baseline']}."
        + "\ntorch.compile has the eager backend here, and inductor is its default one."
        * (data["baseline"] == "eager"),
        *(f"{tool}: " + "\n  ".join(lines) for tool, lines in errors),
    )
