"""Where to cut a score. A question is answered if its score is at most the threshold."""

import math

import numpy as np
from jaxtyping import Float
from scipy.stats import binom

from metalocus.stats import Known

Scores = Float[np.ndarray, " question"]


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
    options = cuts(scores)
    answered = np.searchsorted(np.sort(scores), options, side="right")
    return float(options[np.searchsorted(answered, coverage * len(scores) - 1e-9)])


def for_risk(first: Scores, second: Scores, known: Known, risk: float, confidence: float) -> float:
    """Learn-then-Test (Angelopoulos and others, 2021), by testing a fixed sequence; −inf if nothing is certified.

    The `first` half's scores fix the thresholds and their order. The `second` half, with labels `known`, tests them
    until one fails, so the chance of certifying any threshold whose true risk is higher is at most 1 − confidence.
    """
    threshold = -np.inf
    start = max(30, 0.05 * len(second), fewest_answered(risk, confidence)) / len(second)
    for coverage in [*np.arange(start, 1, 0.01), 1.0]:
        candidate = for_coverage(first, coverage)
        answered = second <= candidate
        if binom.cdf((answered & ~known).sum(), answered.sum(), risk) > 1 - confidence:
            break
        threshold = candidate
    return threshold


def fewest_answered(risk: float, confidence: float) -> int:
    """How many answers, all of them right, it takes to certify `risk`."""
    return math.ceil(math.log(1 - confidence) / math.log(1 - risk))
