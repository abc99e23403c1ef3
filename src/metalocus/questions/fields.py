"""Checking what a user gives for a question's text, its gold answers and its earlier turns."""

import reprlib
from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any

from metalocus.errors import InputError

MAX_TEXT_LENGTH = 100_000
Turn = dict[str, str]
_ROLES = {"system": "system", "developer": "system", "user": "user", "human": "user"}
_ROLES |= dict.fromkeys(("assistant", "gpt", "model", "bot", "ai"), "assistant")


def checked_text(value: object, what: str) -> str:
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


def checked_aliases(value: object) -> tuple[str, ...]:
    if value is None:
        return ()
    texts = [checked_text(alias, "An answer") for alias in (value if is_list(value) else [value])]  # type: ignore[attr-defined]
    if isinstance(value, set | frozenset):
        texts.sort()
    return tuple(text for text in texts if text.strip())


def checked_turns(messages: Any) -> tuple[Turn, ...]:
    """OpenAI's messages, or ShareGPT's, each as a `role` and a `content` of text."""
    if messages is None:
        return ()
    if not is_list(messages):
        raise InputError(f"The turns must be a list of messages with a role and content, not {reprlib.repr(messages)}.")
    return tuple(map(_turn, messages))


def is_list(value: object) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)


def _turn(message: Any) -> Turn:
    if not isinstance(message, Mapping):
        raise InputError(f"A turn must be a message with a role and content, not {reprlib.repr(message)}.")
    role, content = message.get("role", message.get("from")), message.get("content", message.get("value"))
    if str(role).casefold() not in _ROLES:
        raise InputError(f"A turn has the role {reprlib.repr(role)}. Use 'system', 'user' or 'assistant'.")
    if is_list(content):
        content = "\n".join(map(_part_text, content))
    return {"role": _ROLES[str(role).casefold()], "content": checked_text(content, "A turn's content")}


def _part_text(part: Any) -> str:
    if not isinstance(part, Mapping) or part.get("text") is None:
        raise InputError(f"A turn holds a part that is not text: {reprlib.repr(part)}. Only text can be read.")
    return checked_text(part["text"], "A turn's content")
