"""Small dictionaries: SAELens's own classes with random weights, and a stand-in that has only what Features needs."""

import warnings
from types import SimpleNamespace

import pytest
import torch

KINDS = {
    "standard": ("Standard", {}),
    "without b_dec": ("Standard", {"apply_b_dec_to_input": False}),
    "layer_norm": ("Standard", {"normalize_activations": "layer_norm"}),
    "constant_norm": ("JumpReLU", {"normalize_activations": "constant_norm_rescale"}),
    "gated": ("Gated", {}),
    "top-k": ("TopK", {"k": 6}),
    "rescaled top-k": ("TopK", {"k": 6, "rescale_acts_by_decoder_norm": True}),
}


def sae(kind="top-k", hook="blocks.1.hook_resid_post", width=32, size=48, seed=0, config=None, **metadata):
    sae_lens = pytest.importorskip("sae_lens")
    name, options = KINDS[kind]
    about = sae_lens.saes.sae.SAEMetadata(hook_name=hook, **metadata)
    settings = getattr(sae_lens, f"{name}SAEConfig")(d_in=width, d_sae=size, metadata=about, **options | (config or {}))
    torch.manual_seed(seed)
    with warnings.catch_warnings(action="ignore"):
        made = getattr(sae_lens, f"{name}SAE")(settings)
    with torch.no_grad():
        for weight in made.parameters():
            weight += 0.1 * torch.randn_like(weight)
    return made


class Bare:
    """A top-k autoencoder with no `W_dec`, and a config that gives only its hook."""

    def __init__(self, hook="blocks.1.hook_resid_post", width=32, size=48, k=6, seed=0):
        self.cfg, self.k = SimpleNamespace(metadata=SimpleNamespace(hook_name=hook)), k
        noise = torch.Generator().manual_seed(seed)
        self.reader, self.writer = torch.randn(2, size, width, generator=noise) / width**0.5

    def encode(self, x):
        before = x @ self.reader.T
        top = before.topk(self.k)
        return torch.zeros_like(before).scatter(-1, top.indices, top.values.relu())

    def decode(self, activations):
        return activations @ self.writer + 0.3


@torch.no_grad()
def with_features_set(dictionary, x, values):
    """The field's way: decode the changed features, and add back the error. `values` maps a feature to its new one."""
    error = x - dictionary.decode(dictionary.encode(x))
    activations = dictionary.encode(x).clone()
    for feature, value in values.items():
        activations[:, feature] = value
    return dictionary.decode(activations) + error
