"""Decoding: pure argmax, whatever the model's generation config says. Rows may join and leave at any token."""

from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
from jaxtyping import Float, Int
from torch import Tensor

from metalocus.backends.backend import Backend
from metalocus.engine.batch import Batch, Pass
from metalocus.engine.edits import Keep
from metalocus.engine.lanes import Lanes
from metalocus.engine.metrics import likeliest, log_probabilities
from metalocus.engine.plain import Cohort
from metalocus.engine.sampling import Sampler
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
    text: int = 0
    """Which of its batch's texts it follows."""
    sampler: Sampler | None = None
    watch: "Watch | None" = None

    @property
    def n_tokens(self) -> int:
        return len(self.token_ids) - (self.stop in ("end_of_turn", "line_end"))

    @property
    def is_running(self) -> bool:
        """Whether the model has more to do for it: to write, or to show its watch what was written."""
        if self.stop is None:
            return True
        return self.watch is not None and self.stop != "cancelled" and self.n_run < self.n_tokens

    def cancel(self) -> None:
        if self.is_running:
            self.stop = "cancelled"


class Watch(Protocol):
    """Sees the model at every token of each answer."""

    def see(self, answers: Sequence[Answer], kept: dict[str, Tensor], mass: Tensor | None) -> None:
        """Each answer's token number `n_run`, as in a `Step`."""


class Generation(Iterator[tuple[Answer, int]]):
    """Yields each new token with its answer. It stops when no row is left, and goes on if more are then added.

    Args:
        keep: What the answers' watches are shown.
    """

    def __init__(self, backend: Backend, text: Renderer, keep: Keep) -> None:
        self.backend, self.text, self._keep = backend, text, keep
        self._rows: dict[Decoder, list[Answer]] = {}
        self._ready: deque[tuple[Answer, int]] = deque()
        self._stop_tables: np.ndarray | None = None

    def add(self, batch: Batch, max_new_tokens: int) -> list[Answer]:
        """Answer all of a batch's texts. This uses the batch up: it can no longer be edited."""
        answers = [Answer(max_new_tokens, text=text) for text in range(len(batch.texts))]
        self.begin(batch, answers, batch.logits())
        return answers

    def begin(self, batch: Batch, answers: Sequence[Answer], logits: Float[Tensor, "text vocab"]) -> None:
        """Like `add`, for some of the texts, each with its own limit, sampler and watch."""
        if not answers:
            return
        running = {answer.text: answer for answer in answers}
        with self.backend.evaluating():
            self._drop_finished()
            self._choose(list(answers), logits[list(running)])
            running = {text: answer for text, answer in running.items() if answer.is_running}
            for members, run in batch.passes:
                if going := {at: running[text] for at, text in enumerate(members) if text in running}:
                    self._join(run, going)

    def advance(self) -> None:
        """One more token of each answer, for a caller that reads the answers themselves."""
        with self.backend.evaluating():
            self._advance()
        self._ready.clear()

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

    def _join(self, run: Pass, going: Mapping[int, Answer]) -> None:
        if not isinstance(run, TreePass):
            self._rows[Cohort(run, list(going), self._keep)] = list(going.values())
            return
        suitable = (lanes for lanes in self._rows if isinstance(lanes, Lanes) and lanes.suits(run))
        lanes = next(suitable, None) or Lanes(self.backend, self._keep)
        lanes.join(run, list(going))
        self._rows.setdefault(lanes, []).extend(going.values())

    def _advance(self) -> None:
        self._drop_finished()
        for decoder, answers in self._rows.items():
            step = decoder.step(np.array([answer.token_ids[answer.n_run] for answer in answers]))
            _show(step, answers)
            for answer in answers:
                answer.n_run += 1
            self._choose(answers, step.logits)

    def _drop_finished(self) -> None:
        for decoder, answers in list(self._rows.items()):
            staying = [row for row, answer in enumerate(answers) if answer.is_running]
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
        for row, (token, logprob, entropy) in zip(going, best.tolist(), strict=True):
            answer = answers[row]
            if answer.sampler:
                token = answer.sampler.choose(logits[row], answer.token_ids)
                logprob = float(log_probabilities(logits[row])[token])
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


def _show(step: Step, answers: Sequence[Answer]) -> None:
    """Each watch sees its own answers' rows."""
    watched = defaultdict(list)
    for row, answer in enumerate(answers):
        if answer.watch:
            watched[answer.watch].append(row)
    for watch, rows in watched.items():
        own = slice(None) if len(rows) == len(answers) else rows
        kept = {hook: state[own] for hook, state in step.kept.items()}
        watch.see([answers[row] for row in rows], kept, None if step.mass is None else step.mass[:, own])
