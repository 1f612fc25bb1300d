"""Tiny language models, and the forms in which they are exported for generation."""

import torch
import transformers
from torch import nn
from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

import fxx
from fxx.export import Dim

VOCABULARY = 96


def tiny(name="Llama", **config):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    cls = getattr(transformers, f"{name}ForCausalLM")
    # Larger weights keep the scores apart, so that rounding picks no other token.
    others = {"pad_token_id": 0, "eos_token_id": None, "initializer_range": 0.2}
    return cls(cls.config_class(vocab_size=VOCABULARY, **sizes | heads | others | config)).eval()


def prompt(rows, length):
    return torch.randint(1, VOCABULARY, (rows, length))


def greedy(model, ids, count):
    """The new tokens, by the definition: no cache, and no `generate`."""
    text = ids
    for _ in range(count):
        with torch.no_grad():
            text = torch.cat([text, model(text).logits[:, -1:].argmax(-1)], 1)
    return text[:, ids.size(1) :]


@torch.no_grad()
def with_static_cache(model, rows=1, example=6, room=40):
    model.generation_config = transformers.GenerationConfig(
        use_cache=True, cache_implementation="static"
    )
    length = Dim("length", min=1, max=room - 1)
    return fxx.export.export(
        TorchExportableModuleWithStaticCache(model, rows, room).eval(),
        (),
        {"input_ids": prompt(rows, example), "cache_position": torch.arange(example)},
        dynamic_shapes={"input_ids": {1: length}, "cache_position": {0: length}},
    )


class Growing(nn.Module):
    """It takes the keys and values so far, and gives the longer ones."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids, cache):
        past = transformers.DynamicCache(config=self.model.config)
        for index, (keys, values) in enumerate(cache):
            past.update(keys, values, index)
        logits = self.model(ids, cache=past, use_cache=True).logits
        return {"logits": logits, "cache": [(layer.keys, layer.values) for layer in past.layers]}


@torch.no_grad()
def with_growing_cache(model):
    layers, batch = model.config.num_hidden_layers, Dim("batch", min=1)
    cache = [(torch.randn(2, 2, 5, 16), torch.randn(2, 2, 5, 16)) for _ in range(layers)]
    past = {0: batch, 2: Dim("past")}
    shapes = ({0: batch, 1: Dim("length", min=1)}, [(past, past)] * layers)
    return fxx.export.export(Growing(model).eval(), (prompt(2, 3), cache), dynamic_shapes=shapes)
