"""Which of the answers that were sampled for one question are the same answer."""

from collections.abc import Hashable, Sequence

from metalocus.grading.choice import picked_choices
from metalocus.grading.final import final_answer
from metalocus.grading.meaning import entailment_model_of, mean_the_same
from metalocus.grading.number import result_key
from metalocus.grading.words import normalize
from metalocus.questions.question import Question


def answer_groups(questions: Sequence[Question], answers: Sequence[Sequence[str]], grader: object) -> list[list[int]]:
    """For each question, the group of each of its answers. Groups are numbered from 0, as they first appear.

    Answers are in one group if their final answers are equal once normalised, pick the same choice or, under
    `"number"`, have the same result. Under `"meaning"`, groups whose answers entail each other are then joined.
    """
    groups = []
    for question, own in zip(questions, answers, strict=True):
        first_with: dict[Hashable, int] = {}
        groups.append([first_with.setdefault(_key(question, answer, grader), at) for at, answer in enumerate(own)])
    if model := entailment_model_of(grader):
        _join_by_meaning(questions, answers, groups, model)
    return [[sorted(set(own)).index(first) for first in own] for own in groups]


def _key(question: Question, answer: str, grader: object) -> Hashable:
    if (final := final_answer(question, answer)) is None:
        return "unfinished", answer
    if grader == "number" and (result := result_key(final)) is not None:
        return "result", result
    if question.choices and (picked := picked_choices(question, final)):
        return "choice", picked[0]
    text = final.text.partition("\n")[0] if final.found == "announced" else final.text
    return normalize(text) or text


def _join_by_meaning(
    questions: Sequence[Question], answers: Sequence[Sequence[str]], groups: list[list[int]], model: str
) -> None:
    """A group is named by its first answer. In each round, every question's next group takes in its later equals."""
    waiting = {row: sorted(set(own)) for row, own in enumerate(groups) if not questions[row].choices}
    while trials := [(row, firsts[0], later) for row, firsts in waiting.items() for later in firsts[1:]]:
        texts = [(questions[row], answers[row][first], answers[row][later]) for row, first, later in trials]
        waiting = {row: [] for row in waiting}
        for (row, first, later), is_same in zip(trials, mean_the_same(texts, model), strict=True):
            if is_same:
                groups[row] = [first if group == later else group for group in groups[row]]
            else:
                waiting[row].append(later)
