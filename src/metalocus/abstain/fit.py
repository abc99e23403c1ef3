"""Experiment 4: fitting a rule for when not to answer."""

import numpy as np

from metalocus.abstain import thresholds
from metalocus.abstain.abstainer import Abstainer
from metalocus.abstain.scores import METHODS, fit_scorer
from metalocus.analysis.groups import checked_cache
from metalocus.cache.cache import Cache
from metalocus.errors import InputError, NotTestableError, checked_fraction, warn


def fit_abstainer(
    cache: Cache,
    method: str,
    *,
    coverage: float | None = None,
    risk: float | None = None,
    confidence: float = 0.9,
    weight: float | None = None,
    fixed_sign: bool = False,
    seed: int = 0,
) -> Abstainer:
    """Fit a score and a threshold on `cache` alone. With no target, the threshold has the best F1, as in the paper.

    Args:
        method: `"entropy"`, `"kl_score"`, `"or_gate"`, `"probe"` or `"answer_probe"`. Only the last generates
            before it decides, and it is the most accurate.
        coverage: Answer this share of questions.
        risk: Answer as many as can be certified: with probability `confidence` over calibration sets, at most
            this share of the answers is wrong. Half of the questions go to the certificate, not to the fit.
        weight: Entropy's weight in `kl_score`; by default the one with the best AUROC.
        fixed_sign: Read low variance as Unknown at every block, as equation 4 does, and not as the data say.
    """
    if method not in METHODS:
        raise InputError(f"There is no method {method!r}. Choose from {', '.join(METHODS)}.")
    if coverage is not None and risk is not None:
        raise InputError("Give coverage or risk, not both: one threshold cannot promise the two.")
    confidence = checked_fraction(confidence, "confidence")
    coverage = None if coverage is None else checked_fraction(coverage, "coverage", closed=True)
    risk = None if risk is None else checked_fraction(risk, "risk")
    weight = None if weight is None else checked_fraction(weight, "weight", closed=True)
    view, _ = checked_cache(cache).labelled(least=3)
    by_f1 = coverage is None and risk is None
    fitting, testing = (view, None) if risk is None else view.split(0.5, seed=seed)
    try:
        scorer, scores, known = fit_scorer(
            fitting, method, tune_gate=by_f1, weight=weight, fixed_sign=fixed_sign, seed=seed
        )
    except NotTestableError as error:
        raise NotTestableError(f"{'' if risk is None else 'risk= fits on half of the questions. '}{error}") from None

    certified = False
    if risk is not None and testing is not None:
        testing = testing[np.unique(testing.identities, return_index=True)[1]]  # a repeat is no new evidence
        threshold = thresholds.for_risk(scores, scorer(testing), testing.labelled(least=0)[1], risk, confidence)
        certified = threshold > -np.inf
        if certified:
            rule = f"With {confidence:.0%} confidence, at most {risk:.0%} of its answers are wrong."
        else:
            rule = (
                f"A risk of {risk:.0%} could not be certified on {len(view):,} questions, of which "
                f"{1 - known.mean():.0%} are answered wrongly, so it abstains on all. More calibration questions, a "
                "higher risk, a lower confidence or a better score, such as answer_probe, would help."
            )
            warn(rule)
    elif coverage is not None:
        threshold, rule = thresholds.for_coverage(scores, coverage), f"It aims to answer {coverage:.0%} of questions."
    else:
        threshold = 0.0 if method == "or_gate" else thresholds.for_f1(scores, known)
        rule = "Its threshold has the best F1 for catching wrong answers."
    return Abstainer(scorer, float(threshold), bool(certified), rule, cache.manifest, frozenset(view.identities))
