"""Strata of questions that are alike in some covariates."""

import numpy as np
import pandas as pd
from jaxtyping import Float
from scipy import stats

from metalocus.stats.ranks import Known, Strata, Values, settled

MEAN_SIZE = 6  # a rank test in strata of this size keeps about 70% of its information
TELLING = 0.005  # the p below which a covariate is taken to tell the labels apart

Quantiles = Float[np.ndarray, " question"]


def matched_strata(strata: Strata, covariates: Values, known: Known, n_units: int) -> Strata:
    """Divide `strata` by the covariates' quantiles, as finely as `n_units` allow; with enough, matching is exact.

    Covariates that tell the labels apart come first. The values to be tested have no say, so their test stays fair.
    """
    quantiles = [(stats.rankdata(column, "min") - 1) / len(column) for column in settled(covariates)]
    telling = [quantile for quantile in quantiles if _tells_labels_apart(quantile, known, strata, n_units)]
    most = max(n_units / MEAN_SIZE, len(np.unique(strata)))
    return _divided(_divided(strata, telling, most), quantiles, most)


def _divided(strata: Strata, quantiles: list[Quantiles], most: float) -> Strata:
    """The covariates take turns to double their number of bins, while that makes at most `most` strata."""
    for doubling in range(1, len(strata).bit_length() + 1):
        bins = 2**doubling
        for quantile in quantiles:
            cells, finer = np.unique(strata * bins + (quantile * bins).astype(int), return_inverse=True)
            if len(cells) <= most:
                strata = finer
    return strata


def _tells_labels_apart(quantile: Quantiles, known: Known, strata: Strata, n_units: int) -> bool:
    """By a chi-squared test over a few bins or over many, as the relation need not be monotone."""
    left = known - pd.Series(known).groupby(strata).transform("mean").to_numpy()
    if not left.any():
        return False
    for bins in (2, 8, 32):
        cells = np.unique((quantile * bins).astype(int), return_inverse=True)[1]
        statistic = (np.bincount(cells, left) ** 2 / np.bincount(cells)).sum() / left.var()
        if cells.any() and stats.chi2.sf(statistic * n_units / len(known), cells.max()) < TELLING:
            return True
    return False
