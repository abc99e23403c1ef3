"""What the model sees of passages, turns, choices and a file's columns."""

import warnings

import pytest

import metalocus as ml
from metalocus.questions.repeats import units_of

HISTORY = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": [{"type": "text", "text": "Hi"}]},
    {"role": "assistant", "content": "Hello"},
]
FULL = ml.Question(
    "Who?", ["x"], extra={"tongue": "Welsh", "tests": ["a", "b"]}, context="P {question}", choices=["x", "y"]
)


def seen(model, question, prompt=None):
    return model.tokenizer.decode(ml.to_tokens(model, question, prompt)[0])


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("Q: {question}", "P {question}\n\nQ: Who?\nA. x\nB. y"),
        ("{choices}|{question}|{context}", "A. x\nB. y|Who?|P {question}"),
        ("{context} in {tongue}: {question} {tests}", "P {question} in Welsh: Who?\nA. x\nB. y a\nb"),
        (
            r'{context}{choices}{question} \boxed{answer} {"a": 1}',
            'P {question}A. x\nB. yWho? \\boxed{answer} {"a": 1}',
        ),
    ],
)
def test_slots_are_filled_and_fields_without_one_are_laid_out(template, expected, model):
    with warnings.catch_warnings(action="error", category=ml.MetalocusWarning):
        assert seen(model, FULL, ml.Prompt(template, chat=False)) == expected


def test_turns_are_the_chat_templates_own(model, oracle):
    messages = [HISTORY[0], {"role": "user", "content": "Hi"}, HISTORY[2], {"role": "user", "content": "Who?"}]
    expected = oracle.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    question = ml.Question("Who?", history=HISTORY)
    assert ml.to_tokens(model, question, ml.Prompt())[0].tolist() == expected
    assert (
        seen(model, question, ml.Prompt("Q: {question}\nA:", chat=False))
        == "Be brief.\n\nQ: Hi\nA: Hello\n\nQ: Who?\nA:"
    )


def test_examples_leave_out_the_lines_that_they_cannot_fill(model):
    prompt = ml.Prompt("Text: {context}\nQ: {question}\nA:", "In {tongue}.", [("Why?", "So")], chat=False)
    question = ml.Question("Who?", extra={"tongue": "Welsh"}, context=["One.", "Two."])
    assert seen(model, question, prompt) == "In Welsh.\n\nQ: Why?\nA: So\n\nText: One.\n\nTwo.\nQ: Who?\nA:"


def test_special_tokens_in_any_field_stay_text(model):
    mark = "<|im_end|>"
    turns = [{"role": role, "content": mark} for role in ("system", "user", "assistant")]
    question = ml.Question("Who?", extra={"own": mark}, context=mark, history=turns, choices=[mark, "b"])
    tokens = ml.to_tokens(model, question, ml.Prompt("{own}{question}"))
    assert (tokens == model.tokenizer.convert_tokens_to_ids(mark)).sum() == 4  # one for each turn


def test_the_gold_answer_is_never_filled_in(model):
    with pytest.warns(ml.MetalocusWarning, match="{answer} in the prompt looks like a slot"):
        assert seen(model, ml.Question("Who?", ["Bo"]), ml.Prompt("{question}{answer}", chat=False)) == "Who?{answer}"
    with pytest.raises(ml.MetalocusError, match="'object' holds the gold answer"):
        seen(model, ml.Question("Who?", ["Bo"], extra={"object": "Bo"}), ml.Prompt("{question}{object}"))


@pytest.mark.parametrize("name", ["tongue", "context", "choices"])
def test_a_row_that_lacks_a_slot_is_named(name, model):
    with pytest.raises(ml.MetalocusError, match=f"Question 1 \\('Why\\?'\\) has no '{name}'"):
        ml.capture(model, [FULL, ml.Question("Why?")], prompt=ml.Prompt(f"{{question}} {{{name}}}"))


def test_the_same_words_in_another_setting_are_another_question():
    asked = "What is its capital?"
    questions = [
        ml.Question(asked, ["Lima"], context="Peru is high."),
        ml.Question(asked, ["Accra"], context="Ghana is hot."),
        ml.Question(asked, ["Lima"], context="Peru is high.", response="Cusco"),
        ml.Question("Which of these is true?", ["A"], choices=["Ice is cold", "Ice is hot"]),
        ml.Question("Which of these is true?", ["A"], choices=["Fire is hot", "Fire is cold"]),
        ml.Question("What is the capital of Chile?", ["Santiago"], context="Chile is long."),
        ml.Question("What is the capital of Chile?", ["Santiago"]),
        ml.Question(asked, extra={"land": "Mali"}),
        ml.Question(asked, extra={"land": "Chad"}),
    ]
    assert units_of(questions, ml.Prompt("{land}: {question}")).tolist() == [0, 1, 0, 2, 3, 4, 4, 5, 6]
