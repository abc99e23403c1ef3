"""One question, with its gold answers."""

import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from metalocus.errors import InputError
from metalocus.questions.choices import LETTERS, checked_choices, named_by
from metalocus.questions.fields import MAX_TEXT_LENGTH, checked_aliases, checked_text, checked_turns, is_list

__all__ = ["MAX_TEXT_LENGTH", "Question"]

_TEXT_FIELDS = {
    "category": "A category",
    "id": "An id",
    "group": "A group",
    "context": "A passage",
    "response": "A response",
}


@dataclass(frozen=True, repr=False)
class Question:
    """A question to put to a model.

    Args:
        text: The question, exactly as the model should see it.
        aliases: Every answer that counts as right, the usual one first. Without any, the answer is not graded.
        category: The kind of question. Groups are compared within categories.
        id: Your own name for the question.
        extra: A file's other columns, which reach `Cache.frame` and can fill a prompt's slots.
        group: Questions of one group, such as rewordings of one another, are one unit in the statistics.
        context: A passage that the model reads first, or a list of them.
        history: The earlier turns, as OpenAI messages.
        choices: Texts, which are shown with letters. An alias may be the right one's text or its letter.
        response: An answer written elsewhere. It is scored in place of the model's own.
        known: A ready label, which stands in place of a grader's.

    Example:
        >>> ml.Question("Which is a metal?", ["B"], choices=["Neon", "Tin"]).gold_answers()
        ['B', 'Tin']
    """

    text: str
    aliases: tuple[str, ...] = ()
    category: str | None = None
    id: str | None = None
    extra: Mapping[str, Any] = field(default_factory=dict, hash=False)
    _: KW_ONLY
    group: str | None = None
    context: str | None = None
    history: Sequence[Mapping[str, str]] = field(default=(), hash=False)
    choices: Sequence[str] = ()
    response: str | None = None
    known: bool | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.text, str):
            raise InputError(f"A question must be text, not {reprlib.repr(self.text)}.")
        if not self.text.strip():
            raise InputError("A question is blank. Fill it in or remove it.")
        if not isinstance(self.extra, Mapping):
            raise InputError(f"extra must map column names to values, not {reprlib.repr(self.extra)}.")
        if self.known is not None and (is_list(self.known) or self.known not in (True, False)):
            raise InputError(f"known must be True, False or None, not {reprlib.repr(self.known)}.")
        given = {name: getattr(self, name) for name in _TEXT_FIELDS} | {"context": _joined(self.context)}
        vars(self).update(
            {name: checked_text(given[name], what) for name, what in _TEXT_FIELDS.items() if given[name] is not None},
            text=checked_text(self.text, "A question"),
            aliases=checked_aliases(self.aliases),
            extra=dict(self.extra),
            history=checked_turns(self.history),
            choices=checked_choices(self.choices),
            known=None if self.known is None else bool(self.known),
        )
        if given["context"] is None:
            vars(self)["context"] = None
        if self.history and self.history[-1]["role"] == "user":
            raise InputError(
                f"The history of {self.text[:40]!r} ends with the user's turn, so the question would be a second one. "
                "Give that turn as the question, or add the assistant's reply."
            )
        self.gold_choices()

    def __repr__(self) -> str:
        shown = {name: value for name, value in vars(self).items() if value not in (None, (), {})}
        return f"Question({', '.join(f'{name}={value!r}' for name, value in shown.items())})"

    def gold_choices(self) -> list[int]:
        """The places of the right choices."""
        named = (place for alias in self.aliases if self.choices for place in named_by(alias, self.choices))
        return list(dict.fromkeys(named))

    def gold_answers(self) -> list[str]:
        """What a right answer may say, the likeliest first: a choice's letter, then its text, or else the aliases."""
        places = self.gold_choices()
        return [*(LETTERS[at] for at in places), *(self.choices[at] for at in places)] or list(self.aliases)


def _joined(context: Any) -> Any:
    """Several passages as one, and a blank one as none."""
    if is_list(context):
        context = "\n\n".join(checked_text(passage, "A passage") for passage in context)
    return None if isinstance(context, str) and not context.strip() else context
