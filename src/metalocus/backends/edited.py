"""A model with a researcher's own functions at some of its sites."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
import xxhash
from jaxtyping import Float
from torch import Tensor

from metalocus.backends.changes import changes_of, forward_hooks
from metalocus.errors import InputError
from metalocus.sites import Site, component_of, hook_name

Activations = Float[Tensor, "token width"]
_RUNS_NOTHING = ("cfg", "tokenizer", "to_tokens", "to_string", "to_str_tokens", "to_single_token", "parameters")


@dataclass(frozen=True, eq=False)
class SiteFunction:
    """A user's function at one site."""

    site: Site
    function: Callable[[Activations], Activations]
    n_units: int
    """Of the site's component."""
    sample: Activations
    """Some real activations of the site, in the unedited model."""
    _sums: deque[tuple[Tensor, Tensor]] = field(default_factory=partial(deque, maxlen=1024))
    """Of what the latest calls were given and gave. Looking for NaN at once would make a GPU wait in every block."""

    @property
    def hook(self) -> str:
        return hook_name(self.site.component, self.site.layer)

    def afresh(self) -> "SiteFunction":
        return replace(self, _sums=deque(maxlen=self._sums.maxlen))

    def __call__(self, activation: Activations) -> Activations:
        """The whole component's activation, as edited. The one given is left as it is."""
        component = component_of(self.site.component)
        own = component.read(activation, self.site.units, self.n_units)
        return component.replaced(activation, self.site.unit, self.n_units, self.of_own(own))

    def of_own(self, own: Activations) -> Activations:
        """The function gets a float32 copy, which it may change in place."""
        try:
            result = self.function(own.to(torch.float32, copy=True))
        except (MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            raise InputError(
                f"The function at {self.site!r} raised {type(error).__name__}: {error}. It is given one float32 "
                f"tensor of [token, {own.shape[1]}] on {own.device}."
            ) from error
        if not isinstance(result, Tensor) or result.shape != own.shape:
            gave = f"a tensor of {list(result.shape)}" if isinstance(result, Tensor) else type(result).__name__
            raise InputError(
                f"The function at {self.site!r} was given a tensor of {list(own.shape)} and returned {gave}. "
                "It must return a tensor of the same shape."
            )
        self._sums.append((own.detach().sum(dtype=torch.float32), result.detach().sum(dtype=torch.float32)))
        return result

    def identity(self) -> str:
        """The site, and a hash of what the function does to fixed random inputs of three sizes, to three digits.

        A function that acts on none of those is known by what it does to real ones. They vary more between machines.
        """
        noise = np.random.default_rng(0).normal(size=(8, self.sample.shape[1]))
        inputs = [torch.as_tensor(size * noise, dtype=torch.float32, device="cpu") for size in (1, 30, 1000)]
        sketch = list(map(self._sketch, inputs))
        digits = " ".join(f"{number:.2e}" for number in sketch) if any(sketch) else f"{self._sketch(self.sample):.1e}"
        dictionary = component_of(self.site.component).fingerprint
        return f"a function at {self.site!r} ({xxhash.xxh32_hexdigest((digits + dictionary).encode())})"

    def _sketch(self, given: Activations) -> float:
        """The change that the function makes, along one random direction; 0 if that is mere rounding."""
        with torch.no_grad():
            result = self.afresh().of_own(given.to(self.sample.device)).float().cpu()
        change = (result - given.float().cpu()).nan_to_num(0, 0, 0).numpy()
        along = float((change * np.random.default_rng(1).normal(size=change.shape[1])).sum())
        return along if abs(along) > 1e-5 * float(given.float().norm()) else 0.0

    def gave_nan(self) -> bool:
        return any(given.isfinite() and not gave.isfinite() for given, gave in self._sums)

    def nan_error(self) -> InputError:
        return InputError(
            f"The function at {self.site!r} returned NaN or infinite values, so nothing from this batch was kept."
        )


class NotForEditedModels(InputError, AttributeError):
    """This part of a TransformerLens model would run without the edits."""


class EditedModel:
    """What `metalocus.edit` returns. Every function of metalocus takes it in place of a model.

    It can also be called, or run with `run_with_cache` or `run_with_hooks`. Its other TransformerLens methods would run
    without the edits, so it does not have them.
    """

    def __init__(self, unedited: Any, functions: Sequence[SiteFunction]) -> None:
        self.unedited, self.functions = unedited, tuple(functions)

    def __repr__(self) -> str:
        return f"{self.cfg.model_name}, edited at {', '.join(repr(function.site) for function in self.functions)}"

    def __call__(self, *args: Any, **options: Any) -> Any:
        return self._run(self.unedited, *args, **options)

    def forward(self, *args: Any, **options: Any) -> Any:
        return self._run(self.unedited, *args, **options)

    def run_with_cache(self, *args: Any, **options: Any) -> Any:
        return self._run(self.unedited.run_with_cache, *args, **options)

    def run_with_hooks(self, *args: Any, **options: Any) -> Any:
        return self._run(self.unedited.run_with_hooks, *args, **options)

    def __getattr__(self, name: str) -> Any:
        if name in _RUNS_NOTHING or name.startswith(("W_", "b_")):
            return getattr(self.unedited, name)
        raise NotForEditedModels(
            f"An edited model has no {name!r}, which could run it without its edits. Use metalocus.generate or "
            "metalocus.capture, or the model that it was made from, which is its .unedited."
        )

    def _run(self, method: Callable[..., Any], *args: Any, **options: Any) -> Any:
        if partial_runs := [name for name in options if name.startswith(("past_", "start_at"))]:
            raise InputError(
                f"An edited model runs whole prompts through all blocks, so it takes no {partial_runs[0]}."
            )
        mask = options.get("attention_mask")
        if isinstance(mask, Tensor) and not mask.all() and any(own.site.position != "all" for own in self.functions):
            raise InputError("An edited model cannot tell where to act in a padded prompt. Give it unpadded.")
        functions, points = [function.afresh() for function in self.functions], self.unedited.hook_dict
        hooks = forward_hooks((points[own.hook], partial(_in_a_direct_call, own)) for own in functions)
        with changes_of(self.unedited).made(hooks):
            result = method(*args, **options)
        if culprit := next((function for function in functions if function.gave_nan()), None):
            raise culprit.nan_error()
        return result


def _in_a_direct_call(function: SiteFunction, activation: Float[Tensor, "row pos *width"]) -> Tensor:
    """Nothing is known here of padding or of subjects, so a position other than `"all"` needs one whole prompt."""
    site = function.site
    if site.position == "all":
        per_token = activation.flatten(0, 1).flatten(1) if activation.ndim > 2 else activation
        return function(per_token).reshape(activation.shape)
    index = -1 if site.position == "last" else site.position
    if isinstance(index, str) or activation.ndim < 3 or len(activation) > 1:
        raise InputError(
            f"Called directly, an edited model cannot tell where {site!r} is. Give one prompt at a time, with 'last' "
            "or an index as the position, or use metalocus.capture or metalocus.activations."
        )
    if not -activation.shape[1] <= index < activation.shape[1]:
        raise InputError(f"The prompt has {activation.shape[1]} tokens, so it has no position for {site!r}.")
    edited = activation.clone()
    edited[:, index] = function(activation[:, index].flatten(1)).reshape(edited[:, index].shape)
    return edited
