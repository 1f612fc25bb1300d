"""llama.cpp on a model of the same shape, whose weights are random."""

from __future__ import annotations

import json
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

HOW_TO_INSTALL = (
    "micromamba create -p DIR -c conda-forge llama.cpp, put DIR/bin on the PATH, pip install gguf"
)


def is_installed() -> bool:
    return all(map(shutil.which, ("llama-bench", "llama-quantize"))) and bool(find_spec("gguf"))


def write_model(config: Any, path: Path) -> None:
    import gguf

    width, inner = config.hidden_size, config.intermediate_size
    shared = config.num_key_value_heads * config.head_dim
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(inner)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    layer = {
        **dict.fromkeys(("attn_norm", "ffn_norm"), (width,)),
        **dict.fromkeys(("attn_q", "attn_output"), (width, width)),
        **dict.fromkeys(("attn_k", "attn_v"), (shared, width)),
        **dict.fromkeys(("ffn_gate", "ffn_up"), (inner, width)),
        "ffn_down": (width, inner),
    }
    shapes = {"token_embd": (config.vocab_size, width), "output_norm": (width,)}
    for index in range(config.num_hidden_layers):
        shapes |= {f"blk.{index}.{name}": shape for name, shape in layer.items()}
    random = np.random.default_rng(0)
    for name, shape in shapes.items():
        writer.add_tensor(f"{name}.weight", random.standard_normal(shape, np.float32) / 32)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def measure(
    config: Any, kinds: Sequence[str], threads: Sequence[int], prompt: int, new: int
) -> dict[tuple[str, int], float]:
    """The median seconds for the prompt and the new tokens, by kind of weight and by threads."""
    seconds = {}
    with tempfile.TemporaryDirectory() as folder:
        write_model(config, source := Path(folder) / "source.gguf")
        for kind in kinds:
            path = Path(folder) / f"{kind}.gguf"
            subprocess.run(["llama-quantize", source, path, kind], check=True, capture_output=True)
            work = ["-p", "0", "-n", "0", "-pg", f"{prompt},{new}", "-r", "3", "-o", "json"]
            command = ["llama-bench", "-m", path, "-t", ",".join(map(str, threads)), *work]
            for row in json.loads(subprocess.run(command, check=True, capture_output=True).stdout):
                seconds[kind, row["n_threads"]] = float(np.median(row["samples_ns"])) / 1e9
    return seconds
