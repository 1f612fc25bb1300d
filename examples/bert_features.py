"""Traces BERT, and makes a module that stops after a middle layer and returns its features.

    python examples/bert_features.py "A sentence."

The first run downloads the model (about 440 MB) from Hugging Face.
"""

import sys

import torch
from transformers import AutoModel, AutoTokenizer

import fxx

MODEL = "google-bert/bert-base-uncased"


def cut_after(traced: fxx.GraphModule, path: str) -> None:
    """Make `traced` return the result of the submodule at `path`, and drop all that follows."""
    nodes = list(traced.graph.nodes)
    last = [node for node in nodes if path in node.meta.get("nn_module_stack", ())][-1]
    traced.graph.output_node().args = (last,)
    traced.graph.output_node().type = None
    for node in reversed(nodes[nodes.index(last) + 1 : -1]):
        traced.graph.erase_node(node)
    traced.delete_all_unused_submodules()
    traced.recompile()


@torch.no_grad()
def features(sentence: str, layers: int = 6) -> torch.Tensor:
    tokenizer, model = AutoTokenizer.from_pretrained(MODEL), AutoModel.from_pretrained(MODEL).eval()
    model.config.use_cache = False
    example = tokenizer("Any example will do.", return_tensors="pt")
    traced = fxx.symbolic_trace(model, example_kwargs=example)
    cut_after(traced, f"encoder.layer.{layers - 1}")

    inputs = tokenizer(sentence, return_tensors="pt")
    result = traced(**inputs)
    expected = model(**inputs, output_hidden_states=True).hidden_states[layers]
    torch.testing.assert_close(result, expected, rtol=1e-4, atol=1e-4)
    return result


if __name__ == "__main__":
    found = features(
        sys.argv[1] if len(sys.argv) > 1 else "The graph ends halfway through the model."
    )
    print(f"Features after layer 6 of 12, of shape {tuple(found.shape)}. They equal eager's.")
