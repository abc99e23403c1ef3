"""Means over pairs, and the test of whether they differ from zero."""

import numpy as np
import pandas as pd
from jaxtyping import Float
from scipy import stats

from metalocus.stats.draws import chunks, seeded, tail_probability
from metalocus.stats.effect import LEVEL

FLIPS = 9999


def paired_means(differences: Float[np.ndarray, "pair column"], *, seed: int = 0) -> pd.DataFrame:
    """Each column's mean with a t interval, and p from flipping the pairs' signs, alone and over all columns."""
    n, mean = len(differences), differences.mean(axis=0)
    half = stats.t.isf(LEVEL / 2, n - 1) * differences.std(axis=0, ddof=1) / np.sqrt(n) if n > 1 else np.nan

    scaled = differences / np.maximum(np.linalg.norm(differences, axis=0), 1e-300)
    observed = np.abs(scaled.sum(axis=0))
    rng = seeded(seed)
    signs = (rng.choice([-1.0, 1.0], (count, n)) for count in chunks(FLIPS, n))
    flipped = np.concatenate([np.abs(chunk @ scaled) for chunk in signs])
    alone = [float(tail_probability(null, value)) for null, value in zip(flipped.T, observed, strict=True)]
    adjusted = tail_probability(flipped.max(axis=1), observed)
    return pd.DataFrame({"mean": mean, "low": mean - half, "high": mean + half, "p": alone, "p_adjusted": adjusted})


def cell_means(frame: pd.DataFrame, cells: list[str], measures: list[str]) -> pd.DataFrame:
    """Each measure's mean in each cell, with its t interval as `<measure>_low` and `<measure>_high`."""
    groups = frame.astype(dict.fromkeys(measures, float)).groupby(cells, sort=False)[measures]
    mean, half = groups.mean(), groups.sem() * stats.t.isf(LEVEL / 2, groups.count() - 1)
    return mean.join([(mean - half).add_suffix("_low"), (mean + half).add_suffix("_high")]).reset_index()
