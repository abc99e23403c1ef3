"""The check on a comparison of two groups: ranks within strata, with each unit counted once."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int
from scipy import stats

from metalocus.stats.draws import chunks, seeded, tail_probability
from metalocus.stats.intervals import r_interval
from metalocus.stats.ranks import Known, Strata, Units, Values, members, settled

PERMUTATIONS = 1999
MOST_TURNS = 16
LARGEST_SHARE = 2e-3  # of a total's variance that one question may hold, for the total to count as normal
NOTHING_LEFT = 1e-5  # of a rank score, which runs from −0.5 to 0.5


def within_strata(
    values: Values,
    known: Known,
    strata: Strata,
    *,
    units: Units | None = None,
    covariates: Values | None = None,
    adjust: bool = False,
    seed: int = 0,
) -> pd.DataFrame:
    """Van Elteren's test, two-sided: ranks within strata, and the weighted mean of the strata's r.

    Strata with one label carry no information and are left out; with none left, all is NaN.

    Args:
        units: The test is run on one question of each unit, with their questions taking turns, and its statistic is
            averaged. An average varies no more than one turn does, so one turn's null distribution holds the level.
        covariates: Their ranks are regressed out of the values' ranks.
        adjust: Add `p_adjusted`, the family-wise p of a max-statistic test that permutes labels within strata.
    """
    names = ["r_within", "r_within_low", "r_within_high", "p_within"] + ["p_adjusted"] * adjust
    turns, null = [], None
    for rows in _turns(np.arange(len(known)) if units is None else units):
        layout = _Layout.of(rows, known, strata)
        if layout is None:
            continue
        scores = layout.scores(values)
        if covariates is not None:
            scores = _regressed_out(scores, layout.scores(covariates))
        turns.append(layout.statistics(scores))
        if adjust and null is None:
            null = layout.largest_permuted(scores, seed)
    if not turns:
        return pd.DataFrame(np.nan, index=range(values.shape[1]), columns=names)
    r, low, high, z = np.mean(turns, axis=0)
    columns = [r, low, high, 2 * stats.norm.sf(np.abs(z))]
    if null is not None:
        columns.append(tail_probability(null, np.abs(z)))
    return pd.DataFrame(dict(zip(names, columns, strict=True)))


def _turns(units: Units) -> list[Int[np.ndarray, " unit"]]:
    """Samples of one row from each unit. Each unit's order is shuffled, since a file may be sorted by label."""
    sizes = np.bincount(units)
    shuffled = seeded(0).permutation(len(units))
    by_unit = shuffled[np.argsort(units[shuffled], kind="stable")]
    starts = np.cumsum(sizes) - sizes
    return [by_unit[starts + turn % sizes] for turn in range(min(sizes.max(), MOST_TURNS))]


def _regressed_out(scores: np.ndarray, covariates: np.ndarray) -> np.ndarray:
    slopes = scores @ np.linalg.pinv(covariates, rcond=1e-5)
    left = scores - slopes @ covariates
    return left * (np.abs(left).max(axis=1, keepdims=True) > NOTHING_LEFT)


@dataclass(frozen=True)
class _Layout:
    """The rows of the strata that hold both labels, one stratum after another."""

    rows: Int[np.ndarray, " row"]
    unknown: Bool[np.ndarray, " row"]
    sizes: Int[np.ndarray, " stratum"]
    n_known: Float[np.ndarray, " stratum"]

    @classmethod
    def of(cls, rows: np.ndarray, known: Known, strata: Strata) -> "_Layout | None":
        groups = [rows[places] for places in members(strata[rows])]
        mixed = [group for group in groups if 0 < known[group].sum() < len(group)]
        if not mixed:
            return None
        order = np.concatenate(mixed)
        n_known = np.array([known[group].sum() for group in mixed], dtype=float)
        return cls(order, ~known[order], np.array([len(group) for group in mixed]), n_known)

    @property
    def starts(self) -> Int[np.ndarray, " stratum"]:
        return np.cumsum(self.sizes) - self.sizes

    def scores(self, values: Values) -> Float[np.ndarray, "column row"]:
        """Each value's rank in its stratum, scaled to lie between −0.5 and 0.5."""
        start, size = np.repeat(self.starts, self.sizes), np.repeat(self.sizes, self.sizes)
        scores = np.empty((values.shape[1], len(self.rows)))
        for score, column in zip(scores, settled(values), strict=True):
            # One ranking by stratum, then value: there can be hundreds of strata for each of hundreds of columns.
            by_stratum_then_value = start * len(self.rows) + stats.rankdata(column[self.rows])
            rank = stats.rankdata(by_stratum_then_value) - start
            score[:] = rank / (size + 1) - 0.5
        return scores

    def statistics(self, scores: np.ndarray) -> Float[np.ndarray, "4 column"]:
        """r, the two ends of its interval, and z."""
        n_unknown = self.sizes - self.n_known
        total = scores @ self.unknown
        at_separation = (self.n_known * n_unknown / (self.sizes + 1)).sum() / 2
        r = np.clip(total / at_separation, -1, 1)
        low, high = r_interval(r, self.n_known, n_unknown) * scores.any(axis=1)
        return np.stack([r, low, high, total / self._spread(scores)])

    def largest_permuted(self, scores: np.ndarray, seed: int) -> Float[np.ndarray, " permutation"]:
        """The largest |z| of any column, for each permutation of the labels within strata.

        From about 6,000 questions on, the permuted totals are jointly normal, and are drawn as such.
        """
        rng, largest = seeded(seed), []
        spread = self._spread(scores)
        if (np.abs(scores).max(axis=1) / spread).max() ** 2 <= LARGEST_SHARE:
            standard = scores * np.sqrt(self._label_variance) / spread[:, None]
            z = rng.multivariate_normal(np.zeros(len(scores)), standard @ standard.T, PERMUTATIONS, method="eigh")
            return np.abs(z).max(axis=1)
        scores = scores.astype(np.float32)
        for count in chunks(PERMUTATIONS, len(self.rows)):
            labels = np.tile(self.unknown.astype(np.float32), (count, 1))
            for stratum in np.split(labels, self.starts[1:], axis=1):
                rng.permuted(stratum, axis=1, out=stratum)
            largest.append((np.abs(labels @ scores.T) / spread).max(axis=1))
        return np.concatenate(largest)

    def _spread(self, scores: np.ndarray) -> Float[np.ndarray, " column"]:
        """The standard deviation of the Unknown rows' total under permutation; 1 for a constant column."""
        variance = np.einsum("cr,cr,r->c", scores, scores, self._label_variance)
        return np.sqrt(np.where(variance > 0, variance, 1))

    @property
    def _label_variance(self) -> Float[np.ndarray, " row"]:
        by_stratum = self.n_known * (self.sizes - self.n_known) / (self.sizes * (self.sizes - 1.0))
        return np.repeat(by_stratum, self.sizes)
