"""Models as users hold them, and the check that metalocus measures the same model."""

import warnings

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import metalocus as ml

QUESTIONS = ["Who?", "What is the capital of Peru?"]
BARE = ml.Prompt(chat=False)
TOKENS = torch.arange(20, 40)[None]


def loaded(path, **options):
    return AutoModelForCausalLM.from_pretrained(path, **options), AutoTokenizer.from_pretrained(path)


def lora(**options):
    return peft.LoraConfig(**{"target_modules": "all-linear", "r": 4, "lora_dropout": 0.3} | options)


def adapted(model, config=None):
    with warnings.catch_warnings(action="ignore"):  # PEFT's, of Conv1D and of tied embeddings
        return trained(peft.get_peft_model(model, config or lora()))


def trained(model, size=0.1):
    """The model with noise on its trainable weights."""
    torch.manual_seed(1)
    with torch.no_grad():
        for weight in model.parameters():
            if weight.requires_grad:
                weight += size * torch.randn_like(weight)
    return model.eval()


@torch.no_grad()
def entropies(model, tokenizer):
    logits = [model(**tokenizer(text, return_tensors="pt")).logits[0, -1].float() for text in QUESTIONS]
    return [torch.distributions.Categorical(logits=row).entropy().item() for row in logits]


def assert_measures(bridge, expected, tolerance=1e-4):
    frame = ml.capture(bridge, QUESTIONS, prompt=BARE, max_new_tokens=2).frame
    assert frame.entropy.tolist() == pytest.approx(expected, abs=tolerance)


@torch.no_grad()
def assert_same_logits(bridge, model):
    torch.testing.assert_close(bridge(TOKENS), model(TOKENS).logits, atol=1e-4, rtol=1e-4)


def assert_same_model(bridge, model, tokenizer):
    """Through metalocus, and through the bridge's own forward."""
    assert_measures(bridge, entropies(model, tokenizer))
    assert_same_logits(bridge, model)
