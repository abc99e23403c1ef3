"""What every random test shares: its generator, its memory limit and its p-value."""

import numpy as np

from metalocus.errors import checked_count

CHUNK = 2**23  # numbers drawn at once
TIE = 1e-4  # a draw this close to the statistic equals it, up to rounding


def seeded(seed: int) -> np.random.Generator:
    return np.random.default_rng(checked_count(seed, "seed", least=0))


def chunks(total: int, width: int) -> list[int]:
    """How many of `total` draws, of `width` numbers each, to make at a time."""
    size = max(1, CHUNK // max(width, 1))
    return [min(size, total - start) for start in range(0, total, size)]


def tail_probability(null: np.ndarray, observed: np.ndarray) -> np.ndarray:
    """(1 + b)/(1 + B), where b of the B draws in `null` are at least as large as the observed statistic."""
    smaller = np.searchsorted(np.sort(null), observed - TIE)
    return (1 + len(null) - smaller) / (1 + len(null))
