"""Checks on the arguments that the interventions share, and the session in which they run."""

from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from metalocus.backends.backend import Backend
from metalocus.backends.behaviour import BEHAVIOUR, CONFIGURATION, WEIGHTS
from metalocus.cache.manifest import PROMPT, TOKENIZER, USER_HOOKS, Manifest
from metalocus.capturing.manifest import changes_since, manifest_of
from metalocus.capturing.session import Session
from metalocus.errors import InputError, warn
from metalocus.questions.prompt import Prompt
from metalocus.sites import Site


def checked_numbers(values: object, name: str) -> list[float]:
    """Distinct finite numbers, ascending."""
    values = values.tolist() if hasattr(values, "tolist") else values
    listed: list[Any] = list(values) if isinstance(values, Iterable) else [values]
    if not listed or not all(
        isinstance(value, Real) and abs(float(value)) <= np.finfo("float32").max.item() for value in listed
    ):
        raise InputError(f"{name} must be one or more finite numbers, not {values!r}.")
    return sorted({float(value) for value in listed})


def checked_direction(direction: Any, width: int, name: str = "direction") -> Float[Tensor, " width"]:
    try:
        vector = torch.as_tensor(direction).detach().cpu().float().squeeze()
    except (TypeError, ValueError, RuntimeError):
        raise InputError(f"{name} must be {width} finite numbers, not {type(direction).__name__}.") from None
    if vector.ndim > 1 or vector.numel() != width or not vector.isfinite().all():
        fault = "holds NaN or infinity" if not vector.isfinite().all() else f"has shape {tuple(vector.shape)}"
        raise InputError(f"{name} must be {width} finite numbers, such as cache.direction(layer), but it {fault}.")
    return vector.reshape(width)


def checked_sites(backend: Backend, sites: Any, name: str) -> list[Site]:
    """Distinct sites that this model has, from one, several, or a circuit."""
    if isinstance(sites, Mapping | Tensor):
        raise InputError(
            f"{name} must be Sites alone, with no vectors. To project out a direction, ablate "
            "Features(direction, 'resid_post', block)[0] with how='zero'. To add one, pass steer={site: direction}."
        )
    sites = getattr(sites, "sites", sites)
    listed = list(sites) if isinstance(sites, Iterable) and not isinstance(sites, str) else [sites]
    return list(dict.fromkeys(backend.checked_site(site, name) for site in listed))


def session_for(
    model: object, origins: Iterable[Manifest], prompt: Prompt | None, token_budget: int | None, grader: object = None
) -> Session:
    """A session with the prompt that the questions' labels came from, if they came from a cache."""
    made = list({id(origin): origin for origin in origins}.values())
    session = Session(model, prompt if prompt is not None or not made else made[0].prompt, token_budget, grader=grader)
    for origin in made:
        live = manifest_of(session, origin.sites, origin.max_new_tokens)
        changed = changes_since(origin, live, session)
        if PROMPT in changed or TOKENIZER in changed:
            raise InputError(
                "The questions were labelled under another prompt or tokenizer, so their labels may not hold. "
                "Leave prompt out, and use questions from one cache."
            )
        if WEIGHTS in changed:
            warn(f"The questions were labelled by other weights ({origin.model}, {origin.dtype}) than this model's.")
        if USER_HOOKS in changed:
            warn("The questions were labelled with other hooks or edits in the model than it has now.")
        for name in changed.keys() & {CONFIGURATION, BEHAVIOUR}:
            warn(f"The questions were labelled under another {name} ({changed[name]}), so their labels may not hold.")
    return session
