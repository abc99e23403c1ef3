"""Keeping rewordings of the calibration questions out of an evaluation."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
from jaxtyping import Bool

from metalocus.abstain.scores import Scorer
from metalocus.cache.cache import Cache
from metalocus.errors import InputError, warn

MARKS = "seen_marks"  # among a scorer's arrays; one saved before there were any has none


def marks_in(caches: Iterable[Cache]) -> set[int]:
    return {mark for cache in caches for own in cache.marks for mark in own}


def shares_a_mark(cache: Cache, marks: set[int]) -> Bool[np.ndarray, " question"]:
    """The questions of every unit that holds one of the marks."""
    marked = np.array([not marks.isdisjoint(own) for own in cache.marks])
    return np.isin(cache.units, cache.units[marked])


def remember(scorer: Scorer, calibration: Iterable[Cache]) -> Scorer:
    return replace(scorer, arrays=scorer.arrays | {MARKS: np.array(sorted(marks_in(calibration)), dtype=np.uint64)})


def unseen(scorer: Scorer, cache: Cache) -> Cache:
    """Without the units that hold a rewording of a calibration question, or share its `group`."""
    seen = shares_a_mark(cache, set(scorer.arrays[MARKS].tolist()) if MARKS in scorer.arrays else set())
    if not seen.any():
        return cache
    cause = (
        f"{seen.sum():,} of these {len(cache):,} questions reword, or share a group with, questions that were used to "
        "fit this abstainer, which would flatter it."
    )
    remedy = "Fit on one part of cache.split(), and evaluate on the other."
    if seen.all():
        raise InputError(f"{cause} {remedy}")
    warn(f"{cause} They are left out. {remedy}")
    return cache[~seen]
