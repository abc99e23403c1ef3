"""Attention among the nodes of a token tree, each of which sees its own ancestors.

The nodes are cut into tiles of a few dozen. A tile gathers the keys that any of its nodes can see, and a mask says
which node sees which. So the cost is linear in the number of texts, and the memory linear in their length.
"""

from dataclasses import dataclass

import numpy as np
import torch
from einops import rearrange
from jaxtyping import Bool, Float, Int
from torch import Tensor

from metalocus.backends.attention import Projected

WINDOW = 3  # w in the paper's equation 3
Keys = Float[Tensor, "kv_head slot d_head"]
Mass = Float[Tensor, "2 head node"]


@dataclass(frozen=True)
class _Group:
    """Consecutive tiles that are mixed at once, padded to the same number of keys."""

    first_node: int
    slots: Int[Tensor, "tile key"]
    bias: Float[Tensor, "tile 1 node key"]
    watched: Int[Tensor, "tile node 5"] | None
    """Each node's columns for itself, its three nearest ancestors and the first token."""


class Tiles:
    """Args: `paths` holds each text's slots, and each node is at one of `positions` in one of `texts`."""

    def __init__(
        self,
        paths: Int[np.ndarray, "text pos"],
        texts: Int[np.ndarray, " node"],
        positions: Int[np.ndarray, " node"],
        *,
        n_heads: int,
        device: torch.device,
        with_mass: bool,
    ) -> None:
        self.size = min(len(texts), 32 if positions.max() < 512 else 128)
        self.device, self.groups = device, list[_Group]()
        padded = np.minimum(np.arange(-(-len(texts) // self.size) * self.size), len(texts) - 1)
        tiles = [(texts[nodes], positions[nodes]) for nodes in padded.reshape(-1, self.size)]
        seen = [_visible(paths, *tile) for tile in tiles]
        most_keys = (2**20 if device.type == "cpu" else 2**26) // (n_heads * self.size)
        per_group = max(1, most_keys // max(len(slots) for slots, _ in seen))
        for start in range(0, len(tiles), per_group):
            part = slice(start, start + per_group)
            watched = [
                _watched(paths, *tile, slots)
                for tile, (slots, _) in zip(tiles[part], seen[part], strict=True)
                if with_mass
            ]
            self.groups.append(self._group(start * self.size, seen[part], watched))
        self._in_window = torch.as_tensor(positions[:, None] >= np.arange(WINDOW + 1), device=device)

    def mix(
        self, new: Projected, keys: Keys, values: Keys, stand_for: Int[Tensor, " slot"] | None
    ) -> tuple[Float[Tensor, "node head d_head"], Mass | None]:
        """The heads' outputs for the first nodes, as many as have queries.

        Args:
            stand_for: For each slot, the one that holds its key in this block, where that is not itself.
        """
        n_nodes, dtype = new.queries.shape[1], _mixing_dtype(keys)
        queries = torch.nn.functional.pad(new.queries.to(dtype) * new.scale, (0, 0, 0, -n_nodes % self.size))
        outputs, masses = [], []
        for group in self.groups:
            own = queries[:, group.first_node : group.first_node + len(group.slots) * self.size]
            n_tiles = own.shape[1] // self.size
            if not n_tiles:
                break
            slots = group.slots[:n_tiles] if stand_for is None else stand_for[group.slots[:n_tiles]]
            k, v = (x.index_select(1, slots.flatten().to(x.device)).unflatten(1, slots.shape) for x in (keys, values))
            q = rearrange(own, "(kv g) (tile node) d -> kv tile (g node) d", kv=len(keys), tile=n_tiles)
            scores = capped(q @ k.to(dtype).mT, new.softcap).unflatten(2, (-1, self.size))
            pattern = scores.add_(group.bias[:n_tiles].to(scores.device)).softmax(-1)
            z = (pattern.flatten(2, 3) @ v.to(dtype)).unflatten(2, (-1, self.size))
            outputs.append(rearrange(z, "kv tile g node d -> (tile node) (kv g) d"))
            if group.watched is not None:
                columns = group.watched[:n_tiles, None].to(pattern.device).expand(*pattern.shape[:-1], -1)
                masses.append(rearrange(pattern.gather(-1, columns), "kv tile g node five -> (kv g) (tile node) five"))
        z = (outputs[0] if len(outputs) == 1 else torch.cat(outputs))[:n_nodes].to(values.dtype)
        if not masses:
            return z, None
        watched = torch.cat(masses, dim=1)[:, :n_nodes].float().to(self.device)
        return z, torch.stack([(watched[..., :-1] * self._in_window[:n_nodes]).sum(-1), watched[..., -1]])

    def _group(self, first_node: int, seen: list[tuple[np.ndarray, np.ndarray]], watched: list[np.ndarray]) -> _Group:
        n_keys = max(len(slots) for slots, _ in seen)
        padded = np.zeros((len(seen), n_keys), dtype=np.int64)
        bias = np.full((len(seen), 1, self.size, n_keys), -np.inf, dtype=np.float32)
        for tile, (slots, visible) in enumerate(seen):
            padded[tile, : len(slots)] = slots
            bias[tile, 0, :, : len(slots)][visible] = 0
        columns = torch.as_tensor(np.stack(watched), device=self.device) if watched else None
        keys, mask = (torch.as_tensor(x, device=self.device) for x in (padded, bias))
        return _Group(first_node, keys, mask, columns)


def capped(scores: Tensor, softcap: float | None) -> Tensor:
    return (scores / softcap).tanh() * softcap if softcap else scores


def attention_mass(pattern: Float[Tensor, "*batch query key"]) -> Float[Tensor, "2 *batch query"]:
    """Each query's attention within `WINDOW` tokens, and on the first token. The queries are the last keys."""
    queries, keys = pattern.shape[-2:]
    near = torch.zeros(pattern.shape[:-1], dtype=torch.float32, device=pattern.device)
    for back in range(WINDOW + 1):
        band = pattern.diagonal(keys - queries - back, -2, -1)
        near[..., queries - band.shape[-1] :] += band
    return torch.stack([near, pattern[..., 0].float()])


def _mixing_dtype(keys: Tensor) -> torch.dtype:
    """At least float32. A tile's shape changes the order of its sums, and rounding to half precision can magnify
    that last bit into a tenth of a nat, so where float64 is cheap it is used."""
    return torch.float64 if keys.dtype != torch.float32 and keys.is_cpu else torch.float32


def _visible(
    paths: np.ndarray, texts: np.ndarray, positions: np.ndarray
) -> tuple[Int[np.ndarray, " key"], Bool[np.ndarray, "node key"]]:
    """The slots that any of a tile's nodes sees, ascending, and which of them each node sees."""
    distinct, text_of_node = np.unique(texts, return_inverse=True)
    lineages = paths[distinct, : positions.max() + 1]
    slots, first_seen = np.unique(lineages, return_index=True)
    slot_positions = first_seen % lineages.shape[1]
    on_path = lineages[:, slot_positions] == slots
    visible = on_path[text_of_node] & (slot_positions <= positions[:, None]) & (slots >= 0)
    used = visible.any(axis=0)
    return slots[used], visible[:, used]


def _watched(paths: np.ndarray, texts: np.ndarray, positions: np.ndarray, slots: np.ndarray) -> np.ndarray:
    nearest = (positions[:, None] - np.arange(WINDOW + 1)).clip(min=0)
    wanted = np.column_stack([nearest, np.zeros_like(positions)])
    return slots.searchsorted(paths[texts[:, None], wanted])
