"""Capturing passages, choices, supplied answers and thoughts, and grading them."""

import warnings
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

import metalocus as ml
from tests import zoo
from tests.oracle import Oracle, Sites, entropy
from tests.parity import assert_capture_is_exact, assert_near

BARE = ml.Prompt()
PASSAGES = ["Which river flows through the capital? " * 6, "Who composed the opera, and the answer? " * 5]
TURNS = [{"role": "user", "content": "Who?"}, {"role": "assistant", "content": "The planet. " * 4}]
ASKED = [
    *(ml.Question(text, context=passage) for passage in PASSAGES for text in ("Who?", "What is it?", "Which, if any?")),
    *(ml.Question(text, history=TURNS) for text in ("Who?", "Which?")),
    ml.Question("Who?", choices=["the user", "the system"]),
    ml.Question("Who?"),
]


@pytest.mark.parametrize(("family", "budget"), [("qwen2", None), ("qwen2", 100), ("gpt2", 100), ("gemma2", None)])
def test_passages_turns_and_choices_equal_the_oracle(family, budget, folder):
    model, oracle = ml.load_model(folder(family)), Oracle(folder(family))
    assert_capture_is_exact(model, oracle, BARE, ASKED, new_tokens=3, token_budget=budget)


@pytest.mark.parametrize(("family", "budget"), [("qwen2", None), ("qwen2", 64), ("gemma2", None)])
def test_a_passage_is_computed_once(family, budget, folder, monkeypatch):
    model, counts = ml.load_model(folder(family)), []
    questions = [ml.Question("Who" + "?" * n, context=passage) for n in range(1, 7) for passage in PASSAGES]
    ml.capture(model, questions[:1], prompt=BARE, max_new_tokens=1)  # the checks that a model gets once
    embed = torch.nn.functional.embedding
    monkeypatch.setattr(
        torch.nn.functional, "embedding", lambda ids, *rest: counts.append(ids.numel()) or embed(ids, *rest)
    )
    cache = ml.capture(model, questions, prompt=BARE, max_new_tokens=1, token_budget=budget)
    assert sum(counts) < 0.45 * cache.frame.prompt_tokens.sum()


def test_the_options_entropy_is_over_their_letters(model, oracle):
    question = ml.Question("Who?", ["B"], choices=["x", "y", "z"])
    row = ml.capture(model, [question, "Why?"], max_new_tokens=1).frame
    logp = oracle.run(ml.to_tokens(model, question)).logp
    spellings = [[oracle.tokenizer.encode(text) for text in (letter, f" {letter}")] for letter in "ABC"]
    p = np.array([sum(logp[ids[0]].exp().item() for ids in both if len(ids) == 1) for both in spellings])
    assert row.option_mass[0] == pytest.approx(p.sum(), rel=1e-3)
    assert row.option_entropy[0] == pytest.approx(-(p / p.sum() * np.log(p / p.sum())).sum(), abs=1e-4)
    assert (row.top_option[0], row.option_entropy.isna().tolist()) == ("ABC"[p.argmax()], [False, True])


@pytest.mark.parametrize("family", ["qwen2", "bloom", "mpt"])
def test_a_supplied_response_is_scored_as_it_stands(family, folder, monkeypatch):
    model, oracle = ml.load_model(folder(family)), Oracle(folder(family))
    responses = ["the capital of France, and more " * 2, "Who", ""]
    questions = [ml.Question("Who?", ["France"], response=text) for text in responses]
    cache = ml.capture(model, questions, prompt=BARE, max_new_tokens=2)
    assert cache.frame.answer.tolist() == responses
    assert cache.frame.known.tolist() == [True, False, False]
    assert "length" not in cache.frame.stop.tolist()
    prompt, sites = ml.to_tokens(model, "Who?", BARE)[0], Sites(oracle)
    for row, text in enumerate(responses[:2]):
        ids = oracle.tokenizer.encode(text if oracle.tokenizer.chat_template else f" {text}")
        whole = torch.cat([prompt, torch.tensor(ids)])
        logp, ours = sites.run(whole)[len(prompt) - 1 : -1], cache.tokens.query("row == @row")
        assert ours.logprob.tolist() == pytest.approx(logp[range(len(ids)), ids].tolist(), abs=1e-4)
        assert ours.entropy.tolist() == pytest.approx(list(map(entropy, logp)), abs=1e-4)
        resid = sites.read(whole, "resid_post", 1)
        assert_near(cache.resid(1, position="answer_mean")[row], resid[len(prompt) :].mean(0), 1e-4)
        assert_near(cache.resid(1)[row], resid[len(prompt) - 1], 1e-4)


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_supplying_the_models_own_answer_gives_the_same_row(name):
    model, texts = ml.load_model(name), ["What is the capital of France?", "Explain why the sky is blue."]
    questions = [ml.Question(text, ["Paris"]) for text in texts] + [ml.Question("Who?", context="It was Ann Lee.")]
    own = ml.capture(model, questions, max_new_tokens=3)
    given = ml.capture(
        model, [replace(q, response=a) for q, a in zip(questions, own.frame.answer, strict=True)], max_new_tokens=3
    )
    assert own.frame.stop.nunique() > 1
    pd.testing.assert_frame_equal(own.frame, given.frame, atol=1e-3)
    pd.testing.assert_frame_equal(own.tokens, given.tokens, atol=1e-3)
    for tensor in own._rows.shards[0].tensor_names:
        assert_near(given.tensor(tensor), own.tensor(tensor), 1e-4)


def test_every_field_and_the_grader_survive_reopening_and_extending(model, tmp_path):
    questions = [replace(q, aliases=["7"], response="3 + 4 = 7, less 2") for q in ASKED[:8]]
    questions += [ml.Question("Who?", response="8", known=True), ml.Question("Who?", ["8"], response="8")]
    options = {"path": tmp_path, "prompt": BARE, "max_new_tokens": 2}
    with pytest.warns(ml.MetalocusWarning, match="repeats"):
        made = ml.capture(model, questions, grader="number", **options)
    assert made.frame.known.tolist() == [False] * 8 + [True] * 2
    assert made.relabel("alias").frame.known.tolist() == [True] * 8 + [pd.NA, True]
    opened = ml.Cache.open(tmp_path)
    assert (opened.questions, opened.manifest.grader) == (questions, "number")
    pd.testing.assert_frame_equal(opened.frame, made.frame)
    assert not ml.capture(model, [replace(questions[0], text="New?")], **options).frame.known[0]
    assert ml.Cache.regrade(tmp_path, "alias").frame.known[0]
    assert ml.Cache.open(tmp_path).manifest.grader == "alias"


def test_working_that_is_cut_off_has_no_label(model):
    questions = [ml.Question(f"What is {n} + 1?", [n + 1]) for n in range(8)]
    with pytest.warns(ml.MetalocusWarning, match="cut off at 2 tokens"):
        cache = ml.capture(model, questions, grader="number", prompt=BARE, max_new_tokens=2)
    assert cache.frame.known.isna().tolist() == (cache.frame.stop == "length").tolist()
    assert cache.relabel("alias").frame.known.notna().all()


def test_gold_that_the_grader_cannot_use_is_named_before_the_work(model, tmp_path):
    with pytest.raises(ml.MetalocusError, match=r"Question 1 \('Who\?'\): .*no number"):
        ml.capture(
            model,
            [ml.Question("Sum?", [3]), ml.Question("Who?", ["Bo"])],
            grader="number",
            prompt=BARE,
            path=tmp_path,
            max_new_tokens=2,
        )
    assert not list(tmp_path.glob("shards/*"))


def test_a_grader_of_ones_own_is_remembered_by_its_labels_and_loses_nothing_if_it_raises(model, tmp_path):
    def fussy(question, _answer):
        return {"Who?": True}[question.text]

    questions, options = ["Who?", "Why?"], {"path": tmp_path, "prompt": BARE, "max_new_tokens": 2}
    for path in (None, tmp_path):
        with pytest.raises(ml.MetalocusError, match=r"Question 1 \('Why\?'\): The grader raised KeyError") as caught:
            ml.capture(model, questions, grader=fussy, **options | {"path": path})
        assert caught.value.cache.frame.known.isna().tolist() == [True, True]
    shards = sorted(tmp_path.glob("shards/*"))
    ml.capture(model, questions, grader=lambda question, _answer: "o" in question.text, **options)
    assert sorted(tmp_path.glob("shards/*")) == shards != []
    assert ml.capture(model, questions[1:], **options).frame.known.tolist() == [False]
    with pytest.raises(ml.MetalocusError, match="Pass it again as grader="):
        ml.capture(model, ["When?"], **options)
    assert ml.Cache.open(tmp_path).frame.known.tolist() == [True, False]


def test_a_response_past_the_context_is_named(model):
    with pytest.raises(ml.MetalocusError, match=r"Question 1 .* context length"):
        ml.capture(model, ["Who?", ml.Question("Why?", response="x " * 300)], prompt=BARE)


def test_questions_that_differ_only_in_a_slot_are_separate_evidence(model):
    prompt = ml.Prompt("In {place}: {question}")
    asked = [ml.Question("Who?", extra={"place": f"town {number}"}) for number in range(12)]
    with warnings.catch_warnings(action="error", category=ml.MetalocusWarning):
        ml.capture(model, asked, prompt=prompt, max_new_tokens=1)
    pairs = list(zip(asked[:6], asked[6:], strict=True))
    assert ml.patch_sweep(model, pairs, prompt=prompt, controls=()).pairs.unit.nunique() == 6
    assert ml.trace(model, pairs, prompt=prompt).data.units.max() == 5
    edit = {"sites": [ml.Site("head", 1, 0)], "how": "zero", "n_random": 0, "max_new_tokens": 1}
    effect = ml.ablate(model, asked, prompt=prompt, **edit).effect
    assert effect.low < effect.high


def test_pairs_that_differ_only_in_their_passage_are_patched_as_two(model):
    pair = [ml.Question("Who?", context=passage) for passage in PASSAGES]
    frame = ml.patch_sweep(model, [pair], layers=2, alphas=[0, 1], controls=(), prompt=BARE).frame
    expected = ml.capture(model, pair[::-1], prompt=BARE, max_new_tokens=1).frame.entropy
    assert frame.entropy.tolist() == pytest.approx(expected.tolist(), abs=1e-4)


# As SmolLM3's and Qwen3's do, it closes an empty thought when thinking is off.
THINKING = zoo.CHATML + "{% if add_generation_prompt and not enable_thinking %}<think>\n\n</think>\n{% endif %}"
THINK = ml.Prompt(thinking=True)


@pytest.fixture(scope="module")
def thinker(folder):
    return ml.load_model(folder("smollm3", template=THINKING))


def test_a_thought_is_kept_apart_from_the_answer(thinker, folder):
    replies = ["<think>It is France.</think>\n\nPeru", "<think>Peru, or", "Peru"]
    with pytest.warns(ml.MetalocusWarning, match="within a thought"):
        cache = ml.capture(thinker, [ml.Question("Who?", ["Peru"], response=text) for text in replies], prompt=THINK)
    frame, sites = cache.frame, Sites(Oracle(folder("smollm3", template=THINKING)))
    assert frame.answer.tolist() == ["Peru", "", "Peru"]
    assert frame.thought.tolist() == ["It is France.", "Peru, or", ""]
    assert frame.known.tolist() == [True, pd.NA, True]
    assert cache.relabel(lambda _question, answer: "France" in answer).frame.known.tolist() == [False, pd.NA, False]

    prompt = ml.to_tokens(thinker, "Who?", THINK)[0]
    assert "think" not in thinker.tokenizer.decode(prompt) and "</think>" in thinker.tokenizer.decode(
        ml.to_tokens(thinker, "Who?", BARE)[0]
    )
    whole = torch.cat([prompt, torch.tensor(thinker.tokenizer.encode(replies[0], add_special_tokens=False))])
    end = len(whole) - len(thinker.tokenizer.encode("Peru", add_special_tokens=False))
    resid, logp = sites.read(whole, "resid_post", 1), sites.run(whole)
    for position, expected in {
        "prompt": resid[len(prompt) - 1],
        "thought": resid[end - 1],
        "answer_mean": resid[end:].mean(0),
    }.items():
        assert_near(cache.resid(1, position=position)[0], expected, 1e-4)
    assert (frame.entropy[0], frame.answer_entropy[0]) == pytest.approx(
        [entropy(logp[len(prompt) - 1]), entropy(logp[end - 1])], abs=1e-4
    )
    assert frame.answer_logprob[0] == pytest.approx(
        logp[range(end - 1, len(whole) - 1), whole[end:]].mean().item(), abs=1e-4
    )
    assert cache.tokens.query("row == 0 and not in_thought").token.str.cat() == "Peru"


def test_a_generated_thought_gives_what_the_same_words_do_when_supplied(folder):
    """A hook makes the tiny model say a script, and leaves its residuals alone."""
    model, reply = ml.load_model(folder("smollm3", template=THINKING)), "<think>France?</think>\nPeru"
    script = [*model.tokenizer.encode(reply + "<|im_end|>", add_special_tokens=False), 0]
    question = ml.Question("Who?", ["France"])
    given, start = (
        ml.capture(model, [replace(question, response=reply)], prompt=THINK),
        ml.to_tokens(model, question, THINK).shape[1],
    )

    def speak(logits, hook):
        if 0 <= logits.shape[1] - start < len(script):
            logits[:, -1, script[logits.shape[1] - start]] += 100
        return logits

    model.add_hook("unembed.hook_out", speak)
    own = ml.capture(model, [question], prompt=THINK, max_new_tokens=40)
    assert own.frame[["answer", "thought", "known"]].to_numpy().tolist() == [["Peru", "France?", False]]
    for position in ("thought", "answer", "answer_mean"):
        assert_near(own.resid(1, position=position), given.resid(1, position=position), 1e-4)
