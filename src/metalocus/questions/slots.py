"""Checking a prompt's slots against a set of questions, before any is asked."""

import re
from collections.abc import Callable, Collection, Sequence

from metalocus.errors import InputError
from metalocus.questions.prompt import FIELD_SLOTS, Prompt
from metalocus.questions.question import Question

_LIKE_A_SLOT = re.compile(r"\\\w+(?:\{[^{}]*\})+|\{\{.*?\}\}|\{([^\W\d][\w-]+)\}")  # but not TeX, nor doubled braces


def row_name(number: int, question: Question) -> str:
    return f"Question {number} ({question.text[:40]!r})"


def checked_slots(prompt: Prompt, questions: Sequence[Question], required: Collection[str] = ()) -> list[str]:
    """The slots that are filled. Each is one that some question has, and then every question must have it."""
    if not prompt.braces:
        return []
    filled = list(map(prompt.slots, questions))
    columns = {name for question in questions for name in question.extra}.union(FIELD_SLOTS, required, *filled)
    names = [name for name in prompt.braces if name in columns]
    for name in names:
        if lacking := [number for number, own in enumerate(filled) if name not in own]:
            raise InputError(
                f"{row_name(lacking[0], questions[lacking[0]])} has no {name!r}, which the prompt uses "
                f"({len(lacking):,} of {len(questions):,} have none). Fill it in, or take {{{name}}} out of the prompt."
            )
        holds_gold = [_is_gold(own[name], q) for own, q in zip(filled, questions, strict=True) if q.aliases]
        if holds_gold and all(holds_gold) and name not in FIELD_SLOTS:
            raise InputError(f"The column {name!r} holds the gold answer, so {{{name}}} would show it to the model.")
    return names


def warn_of_unfilled(
    prompt: Prompt, questions: Sequence[Question], filled: Collection[str], warn: Callable[[str], None]
) -> None:
    names = filter(None, _LIKE_A_SLOT.findall(f"{prompt.template}\n{prompt.system or ''}"))
    unfilled = [name for name in names if name not in (*filled, "question")]
    if not prompt.text_only:
        for name in unfilled:
            warn(
                f"{{{name}}} in the prompt looks like a slot, but it is none of the questions' other columns, so the "
                "model sees it as it is. The gold answer is never filled in."
            )
    elif any(prompt.shown(q) != q or not q.extra.keys().isdisjoint(unfilled) for q in questions):
        warn(
            "This prompt is from a file of format 1, and goes on showing the question's text alone. Today, passages, "
            "turns, choices and columns in slots would be shown too. For that, capture into a new folder and fit again."
        )


def _is_gold(value: str, question: Question) -> bool:
    return value.strip().casefold() in {
        gold.strip().casefold() for gold in (*question.aliases, *question.gold_answers())
    }
