"""Keeping rewordings of the calibration questions out of an evaluation."""

from dataclasses import replace

import numpy as np

from metalocus.abstain.scores import Scorer
from metalocus.cache.cache import Cache
from metalocus.errors import InputError, warn
from metalocus.questions.repeats import marks_of

MARKS = "seen_marks"  # among a scorer's arrays; one saved before there were any has none


def remember(scorer: Scorer, calibration: Cache) -> Scorer:
    marks = {mark for question in calibration.questions for mark in marks_of(question, calibration.prompt)}
    return replace(scorer, arrays=scorer.arrays | {MARKS: np.array(sorted(marks), dtype=np.uint64)})


def unseen(scorer: Scorer, cache: Cache) -> Cache:
    """Without the units that hold a rewording of a calibration question, or share its `group`."""
    marks = set(scorer.arrays[MARKS].tolist()) if MARKS in scorer.arrays else set()
    marked = np.array([not marks.isdisjoint(marks_of(question, cache.prompt)) for question in cache.questions])
    seen = np.isin(cache.units, cache.units[marked])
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
