"""How a question is put to a model."""

from collections.abc import Sequence
from dataclasses import dataclass

from metalocus.errors import InputError

SLOT = "{question}"


@dataclass(frozen=True)
class Prompt:
    """The words around each question. `Prompt()` adds none.

    Args:
        template: Text with `{question}` in it. Every other brace is plain text.
        system: An instruction that comes first.
        examples: (question, answer) pairs shown before the question.
        chat: Whether to use the tokenizer's chat template; `None` uses it if there is one.
    """

    template: str = SLOT
    system: str | None = None
    examples: Sequence[tuple[str, str]] = ()
    chat: bool | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.template, str) or SLOT not in self.template:
            raise InputError(f"The template {self.template!r} has no {SLOT}. Put {SLOT} where the question goes.")
        if not isinstance(self.system, str | None):
            raise InputError(f"system must be text or None, not {self.system!r}.")
        if self.chat not in (None, True, False):
            raise InputError(f"chat must be True, False or None, not {self.chat!r}.")
        if not isinstance(self.examples, list | tuple) or not all(map(_is_example, self.examples)):
            raise InputError("examples must be a list of (question, answer) pairs of text.")
        object.__setattr__(self, "examples", tuple((question, answer) for question, answer in self.examples))

    def fill(self, question: str) -> str:
        return self.template.replace(SLOT, question)


def _is_example(example: object) -> bool:
    return isinstance(example, list | tuple) and len(example) == 2 and all(isinstance(s, str) for s in example)


INSTRUCTION = "Answer the question with the answer alone, in as few words as possible."
EXAMPLES = (
    ("Which planet has the Great Red Spot?", "Jupiter"),
    ("Who composed the opera The Magic Flute?", "Mozart"),
    ("Which river flows through Basel?", "Rhine"),
)


def default_prompt(*, chat: bool) -> Prompt:
    """The prompt after which the first generated token is the answer's first; see docs/methods.md."""
    template = SLOT if chat else f"Question: {SLOT}\nAnswer:"
    return Prompt(template, INSTRUCTION, EXAMPLES, chat)
