"""The forms of calibration questions: which system prompt, and whether with turns, a passage, choices or a response."""

import json
from collections import Counter

import numpy as np
import xxhash

from metalocus.cache.cache import Cache
from metalocus.questions.question import Question

FORMS = "seen_forms"  # among a scorer's arrays; format 1 has none, as its questions were all bare
LEAST_SHARE = 0.05  # a rarer form has had no say in the threshold


def form_of(question: Question) -> int:
    system = [turn["content"] for turn in question.history if turn["role"] == "system"]
    parts = [system, len(question.history) > len(system), bool(question.context), bool(question.choices)]
    parts.append(question.response is not None)
    return xxhash.xxh3_64_intdigest(json.dumps(parts).encode())


BARE = np.array([form_of(Question("?"))], dtype=np.uint64)


def forms_in(calibration: Cache) -> np.ndarray:
    counts = Counter(form_of(calibration.prompt.shown(question)) for question in calibration.questions)
    return np.array(sorted(form for form, n in counts.items() if n >= LEAST_SHARE * len(calibration)), dtype=np.uint64)
