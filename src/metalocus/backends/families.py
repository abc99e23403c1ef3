"""What a short self-check cannot show of a family: a wrong bridge, and where its attention changes."""

from importlib.metadata import version
from typing import Any

from metalocus.errors import ModelError
from metalocus.sites import RESIDUAL_KINDS

# The hooks that fire on the tree, which has none between a block's projections and its heads' outputs.
_IN_ATTENTION = ("attn.q", "attn.k", "attn.v", "attn.z")
TREE_SITES = {*RESIDUAL_KINDS, *_IN_ATTENTION, "resid_pre", "resid_mid", "attn_out", "mlp_out", "mlp.post"}
# Settings under which a token stops seeing all earlier ones alike, each a number of tokens.
_WINDOWS = ("sliding_window", "window_size", "attention_chunk_size", "keep_window_size", "index_topk", "floor_scale")


def check_bridge_is_right(family: str, name: str) -> None:
    if family.startswith("cohere") and version("transformer-lens").startswith("3."):
        raise ModelError(f"TransformerLens 3 gives other logits for {name} than transformers does. Upgrade it to 4.")
    if family.startswith(("qwen3_5", "qwen3_next")) and version("transformer-lens").startswith("3."):
        raise ModelError(f"TransformerLens 3 cannot run the linear attention of {name}. Upgrade it to 4.")


def has_recurrent_state(config: Any) -> bool:
    """Whether some blocks carry a state from token to token, as a hybrid's linear attention or convolutions do."""
    config = config.get_text_config()
    kinds = getattr(config, "layer_types", None) or getattr(config, "layers_block_type", None) or ()
    return any(word in kind for kind in kinds for word in ("linear", "mamba", "conv", "recurrent", "hybrid"))


def full_attention_limit(config: Any) -> float:
    """The longest text in which every token attends to every earlier one."""
    config = config.get_text_config()
    sizes = [getattr(config, name, None) for name in _WINDOWS]
    return min((size for size in sizes if isinstance(size, int) and size > 0), default=float("inf"))


def stable_rotation_limit(config: Any) -> float:
    """The length past which longrope or dynamic scaling turns every earlier position differently."""
    config = config.get_text_config()
    rope = getattr(config, "rope_parameters", None) or {}
    limits = [float("inf")]
    for own in [
        rope,
        *(part for part in rope.values() if isinstance(part, dict)),
    ]:  # some have one for each kind of block
        if own.get("rope_type") == "longrope":
            name = "original_max_position_embeddings"
            limits.append(own.get(name) or getattr(config, name, 0))
        elif own.get("rope_type") == "dynamic":
            limits.append(getattr(config, "max_position_embeddings", 0))
    return min(limits)
