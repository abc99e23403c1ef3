"""The graders of worked numbers and of choices."""

import os
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from metalocus import MetalocusError, Question, grade
from metalocus.grading import formulas

TREES = ["Oak", "Silver birch", "Birch", "None of the above"]


@pytest.mark.parametrize(
    ("gold", "answer", "right"),
    [
        ("14", "7 * 2 = 14, and 14 + 3 = 17. The answer is 17.", False),
        ("14", "The answer is 14, since there are 2 rows.", True),
        ("14", "The answer is 7 * 2 = 14.", True),
        ("14", "The answer is 14 (7 * 2 = 14) in 3 rows.", True),
        ("14", "There are 7 in each, so she has 14 pears, one for each guest.", True),
        ("14", "She has fourteen.", True),
        ("14", "Answer: 14\nI took 7 twice.", True),
        ("14", "The area is 14 cm^2.", True),
        ("14", "It is 13 or 14.", False),
        ("14", "It is not 14.", False),
        ("14", "It is -14.", False),
        ("14", "20-6 is 14", True),
        ("14", "I cannot tell.", False),
        ("14", "<think>It is 14.</think>15", False),
        ("14", "<think>It is 14", None),
        ("2400", r"So \boxed{2,400} pens, in 3 boxes.", True),
        ("2,400", "#### $2400.00", True),
        ("8.0", "8", True),
        ("2.5", "Es sind 2,5 Stunden.", True),
        ("1,2", r"\boxed{2,1}", True),
        ("18000", "It costs $18k.", True),
        ("2", "It costs $2 bn.", False),
        ("0.4", r"\boxed{\frac{2}{5}}", True),
        ("1/3", "0.33333", True),
        ("1/3", "0.3", False),
        ("1000000", "1,000,001", False),
        ("40", "It rose by 40%.", True),
        ("20000.25", "The answer is 20001.75", False),
        ("7250", r"She pays \(7\,250\) dollars.", True),
        ("7", r"\boxed{7,\!250}", False),
        ("2.5", r"\boxed{2\frac{1}{2}}", True),
        ("6", r"\boxed{6\pi}", False),
        ("5", r"\boxed{5!}", False),
        ("5", "It takes 5 m.", True),
        (r"3\sqrt{2}", r"After 4 steps we have $\sqrt{18}$.", True),
        (r"3\sqrt{2}", "It is 3√2.", True),
        (r"3\sqrt{2}", r"\boxed{2}", False),
        ("(1, 4)", "So the point is (1, 4).", True),
        ("(1, 4)", r"\boxed{(4, 1)}", False),
        ("(1, 4]", r"\boxed{[1, 4)}", False),
        ("x + y", r"\boxed{y + x}", True),
        (r"\text{even}", r"\boxed{\text{even}}", True),
        (r"\text{even}", r"\boxed{\text{odd}}", False),
        ("3", "答えは3個です。5から2を引きます。", True),
    ],
)
def test_number(gold, answer, right):
    assert grade(Question("How many?", [gold]), answer, "number") is right


def test_a_formula_that_never_ends_is_wrong_and_the_next_is_graded_even_off_the_main_thread(monkeypatch):
    question = Question("How many?", [r"\sqrt{49}"])
    with ThreadPoolExecutor(1) as pool:
        with monkeypatch.context() as patched:
            patched.setattr(formulas, "SECONDS", 0.5)
            assert pool.submit(grade, question, r"\boxed{9^{9^{9^{9}}}}", "number").result() is False
        assert pool.submit(grade, question, r"\boxed{3 + 4}", "number").result() is True


def test_a_worker_that_was_killed_between_formulas_costs_no_label():
    question = Question("How many?", [r"\sqrt{64}"])
    assert grade(question, r"\boxed{4 + 4}", "number") is True
    process = formulas._worker_of(os.getpid())._process
    process.kill()
    process.wait()
    assert grade(question, r"\boxed{5 + 3}", "number") is True


@pytest.mark.parametrize("frame", [r"\boxed{%s}", r"\boxed{\text{%s} + 1}", r"The answer is $\operatorname{%s}(1)$"])
def test_what_a_model_wrote_is_never_run(frame, tmp_path):
    code = f"open('{tmp_path / 'ran'}', 'w')"
    assert grade(Question("How many?", [r"\sqrt{2}"]), frame % code, "number") is False
    assert not (tmp_path / "ran").exists()


@given(st.integers(-(10**7), 10**7), st.integers(0, 999), st.sampled_from(["{}", "{:,}", "{}.0"]))
def test_only_the_result_counts(result, step, written):
    answer = f"First there are {step}. The answer is {written.format(result)}, after {step} steps."
    for gold in (result, step, result + Fraction(1, 2)):
        assert grade(Question("How many?", [str(gold)]), answer, "number") == (gold == result)


@pytest.mark.parametrize(
    ("answer", "place"),
    [
        ("C", 2),
        ("c)", 2),
        ("**B**", 1),
        ("Answer: A", 0),
        ("The correct answer is (C) Birch.", 2),
        ("B. Silver", 1),
        ("silver birch", 1),
        ("It is a birch.", 2),
        ("It must be the silver birch, I think.", 1),
        ("A likely one is the birch.", 2),
        ("None of the above.", 3),
        ("D. None of the above", 3),
        ("Not the oak, but the birch.", 2),
        ("C. It has white bark, unlike the oak.", 2),
        ("<think>A</think>B", 1),
        ("The oak is dark.\n\nAnswer: C", 2),
        ("Answer: B\nNo, wait.\nANSWER: A", 0),
        ("Oaks are dark. The correct option is C.", 2),
        ("I pick option A here.", 0),
        ("Not oak <answer>C</answer>", 2),
        ('{"why": "it is no oak", "answer": "C"}', 2),
        (r"\boxed{\text{B}}", 1),
        ("The answer is (A) and (B).", None),
        ("A. Birch", None),
        ("A or B", None),
        ("A. Oak B. Silver birch C. Birch", None),
        ("I don't know.", None),
        ("E", None),
        ("", None),
    ],
)
def test_choice(answer, place):
    for gold, (letter, text) in enumerate(zip("ABCD", TREES, strict=True)):
        for alias in (letter, text, f"{letter}. {text}"):
            assert grade(Question("Which tree?", [alias], choices=TREES), answer) is (gold == place), alias


def test_another_grader_can_be_named_for_choices_and_they_may_be_in_the_text():
    assert grade(Question("Which tree?", ["Oak"], choices=TREES), "A", "alias") is False
    assert grade(Question("Which tree?\nA. Oak\nB. Elm", ["Elm"]), "B", "choice") is True


def test_an_answer_from_the_passage_counts():
    question = Question("Where was she from?", ["Ghent"], context="The mill was built by a weaver from Ghent.")
    assert (grade(question, "She was from Ghent."), grade(question, "The mill")) == (True, False)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: Question("Which?", ["E"], choices=TREES), "choices end at D"),
        (lambda: Question("Which?", ["A"], choices=["B", "A"]), "one choice's letter and another's text"),
        (lambda: Question("Which?", choices="AB"), "list of texts"),
        (lambda: grade(Question("Which?", ["Elm"], choices=TREES), "A"), "none of the choices"),
        (lambda: grade(Question("Which?", ["Elm"]), "A", "choice"), "no choices"),
        (lambda: grade(Question("Which?", ["Elm"]), "3", "number"), "no number"),
    ],
)
def test_gold_that_a_grader_cannot_use_is_refused(make, words):
    with pytest.raises(MetalocusError, match=words):
        make()
