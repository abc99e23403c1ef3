"""The fast route: texts form a tree of tokens, and each distinct one is computed once.

Every node's key and value get a slot, and a text is a path of slots. A trial forks its text's path where it is edited,
and computes only what the edit can reach: the tokens from its own on, in the blocks from its own up.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from metalocus.backends.backend import Backend
from metalocus.backends.devices import to_device
from metalocus.backends.takeover import QKV, NotStandard
from metalocus.engine.attention import Store, TreeAttention
from metalocus.engine.blocks import MicroBatch, run_blocks
from metalocus.engine.edits import Edit, Keep, Text, Trial
from metalocus.engine.hooks import Hooks
from metalocus.engine.metrics import Metric, Targets, in_pieces
from metalocus.sites import component_of, stream_site


class TreePass:
    """Texts that have been run as a tree. The first `shared` tokens of each are the `prefix`'s, which ran before."""

    def __init__(
        self,
        backend: Backend,
        texts: Sequence[Text],
        keep: Keep,
        *,
        prefix: "TreePass | None",
        shared: Sequence[int],
        micro_batch_size: int,
    ) -> None:
        self.backend, self.texts, self.prefix, self.shared = backend, texts, prefix, shared
        self.keys: dict[int, Store] = {}
        self.values: dict[int, Store] = {}
        first_slot = prefix.n_slots if prefix else 0
        self.paths, owners, positions = _grow(texts, shared, first_slot)
        self.n_slots: int = first_slot + len(owners)
        tokens, slots = _tokens_at(texts, owners, positions), np.arange(first_slot, self.n_slots)

        # Trials enter a block with the residuals that are kept here.
        first_edited = backend.n_layers if keep.editable_from is None else keep.editable_from
        streams = map(stream_site, range(first_edited, backend.n_layers + 1))
        kept_slots = np.concatenate([self.paths[number, text.kept_tokens] for number, text in enumerate(texts)])
        self.kept_starts = np.cumsum([0, *(len(text.kept) for text in texts)])
        hooks = Hooks(backend, self.n_slots, [*keep.hooks, *streams], kept_slots)
        for number, text in enumerate(texts):
            own = slice(*owners.searchsorted((number, number + 1)))
            hooks.add(text, text.edits, slots[own], positions[own])

        self.slot_masses: list[Float[Tensor, "2 slot layer head"]] = list(prefix.slot_masses) if prefix else []
        for nodes in np.array_split(np.arange(len(slots)), -(-len(slots) // micro_batch_size)):
            wanted = np.flatnonzero(np.isin(slots[nodes], kept_slots))
            attention = self._attention(self.paths, owners[nodes], positions[nodes], window=keep.window)
            by_block: list[Tensor] = []
            attend = partial(self._store_and_attend, attention, int(slots[nodes[0]]), by_block)
            run_blocks(backend, MicroBatch(tokens[nodes], positions[nodes], slots[nodes], wanted), hooks, attend)
            self.slot_masses += [torch.stack(by_block, dim=2)] if by_block else []
        if len(self.keys) < backend.n_layers:
            raise NotStandard("its attention does not go through transformers' AttentionInterface")
        self.kept = hooks.kept

    def mass(self) -> Float[Tensor, "2 text layer head pos"]:
        paths = to_device(self.paths.clip(min=0), self.backend.device)
        return torch.cat(self.slot_masses, dim=1)[:, paths].permute(0, 1, 3, 4, 2)

    def cost(self, trial: Trial) -> int:
        """How many tokens it computes again."""
        text = self.texts[trial.text]
        return max(text.n_read, len(text) - min((edit.tokens.start for edit in trial.edits), default=len(text)))

    def read(self, trials: Sequence[Trial], metric: Metric, targets: Targets) -> Float[Tensor, "read ..."]:
        """The metric at each token that the trials read, in order."""
        resid, parts = self._run_again(trials), []
        whole_vocabulary_rows = 160 if resid.is_cpu else 1024
        size = whole_vocabulary_rows if metric.columns is None else len(resid)
        for rows, own_targets in zip(resid.split(size), targets.split(size), strict=True):
            logits = self.backend.driver.unembed(rows, metric.columns_of(own_targets))
            parts.append(in_pieces(metric.read, logits, own_targets))
        return torch.cat(parts)

    def _run_again(self, trials: Sequence[Trial]) -> Float[Tensor, "read d_model"]:
        """The last residuals of the tokens that the trials read. Each token that an edit reaches is a new node."""
        backend, texts = self.backend, [self.texts[trial.text] for trial in trials]
        reaches = [_reach(text, trial.edits, backend.n_layers) for text, trial in zip(texts, trials, strict=True)]
        counts = [len(reach.positions) for reach in reaches]
        hooks = Hooks(backend, sum(counts))
        for text, reach, start in zip(texts, reaches, np.cumsum([0, *counts]), strict=False):
            hooks.add(text, reach.edits, np.arange(start, start + len(reach.positions)), reach.positions)

        # Sorted by the block at which they enter, the nodes in any block are the first ones.
        first_blocks = np.concatenate([reach.first_blocks for reach in reaches])
        numbers = np.argsort(first_blocks, kind="stable")
        first_blocks = first_blocks[numbers]
        owners = np.repeat(np.arange(len(trials)), counts)[numbers]
        positions = np.concatenate([reach.positions for reach in reaches])[numbers]

        originals = np.array([trial.text for trial in trials])
        lengths, n_read = np.array([(len(text), text.n_read) for text in texts]).T
        from_the_end = lengths[owners] - positions
        rows_in_kept = to_device(self.kept_starts[originals + 1][owners] - from_the_end, backend.device)
        wanted = np.flatnonzero(from_the_end <= n_read[owners])

        # Each trial's path is its text's, with new slots for the new nodes.
        paths = self.paths[originals]
        origins = paths[owners, positions]
        paths[owners, positions] = self.n_slots + np.arange(len(numbers))
        running = slice(int(first_blocks.searchsorted(backend.n_layers)))
        attention = (
            self._attention(paths, owners[running], positions[running], origins=origins) if running.stop else None
        )

        def entering(depth: int, nodes: slice) -> Float[Tensor, "node d_model"]:
            return self.kept[stream_site(depth)][rows_in_kept[nodes]]

        def attend(layer: int, new: QKV) -> Tensor:
            assert attention is not None
            return attention(new, self.keys[layer], self.values[layer])[0]

        nodes = MicroBatch(_tokens_at(texts, owners, positions), positions, numbers, wanted, first_blocks, entering)
        return run_blocks(backend, nodes, hooks, attend)[to_device(np.argsort(numbers[wanted]), backend.device)]

    def _store_and_attend(
        self, attention: TreeAttention, start: int, masses: list[Tensor], layer: int, new: QKV
    ) -> Tensor:
        """The nodes take the slots from `start` on."""
        if layer not in self.keys:
            self._make_room(layer, new)
        keys, values, own = self.keys[layer], self.values[layer], slice(start, start + len(new.keys))
        keys[own], values[own] = new.keys, new.values
        z, mass = attention(new, keys, values)
        masses += [] if mass is None else [mass.to(self.backend.device)]
        return z

    def _make_room(self, layer: int, new: QKV) -> None:
        """For all slots at once: growing by each micro-batch would copy the earlier ones, and fragment the heap."""
        keys, values = (x.new_empty(self.n_slots, *x.shape[1:]) for x in (new.keys, new.values))
        if prefix := self.prefix:
            keys[: prefix.n_slots], values[: prefix.n_slots] = prefix.keys[layer], prefix.values[layer]
        self.keys[layer], self.values[layer] = keys, values

    @property
    def _attention(self) -> partial[TreeAttention]:
        return partial(TreeAttention, n_heads=self.backend.n_heads, device=self.backend.device)


def _grow(
    texts: Sequence[Text], shared: Sequence[int], first_slot: int
) -> tuple[Int[np.ndarray, "text pos"], Int[np.ndarray, " node"], Int[np.ndarray, " node"]]:
    """Each text's slots, padded with -1; and for each new node, the first text that holds it and its position."""
    paths = np.full((len(texts), max(map(len, texts))), -1)
    children: dict[tuple[object, ...], int] = {}
    owners, positions = list[int](), list[int]()
    for number, (text, n_shared) in enumerate(zip(texts, shared, strict=True)):
        path, changes = list(range(n_shared)), [*text.spans.items(), *((edit, edit.tokens) for edit in text.edits)]
        for position, token in enumerate(text.tokens[n_shared:].tolist(), n_shared):
            changed_by = [change for change, tokens in changes if position in tokens]
            slot = children.setdefault((path[-1] if path else None, token, *changed_by), first_slot + len(owners))
            if slot == first_slot + len(owners):
                owners.append(number)
                positions.append(position)
            path.append(slot)
        paths[number, : len(path)] = path
    return paths, np.array(owners), np.array(positions)


def _tokens_at(texts: Sequence[Text], owners: np.ndarray, positions: np.ndarray) -> Int[np.ndarray, " node"]:
    starts = np.cumsum([0, *map(len, texts)])
    return np.concatenate([text.tokens for text in texts])[starts[owners] + positions]


class _Reach(NamedTuple):
    """What a trial's edits can change."""

    edits: list[Edit]
    """Those that can change a token that is read."""
    positions: Int[np.ndarray, " node"]
    """The tokens to compute again, ascending. Those that are read are always among them."""
    first_blocks: Int[np.ndarray, " node"]
    """The first block in which each of them changes."""


def _reach(text: Text, edits: Sequence[Edit], n_layers: int) -> _Reach:
    first_read = len(text) - text.n_read
    edits = [edit for edit in edits if _spreads_from(edit) < n_layers or edit.tokens.stop > first_read]
    start = min([first_read, *(edit.tokens.start for edit in edits)])
    if start < text.kept[0] % len(text):
        raise ValueError(f"Token {start} is edited, but the text was not kept from there.")
    first_blocks = np.full(len(text) - start, n_layers)
    for edit in edits:
        later = first_blocks[edit.tokens.start - start :]
        np.minimum(later, _spreads_from(edit), out=later)
        own = later[: len(edit.tokens)]
        np.minimum(own, edit.layer + (component_of(edit.component).stream or 0), out=own)
    positions = np.arange(start, len(text))
    needed = (first_blocks < n_layers) | (positions >= first_read)
    return _Reach(edits, positions[needed], first_blocks[needed])


def _spreads_from(edit: Edit) -> int:
    """The first block whose keys and values the edit changes, and through them the later tokens."""
    return edit.layer if component_of(edit.component).seen_by_later_tokens else edit.layer + 1
