"""How well an abstainer does on questions that it has not seen."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from jaxtyping import Bool
from plotly.graph_objects import Figure
from scipy.special import expit

from metalocus.abstain.scores import Scorer
from metalocus.abstain.thresholds import Scores
from metalocus.analysis.groups import RIVALS, Groups, rivals_in_words, ungraded_as_wrong
from metalocus.cache.cache import Cache
from metalocus.errors import InputError
from metalocus.stats import (
    Effect,
    Known,
    Units,
    Weights,
    effective_sizes,
    percentile_interval,
    proportion_interval,
    ratio,
    resamples,
    weighted_r,
)
from metalocus.views.abstention import METHOD_NAMES, abstention_figure, reliability_figure
from metalocus.views.result import Result

Abstained = Bool[np.ndarray, " question"]
CURVE_POINTS = 1000


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Evaluation(Result):
    """`frame` has a row for each metric, with its 95% interval. A metric with nothing to count is NaN.

    An answer that could not be graded, such as working that was cut off, counts as wrong.
    """

    method: str
    auroc: float
    coverage: float
    accuracy: float
    """Among the answered questions."""
    precision: float
    """The share of abstentions that withheld a wrong answer."""
    recall: float
    """The share of wrong answers that were withheld."""
    curves: pd.DataFrame
    """ROC, precision-recall and risk-coverage points of this score, and of entropy and variance alone."""
    rivals: pd.DataFrame
    """How well prompt length, answer length and the embedding do alone. `auroc_beyond` controls for them."""
    reliability: pd.DataFrame | None
    """For a probe: the share of right answers against the predicted probability, in up to ten equal bins."""

    def effect(self, metric: str) -> Effect:
        if metric not in self.frame["metric"].to_numpy():
            raise InputError(f"There is no metric {metric!r}. Choose from {', '.join(self.frame['metric'])}.")
        return _effect(self.frame, metric)

    def plot(self) -> Figure:
        return abstention_figure(self.curves, {self.method: self.frame})

    def plot_reliability(self) -> Figure:
        if self.reliability is None:
            raise InputError(f"The {self.method} score is no probability. Fit 'probe' or 'answer_probe'.")
        return reliability_figure({self.method: self.reliability})


def evaluate(cache: Cache, scorer: Scorer, threshold: float, description: str, seed: int) -> Evaluation:
    """On the questions that have a label, and those whose answer could not be graded."""
    groups = Groups.of(ungraded_as_wrong(cache), least=1)
    method, known, scores = scorer.method, groups.known, scorer(groups.cache)
    probability = expit(-scores) if scorer.positions else None
    alone = {"entropy": groups.cache.column("entropy")}
    if scorer.blocks:
        alone["variance"] = scorer.variance(groups.cache)
    frame = _metrics(groups, scores, scores > threshold, alone, probability, seed)
    value = frame.set_index("metric")["value"]

    finding = _finding(frame, method, len(known))
    if n_ungraded := cache.ungraded.sum():
        finding += f" {n_ungraded:,} of the answers could not be graded, and count as wrong."
    caveats = [
        description,
        f"F1 for catching wrong answers is {value['f1']:.3f}. "
        f"Abstaining on everything would score {value['trivial_f1']:.3f}.",
    ]
    if groups.strata.any():
        within = _effect(frame, "auroc_within")
        caveats.append(f"Some of the score may only tell easy categories from hard ones: {groups.scope}, {within}.")
    caveats += rivals_in_words(groups.rivals)
    if (n_units := groups.units.max() + 1) < len(known):
        caveats.append(f"Intervals count repeats and rewordings once, and so rest on {n_units:,} questions.")
    curves = [_curve(own, known, groups.units).assign(score=name) for name, own in (alone | {method: scores}).items()]
    return Evaluation(
        frame=frame,
        finding=finding,
        caveats=tuple(caveats),
        method=method,
        **{name: float(value[name]) for name in ("auroc", "coverage", "accuracy", "precision", "recall")},
        curves=pd.concat(curves, ignore_index=True),
        rivals=groups.rivals,
        reliability=None if probability is None else _reliability(probability, known, groups.units),
    )


def _metrics(
    groups: Groups,
    scores: Scores,
    abstained: Abstained,
    alone: dict[str, Scores],
    probability: Scores | None,
    seed: int,
) -> pd.DataFrame:
    """`Evaluation.frame`. `alone` holds the signals that the score is compared with."""
    known, shares = groups.known, _shares(groups.known, abstained)
    counted = np.column_stack([rows for hit, among in shares.values() for rows in (hit & among, among)]).astype(float)

    def measure(weights: Weights) -> pd.DataFrame:
        counts = (weights @ counted).T.reshape(len(shares), 2, -1)
        table = {name: ratio(hits, among) for name, (hits, among) in zip(shares, counts, strict=True)}
        table["accuracy_gain"] = table["accuracy"] - table["baseline_accuracy"]
        wrong, total = weights @ ~known, weights.sum(axis=1)
        table["f1"] = ratio(2 * weights @ (abstained & ~known), weights @ abstained + wrong)
        table["trivial_f1"] = 2 * wrong / (total + wrong)
        table["auroc"] = (1 + weighted_r(scores, known, weights)) / 2
        for name in ("entropy", "variance"):
            r = weighted_r(alone[name], known, weights) if name in alone else total * np.nan
            table[f"auroc_{name}"] = (1 + r) / 2
        table["auroc_over_entropy"] = table["auroc"] - table["auroc_entropy"]
        table["auroc_within"] = table["auroc"]
        if groups.strata.any():
            table["auroc_within"] = (1 + weighted_r(scores, known, weights, groups.strata)) / 2
        if probability is not None:
            table["brier"] = weights @ (probability - known) ** 2 / total
        return pd.DataFrame(table)

    value = measure(np.ones((1, len(known)))).iloc[0]
    draws = pd.concat(map(measure, resamples(len(known), units=groups.units, seed=seed)))
    intervals = {name: percentile_interval(draws[name].to_numpy()) for name in draws}
    for name, (_, among) in shares.items():  # a bootstrap of 5 in 5 would claim certainty
        intervals[name] = _share_interval(value[name], groups.units[among])
    intervals["accuracy_gain"] = _gain_interval(value, intervals)
    rows = [(name, value[name], *intervals[name]) for name in draws]
    beyond = (1 + groups.beyond(scores[:, None]).iloc[0]) / 2
    rows.append(("auroc_beyond", beyond["r_beyond"], beyond["r_beyond_low"], beyond["r_beyond_high"]))
    return pd.DataFrame(rows, columns=["metric", "value", "low", "high"])


def shown_gain(gain: Effect, beyond: Effect) -> int:
    """1 or −1 if abstaining is shown to raise or lower accuracy, and not through a category or a rival; or else 0."""
    return _side(gain, 0) if _side(gain, 0) == _side(beyond, 0.5) else 0


def _side(effect: Effect, no_effect: float) -> int:
    """1 or −1 if the interval lies above or below `no_effect`, and 0 if it holds it."""
    return int(effect.low > no_effect) - int(effect.high < no_effect)


def _curve(scores: Scores, known: Known, units: Units) -> pd.DataFrame:
    """What abstaining above each distinct score would do, from answering everything to answering nothing."""
    thresholds = np.append(np.unique(scores)[::-1], -np.inf)
    thresholds = thresholds[np.unique(np.linspace(0, len(thresholds) - 1, CURVE_POINTS).round().astype(int))]
    right, wrong = (np.searchsorted(np.sort(scores[side]), thresholds, side="right") for side in (known, ~known))
    caught, lost = (~known).sum() - wrong, known.sum() - right
    evidence = effective_sizes(units[np.argsort(scores, kind="stable")])[right + wrong]
    low, high = proportion_interval(ratio(wrong, right + wrong) * evidence, evidence)
    return pd.DataFrame(
        {
            "threshold": thresholds,
            "coverage": (right + wrong) / len(known),
            "risk": ratio(wrong, right + wrong),
            "risk_low": low,
            "risk_high": high,
            "recall": caught / (~known).sum(),
            "false_alarms": lost / known.sum(),
            "precision": ratio(caught, caught + lost),
        }
    )


def _effect(frame: pd.DataFrame, metric: str) -> Effect:
    row = frame.set_index("metric").loc[metric]
    return Effect("AUROC" if metric.startswith("auroc") else metric.replace("_", " "), *map(float, row))


def _finding(frame: pd.DataFrame, method: str, n: int) -> str:
    value, gain = frame.set_index("metric")["value"], _effect(frame, "accuracy_gain")
    abstaining, score = f"Abstaining by the score “{METHOD_NAMES[method]}”", _on_the_score(frame, method)
    if value["coverage"] in (0, 1):
        outcome = "answers every question" if value["coverage"] else "answers no question"
        return f"{abstaining} gains nothing, as the model then {outcome}. It was tried on {n:,} unseen ones. {score}"
    before, after = value["baseline_accuracy"], value["accuracy"]
    side_by_side = f"and is right on {after:.1%} of those against {before:.1%} of all"
    if shown := shown_gain(gain, _effect(frame, "auroc_beyond")):
        opening = f"{abstaining} {'raises' if shown > 0 else 'lowers'} accuracy."
        accuracy = f"which takes accuracy from {before:.1%} to {after:.1%}"
    elif _side(gain, 0):
        opening = f"{abstaining} is not shown to do more than going by a question's category, length or the like."
        accuracy = f"{side_by_side}, a gap that the controls may explain"
    else:
        opening, accuracy = f"{abstaining} makes no detectable difference to accuracy.", side_by_side
    return (
        f"{opening} The model answers {value['coverage']:.0%} of {n:,} unseen questions, {accuracy} ({gain}). It "
        f"withholds {value['recall']:.0%} of its wrong answers, and {value['precision']:.0%} of those it withholds are "
        f"wrong. {score}"
    )


def _on_the_score(frame: pd.DataFrame, method: str) -> str:
    beyond = _effect(frame, "auroc_beyond")
    words = f"At telling wrong answers from right ones, the score has {_effect(frame, 'auroc')}"
    if method != "entropy":
        words += f", which differs from that of entropy alone by {_effect(frame, 'auroc_over_entropy').interval}"
    if np.isnan(beyond.value):
        return f"{words}. That might come from category, {RIVALS}, as the groups do not overlap in those."
    standing = {1: "beats chance", 0: "is not shown to beat chance", -1: "does worse than chance"}
    return f"{words}. After controlling for category, {RIVALS}, it {standing[_side(beyond, 0.5)]} ({beyond})."


def _shares(known: Known, abstained: Abstained) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """For each metric that is a share: which questions count, and among which."""
    everyone = np.ones_like(known)
    return {
        "baseline_accuracy": (known, everyone),
        "accuracy": (known, ~abstained),
        "coverage": (~abstained, everyone),
        "abstention_rate": (abstained, everyone),
        "precision": (~known, abstained),
        "recall": (abstained, ~known),
    }


def _share_interval(share: float, units: Units) -> tuple[float, float]:
    evidence = effective_sizes(units)[-1]
    low, high = proportion_interval(share * evidence, evidence)
    return float(low), float(high)


def _gain_interval(value: pd.Series, intervals: dict[str, tuple[float, float]]) -> tuple[float, float]:
    """The gain is the abstention rate × (accuracy + precision − 1).

    Joining their Wilson intervals, as Newcombe does for a difference, keeps it wide where one side has few questions.
    """
    below, above = np.hypot(*(np.array(intervals[name]) - value[name] for name in ("accuracy", "precision")))
    low, high = value["accuracy_gain"] + value["abstention_rate"] * np.array([-below, above])
    resampled_low, resampled_high = intervals["accuracy_gain"]
    return np.fmin(low, resampled_low), np.fmax(high, resampled_high)


def _reliability(probability: Scores, known: Known, units: Units) -> pd.DataFrame:
    bins = np.array_split(np.argsort(probability), np.clip(len(known) // 20, 1, 10))
    table = [
        (probability[rows].mean(), known[rows].mean(), *_share_interval(known[rows].mean(), units[rows]), len(rows))
        for rows in bins
    ]
    return pd.DataFrame(table, columns=["predicted", "observed", "low", "high", "questions"])
