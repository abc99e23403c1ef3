"""Greedy decoding: pure argmax, whatever the model's generation config says. Rows may join and leave at any token."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
from jaxtyping import Float, Int
from torch import Tensor

from metalocus.backends.backend import Backend
from metalocus.engine.batch import Batch, Pass
from metalocus.engine.edits import Keep
from metalocus.engine.lanes import Lanes
from metalocus.engine.metrics import likeliest
from metalocus.engine.plain import Cohort
from metalocus.engine.step import Step
from metalocus.engine.tree import TreePass
from metalocus.text.render import Renderer


class Decoder(Protocol):
    def step(self, tokens: Int[np.ndarray, " row"]) -> Step:
        """Append a token to each row."""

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
    n_run: int = 0
    """How many of its tokens the model has been given back."""
    has_text: bool = False

    @property
    def n_tokens(self) -> int:
        return len(self.token_ids) - (self.stop in ("end_of_turn", "line_end"))

    def cancel(self) -> None:
        self.stop = self.stop or "cancelled"


class Watch(Protocol):
    """Sees the model at every token of each answer, and then at the usual end token, unless it was cut off."""

    @property
    def keep(self) -> Keep: ...

    def see(self, answers: Sequence[Answer], kept: dict[str, Tensor], mass: Tensor | None) -> None:
        """Each answer's token number `n_run`, as in a `Step`."""


class Generation(Iterator[tuple[Answer, int]]):
    """Yields each new token with its answer. It stops when no row is left, and goes on if more are then added."""

    def __init__(self, backend: Backend, text: Renderer, watch: Watch | None = None) -> None:
        self.backend, self.text, self.watch = backend, text, watch
        self._keep = watch.keep if watch else Keep()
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
            self._choose(list(answers.values()), (batch.logits() if logits is None else logits)[texts])
            for members, run in batch.passes:
                going = {at: answers[text] for at, text in enumerate(members) if self._goes_on(answers.get(text))}
                if going:
                    self._join(run, going, max_new_tokens)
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

    def _join(self, run: Pass, going: dict[int, Answer], room: int) -> None:
        if not isinstance(run, TreePass):
            self._rows[Cohort(run, list(going), self._keep)] = list(going.values())
            return
        suitable = (lanes for lanes in self._rows if isinstance(lanes, Lanes) and lanes.suits(run))
        lanes = next(suitable, None) or Lanes(self.backend, self._keep)
        lanes.join(run, list(going), room)
        self._rows.setdefault(lanes, []).extend(going.values())

    def _advance(self) -> None:
        self._drop_finished()
        for decoder, answers in self._rows.items():
            tokens = [own.token_ids[own.n_run] if own.n_run < own.n_tokens else self.text.end_id for own in answers]
            step = decoder.step(np.array(tokens))
            if self.watch:
                self.watch.see(answers, step.kept, step.mass)
            for answer in answers:
                answer.n_run += 1
            self._choose(answers, step.logits)

    def _goes_on(self, answer: Answer | None) -> bool:
        if answer is None or answer.stop == "cancelled":
            return False
        return answer.stop is None or (self.watch is not None and answer.n_run < len(answer.token_ids))

    def _drop_finished(self) -> None:
        for decoder, answers in list(self._rows.items()):
            staying = [row for row, answer in enumerate(answers) if self._goes_on(answer)]
            if not staying:
                del self._rows[decoder]
            elif len(staying) < len(answers):
                self._rows[decoder] = [answers[row] for row in decoder.retain(staying)]

    def _choose(self, answers: list[Answer], logits: Float[Tensor, "row vocab"]) -> None:
        if self._stop_tables is None:
            self._stop_tables = self.text.stop_tables(logits.shape[-1]).numpy()
        going = [row for row, answer in enumerate(answers) if answer.stop is None]
        if not going:
            return
        best = likeliest(logits if len(going) == len(answers) else logits[going])
        self.backend.check_finite(best)
        for answer, (token, logprob, entropy) in zip((answers[row] for row in going), best.tolist(), strict=True):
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
