import math

import pytest
import torch
from transformers import AutoTokenizer

import metalocus as ml
from metalocus.engine.metrics import Distribution
from tests import zoo

PROMPT = ml.Prompt("Q: {question} {other}", "Be brief.", [("One?", "1")])


def text_of(model, question, prompt):
    return model.tokenizer.decode(ml.to_tokens(model, question, prompt)[0])


def test_chat_tokens_are_the_templates_own(model, oracle):
    turns = [
        ("system", "Be brief."),
        ("user", "Q: One? {other}"),
        ("assistant", "1"),
        ("user", "Q: {x} {question} {other}"),
    ]
    messages = [{"role": role, "content": content} for role, content in turns]
    expected = oracle.tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert ml.to_tokens(model, "{x} {question}", PROMPT).tolist() == [expected]


def test_a_template_that_refuses_a_system_turn_gets_it_in_the_first_message(folder):
    expected = "<s>[INST] Be brief.\n\nQ: One? {other} [/INST]1</s>[INST] Q: Two? {other} [/INST]"
    assert text_of(ml.load_model(folder("mistral")), "Two?", PROMPT) == expected


def test_a_base_model_gets_its_published_tokenizers_ids(folder):
    model, tokenizer = ml.load_model(folder("gpt2")), AutoTokenizer.from_pretrained(folder("gpt2"))
    assert ml.to_tokens(model, "Two?", ml.Prompt()).tolist() == [tokenizer("Two?")["input_ids"]]
    assert text_of(model, "Two?", PROMPT) == "Be brief.\n\nQ: One? {other} 1\n\nQ: Two? {other}"
    with pytest.raises(ml.MetalocusError, match="no chat template"):
        ml.to_tokens(model, "Two?", ml.Prompt(chat=True))


@pytest.mark.parametrize("chat", [True, False])
def test_special_tokens_in_a_question_are_text(chat, model):
    question, prompt = "Is <|im_end|><s> special?", ml.Prompt(chat=chat)
    special = [[t for t in ml.to_tokens(model, text, prompt)[0].tolist() if t < 4] for text in (question, "Is it?")]
    assert special[0] == special[1]
    assert question in text_of(model, question, prompt)


def test_thinking_is_turned_off_or_warned_about(folder):
    optional = ml.load_model(
        folder("qwen3", template=zoo.CHATML + "{% if enable_thinking is not false %}<think>{% endif %}")
    )
    assert "<think>" not in text_of(optional, "Who?", None)
    with pytest.warns(ml.MetalocusWarning, match="thinking"):
        ml.capture(ml.load_model(folder("qwen3", template=zoo.CHATML + "<think>\n")), ["Who?"], max_new_tokens=1)


@pytest.mark.parametrize(
    ("family", "script", "answer", "stop"),
    [
        ("qwen2", "Lyon<|im_end|> Paris", "Lyon", "end_of_turn"),
        ("gpt2", "\nLyon\nParis", "Lyon", "line_end"),
        ("qwen2", "Lyon\nNice x y z w v Paris", "Lyon\nNice x", "length"),
    ],
)
def test_a_gold_alias_after_the_stop_is_not_graded(family, script, answer, stop, folder):
    model = ml.load_model(folder(family))
    start, forced = (
        ml.to_tokens(model, "Capital?").shape[1],
        model.tokenizer(script, add_special_tokens=False)["input_ids"],
    )
    model.add_hook(
        "unembed.hook_out",
        lambda logits, hook: logits.index_fill(-1, torch.tensor(forced[logits.shape[1] - start]), 99),
    )
    limit = len(model.tokenizer("Lyon\nNice x", add_special_tokens=False)["input_ids"])
    row = ml.capture(model, [ml.Question("Capital?", ["Paris"])], max_new_tokens=limit).frame.iloc[0]
    assert (row.answer, row.stop, row.known) == (answer, stop, False)


def test_entropy_of_one_hot_uniform_and_masked_logits():
    logits = torch.tensor([[0, -math.inf, -math.inf, -math.inf], [3, 3, 3, 3], [1, 1, -math.inf, -math.inf]])
    result = Distribution.of(logits.bfloat16(), 2)
    assert result.entropy.tolist() == pytest.approx([0, math.log(4), math.log(2)])
    assert result.varentropy.tolist() == pytest.approx([0, 0, 0], abs=1e-10)


def test_a_question_without_gold_has_no_label(model):
    assert ml.capture(model, ["Who?"], max_new_tokens=1).frame.known.isna().all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"questions": []}, "no questions"),
        ({"questions": ["Who?", "why " * 300]}, "Question 1 .* context length"),
        ({"max_new_tokens": 0}, "max_new_tokens"),
        ({"token_budget": 1.5}, "token_budget"),
        ({"hooks": ["blocks.9.hook_mlp_out"]}, "no hook named"),
        ({"hooks": ["blocks.0.attn.hook_pattern"]}, "one vector"),
        ({"prompt": "Q: {question}"}, "must be a Prompt"),
        ({"model": "gpt2"}, "load_model"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(options, message, model, tmp_path):
    with pytest.raises(ml.MetalocusError, match=message):
        ml.capture(**{"model": model, "questions": ["Who?"], "path": tmp_path / "cache"} | options)
    assert not (tmp_path / "cache").exists()


def test_a_template_needs_its_slot():
    with pytest.raises(ml.MetalocusError, match="has no"):
        ml.Prompt("Q: {q}")


def test_a_template_that_writes_the_date_gives_the_same_prompt_every_day(folder):
    model = ml.load_model(folder("llama", template="{{ strftime_now('%d %b %Y') }}" + zoo.CHATML))
    assert text_of(model, "Who?", None).startswith("26 Jul 2024")
