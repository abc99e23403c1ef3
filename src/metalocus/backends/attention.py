"""Taking over the one step of attention in which tokens meet, and leaving the rest to the family's own code.

transformers' `AttentionInterface` hands over queries, keys and values after the family's own norms and rotation. A
bridge with a fused projection keeps split copies of it, which are the ones that users edit and that compatibility
mode folds, so there the bridge's own projections and rotation are called.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from jaxtyping import Float
from torch import Tensor

from metalocus.backends.stand_ins import forwards_replaced, replaced

_NAME = "metalocus"


@dataclass(frozen=True)
class Projected:
    """One block's tokens, ready to attend."""

    queries: Float[Tensor, "head token d_head"]
    keys: Float[Tensor, "kv_head token d_head"]
    values: Float[Tensor, "kv_head token d_head"]
    scale: float
    softcap: float | None


Mix = Callable[[Projected], Float[Tensor, "token head d_head"]]


class NotStandard(Exception):
    """This attention does something that a `Mix` cannot."""


@contextmanager
def attention_replaced(attn: Any, mix: Mix) -> Iterator[None]:
    if hasattr(type(attn), "_reconstruct_attention"):
        with forwards_replaced({attn: partial(_split_forward, attn, mix)}):
            yield
        return
    _register()
    original = attn.original_component
    config = _Config(getattr(original, "config", None), mix)
    with replaced("config", {original: config}), forwards_replaced({attn: partial(_own_forward, attn)}):
        yield
    if config.calls != 1:
        raise NotStandard


class _Config:
    """A module's configuration, except that it names our attention."""

    _attn_implementation = _NAME

    def __init__(self, config: Any, mix: Mix) -> None:
        self.config, self.mix, self.calls = config, mix, 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self.config, name)


@cache
def _register() -> None:
    from transformers import AttentionInterface

    AttentionInterface.register(_NAME, _interface)


def _interface(module: Any, q: Tensor, k: Tensor, v: Tensor, *_mask: Any, **options: Any) -> tuple[Tensor, None]:
    tensors = {name for name, value in options.items() if isinstance(value, Tensor)}
    if tensors - {"attention_mask", "position_ids", "cache_position"}:  # such as sinks, or a bias by position
        raise NotStandard
    module.config.calls += 1
    scale = options.get("scaling") or q.shape[-1] ** -0.5
    return module.config.mix(Projected(q[0], k[0], v[0], scale, options.get("softcap")))[None], None


def _own_forward(attn: Any, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
    output, *rest = attn.original_component(*args, **kwargs)
    return attn.hook_out(output), *rest


def _split_forward(attn: Any, mix: Mix, *args: Any, **kwargs: Any) -> tuple[Tensor, None]:
    x = args[0] if args else kwargs["hidden_states"]
    n_tokens, d_head = x.shape[1], attn.config.d_head
    q, k, v = (project(x).reshape(1, n_tokens, -1, d_head).transpose(1, 2) for project in (attn.q, attn.k, attn.v))
    if rotation := kwargs.get("position_embeddings"):
        q, k = attn._apply_rotary_pos_emb(q, k, *(part.to(q.device) for part in rotation))
    scale = getattr(attn.original_component, "scaling", d_head**-0.5)
    z = mix(Projected(q[0], k[0], v[0], scale, None))
    return attn.hook_out(attn.o(z.reshape(1, n_tokens, -1))), None
