"""Greedy decoding: pure argmax, whatever the model's generation config says. Rows may join and leave at any token."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from metalocus.backends.backend import Backend
from metalocus.engine.batch import Batch
from metalocus.engine.lanes import Lanes
from metalocus.engine.metrics import likeliest
from metalocus.engine.plain import Cohort
from metalocus.engine.tree import TreePass
from metalocus.text.render import Renderer


class Decoder(Protocol):
    def step(self, tokens: Int[np.ndarray, " row"]) -> tuple[Float[Tensor, "row vocab"], dict[str, Tensor]]:
        """Append a token to each row. Gives the next logits, and the kept activations at the new token."""

    def retain(self, staying: Sequence[int]) -> list[int]:
        """Drop all other rows, and say in which order these now stand."""


@dataclass(eq=False)
class Answer:
    """One row's answer, which grows as the generation is iterated. The lists end with the stop token, if any."""

    limit: int
    token_ids: list[int] = field(default_factory=list)
    token_logprob: list[float] = field(default_factory=list)
    token_entropy: list[float] = field(default_factory=list)
    stop: str | None = None
    """`"end_of_turn"`, `"line_end"`, `"length"` or `"cancelled"`, once it has ended."""
    state: Float[Tensor, " width"] | None = None
    """The kept activations, end to end, at the answer's last token; for an empty answer, at the prompt's."""
    n_run: int = 0
    """How many of its tokens `state` has seen."""
    has_text: bool = False

    @property
    def n_tokens(self) -> int:
        return len(self.token_ids) - (self.stop in ("end_of_turn", "line_end"))

    def cancel(self) -> None:
        self.stop = self.stop or "cancelled"


class Generation(Iterator[tuple[Answer, int]]):
    """Yields each new token with its answer. It stops when no row is left, and goes on if more are then added."""

    def __init__(self, backend: Backend, text: Renderer, hooks: Sequence[str] = ()) -> None:
        self.backend, self.text, self.hooks = backend, text, hooks
        self._rows: dict[Decoder, list[Answer]] = {}
        self._ready: deque[tuple[Answer, int]] = deque()
        self._stop_tables: np.ndarray | None = None

    def add(
        self,
        batch: Batch,
        max_new_tokens: int,
        texts: Sequence[int] | None = None,
        logits: Float[Tensor, "text vocab"] | None = None,
    ) -> list[Answer]:
        """Answer some of a batch's texts, or all. This uses the batch up: it can no longer be edited.

        Args:
            logits: `batch.logits()`, if the caller already has them.
        """
        texts = list(range(len(batch.texts)) if texts is None else texts)
        answers = {text: Answer(max_new_tokens) for text in texts}
        if not texts:
            return []
        with self.backend.evaluating():
            self._drop_finished()
            self._keep_states(list(answers.values()), {hook: batch.kept_of_each(hook)[texts] for hook in self.hooks})
            self._choose(list(answers.values()), (batch.logits() if logits is None else logits)[texts])
            for members, run in batch.passes:
                going = {at: answers[text] for at, text in enumerate(members) if self._goes_on(answers.get(text))}
                if going and isinstance(run, TreePass):
                    lanes = next((d for d in self._rows if isinstance(d, Lanes)), None) or Lanes(
                        self.backend, self.hooks
                    )
                    lanes.join(run, list(going), max_new_tokens)
                    self._rows.setdefault(lanes, []).extend(going.values())
                elif going and not isinstance(run, TreePass):
                    self._rows[Cohort(run, list(going), self.hooks)] = list(going.values())
        return list(answers.values())

    def __next__(self) -> tuple[Answer, int]:
        while not self._ready and self._rows:
            with self.backend.evaluating():
                self._advance()
        if not self._ready:
            raise StopIteration
        return self._ready.popleft()

    def finish(self) -> None:
        with self.backend.evaluating():
            deque(self, maxlen=0)

    def _advance(self) -> None:
        self._drop_finished()
        for decoder, answers in self._rows.items():
            logits, states = decoder.step(np.array([answer.token_ids[-1] for answer in answers]))
            self._keep_states(answers, states)
            self._choose(answers, logits)

    def _goes_on(self, answer: Answer | None) -> bool:
        if answer is None:
            return False
        lacks_last_state = bool(self.hooks) and answer.stop == "length" and answer.n_run < answer.limit
        return answer.stop is None or lacks_last_state

    def _drop_finished(self) -> None:
        for decoder, answers in list(self._rows.items()):
            staying = [row for row, answer in enumerate(answers) if self._goes_on(answer)]
            if not staying:
                del self._rows[decoder]
            elif len(staying) < len(answers):
                self._rows[decoder] = [answers[row] for row in decoder.retain(staying)]

    def _keep_states(self, answers: list[Answer], states: dict[str, Tensor]) -> None:
        if self.hooks:
            for answer, state in zip(answers, torch.cat([states[hook] for hook in self.hooks], dim=1), strict=True):
                answer.state = state.clone()  # a view would keep every row's alive
                answer.n_run = len(answer.token_ids)

    def _choose(self, answers: list[Answer], logits: Float[Tensor, "row vocab"]) -> None:
        if self._stop_tables is None:
            self._stop_tables = self.text.stop_tables(logits.shape[-1]).numpy()
        best = likeliest(logits)
        self.backend.check_finite(best)
        for answer, (token, logprob, entropy) in zip(answers, best.tolist(), strict=True):
            if answer.stop is not None:
                continue
            answer.token_ids.append(int(token))
            answer.token_logprob.append(logprob)
            answer.token_entropy.append(entropy)
            ends_turn, has_break, ends_line, has_text = self._stop_tables[:, int(token)].tolist()
            if ends_turn:
                answer.stop = "end_of_turn"
            elif ends_line or (has_break and answer.has_text):
                answer.stop = "line_end"
            elif len(answer.token_ids) == answer.limit:
                answer.stop = "length"
            answer.has_text |= has_text
            self._ready.append((answer, int(token)))
