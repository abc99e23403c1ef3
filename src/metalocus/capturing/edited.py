"""Putting a researcher's own functions into a model."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from metalocus.backends.backend import Backend
from metalocus.backends.devices import to_device
from metalocus.backends.edited import Activations, EditedModel, SiteFunction
from metalocus.backends.identity import PROBE_TEXT
from metalocus.engine.plain import forward
from metalocus.errors import InputError
from metalocus.sites import Site, component_of, hook_name


def edit(model: Any, functions: Mapping[Site, Callable[[Activations], Activations]]) -> EditedModel:
    """A model in which each of these sites passes through your function. The model that you give is left as it was.

    The result shares that model's weights, is nearly as fast, and is taken by every function that takes a model. To a
    cache or an abstainer it is another model. Where sites overlap, the functions apply in the order given.

    Args:
        functions: For each `Site`, a function from activations to new ones. It gets a float32 tensor of
            `[token, width]` on the model's device, and returns one of the same shape. With a `unit`, it gets that head,
            neuron or feature alone. Tokens of many prompts arrive together, so it must treat each token by itself.
            The position `"all"` is every token, of the prompt and of the answer. `"last"` holds from the prompt's last
            token on. `"subject"` and indices are single tokens of the prompt.

    Example:
        >>> d = cache.direction(20) / cache.direction(20).norm()
        >>> blind = ml.edit(model, {ml.Site("resid_post", 20, position="all"): lambda x: x - (x @ d)[:, None] * d})
        >>> bool((ml.capture(blind, ["Who wrote Emma?"]).resid(20) @ d).abs() < 0.01)
        True
    """
    backend = Backend(model)
    if not isinstance(functions, Mapping) or not functions:
        raise InputError("edit takes a function for each Site, as in {Site('resid_post', 20): lambda x: 2 * x}.")
    for site, function in functions.items():
        backend.checked_site(site, "The keys of an edit")
        if not callable(function):
            raise InputError(
                f"The edit at {site!r} must be a function, not {type(function).__name__}. To add a vector v, give "
                "lambda x: x + v."
            )
    samples = _on_a_fixed_text(backend, list(functions))
    added = [
        SiteFunction(site, function, backend.n_units(site.component, site.layer), samples[site])
        for site, function in functions.items()
    ]
    with backend.evaluating():
        for own in added:
            _check(own.afresh())
    return EditedModel(backend.model, [*backend.functions, *added])


def _on_a_fixed_text(backend: Backend, sites: list[Site]) -> dict[Site, Activations]:
    """The unedited model's activations, at every token."""
    ids = backend.tokenizer.encode(PROBE_TEXT, add_special_tokens=False)[: backend.n_ctx]
    seen: dict[Site, Activations] = {}

    def keep(site: Site, activation: Tensor) -> None:
        component, n_units = component_of(site.component), backend.n_units(site.component, site.layer)
        seen[site] = component.read(activation.reshape(len(ids), -1), site.units, n_units).to(torch.float32, copy=True)

    hooks = [(hook_name(site.component, site.layer), partial(keep, site)) for site in sites]
    with backend.evaluating():
        forward(backend, to_device([ids], backend.device), also=hooks)
    backend.check_finite(*(own.to(backend.device) for own in seen.values()))
    return seen


def _check(function: SiteFunction) -> None:
    """Together, in reverse and one by one, the tokens must come out alike."""
    given = function.sample
    together = function.of_own(given).float().cpu()
    backwards = function.of_own(given.flip(0)).flip(0).float().cpu()
    one_by_one = torch.cat([function.of_own(token) for token in given.split(1)]).float().cpu()
    if function.gave_nan():
        raise function.nan_error()
    gaps = torch.stack([backwards - together, one_by_one - together]).norm(dim=-1)
    # A function may compute in half precision. What it adds to all tokens alike cannot account for any rounding.
    change = together - given.cpu()
    rounding = 1e-5 * (together.norm(dim=1) + given.norm(dim=1).cpu()) + 1e-2 * (change - change.mean(0)).norm(dim=1)
    if (gaps > rounding).any():
        raise InputError(
            f"The function at {function.site!r} gives a token another result when other tokens come with it. Tokens of "
            "many prompts arrive together, so it must treat each row alone: no x[-1], x.mean(0) or random numbers. "
            "Choose tokens with the Site's position, and compute a mean beforehand with metalocus.activations."
        )
