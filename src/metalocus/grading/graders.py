"""The graders by name, and `grade`, which asks one about one answer. docs/concepts/grading.md states their rules."""

import inspect
import reprlib
from collections.abc import Callable
from typing import Any

from metalocus.errors import InputError, MetalocusError
from metalocus.grading.alias import asserts_alias, is_alias
from metalocus.grading.choice import picks_gold_choice
from metalocus.grading.final import final_answer
from metalocus.grading.meaning import entailment_model_of, mean_gold
from metalocus.grading.number import arrives_at_gold
from metalocus.grading.words import normalize
from metalocus.questions.question import Question

__all__ = ["GRADERS", "Grader", "checked_grader", "grade", "is_grader_name", "normalize"]

Grader = Callable[[Question, str], bool | None]

_RULES = {"alias": asserts_alias, "exact": is_alias, "number": arrives_at_gold, "choice": picks_gold_choice}
GRADERS = (*_RULES, "meaning")


def grade(question: Question, answer: str, grader: str | Grader | None = None) -> bool | None:
    """Whether an answer is right; `None` if there is no gold answer, or the answer is an unfinished thought.

    Args:
        question: The question, with its gold answers.
        answer: What the model wrote.
        grader: `"alias"` asks whether the answer asserts a gold answer, and `"exact"` whether it is one and no more.
            `"meaning"` also accepts a gold answer in other words, by an entailment model that it downloads;
            `"meaning:NAME"` names another such model. `"number"` compares the number or formula that the answer
            arrives at, and `"choice"` the choice that it picks. A `Judge` asks a language model. A function
            `grader(question, answer)` returns `True`, `False` or `None`. Left out, it is `"choice"` for a question
            with choices, and otherwise `"alias"`.

    Example:
        >>> ml.grade(ml.Question("What is the capital of Peru?", ["Lima"]), "It is Lima, not Cusco.")
        True
        >>> ml.grade(ml.Question("What is 6 times 7?", ["42"]), "6 * 7 = 42, and not 41. The answer is 42.", "number")
        True
    """
    if not isinstance(question, Question):
        raise InputError(f"Pass ml.Question(text, gold_answers) as the question, not {reprlib.repr(question)}.")
    if not isinstance(answer, str):
        raise InputError(f"The answer must be text, not {reprlib.repr(answer)}.")
    grader = checked_grader(grader)
    if callable(grader):
        return _by_function(grader, question, answer)
    if model := entailment_model_of(grader):
        by_words = grade(question, answer)
        return mean_gold([question], [answer], model)[0] if by_words is False else by_words
    if not question.aliases or (final := final_answer(question, answer)) is None:
        return None
    name = grader or ("choice" if question.choices else "alias")
    is_gold_to_the_letter = name in ("alias", "exact") and answer.strip() in map(str.strip, question.aliases)
    return is_gold_to_the_letter or _RULES[name](question, final)


def is_grader_name(name: object) -> bool:
    return isinstance(name, str) and (name in GRADERS or entailment_model_of(name) is not None)


def checked_grader(grader: Any) -> str | Grader | None:
    if grader is None or is_grader_name(grader):
        return grader
    if not callable(grader):
        raise InputError(f"grader must be one of {list(GRADERS)}, a Judge or a function, not {reprlib.repr(grader)}.")
    try:
        inspect.signature(grader).bind("question", "answer")
    except (TypeError, ValueError):
        raise InputError(f"A grader must take a question and an answer, which {grader!r} does not.") from None
    return grader


def _by_function(grader: Grader, question: Question, answer: str) -> bool | None:
    try:
        verdict = grader(question, answer)
    except MetalocusError:
        raise
    except Exception as error:
        raise InputError(f"The grader raised {error!r}. Mend it, or have it return None for no label.") from error
    if verdict is None:
        return None
    if getattr(verdict, "ndim", 0) or verdict not in (True, False):
        raise InputError(f"A grader must return True, False or None, not {reprlib.repr(verdict)}.")
    return bool(verdict)
