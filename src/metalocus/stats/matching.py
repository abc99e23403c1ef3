"""Strata of questions that are alike in some covariates."""

import numpy as np
from scipy import stats

from metalocus.stats.ranks import Strata, Values, settled

MEAN_SIZE = 6  # a rank test in strata of this size keeps about 70% of its information


def matched_strata(strata: Strata, covariates: Values, n_units: int) -> Strata:
    """Divide `strata` by the covariates' quantiles, as finely as `n_units` allow. No label has a say.

    The covariates take turns to double their number of bins. Given enough questions, matching becomes exact.
    """
    quantiles = [stats.rankdata(column, "min") / (len(column) + 1) for column in settled(covariates)]
    most = max(n_units / MEAN_SIZE, len(np.unique(strata)))
    for doubling in range(1, len(strata).bit_length() + 1):
        bins = 2**doubling
        for quantile in quantiles:
            cells, finer = np.unique(strata * bins + (quantile * bins).astype(int), return_inverse=True)
            if len(cells) <= most:
                strata = finer
    return strata
