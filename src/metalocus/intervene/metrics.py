"""The metrics that a user can name or pass. Each reads the next token's distribution, knowing the pair."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from metalocus.backends.devices import to_device
from metalocus.engine.batch import Batch
from metalocus.engine.edits import Text, Trial
from metalocus.engine.metrics import LOGITS, Logits, Metric, Targets, entropy_of, log_probabilities
from metalocus.errors import InputError
from metalocus.intervene.token_pairs import SOURCE, TARGET, TokenPair, matching_stretches, subject_beside
from metalocus.text.render import Tokens

NO_USABLE_PAIR = (
    "In every pair the two answers begin with the same token, so their logit difference is always 0. Pass answers=, "
    "or use metric='answer_logprob'."
)
_ONE_NUMBER_EACH = "It must return one finite number for each row of logits."


class PairsInBatch:
    """What a metric may know of some pairs. Each one's source is the batch's text `sources[n]`; its target is next."""

    def __init__(self, batch: Batch, pairs: Sequence[TokenPair], sources: Sequence[int]) -> None:
        self.batch, self.pairs, self.sources = batch, pairs, sources
        self.device = batch.backend.device
        self.n_read = [batch.texts[source].n_read for source in sources]
        self.targets: list[int] = np.cumsum([0, *self.n_read[:-1]]).tolist()
        """The `Trial.target` that tells the metric which pair a trial is of."""

    def answers(self, side: int) -> list[list[int]]:
        """Each pair's answer on one side: as given, or else the model's own top token."""
        given = [pair.answers[side] for pair in self.pairs]
        unasked = [Trial(source + side) for source, answer in zip(self.sources, given, strict=True) if answer is None]
        tops = iter(self.batch.measure(unasked, LOGITS).argmax(-1).tolist() if unasked else ())
        return [answer or [next(tops)] for answer in given]

    def first_tokens(self, side: int) -> Int[Tensor, " pair"]:
        return to_device([answer[0] for answer in self.answers(side)], self.device)

    def told_apart_by(self, metric: Metric) -> list[TokenPair]:
        """A difference of two logits needs two different tokens."""
        if metric.columns is None:
            return list(self.pairs)
        return [pair for pair, (one, other) in zip(self.pairs, metric.columns.tolist(), strict=True) if one != other]


@dataclass(frozen=True)
class PairMetric:
    """A metric as the user names it, which `bind` makes into the engine's for some pairs."""

    name: str
    noun: str
    unit: str
    bind: Callable[[PairsInBatch], Metric]
    uses_answers: bool = False
    reads_answer: bool = False
    """Whether the source's answer is fed in after the prompt, and read token by token."""

    @property
    def axis_title(self) -> str:
        what = "the metric" if self.name == "custom" else self.name.replace("_", " ")
        return f"Change in {what} ({self.unit})" if self.unit else f"Change in {what}"

    def texts(self, pair: TokenPair, start: int) -> list[Text]:
        """The source and the target, ready to be edited from the target's token `start` and its counterpart on."""
        ((in_source, _),) = matching_stretches(pair.alignment, [start])
        return [
            self.text(pair, pair.source, pair.target, in_source.start),
            self.text(pair, pair.target, pair.source, start),
        ]

    def text(self, pair: TokenPair, prompt: Tokens, other: Tokens, start: int) -> Text:
        """A prompt whose subject is where it differs from the `other`, with as much of the pair's answer as is fed."""
        answer = (pair.answers[SOURCE] if self.reads_answer else None) or [0]  # the last token is never fed
        tokens = np.append(prompt, answer[:-1]).astype(np.int32)
        return Text.kept_from(tokens, start, len(answer), subject_beside(prompt, other))


def checked_metric(metric: Any) -> PairMetric:
    if callable(metric):
        return replace(CUSTOM, bind=partial(_custom, metric))
    if not isinstance(metric, str) or metric not in METRICS:
        raise InputError(
            f"There is no metric {metric!r}. Choose from {', '.join(METRICS)}, or pass a function of (logits, pair)."
        )
    return METRICS[metric]


def check_metric_is_finite(values: Float[np.ndarray, " trial"], pairs: Int[np.ndarray, " trial"]) -> None:
    if len(faulty := pairs[~np.isfinite(values)]):
        raise InputError(f"On pairs[{faulty[0]}], the metric returned NaN or infinity. {_ONE_NUMBER_EACH}")


def unused_answers_note(metric: PairMetric, answers: object) -> list[str]:
    is_unused = answers is not None and not metric.uses_answers
    return [f"The answers that were given play no part in {metric.noun}."] * is_unused


def left_out_note(count: int, total: int) -> list[str]:
    words = f"{count} of {total} pairs {'is' if count == 1 else 'are'} left out"
    return [f"{words}, as both answers begin with the same token."] if count else []


ENTROPY_OF_LOGITS = Metric(lambda logits, _: entropy_of(log_probabilities(logits)))


def _logit_diff(held: PairsInBatch) -> Metric:
    columns = torch.stack([held.first_tokens(SOURCE), held.first_tokens(TARGET)], dim=1)
    return Metric(lambda two, _: two[:, 0].float() - two[:, 1].float(), columns)


def _logprob(tokens: Int[Tensor, " target"]) -> Metric:
    return Metric(lambda logits, targets: log_probabilities(logits).gather(1, tokens[targets, None])[:, 0])


def _gold_logprob(held: PairsInBatch) -> Metric:
    return _logprob(held.first_tokens(SOURCE))


def _answer_logprob(held: PairsInBatch) -> Metric:
    return _logprob(to_device([token for ids in held.answers(SOURCE) for token in ids], held.device))


def _kl(held: PairsInBatch) -> Metric:
    logp = log_probabilities(held.batch.measure(list(map(Trial, held.sources)), LOGITS))
    p = logp.exp()
    return Metric(lambda logits, targets: (p[targets] * (logp[targets] - log_probabilities(logits))).sum(-1))


def _custom(function: Callable[[Tensor, Tensor], Any], held: PairsInBatch) -> Metric:
    numbers = to_device([pair.number for pair in held.pairs], held.device)

    def read(logits: Logits, targets: Targets) -> Float[Tensor, " row"]:
        pairs = numbers[targets]
        returned = function(logits.float().clone(), pairs.clone())  # it may write into what it is given
        try:
            values = torch.as_tensor(returned, dtype=torch.float32, device=logits.device)
        except (TypeError, ValueError, RuntimeError):
            kind = type(returned).__name__
            raise InputError(f"On pairs[{pairs[0]}], the metric returned {kind}. {_ONE_NUMBER_EACH}") from None
        if values.shape != (len(logits),):
            shapes = f"shape {tuple(values.shape)} for logits of shape {tuple(logits.shape)}"
            raise InputError(f"On pairs[{pairs[0]}], the metric returned {shapes}. {_ONE_NUMBER_EACH}")
        if logits.requires_grad and not values.requires_grad:
            raise InputError("The metric has no gradient. Write it in PyTorch, or use method='patch'.")
        return values

    return Metric(read)


ENTROPY = PairMetric("entropy", "entropy", "nats", lambda _: ENTROPY_OF_LOGITS)
LOGIT_DIFF = PairMetric("logit_diff", "the logit difference", "logits", _logit_diff, uses_answers=True)
METRICS = {
    metric.name: metric
    for metric in (
        ENTROPY,
        LOGIT_DIFF,
        PairMetric("gold_logprob", "the log-probability of the answer's first token", "nats", _gold_logprob, True),
        PairMetric("answer_logprob", "the answer's log-probability", "nats", _answer_logprob, True, reads_answer=True),
        PairMetric("kl", "the KL divergence from the first prompt's prediction", "nats", _kl),
    )
}
CUSTOM = replace(ENTROPY, name="custom", noun="the metric", unit="")
