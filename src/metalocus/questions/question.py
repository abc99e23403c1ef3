"""One question, with its gold answers."""

import reprlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

from metalocus.errors import InputError

MAX_TEXT_LENGTH = 100_000


@dataclass(frozen=True)
class Question:
    """A question to put to a model.

    Args:
        text: The question, exactly as the model should see it.
        aliases: Every answer that counts as right, the usual one first. Without any, the answer is not graded.
        category: The kind of question. Groups are compared within categories.
        id: Your own name for the question.
        extra: A file's other columns, which reach `Cache.frame`.
        group: Questions of one group, such as rewordings of one another, are one unit in the statistics.
    """

    text: str
    aliases: tuple[str, ...] = ()
    category: str | None = None
    id: str | None = None
    extra: Mapping[str, Any] = field(default_factory=dict, hash=False)
    group: str | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        if not isinstance(self.text, str):
            raise InputError(f"A question must be text, not {reprlib.repr(self.text)}.")
        if not self.text.strip():
            raise InputError("A question is blank. Fill it in or remove it.")
        if not isinstance(self.extra, Mapping):
            raise InputError(f"extra must map column names to values, not {reprlib.repr(self.extra)}.")
        object.__setattr__(self, "text", _text(self.text, "A question"))
        object.__setattr__(self, "aliases", _aliases(self.aliases))
        object.__setattr__(self, "category", None if self.category is None else _text(self.category, "A category"))
        object.__setattr__(self, "id", None if self.id is None else _text(self.id, "An id"))
        object.__setattr__(self, "group", None if self.group is None else _text(self.group, "A group"))
        object.__setattr__(self, "extra", dict(self.extra))


def _aliases(value: object) -> tuple[str, ...]:
    if value is None:
        return ()
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
        value = [value]
    texts = [_text(alias, "An answer") for alias in value]
    if isinstance(value, set | frozenset):
        texts.sort()
    return tuple(text for text in texts if text.strip())


def _text(value: object, what: str) -> str:
    if not isinstance(value, str) and not (isinstance(value, Real) and value == value):
        raise InputError(f"{what} must be text, not {reprlib.repr(value)}.")
    text = str(value)
    if len(text) > MAX_TEXT_LENGTH:
        raise InputError(
            f"{what} has {len(text):,} characters and the limit is {MAX_TEXT_LENGTH:,}. Shorten it: {text[:40]!r}..."
        )
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError:
            raise InputError(f"{what} holds half of a Unicode character: {reprlib.repr(text)}. Remove it.") from None
    return text
