"""How a block's heads or neurons write to the residual stream."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn


@dataclass
class Projection:
    """An output projection of inputs of this `width`, which some families follow with a `norm` or a `scale`."""

    linear: Callable[[Tensor], Tensor]
    width: int
    norm: nn.Module | None
    scale: float
    _weight: Float[Tensor, "width d_model"] | None

    @classmethod
    def of_module(cls, module: Any, norm: nn.Module | None, scale: float) -> "Projection":
        width = getattr(module, "in_features", None) or module.nx  # the second is Conv1D's
        is_plain = type(module).__name__ in ("Linear", "Conv1D") and not hasattr(module, "base_layer")
        if not is_plain or module.weight.is_meta:
            return cls(module, width, norm, scale, None)
        return cls(module, width, norm, scale, module.weight.T if isinstance(module, nn.Linear) else module.weight)

    def weight(self, device: torch.device, dtype: torch.dtype) -> Float[Tensor, "width d_model"]:
        """A quantised, offloaded or adapted layer's is read by running it."""
        if self._weight is None:
            size = 1024  # or a large bias would round the weights away in half precision
            inputs = size * torch.eye(self.width, dtype=dtype, device=device)
            self._weight = (self.linear(inputs).float() - self.linear(0 * inputs[:1]).float()) / size
        return self._weight.detach()

    def output(self, activation: Float[Tensor, "row width"]) -> Float[Tensor, "row d_model"]:
        """What the block's part adds to the stream."""
        return self._finished(self._project(activation), activation)

    def written(
        self, activation: Float[Tensor, "1 width"], changes: Float[Tensor, "unit unit_width"]
    ) -> Float[Tensor, "unit d_model"]:
        """The same, had one unit at a time changed by so much."""
        by_unit = self.weight(activation.device, activation.dtype).float().unflatten(0, changes.shape)
        moved = torch.einsum("uw,uwd->ud", changes.to(by_unit), by_unit)
        return self._finished(self._project(activation) + moved, activation)

    def _project(self, activation: Tensor) -> Tensor:
        return self.linear(activation if self._weight is None else activation.to(self._weight.device)).float()

    def _finished(self, projected: Tensor, like: Tensor) -> Tensor:
        if self.norm is not None:
            projected = self.norm(projected[None].to(like.dtype))[0].float()
        return (projected * self.scale).to(like.device)
