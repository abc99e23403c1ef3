"""Names of the places where activations are read, and the checks on layer numbers."""

import re
from numbers import Integral

from metalocus.errors import InputError

EMBEDDING = "blocks.0.hook_resid_pre"  # hook_embed lacks learned positions
FINAL_NORM = "unembed.hook_in"  # ln_final.hook_normalized lacks the gain
RESIDUAL_KINDS = ("embedding", "resid_post", "final_norm")  # what every cache holds


def resid_post(block: int) -> str:
    return f"blocks.{block}.hook_resid_post"


def residual_sites(n_layers: int) -> list[str]:
    """The sites that every cache holds, in order of depth."""
    return [EMBEDDING, *map(resid_post, range(n_layers)), FINAL_NORM]


def block_of(site: str) -> int | None:
    """The block whose work `site` shows; `None` for the embedding and the final norm."""
    match = re.match(r"blocks\.(\d+)\.", site)
    return int(match[1]) if match and site != EMBEDDING else None


def kind_of(site: str) -> str:
    """The site without its block, such as `resid_post` or `mlp_out`."""
    if site in (EMBEDDING, FINAL_NORM):
        return "embedding" if site == EMBEDDING else "final_norm"
    return re.sub(r"^blocks\.\d+\.", "", site).replace("hook_", "")


def hf_index(site: str, n_layers: int) -> int | None:
    """The site's place in transformers' `hidden_states`, which leaves out the last block's raw output."""
    block = block_of(site)
    if block is None:
        return {EMBEDDING: 0, FINAL_NORM: n_layers}.get(site)
    return block + 1 if site == resid_post(block) and block < n_layers - 1 else None


def checked_index(value: object, size: int, what: str) -> int:
    """`value` as a layer or head number below `size`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or not 0 <= int(value) < size:
        raise InputError(f"There is no {what} {value!r} in this model. Give a whole number from 0 to {size - 1}.")
    return int(value)
