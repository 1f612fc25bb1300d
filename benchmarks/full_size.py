"""Well-known models at their real sizes, beside eager, Inductor, ONNX Runtime and OpenVINO."""

from __future__ import annotations

import copy
import os
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from statistics import geometric_mean
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import fxx
import zoo
from lowering import Flat
from measure import interleaved, milliseconds, summarize, verdict

Run = Callable[..., Any]


def text_model(name: str, batch: int, length: int, **config: Any) -> zoo.Case:
    return zoo.Case(zoo.transformer(name, **config), lambda *_: ((), zoo.text(batch, length)), {})


def whisper_encoder() -> zoo.Case:
    """The default config is that of Whisper-tiny."""
    encoder = zoo.transformer("WhisperModel").encoder
    return zoo.Case(encoder, lambda *_: ((zoo.floats(1, 80, 3000),), {}), {})


MINILM = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6}
MODELS: dict[str, Callable[[], zoo.Case]] = {
    "MiniLM, 1 x 16": partial(text_model, "BertModel", 1, 16, **MINILM),
    "MiniLM, 32 x 128": partial(text_model, "BertModel", 32, 128, **MINILM),
    "BERT-base, 1 x 128": partial(text_model, "BertModel", 1, 128),
    "distilgpt2, 1 x 1024": partial(text_model, "GPT2LMHeadModel", 1, 1024, n_layer=6),
    "Whisper-tiny encoder": whisper_encoder,
    "ViT-B/16": partial(zoo.timm_case, "vit_base_patch16_224", 224),
    "ResNet-50": partial(zoo.torchvision_case, "resnet50", 224),
    "ConvNeXt-T": partial(zoo.torchvision_case, "convnext_tiny", 224),
    "MobileNetV3-Large": partial(zoo.torchvision_case, "mobilenet_v3_large", 224),
}


def build(name: str) -> Flat:
    case = zoo.seeded(MODELS[name])()
    return Flat(case.module, case.inputs(1, 0))


def inductor(model: Flat, _: str, *, freezing: bool) -> Run:
    """With an empty cache of kernels. Dynamo keeps graphs by code, so each gets its own."""
    scope = {"model": model}
    exec("def call(*inputs): return model(*inputs)", scope)
    compiled = torch.compile(scope["call"], dynamic=False)
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict("os.environ", TORCHINDUCTOR_CACHE_DIR=folder),
        torch._inductor.config.patch(freezing=freezing),
    ):
        compiled(*model.inputs)
    return compiled


def onnx_runtime(_: Flat, path: str) -> Run:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(path, options)
    names = [each.name for each in session.get_inputs()]
    return lambda *inputs: session.run(
        None, dict(zip(names, map(Tensor.numpy, inputs), strict=True))
    )


def openvino(_: Flat, path: str, precision: str = "f32") -> Run:
    # Its converter reports its use, and the runtime reads ONNX without it.
    sys.modules["openvino.tools.ovc"] = None
    import openvino

    settings = {
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "INFERENCE_PRECISION_HINT": precision,
        "ENABLE_CPU_PINNING": False,
    }
    compiled = openvino.Core().compile_model(path, "CPU", settings)
    request = compiled.create_infer_request()
    return lambda *inputs: request.infer(
        [*map(Tensor.numpy, inputs)], share_inputs=True, share_outputs=True
    ).to_tuple()


TOOLS: dict[str, Callable[[Flat, str], Run]] = {
    "compile": lambda model, _: fxx.compile(model, fullgraph=True),
    "lower": lambda model, _: fxx.lower(model, tuple(model.inputs)),
    "eager": lambda model, _: model,
    "Inductor": partial(inductor, freezing=False),
    "frozen": partial(inductor, freezing=True),
    "ORT": onnx_runtime,
    "OpenVINO": openvino,
}
PEERS = list(TOOLS)[2:]


def count_flops(model: Flat) -> int:
    """Of products and convolutions, with all scores of a causal attention."""
    math = torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH)
    with math, FlopCounterMode(display=False) as counter:
        model(*model.inputs)
    return counter.get_total_flops()


def peak_flops() -> float:
    """For each millisecond, the best of ATen and fxx in a product that fits the caches."""
    x, layer = torch.randn(384, 256), torch.nn.Linear(256, 256, bias=False)
    calls = [partial(module, x) for module in (layer, fxx.lower(layer, (x,)))]
    return 2 * 384 * 256 * 256 / min(milliseconds(calls, rounds=301))


def time_call(run: Run, inputs: list[Tensor]) -> float:
    """The pause lets the threads of the tool before fall asleep."""
    time.sleep(0.01)
    start = time.perf_counter()
    run(*inputs)
    return (time.perf_counter() - start) * 1e3


def compare(model: Flat, path: str) -> tuple[dict[str, float], dict[str, float]]:
    """For each tool, the milliseconds of a call and the seconds up to its first result."""
    expected, runs, firsts = model(*model.inputs), {}, {}
    for tool, prepare in TOOLS.items():
        start = time.perf_counter()
        runs[tool] = run = prepare(model, path)
        run(*model.inputs)
        firsts[tool] = time.perf_counter() - start
    for tool in ("compile", *TOOLS):  # Its second call makes the plan.
        results = [*map(torch.as_tensor, runs[tool](*model.inputs))]
        assert_close(results, [*expected], rtol=1e-3, atol=1e-3, msg=f"{tool}: {{}}".format)
    rounds = 3 if firsts["eager"] > 0.5 else 7 if firsts["eager"] > 0.05 else 21
    times = interleaved([partial(time_call, run, model.inputs) for run in runs.values()], rounds)
    return dict(zip(TOOLS, times, strict=True)), firsts


def judge(rows: dict[str, dict[str, float]]) -> None:
    def ratios(tool: str, *peers: str) -> dict[str, float]:
        return {name: min(row[p] for p in peers) / row[tool] for name, row in rows.items()}

    summarize(ratios("compile", "eager"), 1.35, "compile over eager")
    summarize(ratios("compile", "Inductor"), 1.15, "compile over Inductor")
    verdict(
        "lower over compile, at most", max(ratios("lower", "compile").values()), 1.15, at_most=True
    )
    summarize(ratios("lower", *PEERS), 1.15, "lower over the best peer")
    print(f"  lower over eager: {geometric_mean(ratios('lower', 'eager').values()):.2f}")


@torch.no_grad()
def full_size() -> None:
    rows: dict[int, dict[str, dict[str, float]]] = {1: {}, 2: {}}
    print(
        f"{'wall ms, then first result, s':30}{''.join(f'{tool:>10}' for tool in TOOLS)}  of peak"
    )
    for name in MODELS:
        model = build(name)
        flops = count_flops(model)
        with tempfile.TemporaryDirectory() as folder:
            path = os.path.join(folder, "model.onnx")
            torch.onnx.export(model, tuple(model.inputs), path, verbose=False)
            for threads, table in rows.items():
                torch.set_num_threads(threads)
                table[name], firsts = compare(model, path)
                share = flops / table[name]["compile"] / peak_flops()
                times = "".join(f"{value:10.1f}" for value in table[name].values())
                print(f"{f'{name}, on {threads}':30}{times}{share:9.0%}")
                print(
                    f"{'':30}{''.join(f'{value:10.2f}' for value in firsts.values())}", flush=True
                )
        torch.compiler.reset()
    torch.set_num_threads(1)
    for threads, table in rows.items():
        print("one thread" if threads == 1 else f"{threads} threads")
        judge(table)


@torch.no_grad()
def bfloat16() -> None:
    """The error is that of the first result, against float32 on the same rounded weights."""
    tools = ["lower", "compile", "eager", "OpenVINO"]
    if not torch.cpu.get_capabilities().get("avx512_bf16"):
        print("This processor has no products in bfloat16, so OpenVINO is left out.")
        tools.pop()
    rows: dict[int, dict[str, dict[str, float]]] = {1: {}, 2: {}}
    print(f"{'bfloat16, wall ms, then error':30}{''.join(f'{tool:>10}' for tool in tools)}")
    for name in MODELS:
        model = build(name).bfloat16()
        model.inputs = [x.bfloat16() if x.is_floating_point() else x for x in model.inputs]
        wide = [x.float() if x.is_floating_point() else x for x in model.inputs]
        exact = copy.deepcopy(model).float()
        expected = exact(*wide)[0]
        with tempfile.TemporaryDirectory() as folder:
            path = os.path.join(folder, "model.onnx")
            if "OpenVINO" in tools:
                torch.onnx.export(exact, tuple(wide), path, verbose=False)
            for threads, table in rows.items():
                torch.set_num_threads(threads)
                calls = [(TOOLS[tool](model, path), model.inputs) for tool in tools[:3]]
                calls += [(openvino(exact, path, "bf16"), wide) for _ in tools[3:]]
                results = [[run(*inputs) for _ in range(3)][-1][0] for run, inputs in calls]
                errors = [(torch.as_tensor(r) - expected).norm() / expected.norm() for r in results]
                times = interleaved([partial(time_call, *call) for call in calls], rounds=5)
                table[name] = dict(zip(tools, times, strict=True))
                print(f"{f'{name}, on {threads}':30}{''.join(f'{t:10.1f}' for t in times)}")
            print(f"{'':30}{''.join(f'{error:10.2%}' for error in errors)}", flush=True)
    torch.set_num_threads(1)
    for threads, table in rows.items():
        for peer in tools[2:]:
            ratios = {name: row[peer] / row["lower"] for name, row in table.items()}
            summarize(ratios, 1, f"lower over {peer}, on {threads}")
