"""Checks on the arguments that patching and steering share."""

from collections.abc import Iterable
from numbers import Real
from typing import Any

import numpy as np

from metalocus.backends.identity import fingerprint
from metalocus.cache.store import Manifest
from metalocus.engine.session import Session
from metalocus.errors import InputError, warn
from metalocus.questions.prompt import Prompt


def checked_numbers(values: object, name: str) -> list[float]:
    """Distinct finite numbers, ascending."""
    values = values.tolist() if hasattr(values, "tolist") else values
    listed: list[Any] = list(values) if isinstance(values, Iterable) else [values]
    if not listed or not all(
        isinstance(value, Real) and abs(float(value)) <= np.finfo("float32").max.item() for value in listed
    ):
        raise InputError(f"{name} must be one or more finite numbers, not {values!r}.")
    return sorted({float(value) for value in listed})


def session_for(model: object, origins: Iterable[Manifest], prompt: Prompt | None, token_budget: int | None) -> Session:
    """A session with the prompt that the questions' labels came from, if they came from a cache."""
    made = list({id(origin): origin for origin in origins}.values())
    session = Session(model, prompt if prompt is not None or not made else made[0].prompt, token_budget)
    for origin in made:
        if origin.identity()["prompt"] != session.text.resolved or origin.rendering != session.text.digest:
            raise InputError(
                "The questions were labelled under another prompt or tokenizer, so their labels may not hold. "
                "Leave prompt out, and use questions from one cache."
            )
        if origin.fingerprint != fingerprint(session.backend, reuse=True):
            warn(f"The questions were labelled by other weights ({origin.model}, {origin.dtype}) than this model's.")
        if origin.user_hooks != session.backend.foreign_hooks:
            warn("The questions were labelled with other hooks attached to the model than it has now.")
    return session
