"""Plain text starts as the published tokenizer starts it, though TransformerLens makes its own copy add a BOS."""

import pytest
from huggingface_hub import constants
from transformers import AutoTokenizer

import metalocus as ml

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.skipif(constants.HF_HUB_OFFLINE, reason="needs the Hub")
@pytest.mark.filterwarnings("error::metalocus.MetalocusWarning")
def test_no_bos_is_added_when_the_downloads_lack_the_tokenizer_of_the_models_commit(tmp_path, monkeypatch):
    model, published = ml.load_model(NAME), AutoTokenizer.from_pretrained(NAME)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    tokens = ml.to_tokens(model, "Why?", ml.Prompt("Q: {question}", chat=False))
    assert tokens[0].tolist() == published("Q: Why?")["input_ids"]
