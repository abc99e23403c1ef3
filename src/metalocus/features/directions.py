"""Plain directions as a dictionary: a direction's activation is the projection on its unit vector."""

from functools import cache, lru_cache
from typing import Any

import numpy as np
import torch
import xxhash
from jaxtyping import Bool, Float, Int
from torch import Tensor

from metalocus.backends.devices import to_device
from metalocus.errors import InputError

DEPENDENT = 1e-5  # a direction that sticks out of the others' span by less than this adds nothing to it


class Directions:
    """Vectors `[direction, width]`, or one `[width]`, of which it keeps a copy at length 1."""

    head = None

    def __init__(self, vectors: Any) -> None:
        self.vectors = _unit_vectors(vectors)
        self.size, self.width = self.vectors.shape
        self.identity = self.fingerprint = xxhash.xxh64_hexdigest(self.vectors.numpy().tobytes()) + f"/{self.width}"
        self._start_caches()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not callable(value)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start_caches()

    def _start_caches(self) -> None:
        """They cannot be pickled, and a result that names a direction should be."""
        self._on = cache(self.vectors.to)
        self._dual = lru_cache(maxsize=64)(self._dual_basis)

    def encode(self, x: Float[Tensor, "token width"], units: Int[np.ndarray, " unit"] | None) -> Tensor:
        return x @ (self._on(x.device) if units is None else self.rows(units, x.device)).T

    def rows(self, units: Int[np.ndarray, " unit"], device: torch.device) -> Float[Tensor, "unit width"]:
        return self._on(device)[to_device(units, device)]

    def scale(self, x: Float[Tensor, "token width"]) -> Float[Tensor, "token 1"]:
        return x.new_ones(len(x), 1)

    def shift(
        self,
        changes: Float[Tensor, "token unit"],
        units: Int[np.ndarray, " unit"],
        is_set: Bool[np.ndarray, "token unit"] | None = None,
    ) -> Float[Tensor, "token width"]:
        """The shortest step that changes each projection that `is_set`, by default all, by just so much.

        Directions need not be orthogonal, so a step along one also moves the projections on the others.
        """
        if is_set is None:
            return changes @ self._dual(tuple(units.tolist()), changes.device)
        steps = changes.new_zeros(len(changes), self.width)
        sets, set_of_token = np.unique(is_set, axis=0, return_inverse=True)
        for number, chosen in enumerate(sets):
            tokens = to_device(np.flatnonzero(set_of_token.ravel() == number), changes.device)
            own = changes[tokens][:, to_device(np.flatnonzero(chosen), changes.device)]
            steps = steps.index_copy(0, tokens, own @ self._dual(tuple(units[chosen].tolist()), changes.device))
        return steps

    def _dual_basis(self, units: tuple[int, ...], device: torch.device) -> Float[Tensor, "unit width"]:
        """A step along one of these rows moves the projection on its own direction by 1, and on the others by 0."""
        return torch.linalg.pinv(self.vectors[list(units)].double(), rtol=DEPENDENT).T.float().to(device)


def _unit_vectors(vectors: Any) -> Float[Tensor, "direction width"]:
    wanted = "Directions must be numbers of shape [direction, width], or one vector"
    try:
        is_list_of_vectors = isinstance(vectors, list | tuple) and len(vectors) > 0 and np.ndim(vectors[0]) > 0
        given = torch.stack(list(map(_on_host, vectors))) if is_list_of_vectors else _on_host(vectors)
    except (TypeError, ValueError, RuntimeError):
        raise InputError(f"{wanted}, and this {type(vectors).__name__} is not.") from None
    if given.ndim not in (1, 2) or not given.numel():
        raise InputError(f"{wanted}, not of shape {list(given.shape)}.")
    given = torch.atleast_2d(given)
    lengths = given.norm(dim=1, keepdim=True)
    if len(faulty := np.flatnonzero(~(lengths.isfinite() & (lengths > 0)).numpy())):
        raise InputError(f"Direction {faulty[0]} is all zeros, or holds NaN or infinity, so it points nowhere.")
    return (given / lengths).contiguous()


def _on_host(values: Any) -> Tensor:
    if isinstance(values, Tensor):
        return values.detach().cpu().float()
    return torch.from_numpy(np.array(values, dtype=np.float32))
