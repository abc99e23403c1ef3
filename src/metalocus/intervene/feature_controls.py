"""What a feature is compared with: others that fire about as often, or random directions for a plain one."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np
from jaxtyping import Float

from metalocus.errors import InputError
from metalocus.features.features import Features, features_of
from metalocus.intervene.controls import Alike, Place
from metalocus.sites import Site

Firing = Callable[[Features, int | str], Float[np.ndarray, " feature"]]
"""The share of the tokens at a position on which each feature fires."""
MOST_NUMBERS = 2**28  # in the random directions together
LEAST_SHARE = 0.5  # of a feature's firing rate; a control that fires less would be too easy to beat


def feature_controls(
    sites: Sequence[Site], firing: Firing, n_sets: int, rng: np.random.Generator, *, may_fire_less: bool = False
) -> list[Alike]:
    """For the features among these sites, what may take their place in `n_sets` random sets.

    Args:
        may_fire_less: For an edit that is as large whether or not the feature fires, as steering is.
    """
    positions: dict[Features, dict[int, list[int | str]]] = defaultdict(lambda: defaultdict(list))
    for site in sites:
        if features := features_of(site):
            positions[features][site.unit or 0].append(site.position)
    groups = []
    for features, by_unit in positions.items():
        n_needed = n_sets * len(by_unit)
        if features.are_directions:
            random = _random_directions(features, max(n_needed, 1), rng)
            groups.append(Alike(_places(features, list(by_unit)), _places(random, range(len(random)))))
            continue
        # Features that fire equally often, at the same positions, have the same candidates.
        rates = {at: np.mean([firing(features, p) for p in at], axis=0) for at in set(map(tuple, by_unit.values()))}
        equals = defaultdict(list)
        for unit, at in by_unit.items():
            equals[tuple(at), rates[tuple(at)][unit]].append(unit)
        for (where, rate), units in equals.items():
            nearest = _nearest_first(rates[where], rate, 0.0 if may_fire_less else LEAST_SHARE * rate, rng)
            groups.append(
                Alike(_places(features, units), _places(features, nearest[: n_needed + len(by_unit)].tolist()))
            )
    return groups


def _random_directions(like: Features, count: int, rng: np.random.Generator) -> Features:
    if count * like.width > MOST_NUMBERS:
        raise InputError(
            f"The controls would need {count:,} random directions. Give fewer directions, or lower n_random."
        )
    return Features(rng.standard_normal((count, like.width)), like.component, like.layer)


def _nearest_first(
    rates: Float[np.ndarray, " feature"], rate: float, least: float, rng: np.random.Generator
) -> np.ndarray:
    """The features that fire at least so often, by how near their rate is to this one; equals in random order."""
    shuffled = rng.permutation(np.flatnonzero(rates >= least))
    distances = np.abs(rates[shuffled] - rate) / np.maximum(rates[shuffled] + rate, 1e-12)
    return shuffled[np.argsort(distances, kind="stable")]


def _places(features: Features, units: Sequence[int]) -> list[Place]:
    return [(features, features.layer, unit) for unit in units]
