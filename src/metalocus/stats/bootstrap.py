"""The bootstrap, with each resample held as a weight for each question."""

from collections.abc import Iterator

import numpy as np
from jaxtyping import Float

from metalocus.stats.draws import chunks, seeded
from metalocus.stats.effect import LEVEL
from metalocus.stats.intervals import ratio
from metalocus.stats.ranks import Known, Strata, Units, Weights, members, settled

RESAMPLES = 1000


def resamples(n: int, *, units: Units | None = None, seed: int = 0) -> Iterator[Weights]:
    """Bootstrap samples as counts of each question, a block at a time. Statistics of one block are paired.

    The questions of one unit are drawn together.
    """
    units = np.arange(n) if units is None else units
    rng, n_units = seeded(seed), units.max() + 1
    for count in chunks(RESAMPLES, 4 * n):
        draws = rng.integers(n_units, size=(count, n_units))
        counts = np.stack([np.bincount(draw, minlength=n_units) for draw in draws])
        yield counts.astype(float).take(units, axis=1)


def weighted_r(
    values: Float[np.ndarray, " question"], known: Known, weights: Weights, strata: Strata | None = None
) -> Float[np.ndarray, " resample"]:
    """`r_within` of each resample, whose weights are whole numbers; NaN for one that lacks a label."""
    (values,), counts = settled(values[:, None]), weights.astype(np.int32)
    unknown_larger, pairs = np.zeros((2, len(weights)))
    for rows in [np.arange(len(known))] if strata is None else members(strata):
        rows = rows[np.argsort(values[rows], kind="stable")]
        first, second = rows[known[rows]], rows[~known[rows]]
        known_below = np.zeros((len(weights), len(first) + 1), dtype=np.int32)
        np.cumsum(counts.take(first, axis=1), axis=1, out=known_below[:, 1:])
        unknown = counts.take(second, axis=1)
        # A tie counts half, so this is the mean of the Known questions below a value and of those up to it.
        below, up_to = (np.searchsorted(values[first], values[second], side=side) for side in ("left", "right"))
        twice_beaten = known_below.take(below, axis=1) + known_below.take(up_to, axis=1)
        n1, n2 = known_below[:, -1].astype(float), unknown.sum(axis=1, dtype=float)
        unknown_larger += np.einsum("rq,rq->r", unknown, twice_beaten, dtype=np.int64) / 2 / (n1 + n2 + 1)
        pairs += n1 * n2 / (n1 + n2 + 1)
    return 2 * ratio(unknown_larger, pairs) - 1


def percentile_interval(draws: Float[np.ndarray, " resample"]) -> tuple[float, float]:
    finite = draws[np.isfinite(draws)]
    low, high = np.quantile(finite, [LEVEL / 2, 1 - LEVEL / 2]) if len(finite) else (np.nan, np.nan)
    return float(low), float(high)
