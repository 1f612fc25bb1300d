"""SmolLM2-135M through `generate`, beside eager, llama.cpp and the speed of memory."""

from __future__ import annotations

import importlib.metadata
import math
import re
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from timeit import timeit
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torchao import quantization
from transformers import AutoModelForCausalLM, AutoTokenizer

import chat
import fxx
import llama_cpp
from measure import interleaved, on_threads, verdict

PROMPT, NEW = 32, 64
THREADS = (1, 2)


class Weights(NamedTuple):
    dtype: torch.dtype
    bits: int
    """That fxx reads for each."""
    peer: str
    """What llama.cpp calls them."""
    config: Any = None
    freezing: bool = False


INT4 = quantization.IntxWeightOnlyConfig(torch.int4, quantization.PerGroup(32))
WEIGHTS = {
    "float32": Weights(torch.float32, 32, "F32"),
    "bfloat16": Weights(torch.bfloat16, 16, "BF16"),
    "int8": Weights(torch.bfloat16, 8, "Q8_0", quantization.Int8WeightOnlyConfig()),
    "int4": Weights(torch.bfloat16, 8, "Q4_0", INT4),
    "packed": Weights(torch.bfloat16, 4, "Q4_0", INT4, freezing=True),
}


def load(kind: str) -> Any:
    dtype, config = WEIGHTS[kind].dtype, WEIGHTS[kind].config
    model = AutoModelForCausalLM.from_pretrained(chat.MODEL, dtype=dtype).eval()
    model.generation_config.eos_token_id = None
    if config is not None:
        quantization.quantize_(model, config)
    return model


def compiled(kind: str) -> Any:
    model = load(kind)
    model.forward = fxx.compile(model.forward, options={"freezing": WEIGHTS[kind].freezing})
    return model


def prose(*packages: str) -> Tensor:
    """The plain paragraphs of their READMEs, as token ids."""
    texts = (str(importlib.metadata.metadata(name).json["description"]) for name in packages)
    paragraphs = "\n\n".join(texts).split("\n\n")
    plain = [text for text in paragraphs if len(text) > 150 and not re.search(r"[<|`#\[]", text)]
    tokenizer = AutoTokenizer.from_pretrained(chat.MODEL)
    return torch.tensor([tokenizer("\n\n".join(plain))["input_ids"]])


def generate(model: Any, ids: Tensor, count: int) -> Tensor:
    text = model.generate(ids, max_new_tokens=count, do_sample=False)
    assert text.size(1) == ids.size(1) + count
    return text[:, ids.size(1) :]


def wall_seconds(work: Callable[[], object]) -> float:
    return timeit(work, timer=time.perf_counter, number=1)


def read_bandwidth() -> float:
    """Bytes a second, the best of ATen's sum and fxx's product of a row with 512 MB of floats."""
    layer, row = nn.Linear(4096, 32768, bias=False), torch.randn(1, 4096)
    reads = [layer.weight.sum, partial(fxx.compile(layer), row)]
    return layer.weight.nbytes / min(wall_seconds(read) for read in reads for _ in range(12))


def bytes_per_token(model: nn.Module, bits: int) -> float:
    """Of the linear layers, with their scales."""
    weights = [layer.weight for layer in model.modules() if isinstance(layer, nn.Linear)]
    return sum(w.numel() * bits / 8 + (w.scale.nbytes if bits < 16 else 0) for w in weights)


@torch.no_grad()
def generation() -> None:
    ids = prose("torch")[:, :PROMPT]
    eager = {kind: load(kind) for kind in ("float32", "bfloat16")}
    ours = {kind: compiled(kind) for kind in WEIGHTS}
    assert generate(ours["float32"], ids, NEW).equal(generate(eager["float32"], ids, NEW))
    peer = {}
    if llama_cpp.is_installed():
        kinds = list(dict.fromkeys(weights.peer for weights in WEIGHTS.values()))
        peer = llama_cpp.measure(eager["float32"].config, kinds, THREADS, PROMPT, NEW)
    else:
        print(f"llama.cpp is left out. To install it: {llama_cpp.HOW_TO_INSTALL}")

    for threads in THREADS:
        with on_threads(threads, wall=True):
            calls = [partial(generate, m, ids, NEW) for m in (*eager.values(), *ours.values())]
            calls += [partial(generate, model, ids, 1) for model in ours.values()]
            for call in calls[len(eager) :] * 2:
                call()
            times = iter(interleaved([partial(wall_seconds, call) for call in calls], rounds=5))
            plain, whole, first = (dict(zip(k, times, strict=False)) for k in (eager, ours, ours))
            bandwidth = read_bandwidth()
        print(f"reads: {bandwidth / 1e9:.1f} GB/s")
        print(f"{'seconds':10}{'fxx':>7}{'eager':>7}{'llama.cpp':>11}{'ms a token':>12}  of reads")
        theirs = {kind: peer.get((w.peer, threads), math.nan) for kind, w in WEIGHTS.items()}
        shares = {}
        for kind, weights in WEIGHTS.items():
            token = (whole[kind] - first[kind]) / (NEW - 1)
            shares[kind] = bytes_per_token(ours[kind], weights.bits) / token / bandwidth
            row = f"{whole[kind]:7.2f}{plain.get(kind, math.nan):7.2f}{theirs[kind]:11.2f}"
            print(f"{kind:10}{row}{token * 1e3:12.2f}{shares[kind]:10.0%}".replace("nan", "   "))
        verdict("bfloat16 over eager bfloat16", plain["bfloat16"] / whole["bfloat16"], 1.6)
        for kind, target in (("int8", 2.7), ("int4", 3.2), ("packed", 3.2)):
            verdict(f"{kind} over eager float32", plain["float32"] / whole[kind], target)
            if peer:
                verdict(f"{kind} over llama.cpp", theirs[kind] / whole[kind], 1)
        for kind in ("bfloat16", "int8"):
            verdict(f"{kind}, share of the read bandwidth", shares[kind], 0.75)


def perplexity_of(logits: Tensor, ids: Tensor) -> float:
    return float(nn.functional.cross_entropy(logits[0, :-1].float(), ids[0, 1:]).exp())


def token_by_token(model: Any, ids: Tensor) -> Tensor:
    """A prompt and then single tokens, so that the kernels for both count."""
    steps = [model(ids[:, :PROMPT], use_cache=True)]
    for column in ids[:, PROMPT:].split(1, dim=1):
        steps.append(model(column.clone(), cache=steps[-1].cache, use_cache=True))
    return torch.cat([step.logits for step in steps], 1)


@torch.no_grad()
def perplexity() -> None:
    ids, others = prose("torch"), prose("transformers", "peft", "accelerate", "diffusers", "onnx")
    print(f"{f'perplexity of {ids.size(1)} tokens':26}{'fxx':>8}{'eager':>8}")
    for kind in WEIGHTS:
        model = load(kind)
        eager = perplexity_of(model(ids).logits, ids)
        ours = perplexity_of(token_by_token(compiled(kind), ids), ids)
        print(f"{kind:26}{ours:8.2f}{eager:8.2f}")
        verdict("difference, %", abs(ours / eager - 1) * 100, 1, at_most=True)

    model = load("float32")
    model.config.use_cache = False
    shapes = ({1: fxx.export.Dim("length", min=2)},)
    quantizer = fxx.quantization.Quantizer(fxx.export.export(model, (ids,), dynamic_shapes=shapes))
    for batch in others[:, :512].split(128, dim=1):
        quantizer.observe((batch,))
    ours, eager = (perplexity_of(m(ids).logits, ids) for m in (quantizer.quantize(), model))
    layers = [row.error is not None for row in quantizer.report()]
    print(f"{f'Quantizer, {sum(layers)} of {len(layers)}':26}{ours:8.2f}{eager:8.2f}")
    verdict("rise, %", (ours / eager - 1) * 100, 10, at_most=True)


def run_in_cpp(*words: object) -> tuple[str, int]:
    """What `fxx-run` prints, and its peak of resident bytes."""
    # A child's own count of its peak would start at that of this process.
    command = ["/usr/bin/time", "--format=%M", chat.FXX_RUN, *map(str, words)]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    return done.stdout, int(done.stderr) * 1024


@torch.no_grad()
def one_file() -> None:
    ids, model = prose("torch")[:, :PROMPT], load("float32")
    expected = generate(model, ids, NEW)[0].tolist()
    weights = sum(parameter.nbytes for parameter in model.parameters())
    loop = "".join(f"{i}," for i in ids[0].tolist()), f"--generate={NEW}"
    _, bare = run_in_cpp("--version")
    with tempfile.TemporaryDirectory() as folder:
        chat.save_program(model, path := Path(folder) / "model.pt2")
        for name, words in (("fxx-run", []), ("fxx-run --lower", ["--lower"])):
            for threads in THREADS:
                options = "--positions=cache_position", "--time", f"--threads={threads}", *words
                printed, peak = run_in_cpp(path, *loop, *options)
                assert [*map(int, printed.partition("\n")[0].split())] == expected
                token = re.findall(r"median +([\d.]+)", printed)[0]
                print(f"{name}, on {threads}: eager's tokens, {float(token):.1f} ms each")
                verdict("memory over the weights", (peak - bare) / weights, 1.3, at_most=True)
