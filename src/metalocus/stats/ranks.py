"""The paper's rank test, and what the other rank statistics share with it."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int
from scipy import stats

from metalocus.stats.intervals import r_interval

Values = Float[np.ndarray, "question column"]
Known = Bool[np.ndarray, " question"]
Strata = Int[np.ndarray, " question"]
Units = Int[np.ndarray, " question"]  # numbered from 0; a unit's questions are one piece of evidence
Weights = Float[np.ndarray, "resample question"]


def rank_biserial(values: Values, known: Known, *, alternative: str = "two-sided") -> pd.DataFrame:
    """The paper's test: Mann-Whitney's U, and r = 1 − 2U/(n₁n₂), which is positive when Unknown is larger."""
    n1, n2 = int(known.sum()), int((~known).sum())
    rows = []
    for column in settled(values):
        varies = np.ptp(column) > 0
        u, p = n1 * n2 / 2, 1.0
        if varies:
            u, p = stats.mannwhitneyu(column[known], column[~known], alternative=alternative)
        rows.append((column[known].mean(), column[~known].mean(), u, 1 - 2 * u / (n1 * n2), p, varies))
    frame = pd.DataFrame(rows, columns=["known_mean", "unknown_mean", "u", "r", "p", "varies"])
    interval = r_interval(frame["r"].to_numpy(), np.array([n1]), np.array([n2]))
    frame["r_low"], frame["r_high"] = interval * frame.pop("varies").to_numpy()
    return frame


def settled(values: Values) -> Iterator[Float[np.ndarray, " question"]]:
    """Each column in float64. One that varies by float32 rounding alone is made constant: ranks would magnify it."""
    for column in values.T:
        column = column.astype(np.float64)
        yield np.full_like(column, column[0]) if np.ptp(column) <= 1e-6 * np.abs(column).max() else column


def members(strata: Strata) -> list[Int[np.ndarray, " member"]]:
    """The rows of each stratum."""
    order = np.argsort(strata, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(strata[order])) + 1)
