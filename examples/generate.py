"""Continues a text with DistilGPT-2 and a compiled `forward`, and checks it against eager PyTorch.

    python examples/generate.py "The first words"

The first run downloads the model (about 350 MB) from Hugging Face.
"""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import fxx

MODEL = "distilbert/distilgpt2"
PROMPTS = ["The lighthouse keeper opened the door and", "A compiler is"]


@torch.no_grad()
def continue_texts(prompts: list[str]) -> tuple[list[str], fxx.compiler.CompiledFunction]:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL).eval()

    def generate(prompt: str) -> str:
        inputs = tokenizer(prompt, return_tensors="pt")
        ids = model.generate(
            **inputs, max_new_tokens=24, do_sample=False, pad_token_id=tokenizer.eos_token_id
        )
        return str(tokenizer.decode(ids[0]))

    expected = [generate(prompt) for prompt in prompts]
    # One graph reads a prompt of any length, and another adds each token.
    model.forward = fxx.compile(model.forward, dynamic=True)
    texts = [generate(prompt) for prompt in prompts]
    assert texts == expected
    return texts, model.forward


if __name__ == "__main__":
    texts, _ = continue_texts(sys.argv[1:] or PROMPTS)
    print(*texts, "The compiled model's text equals eager's.", sep="\n\n")
