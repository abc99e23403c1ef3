"""The certificate behind `risk=`. It is a promise about traffic, in which a popular question counts many times."""

from dataclasses import replace

import numpy as np
from jaxtyping import Float

from metalocus.abstain.scores import Scorer
from metalocus.abstain.thresholds import Sample, Scores, fewest_answered, for_risk
from metalocus.cache.cache import Cache
from metalocus.stats import effective_sizes

POPULAR = 3  # times the size of the calibration set's median unit


def certify(
    scorer: Scorer, plan_scores: Scores, whole: Cache, halves: tuple[Cache, Cache], risk: float, confidence: float
) -> tuple[float, str]:
    """The threshold, which is −inf if none is certified, and the promise or the reason in words.

    `scorer` was fitted on the first of the `halves`, and `plan_scores` are that half's, out of fold.
    """
    fitted, held_out = (Sample.of(scorer(half), half.labelled(least=0)[1], half.units) for half in halves)
    absent = _popular_but_absent(whole)
    tests = [held_out, _traffic(fitted, held_out, absent)]
    threshold = for_risk(replace(fitted, scores=plan_scores), tests, risk, confidence)
    if threshold > -np.inf:
        return threshold, f"With {_percent(confidence)} confidence, at most {_percent(risk)} of its answers are wrong."
    return threshold, _refusal(whole, len(absent), risk, confidence)


def _popular_but_absent(calibration: Cache) -> Float[np.ndarray, " unit"]:
    """The sizes, on the calibration set's scale, of units that `split` took away and that nothing left is like."""
    sizes, absent = np.bincount(calibration.units), calibration.split_off * len(calibration)
    absent = absent[absent > max(POPULAR * np.median(sizes), sizes.max() / 2)]
    return absent / max(1 - absent.sum() / len(calibration), 0.01)


def _traffic(fitted: Sample, held_out: Sample, absent: Float[np.ndarray, " unit"]) -> Sample:
    """The held-out half misses each popular question that fell elsewhere, so this sample has all that repeat.

    The held-out single questions stand for the fitted half's too. An `absent` unit counts as answered wrongly.
    """
    repeats = np.bincount(fitted.units)[fitted.units] > 1
    single = np.bincount(held_out.units)[held_out.units] == 1
    stands_for = 1 + (~repeats).sum() / max(single.sum(), 1)
    n_held, n_fitted = len(held_out.units), len(fitted.units)
    return Sample(
        scores=np.concatenate([held_out.scores, fitted.scores[repeats], np.full(len(absent), -np.inf)]),
        known=np.concatenate([held_out.known, fitted.known[repeats], np.zeros(len(absent), dtype=bool)]),
        units=np.concatenate(
            [held_out.units, n_held + fitted.units[repeats], n_held + n_fitted + np.arange(len(absent))]
        ),
        weights=np.concatenate([np.where(single, stands_for, 1), np.ones(repeats.sum()), absent]),
    )


def _refusal(calibration: Cache, n_absent: int, risk: float, confidence: float) -> str:
    n, known = len(calibration), calibration.labelled(least=0)[1]
    words = [
        f"A risk of {_percent(risk)} could not be certified on {n:,} questions, of which {1 - known.mean():.0%} are "
        "answered wrongly, so it abstains on all."
    ]
    worth, needed = effective_sizes(calibration.units)[-1], 2 * fewest_answered(risk, confidence)
    if worth < 0.8 * n:
        words.append(f"Repeats and rewordings make them worth only {worth:,.0f} independent questions.")
    if n_absent:
        words.append(
            f"split() took away {n_absent} much-repeated question{'s' * (n_absent > 1)}, which had to count as "
            "answered wrongly: fit on the whole cache."
        )
    if needed > worth:
        words.append(f"Even a flawless model would need {needed:,.6g}.")
    words.append(
        "More calibration questions, a higher risk, a lower confidence or a better score, such as answer_probe, "
        "would help."
    )
    return " ".join(words)


def _percent(share: float) -> str:
    return f"{100 * share:.10g}%"
