"""Labels: from a numbered set of grading rules, or from a user's own values."""

import inspect
import reprlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import pandas as pd

from metalocus.errors import InputError, warn
from metalocus.questions import grading, grading_format1
from metalocus.questions.question import Question

Labels = dict[str, list[bool | None]]
Grader = Callable[[Question, str], Any]

GRADING_RULES = 2
GRADERS: dict[int, dict[str, Grader]] = {
    1: {"alias": grading_format1.contains_alias, "exact": grading_format1.exact_match},
    2: {"alias": grading.contains_alias, "exact": grading.exact_match},
}


def grade(questions: Sequence[Question], answers: Sequence[str], rules: int) -> Labels:
    return {
        "known": list(map(GRADERS[rules]["alias"], questions, answers)),
        "exact_match": list(map(GRADERS[rules]["exact"], questions, answers)),
    }


def count_changed(questions: Sequence[Question], answers: Sequence[str], known: Sequence[Any], rules: int) -> int:
    """How many of the labels `known` those rules would give otherwise."""
    stored = [None if pd.isna(label) else bool(label) for label in known]
    regraded = map(GRADERS[rules]["alias"], questions, answers)
    return sum(then != now for then, now in zip(stored, regraded, strict=True))


def warn_if_outdated(path: object, questions: Sequence[Question], answers: Sequence[str], labels: Labels) -> None:
    if changed := count_changed(questions, answers, labels["known"], GRADING_RULES):
        warn(
            f"The cache at {path} is graded by the rules it was made with, and today's would change {changed:,} of "
            f"its {len(questions):,} labels. cache.relabel('alias') regrades it in memory, and Cache.regrade(path) "
            "for good; neither needs the model."
        )


def checked_names(names: Any) -> tuple[str, str]:
    is_listed = pd.api.types.is_list_like(names, allow_sets=False) and not pd.api.types.is_dict_like(names)
    words = list(names) if is_listed else []
    if len(words) != 2 or not all(isinstance(word, str) for word in words) or words[0] == words[1]:
        raise InputError(f"names must be two different words, such as ('real', 'invented'), not {names!r}.")
    return words[0], words[1]


def checked_grader(grader: Grader) -> Grader:
    try:
        inspect.signature(grader).bind("question", "answer")
    except (TypeError, ValueError):
        raise InputError(f"A grader must take a question and an answer, which {grader!r} does not.") from None
    return grader


def as_booleans(values: Sequence[Any], names: tuple[str, str]) -> list[bool | None]:
    """True for the first group, however a file or a user spells it."""
    meaning: dict[object, bool] = {True: True, False: False, "true": True, "false": False}
    meaning |= {names[0].casefold(): True, names[1].casefold(): False}

    def read(value: Any) -> bool | None:
        if pd.isna(value) is True:
            return None
        key = value.strip().casefold() if isinstance(value, str) else value
        if not isinstance(key, Hashable) or key not in meaning:
            raise InputError(f"The label {reprlib.repr(key)} is none of True, False, {names[0]!r} and {names[1]!r}.")
        return meaning[key]

    return [read(value.item() if getattr(value, "ndim", None) == 0 else value) for value in values]
