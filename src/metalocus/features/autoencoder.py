"""A sparse autoencoder as a dictionary, through SAELens's interface: `encode`, `decode` and `cfg`."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from threading import RLock
from typing import Any

import numpy as np
import torch
import xxhash
from jaxtyping import Bool, Float, Int
from torch import Tensor

from metalocus.backends.devices import release_freed_memory, to_device
from metalocus.errors import InputError
from metalocus.sites import COMPONENTS

NUMBERS_AT_ONCE = 2**22  # tokens × features of one call to the autoencoder
WIDEST = 2**15
PROBE_SIZES = (1.0, 3.0, 10.0, 30.0)
# An activation whose decoded row stands far above the rounding of the decoder's bias, even of a huge one.
LOUD, LOUD_IN_FLOAT16 = 2.0**24, 2.0**8
# What SAELens's `encode` leaves on the autoencoder for its `decode`.
STATE = ("x_norm_coeff", "ln_mu", "ln_std", "d_head", "reshape_fn_in")
# For each `normalize_activations` that acts token by token, what `decode` multiplies a token's decoder rows by.
SCALES: dict[object, Callable[[Tensor], Tensor]] = {
    "constant_norm_rescale": lambda x: x.norm(dim=1, keepdim=True) / x.shape[1] ** 0.5,
    "layer_norm": lambda x: x.std(dim=1, keepdim=True),
}
# SAELens applies these in training only, and then folds them into the weights.
FOLDED = ("expected_average_only_in", "covariance_whitening")
_BRIDGE_HOOKS = {"hook_in": "resid_pre", "hook_out": "resid_post"}
_TRANSFORMERS_BLOCK = r"(?:\w+\.)+(?:layers|h)\.(\d+)"
_IN_USE = RLock()  # an autoencoder's state lasts from `encode` to `decode`


class Autoencoder:
    """A user's sparse autoencoder, which is called and never changed. It stays on its own device, in its own dtype."""

    def __init__(self, sae: Any) -> None:
        self.sae, self.identity, self.size = sae, id(sae), 0  # its size shows once it has encoded something
        metadata = _checked_metadata(sae)
        self.component, self.layer = _place_of(metadata.hook_name)
        self.head: int | None = getattr(metadata, "hook_head_index", None)
        if self.head is not None and COMPONENTS[self.component].counted_by is None:
            raise InputError(f"The dictionary has a hook_head_index, but {metadata.hook_name} has no heads.")
        self.normalization = getattr(sae.cfg, "normalize_activations", None)
        loading = getattr(metadata, "model_from_pretrained_kwargs", None) or {}
        is_in_the_stream = not COMPONENTS[self.component].has_units
        self._is_centred = is_in_the_stream and bool(loading.get("center_writing_weights"))
        self.width: int = getattr(sae.cfg, "d_in", None) or self._width_by_trial()

        noise = np.random.default_rng(0).standard_normal((len(PROBE_SIZES), self.width), dtype=np.float32)
        self._probe = torch.from_numpy(noise) * torch.tensor(PROBE_SIZES, device="cpu")[:, None]
        with torch.no_grad():
            activations = self._checked_activations()
            self.size = activations.shape[1]
            self._reads_rows_from_weights = self._checked_decoder()
            some_rows = self.rows(np.arange(min(self.size, 4)), torch.device("cpu"))
        # To three digits, so that it is the same on other machines.
        sketch = [*(some_rows @ self._probe[0]).tolist(), float(activations.norm())]
        self.fingerprint = xxhash.xxh64_hexdigest(" ".join(f"{number:.2e}" for number in sketch).encode())

    def encode(self, x: Float[Tensor, "token width"], units: Int[np.ndarray, " unit"] | None) -> Tensor:
        if x.is_cpu and len(x) * self.size > NUMBERS_AT_ONCE // 16:
            release_freed_memory()  # or each small result that is kept pins an earlier call's buffers in the heap
        with self._having_encoded(x) as activations:
            chosen = activations if units is None else activations[:, to_device(units, activations.device)]
            return chosen.to(x.device, torch.float32)

    def error(self, x: Float[Tensor, "token width"]) -> Float[Tensor, "token width"]:
        """What the reconstruction misses."""
        with self._having_encoded(x) as activations:
            return self._as_trained(x) - self.sae.decode(activations).flatten(1).to(x)

    def rows(self, units: Int[np.ndarray, " unit"], device: torch.device) -> Float[Tensor, "unit width"]:
        return (self._rows_of_weights if self._reads_rows_from_weights else self._rows_by_decoding)(units).to(device)

    def scale(self, x: Float[Tensor, "token width"]) -> Float[Tensor, "token 1"]:
        return (
            SCALES[self.normalization](self._as_trained(x)) if self.normalization in SCALES else x.new_ones(len(x), 1)
        )

    def shift(
        self,
        changes: Float[Tensor, "token unit"],
        units: Int[np.ndarray, " unit"],
        is_set: Bool[np.ndarray, "token unit"] | None = None,
    ) -> Float[Tensor, "token width"]:
        """What the changes that are set, by default all, add to the reconstruction, before its `scale`."""
        made = changes if is_set is None else changes * to_device(is_set, changes.device, changes.dtype)
        return made @ self.rows(units, changes.device)

    def _as_trained(self, x: Float[Tensor, "token width"]) -> Float[Tensor, "token width"]:
        """Centring a model's writing weights does no more than take each vector's own mean from it."""
        return x - x.mean(dim=1, keepdim=True) if self._is_centred else x

    @contextmanager
    def _having_encoded(self, x: Float[Tensor, "token width"]) -> Iterator[Float[Tensor, "token feature"]]:
        """The activations, which may be decoded once within. Afterwards the autoencoder is as it was."""
        sae, attributes = self.sae, getattr(self.sae, "__dict__", {})
        given = self._as_trained(x).to(*_device_and_dtype(sae))
        flattens_heads = getattr(sae, "hook_z_reshaping_mode", getattr(sae.cfg, "reshape_activations", "") == "hook_z")
        with _IN_USE, torch.set_grad_enabled(torch.is_grad_enabled() and x.requires_grad):
            before = {name: attributes[name] for name in STATE if name in attributes}
            try:
                if flattens_heads and "d_head" in attributes:
                    attributes["d_head"] = x.shape[1]
                activations = sae.encode(given[:, None] if flattens_heads else given)
                yield activations.to_dense()
            finally:
                for name in STATE:
                    attributes.pop(name, None)
                attributes.update(before)

    def _decoded(self, activations: Float[Tensor, "token feature"], x: Float[Tensor, "token width"]) -> Tensor:
        """The decoder's rows, weighted by the activations: `decode` at tokens `x`, less its bias and scale."""
        with self._having_encoded(x) as own:
            loud = LOUD_IN_FLOAT16 if own.dtype == torch.float16 else LOUD
            total = self.sae.decode((loud * activations).to(own))
        with self._having_encoded(x) as own:
            bias = self.sae.decode(torch.zeros_like(own))
        return (total.float() - bias.float()).flatten(1).cpu() / (loud * self.scale(x))

    def _rows_by_decoding(self, units: Int[np.ndarray, " unit"]) -> Float[Tensor, "unit width"]:
        parts = []
        for some in np.array_split(units, 1 + len(units) * self.size // NUMBERS_AT_ONCE):
            one_each = torch.zeros(len(some), self.size, device="cpu")
            one_each[np.arange(len(some)), some] = 1
            parts.append(self._decoded(one_each, self._probe[:1].expand(len(some), -1)))
        return torch.cat(parts)

    def _rows_of_weights(self, units: Int[np.ndarray, " unit"]) -> Float[Tensor, "unit width"]:
        weights = self.sae.W_dec.detach()
        rows = weights[to_device(units, weights.device)].float()
        is_rescaled = getattr(self.sae.cfg, "rescale_acts_by_decoder_norm", False)
        return torch.nn.functional.normalize(rows, dim=1) if is_rescaled else rows

    def _width_by_trial(self) -> int:
        """For an autoencoder whose config does not say: the one width that it gives back unchanged."""

        def takes(width: int) -> bool:
            with suppress(RuntimeError, ValueError, IndexError, AssertionError):
                return self.error(torch.ones(1, width, device="cpu")).shape == (1, width)
            return False

        width = next(filter(takes, range(2, WIDEST)), None)
        if width is None or takes(2 * width):
            raise InputError("The dictionary's encode and decode do not show how wide its input is. Set its cfg.d_in.")
        return width

    def _checked_activations(self) -> Float[Tensor, "token feature"]:
        """Of the probe. Tokens of many prompts arrive together, so each must be encoded by itself."""
        try:
            together = self.encode(self._probe, None)
            alone = torch.cat([self.encode(token, None) for token in self._probe.split(1)])
        except (RuntimeError, ValueError, TypeError, IndexError) as error:
            raise InputError(
                f"The dictionary cannot encode a tensor of [token, {self.width}]: {error}. One that reads whole "
                "sequences, as a temporal autoencoder does, is not supported."
            ) from error
        if ((together - alone).norm(dim=1) > 0.5 * alone.norm(dim=1) + 1e-3).any():
            raise InputError(
                "The dictionary encodes a token differently when other tokens come with it, as a BatchTopK autoencoder "
                "does in training. Save it with save_inference_model, and load that with SAE.load_from_disk."
            )
        return together

    def _checked_decoder(self) -> bool:
        """Whether `W_dec` holds the decoder's rows. Reading them there is far quicker than decoding each feature."""
        units = np.unique(np.linspace(0, self.size - 1, 16).astype(int))
        activations = torch.zeros(len(self._probe), self.size, device="cpu")
        activations[:, units] = torch.linspace(0.5, 1, len(units), device="cpu")
        decoded = self._decoded(activations, self._probe)

        def explain_it(rows: Float[Tensor, "unit width"]) -> bool:
            missed = decoded - activations[:, units] @ rows.cpu()
            return bool((missed.norm(dim=1) <= 0.02 * decoded.norm(dim=1)).all())

        weights = getattr(self.sae, "W_dec", None)
        has_weights = isinstance(weights, Tensor) and weights.shape == (self.size, self.width)
        if has_weights and explain_it(self._rows_of_weights(units)):
            return True
        if explain_it(self._rows_by_decoding(units)):
            return False
        raise InputError(
            "The dictionary's decoder does not add up one fixed row for each feature. If that is because it normalises "
            f"its input, set cfg.normalize_activations to one of {', '.join(map(str, SCALES))}."
        )


def _device_and_dtype(sae: Any) -> tuple[torch.device | str, torch.dtype]:
    """Those of its first matrix. They are looked up at each call, since its owner may move it."""
    weights = sae.parameters() if isinstance(sae, torch.nn.Module) else [getattr(sae, "W_enc", None)]
    for value in chain(weights, getattr(sae, "__dict__", {}).values()):
        if isinstance(value, Tensor) and value.ndim == 2 and value.is_floating_point():
            return value.device, value.dtype
    return getattr(sae, "device", "cpu"), torch.float32


def _checked_metadata(sae: Any) -> Any:
    config = getattr(sae, "cfg", None)
    metadata = getattr(config, "metadata", None)
    if not isinstance(getattr(metadata, "hook_name", None), str):
        raise InputError(
            "The dictionary does not say where it was trained. Set its cfg.metadata.hook_name, for example to "
            "'blocks.20.hook_resid_post'."
        )
    writes_to = getattr(metadata, "hook_name_out", None)
    if writes_to not in (None, getattr(metadata, "hook_name", None)) or "Transcoder" in str(type(sae).__mro__):
        raise InputError(
            "This dictionary is a transcoder, which reads one site and predicts another. Features takes an "
            "autoencoder, which reconstructs what it reads."
        )
    return metadata


def _place_of(hook: str) -> tuple[str, int]:
    """The component and block that a hook's name means, in TransformerLens or in transformers."""
    if block := re.fullmatch(_TRANSFORMERS_BLOCK, hook):
        return "resid_post", int(block[1])
    known = {component.hook: name for name, component in COMPONENTS.items()}
    match = re.fullmatch(r"blocks\.(\d+)\.(.+)", hook)
    if match is None or (name := (known | _BRIDGE_HOOKS).get(match[2])) is None:
        raise InputError(
            f"The dictionary was trained on {hook!r}, which metalocus cannot read or edit. Use one that was trained on "
            f"a block's {', '.join(known)}."
        )
    return name, int(match[1])
