"""Saying, at the start of a run, about how long it will take.

The work is counted from the model's size and the questions' tokens, and divided by this machine's measured speed.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from math import ceil

import numpy as np

from metalocus.capturing.observe import Observer
from metalocus.engine.edits import Text
from metalocus.intervene.forecast import OVERHEAD, block_size, operations_a_second, time_in_words
from metalocus.intervene.patch import ALPHAS
from metalocus.intervene.patch_finding import CONTROLS
from metalocus.questions.question import Question
from metalocus.text.render import shared_length

ANSWERED = 0.25  # the share of the limit on new tokens that an answer is taken to use
OF_FULL_SPEED = 0.8  # of a bare matrix product's; on a CPU, runs of 135M and 360M models reached 0.65 and 0.95
ANALYSIS = 5e-7  # seconds of tests and probes, for each number of a question's residual stream
FIXED = 10  # seconds for the model's self-check and the report
SOONEST, LATEST = 0.7, 1.5  # times the estimate


@dataclass(frozen=True)
class Forecast:
    """What a run has to do."""

    observer: Observer
    questions: Sequence[Question]
    n_pairs: int
    blocks: Sequence[int]
    """Those that are patched."""
    n_traced: int
    n_workers: int = 1

    def __str__(self) -> str:
        backend, seconds = self.observer.session.backend, self.seconds()
        (soonest, unit), latest = time_in_words(SOONEST * seconds).split(), time_in_words(LATEST * seconds)
        span = f"{soonest} to {latest}" if latest.endswith(unit) else f"{soonest} {unit} to {latest}"
        return (
            f"With {len(self.questions):,} questions, this will take roughly {span} here ({backend.device.type}), "
            "or less if it resumes a run."
        )

    def seconds(self) -> float:
        backend = self.observer.session.backend
        n_layers, per_question = backend.n_layers, self._tokens_a_question()
        n_pairs, n_traced, conditions = self.n_pairs, self.n_traced, (1 + len(CONTROLS)) * (len(ALPHAS) - 1)

        answers = sum(map(self._answer_tokens, self.questions))
        prompts = (len(self.questions) + 4 * n_pairs + 4 * n_traced) * per_question  # a patch has two more donors
        patches = n_pairs * conditions * len(self.blocks)
        traces = n_traced * n_layers * (2 * per_question + backend.n_heads)  # the stream twice, and each head once
        tokens_by_blocks = (
            (prompts + answers) * n_layers + patches * (n_layers - np.mean(self.blocks)) + traces * n_layers / 2
        )
        predictions = len(self.questions) + answers + patches
        operations = 2 * (tokens_by_blocks * block_size(backend) + predictions * backend.d_model * backend.d_vocab)

        in_model = operations / (OF_FULL_SPEED * operations_a_second(backend)) + OVERHEAD * (predictions + traces)
        analysis = ANALYSIS * len(self.questions) * n_layers * backend.d_model
        return float(in_model / self.n_workers + analysis + FIXED)

    def _tokens_a_question(self) -> float:
        """The mean number that the model must compute. The token tree computes a shared beginning once."""
        session = self.observer.session
        prompts = sorted(session.text.encode(self.questions), key=np.ndarray.tobytes)
        total = sum(map(len, prompts))
        if session.is_on_tree(Text(max(prompts, key=len)), self.observer.keep):
            total -= sum(shared_length(*neighbours) for neighbours in pairwise(prompts))
        return total / len(prompts)

    def _answer_tokens(self, question: Question) -> int:
        observer = self.observer
        written = ceil(ANSWERED * observer.max_new_tokens)
        own = written if question.response is None else observer.session.text.n_tokens(question.response)
        return own + observer.sampling.n * written
