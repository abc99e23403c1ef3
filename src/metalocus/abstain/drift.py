"""Whether recent questions still look like those of calibration. A threshold promises nothing about other topics."""

from collections import deque
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float
from scipy.special import kolmogorov

from metalocus.abstain.signals import Signals
from metalocus.analysis.groups import checked_cache
from metalocus.cache.cache import Cache
from metalocus.cache.manifest import DECODING, Manifest, in_words
from metalocus.errors import InputError, NotTestableError
from metalocus.sites import resid_post

SIGNALS = ("entropy", "varentropy", "length", "novelty")
WINDOW, FEWEST = 200, 20
LEVEL = 2.5e-5  # for one look at one signal; so low, because an operator looks after every question
MOST_KEPT = 5000


class DriftReference(NamedTuple):
    """The calibration questions' signals, and the mean and spread of their residuals at the `watched_site`."""

    readings: Float[np.ndarray, "question signal"]
    mean: Float[np.ndarray, " d_model"]
    spread: Float[np.ndarray, " d_model"]

    @classmethod
    def of(cls, calibration: Cache) -> "DriftReference":
        """Each question's novelty is taken from the others alone, as a new question's will be."""
        if (n := len(calibration)) < 3:
            raise NotTestableError(f"Calibration needs at least 3 questions, and there are {n}.")
        states = calibration.resid(watched_site(calibration.manifest)).numpy().astype(np.float64)
        mean = states.mean(axis=0)
        squares = np.square(states - mean)
        total, floor = squares.sum(axis=0), 1e-6 * squares.mean() + 1e-30
        others_variance = (total - squares * n / (n - 1)).clip(min=0) / (n - 2)
        readings = _readings(calibration, squares * (n / (n - 1)) ** 2 / (others_variance + floor))
        by_hash = np.argsort(calibration.identities, kind="stable")
        kept = by_hash[np.linspace(0, n - 1, min(n, MOST_KEPT)).astype(int)]
        return cls(readings[kept], mean, np.sqrt(total / (n - 1) + floor))


class Drift:
    """The last 200 questions beside the calibration questions. Make one with `Abstainer.drift`."""

    def __init__(self, reference: DriftReference, made: Manifest) -> None:
        self._reference, self._made = reference, made
        self._recent: deque[np.ndarray] = deque(maxlen=WINDOW)

    def see(self, cache: Cache) -> None:
        """Take in these questions, in their order. They need no labels."""
        changes = self._made.differences(checked_cache(cache).manifest)
        if difference := in_words(changes, ignore=("hooks", *DECODING)):
            raise InputError(f"The calibration questions were asked with other settings: {difference}.")
        if len(cache):
            self.record(self.readings(cache[-WINDOW:]))

    @property
    def frame(self) -> pd.DataFrame:
        """A row for each signal: both medians, the Kolmogorov-Smirnov `distance`, its `p`, and if it `drifts`."""
        recent, (distance, p) = np.array(list(self._recent)), self._tests()
        medians = {
            "calibration": np.median(self._reference.readings, axis=0),
            "recent": np.median(recent, axis=0) if len(recent) else np.nan,
        }
        return pd.DataFrame({"signal": SIGNALS, **medians, "distance": distance, "p": p, "drifts": p <= LEVEL})

    @property
    def alarm(self) -> bool:
        """It clears again once the recent questions are like calibration's."""
        return bool((self._tests()[1] <= LEVEL).any())

    def _tests(self) -> Float[np.ndarray, "2 signal"]:
        """Each signal's distance, and its p from Kolmogorov's limit, which is a little cautious and very quick."""
        recent, reference = np.array(list(self._recent)), self._reference.readings
        if len(recent) < FEWEST:
            return np.full((2, len(SIGNALS)), np.nan)
        distance = np.array(list(map(_distance, reference.T, recent.T)))
        return np.stack([distance, kolmogorov(distance / np.sqrt(1 / len(recent) + 1 / len(reference)))])

    def __len__(self) -> int:
        return len(self._recent)

    def __str__(self) -> str:
        if len(self) < FEWEST:
            return f"{len(self)} questions have been seen, and drift is judged from {FEWEST} on."
        if drifting := ", ".join(self.frame.query("drifts")["signal"]):
            return (
                f"The last {len(self)} questions differ in {drifting} from those that the abstainer was fitted on. "
                "Fit it on questions like these."
            )
        return f"The last {len(self)} questions show no drift from those that the abstainer was fitted on."

    def __repr__(self) -> str:
        return f"<Drift: {self}>"

    # What follows is for live answering.

    def readings(self, signals: Signals) -> Float[np.ndarray, "question signal"]:
        states = signals.tensor(f"prompt/{watched_site(self._made)}").numpy()
        return _readings(signals, np.square((states - self._reference.mean) / self._reference.spread))

    def record(self, readings: Float[np.ndarray, "question signal"]) -> None:
        self._recent.extend(readings)


def watched_site(made: Manifest) -> str:
    return resid_post(made.n_layers // 2)


def _distance(one: np.ndarray, other: np.ndarray) -> float:
    """The largest gap between two samples' cumulative distributions."""
    points = np.concatenate([one, other])
    first, second = (np.sort(sample).searchsorted(points, side="right") / len(sample) for sample in (one, other))
    return float(np.abs(first - second).max())


def _readings(signals: Signals, squared_z: Float[np.ndarray, "question width"]) -> Float[np.ndarray, "question signal"]:
    columns = [signals.column(name) for name in ("entropy", "varentropy", "prompt_tokens")]
    return np.column_stack([*columns, np.sqrt(squared_z.mean(axis=1))]).round(3)  # so that rounding breaks no tie
