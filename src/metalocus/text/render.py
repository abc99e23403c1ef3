"""From a question to the model's exact input, and from its output back to an answer."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import torch
import xxhash
from jaxtyping import Bool
from torch import Tensor

from metalocus.errors import InputError, warn
from metalocus.questions.prompt import Prompt, default_prompt
from metalocus.text.mistakes import chat_markup, looks_like_base_model
from metalocus.text.pieces import show_tokens, vocabulary
from metalocus.text.spellings import Spellings
from metalocus.text.writers import Messages, Tokens, as_messages, writer_for


@dataclass(frozen=True)
class TextModel:
    """What writing a prompt needs to know of a model."""

    name: str
    tokenizer: Any
    n_ctx: int
    revision: str | None
    end_ids: frozenset[int]
    """Every end-of-text id that the model declares."""


def shared_length(a: Tokens, b: Tokens) -> int:
    n = min(len(a), len(b))
    differs = a[:n] != b[:n]
    return int(differs.argmax()) if differs.any() else n


class Renderer:
    """A prompt as one model's tokenizer writes it."""

    def __init__(self, model: TextModel, prompt: Prompt | None) -> None:
        if not isinstance(prompt, Prompt | None):
            raise InputError(f"prompt must be a Prompt, such as Prompt(template=...), not {type(prompt).__name__}.")
        self.model = model
        self.tokenizer = model.tokenizer
        self._writer = writer_for(model.tokenizer, model.revision)
        has_template = self._writer.has_template
        self.prompt = prompt or default_prompt(chat=has_template)
        self.chat = has_template if self.prompt.chat is None else self.prompt.chat
        if self.chat and not has_template:
            raise InputError(f"{model.name} has no chat template. Use Prompt(chat=False), or leave prompt out.")
        self._chat_assumed = self.chat and (prompt is None or prompt.chat is None)
        self._warned: set[str] = set()

    @property
    def resolved(self) -> Prompt:
        """The prompt with `chat` decided, so that two spellings of one prompt compare equal."""
        return replace(self.prompt, chat=self.chat)

    @cached_property
    def prefix(self) -> Tokens:
        """The tokens before the question, which every question shares."""
        a, b = self._tokenize(["A", "z"])
        return a[: shared_length(a, b)]

    @cached_property
    def frame(self) -> tuple[int, int]:
        """How many tokens the prompt puts before any question, and how many after it."""
        a, b = self._tokenize(["A", "z"])
        return len(self.prefix), shared_length(a[::-1], b[::-1])

    @cached_property
    def digest(self) -> str:
        """A hash of one fixed question's tokens, which changes with the tokenizer or its chat template."""
        return xxhash.xxh3_64_hexdigest(self._tokenize(["Who?"])[0].tobytes())

    def encode(self, questions: Sequence[str], *, room: int = 0) -> list[Tokens]:
        """Each question's input, refusing any that leaves fewer than `room` positions to answer in."""
        encoded: list[Tokens] = []
        for start in range(0, len(questions), 256):
            encoded += self._tokenize(questions[start : start + 256])
        for number, (question, tokens) in enumerate(zip(questions, encoded, strict=True)):
            if not 0 < len(tokens) <= self.model.n_ctx - room:
                raise InputError(
                    f"Question {number} ({question[:40]!r}) is {len(tokens):,} tokens with its prompt"
                    + (f", plus {room} for the answer" if room else "")
                    + f", but the context length of {self.model.name} is {self.model.n_ctx:,}. "
                    "Shorten the question or the prompt" + (", or lower max_new_tokens." if room else ".")
                )
        self._warn_of_mistakes(questions)
        return encoded

    def answer_tokens(self, text: str) -> list[int]:
        """The tokens in which the model would write exactly `text` as its answer, with the space before it if any."""
        space = "" if text[:1].isspace() else self._reply_frame[0]
        for lead in ("\n", "="):  # something must come first, or SentencePiece adds a space of its own
            before, whole = self._writer.plain(lead), self._writer.plain(lead + space + text)
            if whole[: len(before)] == before:
                return whole[len(before) :]
        return self._writer.plain(space + text)

    def first_tokens(self, answers: Sequence[str]) -> list[int]:
        """The distinct tokens that can begin one of these answers, in any spelling that the grader accepts."""
        return Spellings(self.tokenizer, self.answer_tokens).first_tokens(answers)

    def show(self, ids: Iterable[int], *, running: bool = False) -> list[str]:
        """Each token's text. Bytes that are only part of a character read `<0xE6>`.

        With `running`, the ids are one text, in which the two parts of a character read `日(1/2)` and `日(2/2)`.
        """
        return show_tokens(self.tokenizer, [int(token) for token in ids], running=running)

    def warn_if_thinking(self) -> None:
        if self.chat and re.search(r"<think\w*>\s*$", self._writer.chat_text(self._messages("A"))):
            warn(
                f"The chat template of {self.model.name} opens a thinking block that cannot be turned off, so the "
                "first token is not the answer's. Use Prompt(chat=False) with examples."
            )

    def _tokenize(self, questions: Sequence[str]) -> list[Tokens]:
        if self.chat:
            encoded = self._writer.encode_chats([self._messages(question) for question in questions])
        else:
            encoded = self._writer.encode_texts([self._text(question) for question in questions])
        return [np.array(ids, dtype=np.int32) for ids in encoded]

    def _text(self, question: str) -> str:
        prompt = self.prompt
        shots = [prompt.fill(asked) + self._reply_frame[0] + answer for asked, answer in prompt.examples]
        return "\n\n".join([*filter(None, [prompt.system]), *shots, prompt.fill(self._writer.literal(question))])

    def _messages(self, question: str) -> Messages:
        prompt = self.prompt
        turns = [text for asked, answer in prompt.examples for text in (prompt.fill(asked), answer)]
        turns.append(prompt.fill(self._writer.literal(question)))
        if not prompt.system:
            return as_messages(*turns)
        if self._writer.takes_system:
            return [{"role": "system", "content": prompt.system}, *as_messages(*turns)]
        return as_messages(f"{prompt.system}\n\n{turns[0]}", *turns[1:])

    @cached_property
    def _reply_frame(self) -> tuple[str, list[int]]:
        """The space, if any, before an answer, and the special tokens that the chat template puts after it."""
        if self.chat:
            return self._writer.reply_frame(self._messages("A"))
        return "" if self.prompt.template[-1].isspace() else " ", []

    @cached_property
    def _markup(self) -> re.Pattern[str] | None:
        return chat_markup(self._writer)

    def _warn_of_mistakes(self, questions: Sequence[str]) -> None:
        name, prompt, markup = self.model.name, self.prompt, self._markup
        if self._chat_assumed and looks_like_base_model(name, self.model.end_ids, self._reply_frame[1]):
            self._warn_once(
                f"{name} looks like a base model that ships a chat template, and is being prompted as a chat model. "
                'If it is a base model, use Prompt("Question: {question}\\nAnswer:", examples=..., chat=False), or set '
                "model.tokenizer.chat_template = None for the default base prompt. If it is not, pass "
                "Prompt(..., chat=True)."
            )
        if not self.chat and any(prompt.fill(question).endswith((" ", "\xa0")) for question in questions):
            self._warn_once(
                "The prompt ends in a space. A model writes the space as part of its next word, so answers get worse "
                "and entropy measures something else. Remove the trailing space from the template or the question."
            )
        if markup and self.chat and any(map(markup.search, (prompt.template, prompt.system or ""))):
            self._warn_once(
                f"The prompt already holds the chat template of {name}, and is being wrapped in it again. "
                "Give only your own words, or pass chat=False to use the text as it is."
            )
        if markup and any(map(markup.search, questions)):
            self._warn_once(
                f"A question already holds the chat template of {name}. Its special tokens are read as plain text"
                + (", and it is wrapped in the template again" if self.chat else "")
                + ". Pass the bare question, and give the other turns as Prompt(system=..., examples=...)."
            )

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warn(message)

    @cached_property
    def stop_ids(self) -> list[int]:
        """Every end-of-text id that the model declares, and the token with which its template ends a reply."""
        return sorted({*self.model.end_ids, *self._reply_frame[1][:1]})

    def stop_tables(self, vocab: int) -> Bool[Tensor, "4 vocab"]:
        """For each token: it ends the turn, it holds a line end, a line end follows text in it, it holds text."""
        tables = torch.zeros(4, vocab, dtype=torch.bool)
        tables[0, [token for token in self.stop_ids if 0 <= token < vocab]] = True
        if not self.chat:
            lines = _line_tables(self.tokenizer)[:, :vocab]
            tables[1:, : lines.shape[1]] = lines
        return tables

    def answer(self, tokens: list[int]) -> str:
        """The text of generated tokens. A base model's answer is its first line that is not blank."""
        text = self.tokenizer.decode(
            [token for token in tokens if token not in self.stop_ids], skip_special_tokens=True
        )
        return text.strip() if self.chat else text.strip().partition("\n")[0].strip()


@lru_cache(maxsize=4)
def _line_tables(tokenizer: Any) -> Bool[Tensor, "3 vocab"]:
    return torch.tensor([("\n" in text, "\n" in text.lstrip(), bool(text.strip())) for text in vocabulary(tokenizer)]).T
