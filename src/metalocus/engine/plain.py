"""The plain path: the model's own attention and masks, on prompts of one length, so that nothing is padded."""

from collections.abc import Iterator, Sequence
from copy import copy
from functools import partial
from typing import Any

import numpy as np
import torch
from einops import rearrange
from jaxtyping import Float, Int
from torch import Tensor

from metalocus.backends.backend import Backend, Hook
from metalocus.engine.readout import Step, attention_mass, keep_states
from metalocus.errors import InputError, ModelError
from metalocus.sites import FINAL_NORM, resid_post
from metalocus.text.render import Tokens


class PlainPass:
    """A `Pass` for any model. Without `cached`, every step runs each row's whole text again."""

    def __init__(
        self,
        backend: Backend,
        prompts: Sequence[Tokens],
        *,
        prefix: "PlainPass | None",
        shared: int,
        sites: Sequence[str],
        attention: bool,
        cached: bool,
        budget: int,
    ) -> None:
        self.backend, self.shared, self.sites, self.budget = backend, shared, sites, budget
        self.tokens = torch.as_tensor(np.stack(prompts), dtype=torch.long, device=backend.device)
        self.rows = torch.arange(len(prompts), device=backend.device)
        self.past = None
        if prefix is not None:
            self.past = _fork(backend, prefix.past, self.rows * 0, shared)
        elif cached:
            self.past = _empty(backend, len(prompts))
        masses: list[Tensor] = []

        def keep_mass(pattern: Tensor) -> None:
            masses.append(attention_mass(pattern).to(backend.device))

        self.first = self._step(shared, [(name, keep_mass) for name in pattern_hooks(backend)] if attention else [])
        self.mass = rearrange(masses, "layer two row head pos -> two row layer head pos") if attention else None

    def advance(self, rows: Int[Tensor, " live"], tokens: Int[Tensor, " live"]) -> Step:
        length = self.tokens.shape[1]
        if len(rows) < len(self.rows):
            kept = torch.searchsorted(self.rows, rows)
            self.rows, self.tokens, self.past = rows, self.tokens[kept], _fork(self.backend, self.past, kept, length)
        self.tokens = torch.cat([self.tokens, tokens[:, None]], dim=1)
        return self._step(0 if self.past is None else length, [])

    def branch(
        self, rows: Int[np.ndarray, " leaf"], layers: Int[np.ndarray, " leaf"], states: Float[Tensor, "leaf d_model"]
    ) -> Iterator[Float[Tensor, "some vocab"]]:
        length = self.tokens.shape[1]
        start = 0 if self.past is None else length - 1
        size = 1 if self.backend.foreign_hooks else max(1, self.budget // max(length, 8))

        def write(leaves: slice, offset: int, resid: Tensor) -> Tensor:
            resid = resid.clone()
            resid[leaves, -1] = states[offset:][leaves].to(resid)
            return resid

        for offset in range(0, len(rows), size):
            part = layers[offset : offset + size]
            index = torch.as_tensor(rows[offset : offset + size], device=self.backend.device)
            hooks: list[tuple[str, Hook]] = [
                (resid_post(layer), partial(write, slice(*np.searchsorted(part, [layer, layer + 1])), offset))
                for layer in np.unique(part)
            ]
            yield forward(self.backend, self.tokens[index], hooks, _fork(self.backend, self.past, index, start), start)

    def _step(self, start: int, hooks: list[tuple[str, Hook]]) -> Step:
        rows, new = self.tokens[:, start:].shape
        last = torch.arange(1, rows + 1, device=self.backend.device) * new - 1
        states: dict[str, Tensor] = {}
        logits = forward(
            self.backend, self.tokens, hooks + keep_states(self.sites, states, rows * new, last), self.past, start
        )
        if silent := [site for site in self.sites if site not in states]:
            raise InputError(f"The hook {silent[0]} is not called in this model's forward pass, so it cannot be kept.")
        return Step(logits, states)


def pattern_hooks(backend: Backend) -> list[str]:
    names = [f"blocks.{layer}.attn.hook_pattern" for layer in range(backend.n_layers)]
    if not all(name in backend.points for name in names):
        raise ModelError(
            f"{backend.name} has blocks without attention patterns. Use a model with attention in every block."
        )
    return names


def forward(
    backend: Backend, tokens: Int[Tensor, "row pos"], hooks: list[tuple[str, Hook]], past: Any = None, start: int = 0
) -> Float[Tensor, "row vocab"]:
    """The last token's logits, from the model's own head. `past` holds the tokens before `start`."""
    mask = torch.ones_like(tokens)
    if not backend.is_bridge:
        options = {"attention_mask": mask[:, start:], "past_kv_cache": past}
    else:
        options = {"attention_mask": mask, "output_attentions": False, "use_cache": past is not None}
        if past is not None:
            options["past_key_values"] = past
    only_last: list[tuple[str, Hook]] = [] if backend.foreign_hooks else [(FINAL_NORM, lambda normed: normed[:, -1:])]
    with backend.hooked(hooks + only_last):
        return backend.model(tokens[:, start:], **options)[:, -1].to(backend.device)


def _empty(backend: Backend, rows: int) -> Any:
    if backend.is_bridge:
        from transformers import DynamicCache

        return DynamicCache()  # bare, so that sliding-window layers keep every token and can be cut back
    from transformer_lens.cache.key_value_cache import TransformerLensKeyValueCache

    return TransformerLensKeyValueCache.init_cache(backend.model.cfg, backend.device, rows)


def _fork(backend: Backend, past: Any, rows: Int[Tensor, " row"], length: int) -> Any:
    """A new key-value cache with the first `length` tokens of these rows."""
    if past is None or length == 0:
        return None
    if backend.is_bridge:
        fork = _empty(backend, len(rows))
        for number, layer in enumerate(past.layers):
            fork.update(*(x[rows.to(x.device), :, :length] for x in (layer.keys, layer.values)), number)
        return fork
    fork = copy(past)
    fork.entries = [
        type(entry)(*(x[rows.to(x.device), :length] for x in (entry.past_keys, entry.past_values)))
        for entry in past.entries
    ]
    fork.previous_attention_mask = past.previous_attention_mask[rows, :length]
    return fork
