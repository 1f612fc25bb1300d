import huggingface_hub
import pytest
import torch
import torchvision

import bert_features
import chat
import detector
import generate
import partition
import sentiment
from compile_helpers import cached_calls
from helpers import peer_fails_before


def require(model):
    try:
        huggingface_hub.hf_hub_download(model, "config.json")
    except OSError as error:
        pytest.skip(f"the model cannot be downloaded: {error}")


def test_pretrained_classifier_agrees_with_eager():
    require(sentiment.MODEL)
    sentences = ["What a lovely, warm film.", "Dull, and an hour too long.", "I would go again!"]
    labels = [label for label, _ in sentiment.classify(sentences)]
    assert labels == ["POSITIVE", "NEGATIVE", "POSITIVE"]


def test_features_of_a_middle_layer_of_bert():
    require(bert_features.MODEL)
    assert bert_features.features("Five words make this sentence.").shape == (1, 8, 768)


def test_pretrained_language_model_gives_eagers_text():
    require(generate.MODEL)
    texts, forward = generate.continue_texts(generate.PROMPTS)
    assert all(
        len(text) > len(prompt) for text, prompt in zip(texts, generate.PROMPTS, strict=True)
    )
    assert cached_calls(forward) == 2 * 24 - 2


def test_chat_answers_alike_in_python_and_in_cpp():
    require(chat.MODEL)
    in_python, in_cpp = chat.chat("What is the capital of France?", count=12)
    assert "Paris" in in_python
    assert in_cpp == in_python


@peer_fails_before("2.14", "the library of torchvision needs Python")
def test_detector_gives_eagers_boxes_from_python_and_from_fxx_run():
    small, large = detector.main()
    assert 0 < small < large


def test_resnet_on_a_made_up_backend():
    model, image = torchvision.models.resnet18().eval(), torch.randn(1, 3, 32, 32)
    expected = model(image)
    module = partition.offload(model, torch.randn(1, 3, 32, 32))
    assert sum(isinstance(child, partition.OnBackend) for child in module.children()) == 2
    assert not module.graph.find_nodes(op="call_function", target=torch.ops.aten.conv2d.default)
    torch.testing.assert_close((module(image), model(image)), (expected, expected))
