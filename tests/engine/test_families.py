from importlib.metadata import version

import pytest
import torch

import metalocus as ml
from metalocus.backends.backend import Backend
from metalocus.engine.routes import Route, Router
from tests import zoo
from tests.oracle import Oracle, locality
from tests.parity import QUESTIONS, assert_capture_is_exact, assert_near, assert_patch_is_exact, assert_trace_is_exact

# The shortest questions stay within the tiny models' 32-token windows, and the longest pass them.
PROMPT = ml.Prompt("Question: {question}")
PLAIN = dict.fromkeys(["bloom", "gpt_neo", "gptj", "mpt"], Route.CACHED)
IS_OLD = version("transformer-lens").startswith("3.")
if IS_OLD:
    PLAIN["mpt"] = Route.UNCACHED  # that bridge ignores the cache
PAST_THE_WINDOW = {"phi3-longrope": Route.UNCACHED} | dict.fromkeys(
    ["mistral-window", "gemma2", "gemma3"], Route.CACHED
)


@pytest.mark.parametrize("family", zoo.FAMILIES)
def test_family_equals_transformers_on_its_documented_path(family, folder):
    if IS_OLD and family == "cohere":
        with pytest.raises(ml.MetalocusError, match="other logits"):
            ml.capture(ml.load_model(folder(family)), QUESTIONS)
        return
    model, oracle = ml.load_model(folder(family)), Oracle(folder(family))
    short = PLAIN.get(family, Route.TREE)
    assert Router(Backend(model)).choose([], 32) is short
    assert Router(Backend(model)).choose([], 33) is PAST_THE_WINDOW.get(family, short)
    lengths = assert_capture_is_exact(model, oracle, PROMPT).frame.prompt_tokens
    assert lengths.min() + 6 <= 32 < lengths.max()
    assert_patch_is_exact(model, oracle, PROMPT)
    assert_trace_is_exact(model, oracle, family=family)


@pytest.mark.parametrize("family", ["qwen2", "mistral", "gpt2"])
@pytest.mark.parametrize("prompt", [None, ml.Prompt()], ids=["default", "bare"])
def test_other_prompts_and_small_batches_equal_transformers(family, prompt, folder):
    model, oracle = ml.load_model(folder(family)), Oracle(folder(family))
    assert_capture_is_exact(model, oracle, prompt, token_budget=60)
    assert_patch_is_exact(model, oracle, prompt, token_budget=20)


@pytest.mark.parametrize("family", ["qwen2", "mistral", "bloom"])
def test_bfloat16_is_within_its_own_tolerance(family, folder):
    model, oracle = ml.load_model(folder(family), dtype="bfloat16"), Oracle(folder(family))
    cache = ml.capture(model, QUESTIONS, prompt=PROMPT, max_new_tokens=3)
    assert cache.resid(2).dtype == torch.float32
    for row, question in enumerate(QUESTIONS):
        expected = oracle.run(ml.to_tokens(model, question, PROMPT))
        assert cache.frame.entropy[row] == pytest.approx(expected.entropy, abs=0.1)
        assert_near(cache.resid(2)[row], expected.resid[2], 0.1)
        torch.testing.assert_close(cache.locality[row], locality(expected.patterns), atol=0.03, rtol=0)


@pytest.mark.parametrize(
    ("name", "prompt"), [("HuggingFaceTB/SmolLM2-135M-Instruct", ml.Prompt()), ("openai-community/gpt2", None)]
)
def test_pretrained_model_equals_transformers(name, prompt):
    model, oracle = ml.load_model(name), Oracle(name)
    assert_capture_is_exact(model, oracle, prompt, QUESTIONS[:3], new_tokens=3)
    assert_patch_is_exact(model, oracle, prompt, layers=[9])
    assert len(ml.capture(model, ["Who?"], max_new_tokens=1).manifest.revision) == 40  # the Hub's commit
