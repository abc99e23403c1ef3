"""Score intervals. Unlike plug-in ones, they do not collapse at a share of 0 or 1."""

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from metalocus.stats.effect import Z

BISECTIONS = 40


def ratio(top: np.ndarray | float, bottom: np.ndarray | float) -> np.ndarray:
    """A quotient that is NaN, without a warning, where there is nothing to divide by."""
    return top / np.where(bottom == 0, np.nan, bottom)


def proportion_interval(hits: np.ndarray | float, trials: np.ndarray | float) -> tuple[np.ndarray, np.ndarray]:
    """Wilson's interval, for arrays."""
    centre = (hits + Z**2 / 2) / (trials + Z**2)
    half = Z * np.sqrt(ratio(hits * (trials - hits), trials) + Z**2 / 4) / (trials + Z**2)
    return np.clip(centre - half, 0, 1), np.clip(centre + half, 0, 1)


def effective_sizes(units: Int[np.ndarray, " question"]) -> Float[np.ndarray, " question+1"]:
    """How many independent questions the first 0, 1, 2, … are worth, if those of one unit agree: Kish's (Σm)²/Σm²."""
    earlier_in_unit = pd.Series(units).groupby(units).cumcount().to_numpy()
    squares = np.cumsum(2.0 * earlier_in_unit + 1)
    return np.append(0.0, np.arange(1, len(units) + 1) ** 2 / squares)


def r_interval(
    r: Float[np.ndarray, " column"], n1: Float[np.ndarray, " stratum"], n2: Float[np.ndarray, " stratum"]
) -> Float[np.ndarray, "2 column"]:
    """Newcombe's interval for the AUROC (Statistics in Medicine 25, 2006, method 5), over weighted strata, as r."""
    weight = n1 * n2 / (n1 + n2 + 1)
    per_pair = (weight / weight.sum()) ** 2 / (n1 * n2)
    overlaps = per_pair @ ((n1 + n2) / 2 - 1)  # of two pairs that share a question

    def variance(auroc: np.ndarray) -> np.ndarray:
        correlation = (1 - auroc) / (2 - auroc) + auroc / (1 + auroc)
        return auroc * (1 - auroc) * (per_pair.sum() + overlaps * correlation)

    observed = np.clip((1 + r) / 2, 0, 1)
    inside = np.stack([observed, observed])
    outside = np.stack([np.zeros_like(observed), np.ones_like(observed)])
    for _ in range(BISECTIONS):
        middle = (inside + outside) / 2
        covered = (middle - observed) ** 2 <= Z**2 * variance(middle)
        inside, outside = np.where(covered, middle, inside), np.where(covered, outside, middle)
    return 2 * inside - 1
