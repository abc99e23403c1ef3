"""How a request ended, and that in OpenAI's two shapes: a completion, and the chunks of a stream."""

import json
import time
from dataclasses import dataclass, field
from typing import Any
from uuid import uuid4

ANSWERED, ABSTAINED, ESCALATED = DECISIONS = ("answered", "abstained", "escalated")
END_OF_STREAM = "data: [DONE]\n\n"


@dataclass(frozen=True, kw_only=True)
class Outcome:
    decision: str
    text: str
    score: float
    probability: float | None
    certified: bool
    prompt_tokens: int
    completion_tokens: int
    finish_reason: str = "stop"
    reasons: tuple[str, ...] = ()
    """How the request went beyond calibration, and why a fallback did not answer."""
    model: str | None = None
    """The fallback's, if it answered."""

    @property
    def usage(self) -> dict[str, int]:
        counts = {"prompt_tokens": self.prompt_tokens, "completion_tokens": self.completion_tokens}
        return counts | {"total_tokens": sum(counts.values())}

    @property
    def verdict(self) -> dict[str, Any]:
        verdict = {name: getattr(self, name) for name in ("decision", "score", "probability", "certified")}
        return verdict | ({"reason": " ".join(self.reasons)} if self.reasons else {})


@dataclass
class Reply:
    model: str
    id: str = field(default_factory=lambda: f"chatcmpl-{uuid4().hex}")
    created: int = field(default_factory=lambda: int(time.time()))
    n_sent: int | None = None
    """Characters streamed so far; `None` before the first chunk."""

    def completion(self, outcome: Outcome) -> dict[str, Any]:
        message = {"role": "assistant", "content": outcome.text, "refusal": None}
        choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": outcome.finish_reason}
        whole = {"object": "chat.completion", "choices": [choice], "usage": outcome.usage, "metalocus": outcome.verdict}
        return self._heading(outcome.model) | whole

    def chunks(self, text: str) -> str:
        """Events for as much of the `text` so far as has not been sent."""
        opening = self._chunk({"role": "assistant", "content": ""}) if self.n_sent is None else ""
        new, self.n_sent = text[self.n_sent or 0 :], len(text)
        return opening + (self._chunk({"content": new}) if new else "")

    def last_chunks(self, outcome: Outcome, *, with_usage: bool) -> str:
        self.model = outcome.model or self.model
        events = self.chunks(outcome.text) + self._chunk({}, outcome.finish_reason, metalocus=outcome.verdict)
        if with_usage:
            events += self._chunk({}, choices=[], usage=outcome.usage, metalocus=outcome.verdict)
        return events + END_OF_STREAM

    def _chunk(self, delta: dict[str, str], finish_reason: str | None = None, **more: Any) -> str:
        choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish_reason}
        return event(self._heading(None) | {"object": "chat.completion.chunk", "choices": [choice]} | more)

    def _heading(self, model: str | None) -> dict[str, Any]:
        return {"id": self.id, "created": self.created, "model": model or self.model}


def event(data: dict[str, Any]) -> str:
    return f"data: {json.dumps(data)}\n\n"
