"""Measures fxx beside PyTorch. Name sections to run only those: capture, run, scaling, startup."""

from __future__ import annotations

import os
import subprocess
import sys
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median

import torch

import fxx
import zoo
from measure import call_times, check_against_eager, interleaved, peak_bytes, time_to_capture

# Neither fxx nor torch.export can export its check of the mask's values.
MODELS = {name: build for name, build in zoo.MODELS.items() if name != "nn_transformer"}
TRANSFORMERS = [
    "swin_t",
    "vit",
    "bert",
    "distilbert",
    "gpt2",
    "llama",
    "qwen3",
    "t5",
    "whisper",
    "clip",
    "mixtral",
]


def verdict(what: str, value: float, target: float, *, at_most: bool = False) -> None:
    met = value <= target if at_most else value >= target
    bound = "at most" if at_most else "at least"
    print(f"  {what}: {value:.2f} (target: {bound} {target}) {'met' if met else 'MISSED'}")


def capture() -> None:
    print(f"{'time to capture, ms':22}{'fxx':>8}{'torch.export':>14}{'ratio':>8}")
    ratios = {}
    for name, build in MODELS.items():
        case = build()
        measures = [
            partial(time_to_capture, export, case.module, case.inputs(2, 16))
            for export in (fxx.export.export, torch.export.export)
        ]
        ours, theirs = interleaved(measures, rounds=5)
        ratios[name] = theirs / ours
        print(f"{name:22}{ours * 1e3:8.1f}{theirs * 1e3:14.0f}{ratios[name]:8.0f}", flush=True)
    worst = min(ratios, key=ratios.__getitem__)
    verdict("geometric mean", geometric_mean(ratios.values()), 100)
    verdict(f"worst model, {worst}", ratios[worst], 30)


def run() -> None:
    def full_bert() -> zoo.Case:
        model = zoo.transformer("BertModel")
        return zoo.Case(model, lambda batch, _: ((), zoo.text(batch, 128)), {})

    full_size = {
        "ResNet-50, 224 pixels": zoo.seeded(partial(zoo.torchvision_case, "resnet50", 224)),
        "BERT-base, 128 tokens": zoo.seeded(full_bert),
    }
    print(
        f"{'one call':22}{'fxx ms':>8}{'eager ms':>10}{'ratio':>7}{'fxx KiB':>10}{'eager KiB':>11}"
    )
    speed, memory = {}, {}
    for name, build in (MODELS | full_size).items():
        case = build()
        inputs = case.inputs(2, 16)
        modules = fxx.export.export(case.module, *inputs).module(), case.module
        check_against_eager(*modules, inputs)
        ours, eager = call_times(modules, inputs, rounds=31)
        held, eager_held = (peak_bytes(module, inputs) for module in modules)
        speed[name], memory[name] = eager / ours, held / eager_held
        times = f"{ours * 1e3:8.2f}{eager * 1e3:10.2f}{speed[name]:7.2f}"
        print(f"{name:22}{times}{held / 1024:10.0f}{eager_held / 1024:11.0f}", flush=True)
    worst = min(TRANSFORMERS, key=speed.__getitem__)
    mean = geometric_mean(speed[name] for name in TRANSFORMERS)
    verdict(f"transformers, geometric mean (worst: {worst}, {speed[worst]:.2f})", mean, 1.5)
    for name in full_size:
        verdict(name, speed[name], 0.97)
    verdict("peak memory over eager's, worst model", max(memory.values()), 1, at_most=True)


def in_new_process(script: str, *arguments: object) -> list[float]:
    """The median of each number that a script prints."""
    command = [sys.executable, str(Path(__file__).with_name(script)), *map(str, arguments)]
    runs = [subprocess.check_output(command, text=True).split() for _ in range(5)]
    return [median(map(float, column)) for column in zip(*runs, strict=True)]


def scaling() -> None:
    print(f"{'operators':>10}{'capture ms':>12}{'MiB':>8}{'us each':>9}{'bytes each':>12}")
    each = []
    for count in (10_000, 30_000, 100_000):
        seconds, size = in_new_process("long_chain.py", count)
        each.append((seconds / count, size / count))
        totals = f"{count:10}{seconds * 1e3:12.0f}{size / 2**20:8.1f}"
        print(f"{totals}{seconds / count * 1e6:9.1f}{size / count:12.0f}", flush=True)
    for i, what in enumerate(("time", "memory")):
        verdict(
            f"{what} per operator, 100,000 over 10,000",
            each[-1][i] / each[0][i],
            1.25,
            at_most=True,
        )


def startup() -> None:
    torch_seconds, fxx_seconds, heavy_imports = in_new_process("first_export.py")
    print(
        f"import torch: {torch_seconds * 1e3:.0f} ms; import fxx and export: {fxx_seconds * 1e3:.0f} ms"
    )
    verdict("ratio", fxx_seconds / torch_seconds, 0.1, at_most=True)
    verdict("imports of sympy and torch._dynamo", heavy_imports, 0, at_most=True)


SECTIONS: dict[str, Callable[[], None]] = {f.__name__: f for f in (capture, run, scaling, startup)}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(SECTIONS):
        sys.exit(f"no section {unknown.pop()!r}; there are: {', '.join(SECTIONS)}")
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # The profiler would announce each use.
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    print(f"torch {torch.__version__}, one thread, CPU time")
    for section in sys.argv[1:] or SECTIONS:
        print()
        SECTIONS[section]()
