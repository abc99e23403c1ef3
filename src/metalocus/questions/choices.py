"""A question's choices: their letters, how they are laid out, and which of them a gold answer names."""

import re
import reprlib
from collections.abc import Sequence
from string import ascii_uppercase as LETTERS
from typing import Any

from metalocus.errors import InputError
from metalocus.questions.fields import checked_text, is_list

_LETTER = re.compile(r"\(?([A-Za-z])[.):]?")


def checked_choices(value: Any) -> tuple[str, ...]:
    if value is None:
        return ()
    if not is_list(value) or isinstance(value, set | frozenset):
        raise InputError(f"choices must be a list of texts, in order, not {reprlib.repr(value)}.")
    choices = tuple(checked_text(choice, "A choice").strip() for choice in value)
    if choices and not 2 <= len(choices) <= len(LETTERS):
        raise InputError(f"A question needs from 2 to {len(LETTERS)} choices, and this has {len(choices)}.")
    if "" in choices:
        raise InputError(f"Choice {LETTERS[choices.index('')]} is blank. Fill it in or remove it.")
    return choices


def lettered(choices: Sequence[str]) -> list[str]:
    return [f"{letter}. {choice}" for letter, choice in zip(LETTERS, choices, strict=False)]


def place_of_letter(text: str) -> int | None:
    """1 for `B`, `b`, `B.` and `(B)`."""
    match = _LETTER.fullmatch(text.strip())
    return LETTERS.index(match[1].upper()) if match else None


def named_by(alias: str, choices: Sequence[str]) -> list[int]:
    """The places of the choices that a gold answer names: by their text, their letter or both."""

    def places_in(texts: Sequence[str]) -> list[int]:
        exactly = [place for place, text in enumerate(texts) if text == alias.strip()]
        return exactly or [place for place, text in enumerate(texts) if _loosely(text) == _loosely(alias)]

    by_text, place = places_in(choices) or places_in(lettered(choices)), place_of_letter(alias)
    if place is None or (by_text and (place in by_text or place >= len(choices) or alias.islower())):
        return by_text
    if place >= len(choices):
        raise InputError(f"The gold answer is {alias!r}, but the choices end at {LETTERS[len(choices) - 1]}.")
    if by_text:
        both = " or ".join(repr(lettered(choices)[at]) for at in (place, by_text[0]))
        raise InputError(f"The gold answer {alias!r} is one choice's letter and another's text. Write {both}.")
    return [place]


def _loosely(text: str) -> str:
    return " ".join(text.casefold().split()).rstrip(".")
