"""Whole attention patterns of one prompt."""

from collections.abc import Callable

import torch
from jaxtyping import Float
from torch import Tensor

from metalocus.model.lens import Hook
from metalocus.model.plain import forward, pattern_hooks
from metalocus.model.runner import Runner
from metalocus.model.text import Tokens


def read_patterns(
    runner: Runner, tokens: Tokens, keep: Callable[[int, Float[Tensor, "head pos pos"]], Tensor]
) -> list[Tensor]:
    """`keep(layer, pattern)` for each block, so that only what is wanted outlives it."""
    lens, kept = runner.lens, []

    def reader(layer: int) -> Hook:
        return lambda pattern: kept.append(keep(layer, pattern[0]).float().cpu())

    hooks = [(name, reader(layer)) for layer, name in enumerate(pattern_hooks(lens))]
    with lens.evaluating():
        forward(lens, torch.as_tensor(tokens, dtype=torch.long, device=lens.device)[None], hooks)
    runner.check_finite(*kept)
    return kept
