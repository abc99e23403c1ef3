"""The renderer alone, which needs a tokenizer and no weights."""

import warnings
from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

import metalocus as ml
from metalocus.text.render import Renderer, TextModel
from tests import zoo

PLAIN_TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"


@cache
def published(name):
    return AutoTokenizer.from_pretrained(
        {"gpt2": "openai-community/gpt2", "smol": "HuggingFaceTB/SmolLM2-135M-Instruct"}[name]
    )


def renderer(tokenizer, prompt=None, *, name="model", ends=None):
    return Renderer(TextModel(name, tokenizer, 1024, None, frozenset(ends or [tokenizer.eos_token_id])), prompt)


def warnings_of(text, *questions):
    with warnings.catch_warnings(record=True, action="always") as caught:
        for question in questions or ["Who?"]:
            text.encode([question])
    return [str(warning.message) for warning in caught if warning.category is ml.MetalocusWarning]


def test_a_trailing_space_gets_one_warning_and_keeps_its_tokens():
    spaced = renderer(published("gpt2"), ml.Prompt("Q: {question}\nA: "))
    (message,) = warnings_of(spaced, "Who?", "Why?")
    assert "ends in a space" in message
    assert spaced.encode(["Who?"])[0].tolist() == published("gpt2").encode("Q: Who?\nA: ")
    assert warnings_of(renderer(published("gpt2"), ml.Prompt()), "The capital of France is ")
    assert not warnings_of(renderer(published("gpt2"), ml.Prompt("Q: {question}\nA:")), "Who? ")
    assert not warnings_of(renderer(published("smol"), ml.Prompt("{question} ")))  # inside the user's turn


@pytest.mark.parametrize("template", [zoo.CHATML, zoo.NO_SYSTEM, PLAIN_TEMPLATE])
def test_text_that_holds_the_chat_template_gets_a_warning(template):
    tokenizer = zoo.tokenizer(template)

    def wrapped(text):
        message = {"role": "user", "content": text}
        return tokenizer.apply_chat_template([message], tokenize=False, add_generation_prompt=True)

    def warned(prompt, *questions):
        return any("already holds" in m for m in warnings_of(renderer(tokenizer, prompt), *questions))

    assert warned(None, wrapped("Who?"))
    assert warned(ml.Prompt(chat=False), wrapped("Who?"))
    assert warned(ml.Prompt(wrapped("{question}")))
    assert not warned(ml.Prompt(wrapped("{question}"), chat=False))
    assert not warned(None, "Is <|im_end|> special?", "What does [INST] mean?", "user: who is this?")


@pytest.mark.parametrize(
    ("name", "ends", "chat", "expected"),
    [
        ("Qwen/Qwen2.5-0.5B", [1], None, True),  # it declares its end of text, and not <|im_end|>
        ("someone/Model-7B-Base", [1, 3], None, True),
        ("Qwen/Qwen2.5-0.5B", [1], True, False),
        ("Qwen/Qwen2.5-0.5B", [1], False, False),
        ("Qwen/Qwen3-0.6B", [3], None, False),
        ("google/gemma-2-9b-it", [1], None, False),
    ],
)
def test_a_base_model_with_a_chat_template_gets_a_warning(name, ends, chat, expected):
    text = renderer(zoo.tokenizer(zoo.CHATML), ml.Prompt(chat=chat), name=name, ends=ends)
    assert any("base model" in message for message in warnings_of(text)) == expected


class MistralCommonBackend:
    """What transformers' class of this name offers: no Jinja template, and no special token read from text."""

    bos_token_id, eos_token_id, chat_template = 0, 1, None

    def __init__(self):
        inner = zoo.tokenizer(None)
        self.decode, self.convert_ids_to_tokens = inner.decode, inner.convert_ids_to_tokens
        self.encode = lambda text, add_special_tokens: inner.encode(text, split_special_tokens=True)

    def apply_chat_template(self, messages, return_dict):
        return [0, *(token for message in messages for token in (2, *self.encode(message["content"], False), 3))]


def test_a_mistral_common_tokenizer_writes_its_own_ids():
    tokenizer, question = MistralCommonBackend(), "Is </s> special?"
    chat, base = (renderer(tokenizer, ml.Prompt(chat=chat)) for chat in (None, False))
    assert chat.encode([question])[0].tolist() == [0, 2, *tokenizer.encode(question, False), 3]
    assert base.encode([question])[0].tolist() == [0, *tokenizer.encode(question, False)]
    assert chat.stop_ids == [1]


def test_parts_of_a_character_are_readable():
    text, ids = renderer(published("gpt2")), published("gpt2").encode("Is 本 a book?")
    assert text.show(ids, running=True) == ["Is", " 本(1/2)", "本(2/2)", " a", " book", "?"]
    assert text.show(ids)[1:3] == [" <0xE6><0x9C>", "<0xAC>"]


@given(st.lists(st.integers(0, 383), max_size=12), st.booleans())
def test_any_tokens_show_without_a_replacement_character(ids, running):
    shown = renderer(tiny()).show(ids, running=running)
    assert "\ufffd" not in "".join(shown)
    for token, ours in zip(ids, shown, strict=True):
        assert ours == (theirs := tiny().decode([token])) or (ours and "\ufffd" in theirs)


@cache
def tiny():
    return zoo.tokenizer(None)


@pytest.mark.parametrize(
    ("name", "prompt", "written"),
    [("gpt2", None, " Ouagadougou"), ("gpt2", ml.Prompt("{question}\n"), "Ouagadougou"), ("smol", None, "Ouagadougou")],
)
def test_answer_tokens_continue_the_prompt(name, prompt, written):
    tokenizer = published(name)
    text = renderer(tokenizer, prompt)
    asked = text.encode(["Where?"])[0].tolist()
    assert asked + text.answer_tokens("Ouagadougou") == tokenizer.encode(tokenizer.decode(asked) + written)
    assert text.answer_tokens(" Mary") == tokenizer.encode(" Mary")


@pytest.mark.parametrize(
    ("aliases", "counted", "not_counted"),
    [
        (["paris"], [" Paris", "Paris"], [" P", " The"]),
        (["PARIS"], [" Paris"], [" P"]),
        (["ouagadougou"], [" Ou"], [" O"]),
        (["fbi"], [" FBI"], [" F"]),
        (["Zürich"], [" Zurich", " Z"], []),
        (["2"], [" 2", " two", " Two"], [" T"]),
        (["seven"], [" 7", " Seven"], []),
        (["-7"], [" -"], [" 7", " seven"]),
        (["1,000"], [" 1", " 1000"], []),
        (["the beatles", "Beatles"], [" Beatles"], [" The", " the"]),
        (["The Hague"], [" The", " Hague"], []),
        (['"Hamlet"', "Macbeth"], [" Ham", " Mac"], [' "']),
        (["IT"], [" IT"], [" It", " it"]),
    ],
)
def test_the_gold_tokens_cover_the_accepted_spellings(aliases, counted, not_counted):
    text = renderer(published("gpt2"))
    found = set(text.show(text.first_tokens(aliases)))
    assert found >= set(counted)
    assert not found & set(not_counted)
