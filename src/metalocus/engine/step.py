"""What one decoding step gives, on either path."""

from dataclasses import dataclass

from jaxtyping import Float
from torch import Tensor


@dataclass(frozen=True)
class Step:
    logits: Float[Tensor, "row vocab"]
    """Of the token after the new one."""
    kept: dict[str, Float[Tensor, "row width"]]
    """The activations at the new token."""
    mass: Float[Tensor, "2 row layer head"] | None
    """The new token's attention within the paper's window and on the first token, if that is kept."""
