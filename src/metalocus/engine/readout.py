"""What is kept of a forward pass: reductions of logits and attention, all in float32 and on the device."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from metalocus.backends.backend import Hook
from metalocus.errors import InputError

WINDOW = 3  # w in the paper's equation 3


@dataclass(frozen=True)
class Step:
    """The last token of each row after one forward pass."""

    logits: Float[Tensor, "row vocab"]
    states: dict[str, Float[Tensor, "row width"]]


class Pass(Protocol):
    """Prompts that have been run, and whose keys and values are kept so that more tokens can follow."""

    first: Step
    mass: Float[Tensor, "2 row layer head pos"] | None
    """`attention_mass` of each row's tokens, padded on the right, if it was asked for."""

    def advance(self, rows: Int[Tensor, " live"], tokens: Int[Tensor, " live"]) -> Step:
        """Append a token to each of `rows`, which are ascending and were all in the last call."""

    def branch(
        self, rows: Int[np.ndarray, " leaf"], layers: Int[np.ndarray, " leaf"], states: Float[Tensor, "leaf d_model"]
    ) -> Iterator[Float[Tensor, "some vocab"]]:
        """Logits, in order, had each row's last prompt token left block `layers` (ascending) as `states`."""


def attention_mass(pattern: Float[Tensor, "*batch query key"]) -> Float[Tensor, "2 *batch query"]:
    """Each query's attention within `WINDOW` tokens, and on the first token. The queries are the last keys."""
    queries, keys = pattern.shape[-2:]
    near = torch.zeros(pattern.shape[:-1], dtype=torch.float32, device=pattern.device)
    for back in range(WINDOW + 1):
        band = pattern.diagonal(keys - queries - back, -2, -1)
        near[..., queries - band.shape[-1] :] += band
    return torch.stack([near, pattern[..., 0].float()])


def keep_states(
    sites: Sequence[str], into: dict[str, Tensor], n_tokens: int, read: Int[Tensor, " row"]
) -> list[tuple[str, Hook]]:
    """Hooks that copy the `read` tokens' vectors at each site, with any head axis flattened."""

    def keeper(site: str) -> Hook:
        def keep(activation: Tensor) -> None:
            if n_tokens not in (activation.shape[0], activation.shape[:2].numel()):
                raise InputError(f"{site} does not hold a vector for each token, so it cannot be kept.")
            into[site] = activation.reshape(n_tokens, -1)[read.to(activation.device)].to(read.device)

        return keep

    return [(site, keeper(site)) for site in sites]


@dataclass(frozen=True)
class Distribution:
    """Next-token distributions, reduced. A row with a NaN or +inf logit has NaN entropy."""

    entropy: Float[Tensor, " row"]
    varentropy: Float[Tensor, " row"]
    top_ids: Int[Tensor, "row top"]
    top_logprob: Float[Tensor, "row top"]
    watched: Float[Tensor, "row watch"]
    """The probability of each watched token; 0 where the id was -1."""


def distribution(logits: Float[Tensor, "row vocab"], *, top: int = 1, watch: Tensor | None = None) -> Distribution:
    if watch is None:
        watch = torch.zeros(len(logits), 0, dtype=torch.long)
    size = 16 if logits.device.type == "cpu" else 256  # on a CPU, rows that stay in its cache
    parts = []
    for rows, ids in zip(logits.split(size), watch.to(logits.device).split(size), strict=True):
        logp = rows.float().log_softmax(-1).clamp_(min=-1e4)  # exp(-1e4) is 0, and 0 × -inf would be NaN
        p = logp.exp()
        entropy = -(p * logp).sum(-1)
        # argmax takes the first of equal logits, as a plain greedy loop does; topk may not.
        best = rows.argmax(-1, keepdim=True)
        if top > 1:
            best = torch.cat([best, logp.scatter(-1, best, -torch.inf).topk(min(top, p.shape[-1]) - 1).indices], -1)
        best_logprob = logp.gather(-1, best)
        varentropy = logp.add_(entropy[:, None]).square_().mul_(p).sum(-1)
        parts.append((entropy, varentropy, best, best_logprob, p.gather(-1, ids.clamp(min=0)) * (ids >= 0)))
    return Distribution(*(torch.cat(column) for column in zip(*parts, strict=True)))
