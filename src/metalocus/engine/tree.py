"""The fast path: texts form a tree of tokens, and each distinct one is computed once.

Every node's keys and values get a slot, and a text is a path of slots. A trial forks its text's path where it is
edited, and its new nodes enter at the first block that the edit can reach.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from metalocus.backends.attention import Projected
from metalocus.backends.backend import Backend
from metalocus.engine.edits import Keep, Text, Trial
from metalocus.engine.metrics import Metric, Targets, in_pieces
from metalocus.engine.reach import reach
from metalocus.engine.taps import Taps
from metalocus.engine.tiles import Keys, Tiles
from metalocus.engine.wave import Wave, run_wave
from metalocus.sites import stream_site


class TreePass:
    """Texts that have been run. The first `shared` tokens of each are the `prefix`'s, which was run before."""

    def __init__(
        self,
        backend: Backend,
        texts: Sequence[Text],
        keep: Keep,
        *,
        prefix: "TreePass | None",
        shared: Sequence[int],
        wave_size: int,
    ) -> None:
        self.backend, self.texts, self.prefix, self.shared = backend, texts, prefix, shared
        self.keys: dict[int, Keys] = {}
        self.values: dict[int, Keys] = {}
        first_slot = prefix.n_slots if prefix else 0
        self.paths, owners, positions = _grow(texts, shared, first_slot)
        self.n_slots: int = first_slot + len(owners)
        tokens = np.array([texts[owner].tokens[at] for owner, at in zip(owners, positions, strict=True)])
        slots = np.arange(first_slot, self.n_slots)

        first_edited = backend.n_layers if keep.editable_from is None else keep.editable_from
        streams = map(stream_site, range(first_edited, backend.n_layers + 1))
        kept_slots = np.concatenate([self.paths[number, text.kept_tokens] for number, text in enumerate(texts)])
        self.kept_starts = np.cumsum([0, *(len(text.kept) for text in texts)])
        taps = Taps(self.n_slots, backend.device, [*keep.hooks, *streams], kept_slots)
        for number, text in enumerate(texts):
            for edit in text.edits:
                taps.write(edit, slots[owners == number], positions[owners == number])

        masses = list(prefix.slot_mass) if prefix and keep.attention else []
        for nodes in np.array_split(np.arange(len(slots)), -(-len(slots) // wave_size)):
            wanted = np.flatnonzero(np.isin(slots[nodes], kept_slots))
            tiles = self._tiles(self.paths, owners[nodes], positions[nodes], with_mass=keep.attention)
            by_block: list[Tensor] = []
            wave = Wave(tokens[nodes], positions[nodes], slots[nodes], wanted)
            run_wave(backend, wave, taps, partial(self._attend_and_store, tiles, int(slots[nodes[0]]), by_block))
            masses += [torch.stack(by_block, dim=1)] if keep.attention else []
        self.kept = taps.kept
        self.slot_mass: list[Float[Tensor, "2 layer head slot"]] = masses

    def mass(self) -> Float[Tensor, "2 text layer head pos"]:
        paths = torch.as_tensor(self.paths.clip(min=0), device=self.backend.device)
        return torch.cat(self.slot_mass, dim=-1)[..., paths].permute(0, 3, 1, 2, 4)

    def cost(self, trial: Trial) -> int:
        text = self.texts[trial.text]
        return max(text.n_read, len(text) - min((edit.tokens.start for edit in trial.edits), default=len(text)))

    def read(self, trials: Sequence[Trial], metric: Metric, targets: Targets) -> Float[Tensor, "read ..."]:
        """The metric at each token that the trials read, in order."""
        resid, parts = self._last_residuals(trials), []
        whole_vocabulary_rows = 160 if resid.is_cpu else 1024
        size = whole_vocabulary_rows if metric.columns is None else len(resid)
        for rows, own_targets in zip(resid.split(size), targets.split(size), strict=True):
            logits = self.backend.driver.unembed(rows, metric.columns_of(own_targets))
            parts.append(in_pieces(metric.read, logits, own_targets))
        return torch.cat(parts)

    def _last_residuals(self, trials: Sequence[Trial]) -> Float[Tensor, "read d_model"]:
        backend, texts = self.backend, [self.texts[trial.text] for trial in trials]
        reached = [reach(text, trial.edits, backend.n_layers) for text, trial in zip(texts, trials, strict=True)]
        counts = [len(own.positions) for own in reached]
        owners = np.repeat(np.arange(len(trials)), counts)
        positions = np.concatenate([own.positions for own in reached])
        joins = np.concatenate([own.joins for own in reached])
        lengths, n_read = np.array([(len(text), text.n_read) for text in texts]).T
        is_read = positions >= (lengths - n_read)[owners]
        base = np.array([trial.text for trial in trials])
        kept_rows = self.kept_starts[base + 1][owners] - (lengths[owners] - positions)  # kept tokens run to the end

        taps = Taps(len(owners), backend.device)
        for own, start in zip(reached, np.cumsum([0, *counts]), strict=False):
            for edit in own.edits:
                taps.write(edit, np.arange(start, start + len(own.positions)), own.positions)

        order = np.argsort(joins, kind="stable")  # so that the nodes in any block are the first ones
        owners, positions, joins = owners[order], positions[order], joins[order]
        kept_rows = torch.as_tensor(kept_rows[order], device=backend.device)
        paths = self.paths[base]
        origins = torch.as_tensor(paths[owners, positions], device=backend.device)
        paths[owners, positions] = self.n_slots + np.arange(len(order))
        n_in_blocks = int(joins.searchsorted(backend.n_layers))
        tiles = self._tiles(paths, owners[:n_in_blocks], positions[:n_in_blocks]) if n_in_blocks else None

        def attend(layer: int, new: Projected) -> Tensor:
            assert tiles is not None
            keys = torch.cat([self.keys[layer], new.keys], dim=1)
            values = torch.cat([self.values[layer], new.values], dim=1)
            # A node that has not entered yet is still as it was in its text.
            entered = torch.arange(keys.shape[1], device=backend.device)
            return tiles.mix(new, keys, values, torch.cat([entered, origins[new.keys.shape[1] :]]))[0]

        wanted = np.flatnonzero(is_read[order])
        tokens = np.array([texts[owner].tokens[at] for owner, at in zip(owners, positions, strict=True)])
        wave = Wave(
            tokens, positions, order, wanted, joins, lambda at, nodes: self.kept[stream_site(at)][kept_rows[nodes]]
        )
        return run_wave(backend, wave, taps, attend)[np.argsort(order[wanted])]

    def _attend_and_store(self, tiles: Tiles, start: int, masses: list[Tensor], layer: int, new: Projected) -> Tensor:
        """The nodes take the slots from `start` on."""
        if layer not in self.keys:
            self._make_room(layer, new)
        keys, values, own = self.keys[layer], self.values[layer], slice(start, start + new.keys.shape[1])
        keys[:, own], values[:, own] = new.keys, new.values
        z, mass = tiles.mix(new, keys, values, None)
        masses += [] if mass is None else [mass]
        return z

    def _make_room(self, layer: int, new: Projected) -> None:
        """For all slots at once: growing by each wave would copy the earlier ones, and leave the heap in pieces."""
        keys, values = (x.new_empty(len(x), self.n_slots, x.shape[-1]) for x in (new.keys, new.values))
        if prefix := self.prefix:
            keys[:, : prefix.n_slots], values[:, : prefix.n_slots] = prefix.keys[layer], prefix.values[layer]
        self.keys[layer], self.values[layer] = keys, values

    def _tiles(self, paths: np.ndarray, texts: np.ndarray, positions: np.ndarray, *, with_mass: bool = False) -> Tiles:
        return Tiles(
            paths, texts, positions, n_heads=self.backend.n_heads, device=self.backend.device, with_mass=with_mass
        )


def _grow(
    texts: Sequence[Text], shared: Sequence[int], first_slot: int
) -> tuple[Int[np.ndarray, "text pos"], Int[np.ndarray, " node"], Int[np.ndarray, " node"]]:
    """Each text's slots, padded with -1; and for each new node, the first text that holds it and its position."""
    paths = np.full((len(texts), max(map(len, texts))), -1)
    children: dict[tuple[object, ...], int] = {}
    owners, positions = list[int](), list[int]()
    for number, (text, n_shared) in enumerate(zip(texts, shared, strict=True)):
        path = list(range(n_shared))
        for position, token in enumerate(text.tokens[n_shared:].tolist(), n_shared):
            edits = [edit for edit in text.edits if position in edit.tokens]
            slot = children.setdefault((path[-1] if path else None, token, *edits), first_slot + len(owners))
            if slot == first_slot + len(owners):
                owners.append(number)
                positions.append(position)
            path.append(slot)
        paths[number, : len(path)] = path
    return paths, np.array(owners), np.array(positions)
