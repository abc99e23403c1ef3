"""Which model is this?"""

import re
from weakref import WeakKeyDictionary

import torch
import xxhash
from torch import Tensor, nn

from metalocus.backends.backend import Backend

_fingerprints: WeakKeyDictionary[nn.Module, tuple[object, str]] = WeakKeyDictionary()


def fingerprint(backend: Backend, *, reuse: bool = False) -> str:
    """A hash of every weight, the same on any device.

    With `reuse`, the last hash stands while no tensor has been replaced or written through autograd's
    knowledge and a sample of each is unchanged, which saves reading the whole model for each question.
    """
    weights = list(backend.core.named_parameters())
    state = [(w.data_ptr(), 0 if w.is_inference() else w._version) for _, w in weights]
    samples = [w.detach().flatten()[:: w.numel() // 8 + 1].to(backend.device) for _, w in weights if not w.is_meta]
    key = (state, _digest(torch.cat(samples)) if samples else backend.name)
    if not (reuse and backend.model in _fingerprints and _fingerprints[backend.model][0] == key):
        # Module names differ between TransformerLens versions, as do the zero biases that it adds.
        parts = {
            "/".join(re.findall(r"\.(\d+)\.", name)) + (backend.name if w.is_meta else _digest(w))
            for name, w in weights
            if w.is_meta or w.ndim > 1 or w.any()
        }
        _fingerprints[backend.model] = key, xxhash.xxh3_128_hexdigest(" ".join(sorted(parts)).encode())
    return _fingerprints[backend.model][1]


def _digest(tensor: Tensor) -> str:
    return xxhash.xxh3_128_hexdigest(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
