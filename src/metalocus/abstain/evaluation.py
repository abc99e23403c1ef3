"""How well an abstainer does on questions that it has not seen."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float
from plotly.graph_objects import Figure

from metalocus.abstain.scores import Scores
from metalocus.analysis.groups import Groups
from metalocus.analysis.result import Result
from metalocus.cache.cache import Cache
from metalocus.errors import InputError
from metalocus.stats import (
    Effect,
    Known,
    Weights,
    percentile_interval,
    proportion_interval,
    ratio,
    resamples,
    weighted_r,
)
from metalocus.views.abstention import abstention_figure, reliability_figure

Abstained = Bool[np.ndarray, " question"]
CURVE_POINTS = 1000


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Evaluation(Result):
    """`frame` has a row for each metric, with its 95% interval. A metric with nothing to count is NaN."""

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
    reliability: pd.DataFrame | None
    """For a probe: the share of right answers against the predicted probability, in up to ten equal bins."""

    def effect(self, metric: str) -> Effect:
        if metric not in self.frame["metric"].to_numpy():
            raise InputError(f"There is no metric {metric!r}. Choose from {', '.join(self.frame['metric'])}.")
        row = self.frame.set_index("metric").loc[metric]
        return Effect("AUROC" if metric.startswith("auroc") else metric.replace("_", " "), *map(float, row))

    def plot(self) -> Figure:
        return abstention_figure(self.curves, {self.method: self.frame})

    def plot_reliability(self) -> Figure:
        if self.reliability is None:
            raise InputError(f"The {self.method} score is no probability. Fit 'probe' or 'answer_probe'.")
        return reliability_figure({self.method: self.reliability})


def evaluate(
    cache: Cache,
    method: str,
    scores: Scores,
    abstained: Abstained,
    signals: Float[np.ndarray, "question 2"],
    probability: Scores | None,
    description: str,
    seed: int,
) -> Evaluation:
    groups = Groups.of(cache, least=1)
    known, (entropy, variance) = groups.known, signals.T

    def measure(weights: Weights) -> pd.DataFrame:
        table = {name: ratio(*counts) for name, counts in _proportions(known, abstained, weights).items()}
        table["accuracy_gain"] = table["accuracy"] - table["baseline_accuracy"]
        wrong = weights @ ~known
        table["f1"] = ratio(2 * weights @ (abstained & ~known), weights @ abstained + wrong)
        table["trivial_f1"] = 2 * wrong / (len(known) + wrong)
        for name, values in {"auroc": scores, "auroc_entropy": entropy, "auroc_variance": variance}.items():
            table[name] = (1 + weighted_r(values, known, weights)) / 2
        table["auroc_over_entropy"] = table["auroc"] - table["auroc_entropy"]
        table["auroc_within"] = (1 + weighted_r(scores, known, weights, groups.strata)) / 2
        if probability is not None:
            table["brier"] = weights @ (probability - known) ** 2 / len(known)
        return pd.DataFrame(table)

    once = np.ones((1, len(known)))
    value = measure(once).iloc[0]
    draws = pd.concat(map(measure, resamples(len(known), seed=seed)))
    intervals = {name: percentile_interval(draws[name].to_numpy()) for name in draws}
    for name, (hits, trials) in _proportions(known, abstained, once).items():
        low, high = proportion_interval(hits, trials)  # a bootstrap of 5 in 5 would claim certainty
        intervals[name] = float(low[0]), float(high[0])
    # The gain is the abstention rate × (accuracy + precision − 1). Joining their Wilson intervals, as Newcombe does
    # for a difference, keeps it wide where one side has few questions.
    below, above = np.hypot(*(np.array(intervals[name]) - value[name] for name in ("accuracy", "precision")))
    low, high = value["accuracy_gain"] + value["abstention_rate"] * np.array([-below, above])
    intervals["accuracy_gain"] = (
        np.fmin(low, intervals["accuracy_gain"][0]),
        np.fmax(high, intervals["accuracy_gain"][1]),
    )
    frame = pd.DataFrame(
        [(name, value[name], *intervals[name]) for name in draws], columns=["metric", "value", "low", "high"]
    )

    def said(metric: str, name: str = "AUROC") -> Effect:
        return Effect(name, value[metric], *intervals[metric])

    finding = f"On {len(known):,} unseen questions, {method} has {said('auroc')}"
    if method != "entropy":
        finding += f" ({said('auroc_over_entropy', 'AUROC minus entropy’s')})"
    if abstained.all() or not abstained.any():
        finding += f". It {'abstains on' if abstained.all() else 'answers'} every question."
    else:
        finding += (
            f". It answers {value['coverage']:.0%} of them, which takes accuracy from "
            f"{value['baseline_accuracy']:.1%} to {value['accuracy']:.1%}, and catches {value['recall']:.0%} of wrong "
            f"answers at {value['precision']:.0%} precision."
        )
    caveats = [description, f"F1 is {value['f1']:.3f}; abstaining on everything would score {value['trivial_f1']:.3f}."]
    if groups.strata.any():
        caveats.append(
            f"Some of the score may only tell easy categories from hard ones: {groups.scope}, {said('auroc_within')}."
        )
    named = {"entropy": entropy, "variance": variance, method: scores}
    return Evaluation(
        frame=frame,
        finding=finding,
        caveats=tuple(caveats),
        method=method,
        **{name: float(value[name]) for name in ("auroc", "coverage", "accuracy", "precision", "recall")},
        curves=pd.concat(
            [curve(values, known).assign(score=name) for name, values in named.items()], ignore_index=True
        ),
        reliability=None if probability is None else _reliability(probability, known),
    )


def curve(scores: Scores, known: Known) -> pd.DataFrame:
    """What abstaining above each distinct score would do, from answering everything to answering nothing."""
    thresholds = np.append(np.unique(scores)[::-1], -np.inf)
    thresholds = thresholds[np.unique(np.linspace(0, len(thresholds) - 1, CURVE_POINTS).round().astype(int))]
    right, wrong = (np.searchsorted(np.sort(scores[side]), thresholds, side="right") for side in (known, ~known))
    caught, lost = (~known).sum() - wrong, known.sum() - right
    low, high = proportion_interval(wrong, right + wrong)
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


def _proportions(known: Known, abstained: Abstained, weights: Weights) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    everyone = np.ones_like(known)
    shares = {
        "baseline_accuracy": (known, everyone),
        "accuracy": (known, ~abstained),
        "coverage": (~abstained, everyone),
        "abstention_rate": (abstained, everyone),
        "precision": (~known, abstained),
        "recall": (abstained, ~known),
    }
    return {name: (weights @ (hit & among), weights @ among) for name, (hit, among) in shares.items()}


def _reliability(probability: Scores, known: Known) -> pd.DataFrame:
    bins = np.array_split(np.argsort(probability), np.clip(len(known) // 20, 1, 10))
    hits, sizes = np.array([(known[rows].sum(), len(rows)) for rows in bins]).T
    low, high = proportion_interval(hits, sizes)
    predicted = [probability[rows].mean() for rows in bins]
    return pd.DataFrame(
        {"predicted": predicted, "observed": hits / sizes, "low": low, "high": high, "questions": sizes}
    )
