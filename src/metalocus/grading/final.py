"""The final answer in a reply, which is all that a grader reads."""

import re
from typing import Literal, NamedTuple

from metalocus.grading.thought_marks import after_thought
from metalocus.questions.boxed import last_boxed
from metalocus.questions.question import Question

_QUESTION_LINE = re.compile(r"\n(?:Q|Question):\s*")
_ENCLOSED = re.compile(
    r"""<answer>([^<]{1,2000})</answer>
      | "(?:final_)?answer":\s?(?:"((?:[^"\\]|\\.){1,2000})"|([^\s,{}\[\]"]{1,50}))""",
    re.IGNORECASE | re.VERBOSE,
)
_ANNOUNCEMENT = re.compile(
    r"""(?<!\#)\#{4}(?=\ ?[-$]?\d) | 答えは | 答案[是为：:]
      | \b(?:answer|(?:correct|right|best)\ (?:option|choice))\**\ ?: | \bfinal\ answer\**(?=\n)
      | (?<!n't\ think\ )(?<!not\ think\ )(?<!if\ )(?<!whether\ )
        \b(?:(?:the|my)\ (?:(?:final|correct|right|best)\ )?answer | (?:correct|right|best)\ (?:option|choice))\ is\b
        (?!\ (?:correct|right|helpful|based|because|not|clear|obvious|well)\b)""",
    re.IGNORECASE | re.VERBOSE,
)


class FinalAnswer(NamedTuple):
    """The text of a final answer, and how it was found. An announced one runs on to the end of the reply."""

    text: str
    found: Literal["enclosed", "announced", "whole"]


def final_answer(question: Question, reply: str) -> FinalAnswer | None:
    """What the last box, tag or JSON field holds, or what follows the last "the answer is", or else the whole reply.

    A thought is never read, so a reply that ends inside its only thought has no final answer.
    """
    if (text := after_thought(reply)) is None:
        return None
    text = _before_another_question(question.text.strip(), text.strip())
    if boxed := last_boxed(text):
        return FinalAnswer(boxed.strip(), "enclosed")
    if enclosed := _ENCLOSED.findall(text):
        text = "".join(enclosed[-1]).strip()
    *before, rest = _ANNOUNCEMENT.split(text)
    if before and rest.strip(" \n:*."):
        return FinalAnswer(rest.lstrip(" \n:*"), "announced")
    return FinalAnswer(text, "announced" if enclosed else "whole")


def _before_another_question(asked: str, reply: str) -> str:
    """A base model goes on to ask itself other questions. A chat model may restate its own before it answers."""
    opening, *turns = _QUESTION_LINE.split(reply, maxsplit=2)
    if turns and turns[0][: len(asked)].lower() == asked.lower():
        return opening + turns[0][len(asked) :]
    return opening
