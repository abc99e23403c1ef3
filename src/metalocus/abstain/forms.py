"""The forms that calibration questions had: which system prompt, and whether with turns, a passage or choices."""

import json

import numpy as np
import xxhash

from metalocus.cache.cache import Cache
from metalocus.questions.question import Question

FORMS = "seen_forms"  # among a scorer's arrays; format 1 has none, as its questions were all bare


def form_of(question: Question) -> int:
    system = [turn["content"] for turn in question.history if turn["role"] == "system"]
    parts = [system, len(question.history) > len(system), bool(question.context), bool(question.choices)]
    return xxhash.xxh3_64_intdigest(json.dumps(parts).encode())


BARE = np.array([form_of(Question("?"))], dtype=np.uint64)


def forms_in(calibration: Cache) -> np.ndarray:
    forms = {form_of(calibration.prompt.shown(question)) for question in calibration.questions}
    return np.array(sorted(forms), dtype=np.uint64)
