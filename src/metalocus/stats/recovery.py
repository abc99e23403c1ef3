"""The share of a gap that a patch recovers, for very many cells at once."""

from collections.abc import Iterable

import numpy as np
import pandas as pd
from jaxtyping import Float

from metalocus.stats.draws import CHUNK, RESAMPLES, Units, resamples, seeded, tail_probability
from metalocus.stats.effect import LEVEL, Effect, ratio
from metalocus.stats.paired import paired_means

Changes = Float[np.ndarray, "pair cell"]
FLIPS = 1999
ROUNDING = 1e-4  # smaller changes of a metric are float32 noise, which a test must not count


def without_noise(changes: pd.Series) -> pd.Series:
    return changes.mask(changes.abs() < ROUNDING, 0.0)


def gap_test(gaps: Float[np.ndarray, " pair"], units: Units, seed: int) -> Effect:
    """The sources' mean minus the targets', with the pairs of one unit counted once."""
    by_unit = without_noise(pd.Series(gaps)).groupby(units).mean()
    return Effect.of("gap", paired_means(by_unit.to_numpy()[:, None], seed=seed).iloc[0])


def recovery(
    changes: Changes | Iterable[Changes], gaps: Float[np.ndarray, " pair"], *, units: Units, seed: int
) -> pd.DataFrame:
    """Each cell's mean change over the mean gap, of the pairs that have it: a pair that lacks a cell holds NaN.

    The interval is from resampling pairs. `p_adjusted` is from flipping the signs of whole pairs, with the maximum
    over cells. The pairs of one unit are drawn, and flipped, together. The cells may come in several arrays, so that
    they are never all held at once.
    """
    weights = np.concatenate(list(resamples(len(gaps), units=units, seed=seed))).astype(np.float32)
    signs = seeded(seed).choice(np.array([-1, 1], dtype=np.float32), (FLIPS, units.max() + 1))
    largest, parts, size = np.zeros(FLIPS), [], CHUNK // FLIPS
    arrays = [changes] if isinstance(changes, np.ndarray) else changes
    for chunk in (array[:, start : start + size] for array in arrays for start in range(0, array.shape[1], size)):
        has = ~np.isnan(chunk)
        own, own_gaps = np.where(has, chunk, 0), has * gaps[:, None]
        gap = own_gaps.sum(axis=0)
        gap[np.abs(gap) < ROUNDING * has.sum(axis=0)] = 0

        by_unit = np.zeros((signs.shape[1], own.shape[1]), dtype=np.float32)
        np.add.at(by_unit, units, np.where(np.abs(own) < ROUNDING, 0, own))
        scaled = by_unit / np.maximum(np.linalg.norm(by_unit, axis=0), 1e-30)
        largest = np.maximum(largest, np.abs(signs @ scaled).max(axis=1))

        drawn = ratio(own.T.astype(np.float32) @ weights.T, own_gaps.T.astype(np.float32) @ weights.T)
        low, high = np.where((gap == 0) | (np.count_nonzero(has, axis=0) < 2), np.nan, _middle(drawn))
        total = own.sum(axis=0, dtype=np.float64)
        columns = {"pairs": has.sum(axis=0), "change": total / has.sum(axis=0), "recovered": ratio(total, gap)}
        parts.append(pd.DataFrame(columns | {"low": low, "high": high, "p_adjusted": np.abs(scaled.sum(axis=0))}))
    frame = pd.concat(parts, ignore_index=True)
    return frame.assign(p_adjusted=tail_probability(largest, frame["p_adjusted"].to_numpy()))


def _middle(draws: Float[np.ndarray, "cell resample"]) -> Float[np.ndarray, "2 cell"]:
    """The percentile interval of each cell's finite draws. `np.nanquantile` would take a minute on every neuron."""
    ordered, counts = np.sort(draws, axis=1), RESAMPLES - np.isnan(draws).sum(axis=1)
    places = np.round(np.outer(np.maximum(counts - 1, 0), [LEVEL / 2, 1 - LEVEL / 2])).astype(int)
    return np.take_along_axis(ordered, places, axis=1).T.astype(np.float64)
