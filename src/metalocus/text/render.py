"""From a question to the model's exact input, and from its output back to an answer."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property, lru_cache
from typing import Any

import jinja2
import numpy as np
import torch
import xxhash
from jaxtyping import Bool, Int
from torch import Tensor

from metalocus.errors import InputError, warn
from metalocus.questions.prompt import Prompt, default_prompt

Tokens = Int[np.ndarray, " pos"]
_MARK = "\U000f0000"  # a private-use character that hides a special token's text from the tokenizer
# Some templates write today's date. They get a fixed one, since a prompt must not change overnight.
_TODAY, _DAY = re.compile(r"""strftime_now\((['"])(.*?)\1\)"""), datetime(2024, 7, 26)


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
        has_template = bool(getattr(self.tokenizer, "chat_template", None))
        self.prompt = prompt or default_prompt(chat=has_template)
        self.chat = has_template if self.prompt.chat is None else self.prompt.chat
        if self.chat and not has_template:
            raise InputError(f"{model.name} has no chat template. Use Prompt(chat=False), or leave prompt out.")
        special = [token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special]
        self._special = re.compile(
            "(" + "|".join(map(re.escape, sorted(special, key=len)[::-1])) + ")" if special else "(?!)"
        )

    @property
    def resolved(self) -> Prompt:
        """The prompt with `chat` decided, so that two spellings of one prompt compare equal."""
        return replace(self.prompt, chat=self.chat)

    @cached_property
    def prefix(self) -> Tokens:
        """The tokens before the question, which every question shares."""
        a, b = self._tokenize([self._render("A"), self._render("z")])
        return a[: shared_length(a, b)]

    @cached_property
    def digest(self) -> str:
        """A hash of one fixed question's tokens, which changes with the tokenizer or its chat template."""
        return xxhash.xxh3_64_hexdigest(self.encode(["Who?"])[0].tobytes())

    def encode(self, questions: Sequence[str], *, room: int = 0) -> list[Tokens]:
        """Each question's input, refusing any that leaves fewer than `room` positions to answer in."""
        encoded: list[Tokens] = []
        for start in range(0, len(questions), 256):
            encoded += self._tokenize([self._render(question) for question in questions[start : start + 256]])
        for number, (question, tokens) in enumerate(zip(questions, encoded, strict=True)):
            if not 0 < len(tokens) <= self.model.n_ctx - room:
                raise InputError(
                    f"Question {number} ({question[:40]!r}) is {len(tokens):,} tokens with its prompt"
                    + (f", plus {room} for the answer" if room else "")
                    + f", but the context length of {self.model.name} is {self.model.n_ctx:,}. "
                    "Shorten the question or the prompt" + (", or lower max_new_tokens." if room else ".")
                )
        return encoded

    def first_tokens(self, answers: Sequence[str]) -> list[int]:
        """The distinct tokens with which these answers would begin, leaving out a bare space."""
        space = "" if self.chat or self.prompt.template[-1].isspace() else " "
        lead, *wholes = (self._plain("\n" + text) for text in ("", *(space + answer for answer in answers)))
        firsts = {int(whole[n]) for whole in wholes if (n := shared_length(lead, whole)) < len(whole)}
        return sorted(token for token in firsts if self.tokenizer.decode([token]).strip())

    def warn_if_thinking(self) -> None:
        if self.chat and re.search(r"<think\w*>\s*$", self._render("A")):
            warn(
                f"The chat template of {self.model.name} opens a thinking block that cannot be turned off, so the "
                "first token is not the answer's. Use Prompt(chat=False) with examples."
            )

    def _render(self, question: str, reply: str | None = None) -> str:
        prompt = self.prompt
        last = prompt.fill(self._special.sub(lambda match: _MARK.join(match[0]), question))
        if not self.chat:
            space = "" if prompt.template[-1].isspace() else " "
            shots = [prompt.fill(asked) + space + answer for asked, answer in prompt.examples]
            return "\n\n".join([*filter(None, [prompt.system]), *shots, last])
        turns = [text for asked, answer in prompt.examples for text in (prompt.fill(asked), answer)]
        turns += [last] if reply is None else [last, reply]
        messages = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(turns)]
        if prompt.system and self._takes_system:
            messages.insert(0, {"role": "system", "content": prompt.system})
        elif prompt.system:
            messages[0]["content"] = f"{prompt.system}\n\n{turns[0]}"
        try:
            return self._apply_template(messages, open_reply=reply is None)
        except jinja2.TemplateError as error:
            raise InputError(f"The chat template refused the prompt ({error}). Use Prompt(chat=False).") from error

    def _apply_template(self, messages: list[dict[str, str]], *, open_reply: bool = True) -> str:
        template = _TODAY.sub(lambda call: repr(_DAY.strftime(call[2])), self.tokenizer.get_chat_template())
        return self.tokenizer.apply_chat_template(
            messages, chat_template=template, tokenize=False, add_generation_prompt=open_reply, enable_thinking=False
        )

    @cached_property
    def _takes_system(self) -> bool:
        """Some templates refuse a system turn, and some drop it without a word."""
        try:
            return _MARK in self._apply_template(
                [{"role": "system", "content": _MARK}, {"role": "user", "content": "A"}]
            )
        except jinja2.TemplateError:
            return False

    def _tokenize(self, texts: list[str]) -> list[Tokens]:
        start = [] if self.chat else _start_tokens(self.tokenizer, self.model.revision)
        encoded = self.tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
        for i, text in enumerate(texts):
            if _MARK in text:  # odd pieces are the template's own special tokens
                encoded[i] = [
                    token
                    for j, piece in enumerate(self._special.split(text))
                    for token in self._plain(piece.replace(_MARK, ""), literal=j % 2 == 0)
                ]
        return [np.array(ids if ids[: len(start)] == start else start + ids, dtype=np.int32) for ids in encoded]

    def _plain(self, text: str, *, literal: bool = True) -> Tokens:
        ids = self.tokenizer(text, add_special_tokens=False, split_special_tokens=literal, verbose=False)["input_ids"]
        return np.array(ids, dtype=np.int32)

    @cached_property
    def stop_ids(self) -> list[int]:
        """Every end-of-text id that the model declares, and the token with which its template ends a reply."""
        ids = set(self.model.end_ids)
        if self.chat and (end := self._special.search(self._render("A", reply=_MARK).partition(_MARK)[2])):
            ids.add(self.tokenizer.convert_tokens_to_ids(end[0]))
        return sorted(ids)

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
def _start_tokens(tokenizer: Any, revision: str | None) -> list[int]:
    """What the tokenizer as published puts before plain text. TransformerLens makes its copy add a BOS to all."""
    from transformers import AutoTokenizer

    try:
        published = AutoTokenizer.from_pretrained(tokenizer.name_or_path, revision=revision, local_files_only=True)
    except (OSError, ValueError):
        if tokenizer.name_or_path:  # else it was made in memory, and has no other form
            warn(
                f"The tokenizer is no longer at {tokenizer.name_or_path}, so TransformerLens's choice of a BOS stands."
            )
        published = tokenizer
    whole, bare = (published("a", add_special_tokens=flag)["input_ids"] for flag in (True, False))
    return whole[: whole.index(bare[0])] if bare else []


@lru_cache(maxsize=4)
def _line_tables(tokenizer: Any) -> Bool[Tensor, "3 vocab"]:
    texts = tokenizer.batch_decode([[token] for token in range(len(tokenizer))], skip_special_tokens=True)
    return torch.tensor([("\n" in text, "\n" in text.lstrip(), bool(text.strip())) for text in texts]).T
