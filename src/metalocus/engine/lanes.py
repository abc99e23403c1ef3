"""Decoding on the fast path. Each row has a lane for its own keys and values, and all share one copy of the prefix."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from einops import rearrange
from jaxtyping import Float, Int
from torch import Tensor

from metalocus.backends.attention import Projected
from metalocus.backends.backend import Backend
from metalocus.engine.edits import Edit, Keep
from metalocus.engine.step import Step
from metalocus.engine.taps import Taps
from metalocus.engine.tiles import WINDOW, capped
from metalocus.engine.tree import TreePass
from metalocus.engine.wave import Wave, run_wave

Stored = dict[int, Float[Tensor, "lane kv_head pos d_head"]]
FIRST_ROOM = 6  # tokens; most answers are short, and lanes widen for those that are not


class Lanes:
    """A `Decoder` that rows of any length may join and leave between tokens. The rows fill the first lanes."""

    def __init__(self, backend: Backend, keep: Keep) -> None:
        self.backend, self.keep = backend, keep
        self.prefix: TreePass | None = None
        self.keys: Stored = {}
        self.values: Stored = {}
        self.shared = np.zeros(0, dtype=np.int64)
        self.filled = np.zeros(0, dtype=np.int64)
        self.width = 0
        self.edits: list[Sequence[Edit]] = []

    def suits(self, run: TreePass) -> bool:
        return None in (self.prefix, run.prefix) or self.prefix is run.prefix

    def join(self, run: TreePass, texts: Sequence[int]) -> None:
        """Take over these texts, and with them the pass's keys and values, which it can then no longer use."""
        self.prefix = self.prefix or run.prefix
        shared = np.array([run.shared[text] for text in texts])
        own = np.array([len(run.texts[text]) for text in texts]) - shared
        columns = np.minimum(np.arange(own.max()), own[:, None] - 1) + shared[:, None]
        slots = torch.as_tensor(run.paths[np.array(texts)[:, None], columns], device=self.backend.device)
        n_before, width_before = len(self.filled), self.filled.max(initial=0)
        self.shared, self.filled = np.append(self.shared, shared), np.append(self.filled, own)
        self.width = int(self.filled.max()) + FIRST_ROOM
        self.edits += [run.texts[text].edits for text in texts]
        for stored, computed in ((self.keys, run.keys), (self.values, run.values)):
            for layer in list(computed):
                new = computed.pop(layer)
                lanes = new.new_zeros(len(self.filled), len(new), self.width, new.shape[-1], dtype=torch.float32)
                if n_before:
                    lanes[:n_before, :, :width_before] = stored[layer][:n_before, :, :width_before]
                lanes[n_before:, :, : slots.shape[1]] = new[:, slots.to(new.device)].transpose(0, 1)
                stored[layer] = lanes

    def retain(self, staying: Sequence[int]) -> list[int]:
        """The last rows move into the lanes that the others leave, so that little is copied."""
        n, stays = len(staying), set(staying)
        holes, movers = [lane for lane in range(n) if lane not in stays], [lane for lane in staying if lane >= n]
        order = np.arange(n)
        order[holes] = movers
        if holes:
            width = self.filled[movers].max()
            into, out_of = (torch.as_tensor(lanes, device=self.backend.device) for lanes in (holes, movers))
            for lanes in (*self.keys.values(), *self.values.values()):
                used = lanes[:, :, :width]
                used.index_copy_(0, into.to(lanes.device), used.index_select(0, out_of.to(lanes.device)))
        self.shared, self.filled = self.shared[order], self.filled[order]
        self.edits = [self.edits[lane] for lane in order]
        return order.tolist()

    def step(self, tokens: Int[np.ndarray, " row"]) -> Step:
        if self.filled.max() == self.width:
            self._widen()
        device, rows, positions = self.backend.device, np.arange(len(tokens)), self.shared + self.filled
        taps = Taps(len(rows), device, self.keep.hooks, rows)
        for row, edits in enumerate(self.edits):
            for edit in edits:
                taps.write(edit, rows[row : row + 1], positions[row : row + 1])
        column = torch.as_tensor(self.filled, device=device)
        self.filled = self.filled + 1
        visible = np.hstack([np.arange(counts.max()) < counts[:, None] for counts in (self.shared, self.filled)])
        bias = torch.as_tensor(np.where(visible, 0, -np.inf).astype(np.float32), device=device)[:, None, None]
        watched, weights = self._watched(positions) if self.keep.attention else None, list[Tensor]()
        attend = partial(self._attend, column, bias, watched, weights)
        logits = self.backend.driver.unembed(run_wave(self.backend, Wave(tokens, positions, rows, rows), taps, attend))
        if watched is None:
            return Step(logits, taps.kept, None)
        by_block = torch.stack(weights, dim=1)
        in_text = torch.as_tensor(positions[:, None] >= np.arange(WINDOW + 1), device=device)[:, None, None]
        return Step(logits, taps.kept, torch.stack([(by_block[..., :-1] * in_text).sum(-1), by_block[..., -1]]))

    def _widen(self) -> None:
        """By half, so that the copying adds up to a constant for each token. Lanes that have been left are let go."""
        more = max(FIRST_ROOM, self.width // 2)
        for stored in (self.keys, self.values):
            for layer, lanes in stored.items():
                stored[layer] = torch.nn.functional.pad(lanes[: len(self.filled)], (0, 0, 0, more))
        self.width += more

    def _watched(self, positions: Int[np.ndarray, " row"]) -> Int[Tensor, "row 1 5"]:
        """Each row's columns of attention for its new token, the three before it, and the first."""
        nearest = (positions[:, None] - np.arange(WINDOW + 1)).clip(min=0)
        wanted, shared = np.column_stack([nearest, np.zeros_like(positions)]), self.shared[:, None]
        columns = np.where(wanted < shared, wanted, wanted - shared + shared.max())
        return torch.as_tensor(columns, device=self.backend.device)[:, None]

    def _attend(
        self,
        column: Int[Tensor, " row"],
        bias: Float[Tensor, "row 1 1 key"],
        watched: Int[Tensor, "row 1 5"] | None,
        weights: list[Tensor],
        layer: int,
        new: Projected,
    ) -> Float[Tensor, "row head d_head"]:
        n_rows, n_shared, device = len(column), int(self.shared.max()), new.keys.device
        keys, values = (stored[layer][:n_rows, :, : bias.shape[-1] - n_shared] for stored in (self.keys, self.values))
        rows, column = torch.arange(n_rows, device=device), column.to(device)
        keys[rows, :, column], values[rows, :, column] = (x.transpose(0, 1).float() for x in (new.keys, new.values))

        q = rearrange(new.queries.float() * new.scale, "(kv g) row d -> row kv g d", kv=len(new.keys))
        scores = q @ keys.mT
        if self.prefix is not None and n_shared:
            scores = torch.cat([_each_row_times(q, self.prefix.keys[layer][:, :n_shared].mT), scores], dim=-1)
        pattern = capped(scores, new.softcap).add_(bias.to(device)).softmax(-1)
        if watched is not None:
            weights.append(pattern.flatten(1, 2).take_along_dim(watched.to(device), dim=-1).to(self.backend.device))
        z = pattern[..., n_shared:] @ values
        if self.prefix is not None and n_shared:
            z += _each_row_times(pattern[..., :n_shared], self.prefix.values[layer][:, :n_shared])
        return z.flatten(1, 2).to(new.values.dtype)


def _each_row_times(
    rows: Float[Tensor, "row kv_head group a"], shared: Float[Tensor, "kv_head a b"]
) -> Float[Tensor, "row kv_head group b"]:
    """One product for all rows, where broadcasting would copy the prefix for each."""
    product = rows.transpose(0, 1).flatten(1, 2) @ shared.float()
    return product.unflatten(1, (len(rows), -1)).transpose(0, 1)
