"""Faster float32 matrix products on x86 CPUs.

PyTorch sends `nn.Linear` to MKL, which is up to three times slower than oneDNN on the short, wide products of
decoding, above all on AMD processors. Both are exact float32.
"""

import os
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor, nn

from metalocus.backends.backend import Backend, forwards_replaced

# oneDNN and PyTorch each keep up to 1,024 compiled products, one for each shape. Every batch brings new shapes, so
# the default lets memory grow by hundreds of MB over a run. Both read their setting at their first product.
for _cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
    os.environ.setdefault(_cache, "64")


def fast_linear(backend: Backend) -> AbstractContextManager[None]:
    if not (
        backend.device.type == "cpu"
        and torch.backends.mkl.is_available()
        and torch.backends.mkldnn.is_available()
        and hasattr(torch.ops.mkldnn, "_linear_pointwise")
    ):
        return nullcontext()
    return forwards_replaced(
        {
            module: partial(_linear, module)
            for module in backend.modules
            if type(module) is nn.Linear
            and "forward" not in module.__dict__
            and module.weight.dtype == torch.float32
            and module.weight.is_cpu
            and module.weight.is_contiguous()
            and module.weight.numel() >= 2**16
        }
    )


def _linear(module: nn.Linear, x: Float[Tensor, "*batch d_in"]) -> Float[Tensor, "*batch d_out"]:
    return torch.ops.mkldnn._linear_pointwise(x, module.weight, module.bias, "none", [], "")
