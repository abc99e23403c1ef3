"""Question sets and pairs, from names, files and tables."""

import os
import random
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

from metalocus.errors import InputError
from metalocus.questions.question import Question
from metalocus.questions.readers.cells import plain
from metalocus.questions.readers.roles import PAIR_NAMES, QUESTION_NAMES, Roles
from metalocus.questions.readers.rows import pairs_in, questions_in
from metalocus.questions.readers.sources import BUILT_IN, is_instance, read_table

_FILE_NAME = re.compile(r"[^\n]*\S\.(?:csv|tsv|txt|xlsx?|xlsm|parquet|pq|jsonl?|ndjson)", re.IGNORECASE)


def load_questions(
    source: Any,
    *,
    limit: int | None = None,
    seed: int = 0,
    question: str | Sequence[str] | None = None,
    answers: str | Sequence[str] | None = None,
    category: str | None = None,
    id: str | None = None,
    group: str | None = None,
    context: str | Sequence[str] | bool | None = None,
    history: str | bool | None = None,
    choices: str | Sequence[str] | bool | None = None,
    response: str | None = None,
    known: str | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
) -> list[Question]:
    """Read a set of questions, in the order of its source.

    docs/reference/question-files.md lists formats and column names. Wherever a keyword names a column, a dotted path
    such as `"run.generation"` names a field within one.

    Args:
        source: `"facts"`, `"triviaqa"`, a path, a DataFrame, a `datasets.Dataset` or a list of records.
        limit: Keep a random sample of this size. With one seed, a smaller sample is part of every larger one.
        seed: Chooses the sample.
        question: The column of questions, if it has an unusual name. Each of a list goes on a line of its own.
        answers: The column, or columns, of gold answers.
        category: The column of categories.
        id: The column of ids.
        group: The column that marks questions as one unit in the statistics. It is read only when named.
        context: The column, or columns, of passages. `False` reads none, as it does for the next two.
        history: The column of earlier turns.
        choices: The column of lists of choices, or a column for each choice.
        response: The column of answers written elsewhere, to be scored. It is read only when named.
        known: The column of ready labels. It is read only when named.
        encoding: For text that is not UTF-8, UTF-16 or Windows-1252.
        sheet: The sheet of a workbook that has several.

    Example:
        >>> rows = [{"query": "Who wrote Emma?", "gold": ["Jane Austen", "Austen"]}]
        >>> ml.load_questions(rows)[0].aliases
        ('Jane Austen', 'Austen')
    """
    if limit is not None and (not isinstance(limit, Integral) or isinstance(limit, bool) or limit < 1):
        raise InputError(f"limit must be a whole number of at least 1, or None for all questions, not {limit!r}.")
    if not isinstance(seed, Integral):
        raise InputError(f"seed must be a whole number, not {seed!r}.")
    if isinstance(source, list | tuple) and any(isinstance(item, Question) for item in source):
        return _sample(as_questions(source), limit, seed)
    chosen = {"question": question, "answers": answers, "category": category, "id": id, "group": group}
    chosen |= {"context": context, "history": history, "choices": choices, "response": response, "known": known}
    roles = Roles("load_questions", QUESTION_NAMES, chosen, ("question", "answer"))
    questions = questions_in(read_table(source, roles, encoding=encoding, sheet=sheet), roles)
    if isinstance(source, str) and source == "triviaqa":
        questions = _without_repeats(questions)
    return _sample(questions, limit, seed)


def load_pairs(
    source: Any,
    *,
    known: str | None = None,
    unknown: str | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
) -> list[tuple[Question, Question]]:
    """Read a (known, unknown) pair from each row of a file, a DataFrame or a `datasets.Dataset`.

    The columns are `known` and `unknown`, unless the keywords name others, and optionally `category`,
    `known_answer` and `unknown_answer`. `encoding` and `sheet` are as for `load_questions`.
    """
    roles = Roles("load_pairs", PAIR_NAMES, {"known": known, "unknown": unknown}, ("known", "unknown"))
    return pairs_in(read_table(source, roles, encoding=encoding, sheet=sheet), roles)


def as_questions(value: Any) -> list[Question]:
    """Questions from strings, from `Question`s, or from anything that `load_questions` takes.

    A lone string is one question, unless it names a built-in set or a file.
    """
    if isinstance(value, Question):
        return [value]
    if isinstance(value, str):
        is_file = os.path.isfile(value)  # noqa: PTH113 (Path.is_file raises on a long text)
        names_source = value in BUILT_IN or is_file or _FILE_NAME.fullmatch(value)
        return load_questions(value) if names_source else [Question(value)]
    is_table = is_instance(value, "pandas", "DataFrame") or is_instance(value, "datasets", "Dataset")
    if is_table or isinstance(value, Mapping | bytes) or not isinstance(value, Iterable):
        return load_questions(value)
    if getattr(value, "ndim", 1) == 0:
        return as_questions([value])
    items = [plain(item) for item in value]
    if not items:
        raise InputError("There are no questions. Pass at least one.")
    if all(isinstance(item, Mapping) for item in items):
        return load_questions(items)
    questions = []
    for position, item in enumerate(items):
        try:
            questions.append(item if isinstance(item, Question) else Question(item))
        except InputError as error:
            raise InputError(f"questions[{position}]: {error}") from None
    return questions


def _without_repeats(questions: list[Question]) -> list[Question]:
    """TriviaQA's `rc` joins its web and Wikipedia sets, which share most of their questions."""
    kept: dict[str, Question] = {}
    for question in questions:
        text = " ".join(question.text.casefold().split())
        first = kept.get(text, question)
        kept[text] = replace(first, aliases=tuple(dict.fromkeys(first.aliases + question.aliases)))
    return list(kept.values())


def _sample(questions: list[Question], limit: int | None, seed: int) -> list[Question]:
    if limit is None:
        return questions
    generator = random.Random(int(seed))  # only random() gives the same numbers in every version of Python
    draws = [generator.random() for _ in questions]
    return [questions[i] for i in sorted(sorted(range(len(questions)), key=draws.__getitem__)[:limit])]
