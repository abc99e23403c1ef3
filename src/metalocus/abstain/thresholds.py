"""Where to cut a score. A question is answered if its score is at most the threshold."""

import math
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float
from scipy.special import betainc

from metalocus.stats import Known, Units

Scores = Float[np.ndarray, " question"]
COVERAGES = np.append(np.arange(1, 10) / 200, np.arange(5, 101) / 100)
MARGIN = 4  # a flawless score starts at this many times the fewest answers that could pass


def cuts(scores: Scores) -> Float[np.ndarray, " cut"]:
    """Every distinct threshold, midway between scores so that rounding in a live score flips no decision."""
    distinct = np.unique(scores)
    return np.concatenate([[-np.inf], (distinct[:-1] + distinct[1:]) / 2, [np.inf]])


def for_f1(scores: Scores, known: Known) -> float:
    """The paper's: the best F1 for catching wrong answers. Of equals, the one that answers most."""
    options = cuts(scores)[::-1]
    caught = (~known).sum() - np.searchsorted(np.sort(scores[~known]), options, side="right")
    abstained = len(scores) - np.searchsorted(np.sort(scores), options, side="right")
    return float(options[np.argmax(caught / (abstained + (~known).sum()))])


def best_gate(percentiles: Float[np.ndarray, "question 2"], known: Known) -> Float[np.ndarray, " 2"]:
    """The two thresholds, in percentiles, at which abstaining on either has the best F1."""
    grid = np.linspace(1.005, -0.005, 102)  # from never abstaining on a signal to always
    first, second = ((column <= grid[:, None]).astype(np.float32) for column in percentiles.T)
    caught = (~known).sum() - first[:, ~known] @ second[:, ~known].T
    f1 = caught / (len(known) - first @ second.T + (~known).sum())
    return grid[list(np.unravel_index(f1.argmax(), f1.shape))]


def for_coverage(scores: Scores, coverage: float) -> float:
    """The lowest threshold that answers at least this share."""
    return float(_for_coverages(scores, np.array([coverage]))[0])


def _for_coverages(scores: Scores, coverages: np.ndarray) -> np.ndarray:
    options = cuts(scores)
    answered = np.searchsorted(np.sort(scores), options, side="right")
    return options[np.searchsorted(answered, coverages * len(scores) - 1e-9)]


@dataclass(frozen=True)
class Sample:
    """Scored questions that stand for the traffic, each with its share of it as a weight."""

    scores: Scores
    known: Known
    units: Units
    weights: Float[np.ndarray, " question"]

    @classmethod
    def of(cls, scores: Scores, known: Known, units: Units | None = None) -> "Sample":
        return cls(scores, known, np.arange(len(known)) if units is None else units, np.ones(len(known)))

    def p_value(self, threshold: float, risk: float) -> float:
        """The chance of so few wrong answers below `threshold` if their true share were `risk`.

        It is the exact binomial test where no question repeats. A repeat adds weight and no evidence, so the count of
        answers is Kish's effective one.
        """
        answered = self.weights * (self.scores <= threshold)
        if not answered[self.known].any():
            return 1.0
        evidence = answered.sum() ** 2 / (np.bincount(self.units, answered) ** 2).sum()
        errors = evidence * answered[~self.known].sum() / answered.sum()
        return float(betainc(evidence - errors, errors + 1, 1 - risk))


def for_risk(plan: Sample, tests: list[Sample], risk: float, confidence: float) -> float:
    """Learn-then-Test (Angelopoulos and others, 2021), by testing a fixed sequence; −inf if nothing is certified.

    `plan` fixes the thresholds and their order. They are tried until one fails on any of `tests`, the first of which
    shares no unit with `plan`. So the chance of certifying one whose true risk is higher is at most 1 − confidence.
    """
    threshold = -np.inf
    for candidate in _sequence(plan, risk, 1 - confidence):
        if any(sample.p_value(candidate, risk) > 1 - confidence for sample in tests):
            break
        threshold = candidate
    return threshold


def fewest_answered(risk: float, confidence: float) -> float:
    """How many answers, all of them right, it takes to certify `risk`."""
    return float(np.ceil(math.log1p(-confidence) / math.log1p(-risk)))


def _sequence(plan: Sample, risk: float, level: float) -> list[float]:
    """From strict to lax. One failure ends it, so it starts where `plan` passes with a margin, or comes nearest to."""
    candidates = np.unique(_for_coverages(plan.scores, COVERAGES))
    p = np.array([plan.p_value(candidate, risk) for candidate in candidates])
    start = np.argmax(p <= max(min(level, 0.1) ** MARGIN, p.min()))
    return candidates[start:].tolist()
