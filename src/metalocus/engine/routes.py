"""Which way a text is run. A model gets a faster route only once a self-check has shown it exact on that model."""

from collections.abc import Callable, Sequence
from enum import StrEnum
from functools import lru_cache
from weakref import WeakKeyDictionary

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor, nn

from metalocus.backends.backend import Backend
from metalocus.backends.families import TREE_SITES, full_attention_limit, stable_rotation_limit
from metalocus.engine.edits import Edit, Keep, Text, Trial
from metalocus.engine.lanes import Lanes
from metalocus.engine.metrics import LOGITS
from metalocus.engine.plain import Cohort, PlainPass, forward
from metalocus.engine.tree import TreePass
from metalocus.sites import kind_of


class Route(StrEnum):
    TREE = "tree"
    CACHED = "plain"
    UNCACHED = "plain, without a key-value cache"


_TEXTS = np.array([[11, 47, 23, 71, 5, 38, 59], [11, 47, 23, 19, 83, 29, 64]], dtype=np.int32)
_passed: WeakKeyDictionary[nn.Module, dict[tuple[object, ...], bool]] = WeakKeyDictionary()


class Router:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        config = backend.config
        self.cache_limit = float("inf") if config is None else stable_rotation_limit(config)
        self.tree_limit = 0 if config is None else full_attention_limit(config)

    def choose(self, hooks: Sequence[str], longest: int) -> Route:
        """The fastest exact route for a text that may grow to `longest` tokens."""
        # A hook on resid[:, -1] must see the whole text, as its author expects.
        if self.backend.runs_users_code or longest > self.cache_limit:
            return Route.UNCACHED
        suits_tree = longest <= self.tree_limit and _fire_on_the_tree(tuple(hooks))
        if suits_tree and self._is_exact(Route.TREE, _on_the_tree):
            return Route.TREE
        return Route.CACHED if self._is_exact(Route.CACHED, _over_a_cache) else Route.UNCACHED

    def _is_exact(self, route: Route, run: Callable[[Backend], Tensor]) -> bool:
        backend = self.backend
        known, key = _passed.setdefault(backend.model, {}), (route, backend.dtype, backend.device)
        if key not in known:
            with backend.evaluating():
                whole = forward(backend, torch.as_tensor(_TEXTS, device=backend.device).long(), n_read=2)
                try:
                    known[key] = _agree(run(backend), whole.transpose(0, 1).flatten(0, 1), backend.dtype)
                except (MemoryError, torch.OutOfMemoryError):
                    raise
                except Exception:  # a family that this route does not suit can fail in any way
                    known[key] = False
        return known[key]


@lru_cache(maxsize=16)
def _fire_on_the_tree(hooks: tuple[str, ...]) -> bool:
    return all(kind_of(hook) in TREE_SITES for hook in hooks)


def _on_the_tree(backend: Backend) -> Float[Tensor, "4 vocab"]:
    """Both texts' logits but one, through a shared node and a fork; then their last, through a decoding step."""
    texts = [Text.kept_from(tokens[:-1], 4) for tokens in _TEXTS]
    run = TreePass(backend, texts, Keep(editable_from=0), prefix=None, shared=[0, 0], wave_size=64)
    forked, lanes = _read_again(backend, run), Lanes(backend, Keep())
    lanes.join(run, [0, 1])
    return torch.cat([forked, lanes.step(_TEXTS[:, -1]).logits])


def _over_a_cache(backend: Backend) -> Float[Tensor, "4 vocab"]:
    run = PlainPass(backend, [Text(tokens[:-1]) for tokens in _TEXTS], Keep(), prefix=None, shared=0, cached=True)
    return torch.cat([_read_again(backend, run), Cohort(run, [0, 1], Keep()).step(_TEXTS[:, -1]).logits])


def _read_again(backend: Backend, run: TreePass | PlainPass) -> Float[Tensor, "2 vocab"]:
    nothing = Edit("attn_out", 0, range(4, 5), torch.zeros(1, backend.d_model, device=backend.device), adds=True)
    trials = [Trial(0, [nothing]), Trial(1)]
    return run.read(trials, LOGITS, torch.arange(2, device=backend.device))


def _agree(ours: Tensor, theirs: Tensor, dtype: torch.dtype) -> bool:
    """Whether the logits differ by rounding alone, beside how much they vary."""
    ours, theirs = ours.float(), theirs.float()
    if dtype == torch.float32:
        return bool((ours - theirs).std(-1).max() <= 1e-4 * theirs.std(-1).min())
    step = torch.finfo(dtype).eps * theirs.abs().mean()  # GPT-2's logits lie near -100, where bfloat16 is coarse
    return bool((ours - theirs).std(-1).mean() <= 0.05 * theirs.std(-1).mean() + step)
