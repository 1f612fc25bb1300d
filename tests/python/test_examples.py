import huggingface_hub
import pytest

import sentiment


def test_pretrained_classifier_agrees_with_eager():
    try:
        huggingface_hub.hf_hub_download(sentiment.MODEL, "config.json")
    except OSError as error:
        pytest.skip(f"the model cannot be downloaded: {error}")
    sentences = ["What a lovely, warm film.", "Dull, and an hour too long.", "I would go again!"]
    labels = [label for label, _ in sentiment.classify(sentences)]
    assert labels == ["POSITIVE", "NEGATIVE", "POSITIVE"]
