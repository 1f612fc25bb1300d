"""Classifies sentences with an exported DistilBERT, and checks it against eager PyTorch.

    python examples/sentiment.py "A sentence." "Another one."

The first run downloads the model (about 270 MB) from Hugging Face.
"""

import sys
from collections.abc import Iterator

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import fxx

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SENTENCES = [
    "The plot is thin, but the acting carries it all the way.",
    "I kept looking at my watch.",
    "One of the best things I have read this year.",
]


@torch.no_grad()
def classify(sentences: list[str]) -> Iterator[tuple[str, float]]:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForSequenceClassification.from_pretrained(MODEL).eval()

    def encode(sentence: str) -> dict[str, torch.Tensor]:
        # Shapes are fixed at export, so every sentence is padded or cut to one length.
        options = {"padding": "max_length", "truncation": True, "max_length": 64}
        return dict(tokenizer(sentence, return_tensors="pt", **options))

    exported = fxx.export.export(model, (), encode("Any example will do.")).module()
    for sentence in sentences:
        inputs = encode(sentence)
        logits = exported(**inputs).logits
        torch.testing.assert_close(logits, model(**inputs).logits)
        confidence, label = logits[0].softmax(0).max(0)
        yield model.config.id2label[int(label)], float(confidence)


if __name__ == "__main__":
    sentences = sys.argv[1:] or SENTENCES
    for sentence, (label, confidence) in zip(sentences, classify(sentences), strict=True):
        print(f"{label} {confidence:6.1%}  {sentence}")
    print("The exported model's logits equal eager's.")
