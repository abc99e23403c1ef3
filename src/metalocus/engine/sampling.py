"""Choosing a token in another way than taking the likeliest. Only a server's callers ask for that."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from jaxtyping import Float
from scipy.special import softmax
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Sampler:
    """One answer's own, with its own random numbers, so that no other row changes what it draws."""

    temperature: float = 0.0
    top_p: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    bias: Mapping[int, float] = field(default_factory=dict)
    rng: np.random.Generator = field(default_factory=np.random.default_rng)

    def choose(self, logits: Float[Tensor, " vocab"], so_far: Sequence[int]) -> int:
        scores = logits.float().cpu().numpy().astype(np.float64)
        counts = np.bincount(np.array(so_far, dtype=int), minlength=len(scores))
        scores -= self.frequency_penalty * counts + self.presence_penalty * (counts > 0)
        scores[list(self.bias)] += list(self.bias.values())
        if not self.temperature:
            return int(scores.argmax())
        chances = softmax((scores - scores.max()) / max(self.temperature, 1e-30))
        if self.top_p < 1:
            likeliest_first = np.argsort(-chances)
            n_kept = 1 + np.searchsorted(chances[likeliest_first].cumsum(), self.top_p)
            chances[likeliest_first[n_kept:]] = 0
        return int(self.rng.choice(len(chances), p=chances / chances.sum()))
