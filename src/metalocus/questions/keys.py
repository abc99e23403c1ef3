"""Hashes of questions: of all that the model sees of one, and of what makes two of them the same question."""

import hashlib
import json

from metalocus.questions.prompt import Prompt
from metalocus.questions.question import Question


def key_of(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def setting_of(question: Question, prompt: Prompt | None = None) -> str:
    """What the model sees beside the question's text, as JSON; empty if that is nothing."""
    slots = prompt.slots(question) if prompt else {}
    question = prompt.shown(question) if prompt else question
    parts = [question.context, question.history, question.choices, slots]
    return json.dumps(parts, sort_keys=True) if any(parts) else ""


def row_key(question: Question, prompt: Prompt) -> str:
    """What ties a question to its row in a shard. For a text alone, it is the hash of that text."""
    setting = setting_of(question, prompt)
    if not setting and question.response is None:
        return key_of(question.text)
    return key_of(json.dumps([question.text, setting, question.response]))[::-1]  # so that no text can have it


def identity_of(question: Question, prompt: Prompt | None = None) -> str:
    """Equal for questions that differ only in case, spacing, final punctuation or a supplied response."""
    return key_of(" ".join(question.text.casefold().split()).rstrip("?.! ") + setting_of(question, prompt))[:16]
