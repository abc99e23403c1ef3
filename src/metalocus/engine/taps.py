"""The writes and reads of one pass, by hook name. Both paths number their tokens, and hand activations through here."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from metalocus.backends.backend import Hook
from metalocus.engine.edits import Edit
from metalocus.errors import InputError

Numbers = Int[np.ndarray, " token"]


class Taps:
    """Args: `kept_tokens` are the numbers of the tokens whose activations `kept` will hold, in that order."""

    def __init__(
        self, n_tokens: int, device: torch.device, hooks: Iterable[str] = (), kept_tokens: Sequence[int] | Numbers = ()
    ) -> None:
        self.n_tokens, self.device = n_tokens, device
        self.kept_hooks, self.kept_tokens = set(hooks), np.asarray(kept_tokens, dtype=np.int64)
        self.kept: dict[str, Float[Tensor, "kept width"]] = {}
        self.writes: dict[str, list[tuple[Edit, Numbers, Tensor]]] = defaultdict(list)

    def write(self, edit: Edit, numbers: Numbers, positions: Numbers) -> None:
        """Apply `edit` to those of these tokens, which stand at ascending `positions` of a text, that it covers."""
        first, last = positions.searchsorted((edit.tokens.start, edit.tokens.stop))
        if first == last:
            return
        if len(edit.value) == last - first:
            value = edit.value
        elif len(edit.value) == 1:
            value = edit.value.expand(last - first, -1)
        else:
            value = edit.value[positions[first:last] - edit.tokens.start]
        self.writes[edit.hook].append((edit, numbers[first:last], value))

    @property
    def names(self) -> list[str]:
        return sorted({*self.kept_hooks, *self.writes})

    def over(self, present: Numbers) -> "Window":
        return Window(self, present)


class Window:
    """The taps, for activations that hold just the tokens `present`, in that order."""

    def __init__(self, taps: Taps, present: Numbers) -> None:
        self.taps, self.size = taps, len(present)
        self.place = np.full(taps.n_tokens, -1)
        self.place[present] = np.arange(len(present))
        places = self.place[taps.kept_tokens]
        self.kept_rows = torch.as_tensor(np.flatnonzero(places >= 0), device=taps.device)
        self.kept_places = torch.as_tensor(places[places >= 0], device=taps.device)

    def hooks(self, names: Iterable[str]) -> list[tuple[str, Hook]]:
        return [(name, partial(self.visit, name)) for name in names]

    def visit(self, hook: str, activation: Tensor) -> Tensor:
        """The activation as edited. The one given is left as it is, so that gradients can pass."""
        if hook not in self.taps.writes and hook not in self.taps.kept_hooks:
            return activation
        if self.size not in (activation.shape[0], activation.shape[:2].numel(), activation.shape[:-1].numel()):
            raise InputError(f"{hook} does not hold a vector for each token, so it cannot be kept.")
        flat = activation.reshape(self.size, -1)
        if hook in self.taps.writes:
            flat = self._edited(flat, self.taps.writes[hook])
        if hook in self.taps.kept_hooks:
            self._keep(hook, flat)
        return flat.reshape(activation.shape)

    def _keep(self, hook: str, flat: Float[Tensor, "token width"]) -> None:
        taps = self.taps
        chosen = flat.index_select(0, self.kept_places.to(flat.device)).to(taps.device)
        if len(chosen) == len(taps.kept_tokens):
            taps.kept[hook] = chosen
            return
        if hook not in taps.kept:
            taps.kept[hook] = chosen.new_zeros(len(taps.kept_tokens), flat.shape[1])
        taps.kept[hook][self.kept_rows] = chosen

    def _edited(self, flat: Float[Tensor, "token width"], writes: list[tuple[Edit, Numbers, Tensor]]) -> Tensor:
        """Edits of one kind go in at once: an activation is a grid of tokens by units, and each fills some cells."""
        kinds = defaultdict(list)
        for edit, numbers, value in writes:
            units = np.zeros(1, dtype=np.int64) if edit.units is None else np.asarray(edit.units)
            unit_width = value.shape[1] // len(units)
            cells = self.place[numbers][:, None] * (flat.shape[1] // unit_width) + units
            kinds[edit.adds, unit_width].append((cells.ravel(), value.reshape(-1, unit_width)))
        edited = flat.float()
        for (adds, unit_width), parts in sorted(kinds.items()):
            cells = np.concatenate([cells for cells, _ in parts])
            values = torch.cat([value for _, value in parts]).to(edited)
            if cells.min() < 0:  # tokens that are not present
                cells, values = cells[cells >= 0], values[np.flatnonzero(cells >= 0)]
            index, grid = torch.as_tensor(cells, device=flat.device), edited.reshape(-1, unit_width)
            edited = grid.index_add(0, index, values) if adds else grid.index_copy(0, index, values)
        return edited.reshape(flat.shape).to(flat.dtype)
