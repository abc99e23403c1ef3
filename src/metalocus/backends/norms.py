"""What a LayerNorm or an RMSNorm does, read by running it, so that any family's class and folded weights will do."""

from functools import cached_property

import torch
from jaxtyping import Float
from torch import Tensor, nn

from metalocus.backends.backend import Backend


class Norm:
    """output = gain · (x, centred or not) / scale + bias."""

    def __init__(self, module: nn.Module, backend: Backend) -> None:
        self.module, self.eps = module, float(getattr(backend.model.cfg, "eps", None) or 1e-6)
        self._ones = torch.ones(backend.d_model, dtype=backend.dtype, device=backend.device)
        self.bias: Float[Tensor, " d_model"] = self._run(0 * self._ones)
        self.centres = bool(torch.allclose(self._run(self._ones), self.bias, atol=1e-3))

    @cached_property
    def gain(self) -> Float[Tensor, " d_model"]:
        alternating = self._ones.clone()
        alternating[::2] = -1
        return (self._run(alternating) - self.bias) * self.scale(alternating) / self.centred(alternating)

    def centred(self, x: Float[Tensor, "... d_model"]) -> Float[Tensor, "... d_model"]:
        return x.float() - x.float().mean(-1, keepdim=True) if self.centres else x.float()

    def scale(self, x: Float[Tensor, "... d_model"]) -> Float[Tensor, "... 1"]:
        return (self.centred(x).square().mean(-1, keepdim=True) + self.eps).sqrt()

    def _run(self, x: Float[Tensor, " d_model"]) -> Float[Tensor, " d_model"]:
        with torch.no_grad():
            return self.module(x[None, None])[0, 0].float().to(x.device)
