"""The statistics behind every finding. Arrays in, numbers out; a column is one site, head or measure."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int
from scipy import stats

from metalocus.errors import checked_count

LEVEL = 0.05
PERMUTATIONS = 1999
RESAMPLES = 1000
Z = float(stats.norm.isf(LEVEL / 2))

Values = Float[np.ndarray, "question column"]
Known = Bool[np.ndarray, " question"]
Strata = Int[np.ndarray, " question"]
Weights = Float[np.ndarray, "resample question"]


@dataclass(frozen=True)
class Effect:
    """An estimate with its 95% interval."""

    name: str
    value: float
    low: float
    high: float
    p: float | None = None

    def __str__(self) -> str:
        digits = 3 if "AUROC" in self.name else 2
        value, low, high = (f"{x:.{digits}f}".replace("-", "−") for x in (self.value, self.low, self.high))
        return f"{self.name} = {value} [{low}, {high}]" + ("" if self.p is None else f", p = {self.p:.2g}")


def seeded(seed: int) -> np.random.Generator:
    return np.random.default_rng(checked_count(seed, "seed", least=0))


def rank_biserial(values: Values, known: Known, *, alternative: str = "two-sided") -> pd.DataFrame:
    """The paper's test: Mann-Whitney's U, and r = 1 − 2U/(n₁n₂), which is positive when Unknown is larger."""
    n1, n2 = int(known.sum()), int((~known).sum())
    rows = []
    for column in _settled(values):
        flat = np.ptp(column) == 0
        u, p = (
            (n1 * n2 / 2, 1.0) if flat else stats.mannwhitneyu(column[known], column[~known], alternative=alternative)
        )
        rows.append((column[known].mean(), column[~known].mean(), u, 1 - 2 * u / (n1 * n2), p, flat))
    frame = pd.DataFrame(rows, columns=["known_mean", "unknown_mean", "u", "r", "p", "flat"])
    frame["r_low"], frame["r_high"] = (
        _interval(frame["r"].to_numpy(), np.array([n1]), np.array([n2])) * ~frame.pop("flat").to_numpy()
    )
    return frame


def within_strata(values: Values, known: Known, strata: Strata, *, adjust: bool = False, seed: int = 0) -> pd.DataFrame:
    """Van Elteren's test, two-sided: ranks within strata, and the weighted mean of the strata's r.

    Strata with one label carry no information and are left out; with none left, all is NaN. With `adjust`,
    `p_adjusted` holds the family-wise p of a max-statistic test that permutes labels within strata.
    """
    groups = [rows for rows in _members(strata) if 0 < known[rows].sum() < len(rows)]
    names = ["r_within", "r_within_low", "r_within_high", "p_within"] + ["p_adjusted"] * adjust
    if not groups:
        return pd.DataFrame(np.nan, index=range(values.shape[1]), columns=names)
    n1 = np.array([known[rows].sum() for rows in groups], dtype=float)
    sizes = np.array([len(rows) for rows in groups])
    n2, starts = sizes - n1, np.cumsum(sizes) - sizes
    order, first, size = np.concatenate(groups), np.repeat(starts, sizes), np.repeat(sizes, sizes)
    unknown = ~known[order]
    scores = np.empty((values.shape[1], len(unknown)), dtype=np.float32)
    total, variance = np.empty((2, values.shape[1]))
    for j, column in enumerate(_settled(values)):
        # One ranking by stratum, then value: there can be hundreds of strata for each of hundreds of columns.
        ranks = stats.rankdata(first * len(order) + stats.rankdata(column[order])) - first
        score = ranks / (size + 1) - 0.5
        scores[j], total[j] = score, score[unknown].sum()
        variance[j] = np.add.reduceat(score**2, starts) @ (n1 * n2 / (sizes * (sizes - 1.0)))
    varies = variance > 0
    spread = np.sqrt(np.where(varies, variance, 1))
    r, z = 2 * total / (n1 * n2 / (sizes + 1)).sum(), np.abs(total) / spread
    columns = [r, *_interval(r, n1, n2) * varies, 2 * stats.norm.sf(z)]
    if adjust:
        rng, largest = seeded(seed), []
        for count in _chunks(PERMUTATIONS, len(unknown)):
            labels = np.tile(unknown.astype(np.float32), (count, 1))
            for stratum in np.split(labels, starts[1:], axis=1):
                rng.permuted(stratum, axis=1, out=stratum)
            largest.append((np.abs(labels @ scores.T) / spread).max(axis=1))
        columns.append(_tail(np.concatenate(largest), z))
    return pd.DataFrame(dict(zip(names, columns, strict=True)))


def paired_means(differences: Float[np.ndarray, "pair column"], *, seed: int = 0) -> pd.DataFrame:
    """Each column's mean with a t interval, and p from flipping the pairs' signs, alone and over all columns."""
    n, mean = len(differences), differences.mean(axis=0)
    half = stats.t.isf(LEVEL / 2, n - 1) * differences.std(axis=0, ddof=1) / np.sqrt(n) if n > 1 else np.nan
    scaled = differences / np.maximum(np.linalg.norm(differences, axis=0), 1e-300)
    rng = seeded(seed)
    flipped = np.concatenate([np.abs(rng.choice([-1.0, 1.0], (count, n)) @ scaled) for count in _chunks(9999, n)])
    seen = np.abs(scaled.sum(axis=0))
    alone = [_tail(null, value[None])[0] for null, value in zip(flipped.T, seen, strict=True)]
    columns = {"mean": mean, "low": mean - half, "high": mean + half, "p": alone}
    return pd.DataFrame(columns | {"p_adjusted": _tail(flipped.max(axis=1), seen)})


def cell_means(frame: pd.DataFrame, cells: list[str], measures: list[str]) -> pd.DataFrame:
    """Each measure's mean in each cell, with its t interval as `<measure>_low` and `<measure>_high`."""
    groups = frame.astype(dict.fromkeys(measures, float)).groupby(cells, sort=False)[measures]
    mean, half = groups.mean(), groups.sem() * stats.t.isf(LEVEL / 2, groups.count() - 1)
    return mean.join([(mean - half).add_suffix("_low"), (mean + half).add_suffix("_high")]).reset_index()


def resamples(n: int, *, seed: int = 0) -> Iterator[Weights]:
    """Bootstrap samples as counts of each question, a block at a time. Statistics of one block are paired."""
    rng = seeded(seed)
    for count in _chunks(RESAMPLES, 4 * n):
        yield np.stack([np.bincount(draw, minlength=n) for draw in rng.integers(n, size=(count, n))]).astype(float)


def weighted_r(
    values: Float[np.ndarray, " question"], known: Known, weights: Weights, strata: Strata | None = None
) -> Float[np.ndarray, " resample"]:
    """`r_within` of each resample; NaN for one that lacks a label."""
    (values,) = _settled(values[:, None])
    ahead, pairs = np.zeros((2, len(weights)))
    for rows in [np.arange(len(known))] if strata is None else _members(strata):
        rows = rows[np.argsort(values[rows], kind="stable")]
        ties = np.flatnonzero(np.diff(values[rows], prepend=-np.inf))
        first, second = (np.add.reduceat(weights[:, rows] * side, ties, axis=1) for side in (known[rows], ~known[rows]))
        n1, n2 = first.sum(axis=1), second.sum(axis=1)
        ahead += (second * (first.cumsum(axis=1) - first / 2)).sum(axis=1) / (n1 + n2 + 1)
        pairs += n1 * n2 / (n1 + n2 + 1)
    return 2 * ratio(ahead, pairs) - 1


def percentile_interval(draws: Float[np.ndarray, " resample"]) -> tuple[float, float]:
    finite = draws[np.isfinite(draws)]
    low, high = np.quantile(finite, [LEVEL / 2, 1 - LEVEL / 2]) if len(finite) else (np.nan, np.nan)
    return float(low), float(high)


def proportion_interval(hits: np.ndarray | float, trials: np.ndarray | float) -> tuple[np.ndarray, np.ndarray]:
    """Wilson's interval, for arrays."""
    centre = (hits + Z**2 / 2) / (trials + Z**2)
    half = Z * np.sqrt(ratio(hits * (trials - hits), trials) + Z**2 / 4) / (trials + Z**2)
    return np.clip(centre - half, 0, 1), np.clip(centre + half, 0, 1)


def ratio(top: np.ndarray | float, bottom: np.ndarray | float) -> np.ndarray:
    """A quotient that is NaN, without a warning, where there is nothing to divide by."""
    return top / np.where(bottom == 0, np.nan, bottom)


def _interval(r: np.ndarray, n1: np.ndarray, n2: np.ndarray) -> Float[np.ndarray, "2 column"]:
    """Newcombe's score interval for the AUROC (Statistics in Medicine 25, 2006, method 5), over weighted strata.

    Unlike a plug-in interval it does not collapse when the groups separate, or when strata are tiny.
    """
    weight = n1 * n2 / (n1 + n2 + 1)
    share = (weight / weight.sum()) ** 2 / (n1 * n2)
    a, b = share.sum(), share @ ((n1 + n2) / 2 - 1)
    seen = np.clip((1 + r) / 2, 0, 1)
    inside, outside = np.stack([seen, seen]), np.stack([seen * 0, seen * 0 + 1])
    for _ in range(40):
        t = (inside + outside) / 2
        covered = (t - seen) ** 2 <= Z**2 * t * (1 - t) * (a + b * ((1 - t) / (2 - t) + t / (1 + t)))
        inside, outside = np.where(covered, t, inside), np.where(covered, outside, t)
    return 2 * inside - 1


def _settled(values: Values) -> Iterator[Float[np.ndarray, " question"]]:
    """Each column in float64. One that varies by float32 rounding alone is made constant: ranks would magnify it."""
    for column in values.T:
        column = column.astype(np.float64)
        yield np.full_like(column, column[0]) if np.ptp(column) <= 1e-6 * np.abs(column).max() else column


def _members(strata: Strata) -> list[Int[np.ndarray, " member"]]:
    order = np.argsort(strata, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(strata[order])) + 1)


def _tail(null: np.ndarray, seen: np.ndarray) -> np.ndarray:
    """(1 + b)/(1 + B), counting a draw that equals the statistic to rounding as at least as large."""
    return (1 + len(null) - np.searchsorted(np.sort(null), seen - 1e-4)) / (1 + len(null))


def _chunks(total: int, width: int) -> list[int]:
    size = max(1, 2**23 // max(width, 1))
    return [min(size, total - start) for start in range(0, total, size)]
