"""A chat answer from SmolLM2 in two ways: compiled in Python, and from one file in C++.

    python examples/chat.py "Why is the sky blue?"

The first run downloads the model (about 270 MB) from Hugging Face. `cpp/chat.cpp` does with the C++
API what `fxx-run` does here.
"""

import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig
from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

import fxx

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FXX_RUN = Path(sysconfig.get_path("scripts")) / "fxx-run"
ROOM = 256  # In the cache, for the question and the answer.


def load() -> Any:
    return AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).eval()


def answer_in_python(ids: torch.Tensor, count: int) -> list[int]:
    model = load()
    model.forward = fxx.compile(model.forward)
    text = model.generate(ids, max_new_tokens=count, do_sample=False)
    return list(text[0, ids.size(1) :].tolist())


@torch.no_grad()
def save_program(model: Any, path: Path) -> None:
    """One program reads the prompt and each later token. Its cache is a buffer."""
    model.generation_config = GenerationConfig(use_cache=True, cache_implementation="static")
    length = fxx.export.Dim("length", min=1, max=ROOM)
    program = fxx.export.export(
        TorchExportableModuleWithStaticCache(model, batch_size=1, max_cache_len=ROOM).eval(),
        (),
        {"input_ids": torch.ones(1, 8, dtype=torch.int64), "cache_position": torch.arange(8)},
        dynamic_shapes={"input_ids": {1: length}, "cache_position": {0: length}},
    )
    fxx.export.save(program, path)


def answer_in_cpp(path: Path, ids: torch.Tensor, count: int, stop: int) -> list[int]:
    prompt = "".join(f"{token}," for token in ids[0].tolist())
    loop = ["--generate", str(count), "--positions", "cache_position", "--stop", str(stop)]
    printed = subprocess.check_output([FXX_RUN, path, prompt, "--lower", *loop], text=True)
    return [int(token) for token in printed.split()]


def chat(question: str, count: int = 64) -> list[str]:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    turns = [{"role": "user", "content": question}]
    ids = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
    ids = ids["input_ids"]
    with tempfile.TemporaryDirectory() as folder:
        save_program(load(), path := Path(folder) / "smollm2.pt2")
        answers = [
            answer_in_python(ids, count),
            answer_in_cpp(path, ids, count, tokenizer.eos_token_id),
        ]
    return [str(tokenizer.decode(answer, skip_special_tokens=True)) for answer in answers]


if __name__ == "__main__":
    answers = chat(" ".join(sys.argv[1:]) or "What is the capital of France?")
    print("Compiled in Python:\n{}\n\nFrom the file, in C++:\n{}".format(*answers))
