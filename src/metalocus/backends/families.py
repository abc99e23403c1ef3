"""Which path a prompt takes. A family is listed here only once tests/model/test_families.py shows it exact."""

from collections.abc import Sequence
from enum import StrEnum

from metalocus.backends.backend import Backend
from metalocus.sites import RESIDUAL_KINDS, kind_of


class Path(StrEnum):
    TREE = "tree"
    CACHED = "plain"
    UNCACHED = "plain, without a key-value cache"


_TREE_FAMILIES = {
    *("llama", "qwen2", "qwen3", "mistral", "mixtral", "phi3"),
    *("gemma2", "gemma3_text", "gpt2", "gpt_neox", "opt"),
}
_CACHED_FAMILIES = _TREE_FAMILIES | {"bloom", "gpt_neo"}  # not MPT, whose 3.9 bridge ignores the cache
# The hooks that fire on the tree, whose attention has none inside it.
_TREE_SITES = {*RESIDUAL_KINDS, "resid_pre", "resid_mid", "attn_out", "mlp_out"}


def choose_path(backend: Backend, sites: Sequence[str], longest: int) -> Path:
    """The fastest exact path for a text that may grow to `longest` tokens."""
    if backend.foreign_hooks:  # a hook on resid[:, -1] must see the prompt as its author expects
        return Path.UNCACHED
    if not backend.is_bridge:
        return Path.CACHED
    config = backend.config
    if backend.family not in _CACHED_FAMILIES or longest > _rope_limit(config):
        return Path.UNCACHED
    on_tree = (
        backend.family in _TREE_FAMILIES
        and longest <= (getattr(config, "sliding_window", None) or longest)
        and getattr(config, "scale_attn_weights", True)
        and not getattr(config, "scale_attn_by_inverse_layer_idx", False)
        and all(kind_of(site) in _TREE_SITES for site in sites)
    )
    return Path.TREE if on_tree else Path.CACHED


def _rope_limit(config: object) -> float:
    """The length past which longrope or dynamic scaling turns every earlier position differently."""
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        return rope.get("original_max_position_embeddings") or getattr(config, "original_max_position_embeddings", 0)
    return getattr(config, "max_position_embeddings", 0) if rope.get("rope_type") == "dynamic" else float("inf")
