"""What one pass does at the model's hook points: it applies functions, writes edits, and keeps activations."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from metalocus.backends.backend import Backend
from metalocus.backends.changes import Hook
from metalocus.backends.devices import per_device, to_device
from metalocus.backends.edited import Activations, SiteFunction
from metalocus.engine.edits import Edit, Text, Visit
from metalocus.errors import InputError
from metalocus.features.features import Features

Numbers = Int[np.ndarray, " token"]
Write = tuple[Numbers, Int[np.ndarray, " unit"], Float[Tensor, "cell unit_width"]]
"""Some tokens, some units, and a value for each unit of each token."""


class Turn(NamedTuple):
    """Writes to one hook that go in at once. Turns are taken in this order."""

    adds: bool
    dictionary: str
    """Its fingerprint, or nothing for the component's own units."""
    number: int
    unit_width: int


class Hooks:
    """The edits and reads of one pass, whose tokens are numbered from 0 to `n_tokens`.

    An activation may hold only some of the tokens. `expect` says which, before the model runs.
    """

    def __init__(
        self, backend: Backend, n_tokens: int, keep: Iterable[str] = (), kept_tokens: Sequence[int] | Numbers = ()
    ) -> None:
        self.n_tokens, self._backend = n_tokens, backend
        self.kept_hooks, self._kept_tokens = set(keep), np.asarray(kept_tokens, dtype=np.int64)
        self.kept: dict[str, Float[Tensor, "kept width"]] = {}
        """The activations of `kept_tokens`, in that order."""
        self._functions: dict[str, list[SiteFunction]] = defaultdict(list)
        self._covered: dict[int | str, Bool[np.ndarray, " token"]] = {}
        self._writes: dict[str, dict[tuple[Turn, Features | None], list[Write]]] = defaultdict(
            partial(defaultdict, list)
        )
        self._visits: dict[str, list[tuple[Visit, Numbers]]] = defaultdict(list)

    def add(self, text: Text, edits: Sequence[Edit], numbers: Numbers, positions: Numbers) -> None:
        """Edit these tokens, which stand at ascending `positions` of `text`, where its spans and `edits` cover them."""
        for position, span in text.spans.items():
            if position not in self._covered:
                self._start_covering(position)
            self._covered[position][numbers[slice(*positions.searchsorted((span.start, span.stop)))]] = True
        turns = Counter[str]()
        for edit in edits:
            first, last = positions.searchsorted((edit.tokens.start, edit.tokens.stop))
            if first == last:
                continue
            if isinstance(edit, Visit):
                self._visits[edit.hook].append((edit, numbers[first:last]))
                continue
            units = np.zeros(1, dtype=np.int64) if edit.units is None else np.asarray(edit.units)
            value = _value_at(edit, positions[first:last]).reshape((last - first) * len(units), -1)
            write = numbers[first:last], units, value
            if isinstance(features := edit.component, Features):
                self._writes[edit.hook][Turn(edit.adds, features.fingerprint, 0, 1), features].append(write)
                continue
            # Each text's first edit of a hook goes in at once, then each one's second, so none of them overlap.
            self._writes[edit.hook][Turn(edit.adds, "", turns[edit.hook], value.shape[1]), None].append(write)
            turns[edit.hook] += 1

    def expect(self, present: Numbers) -> None:
        """The activations that come next hold just these tokens, in this order."""
        self._present = present
        self._rows = np.full(self.n_tokens, -1)
        self._rows[present] = np.arange(len(present))
        rows_to_keep = self._rows[self._kept_tokens]
        self._rows_to_keep = per_device(rows_to_keep[rows_to_keep >= 0])
        self._places_in_kept = per_device(np.flatnonzero(rows_to_keep >= 0))
        self._covered_rows: dict[int | str, tuple[int, Callable[[torch.device], Tensor]]] = {}
        for position, covered in self._covered.items():
            rows = np.flatnonzero(covered[present])
            self._covered_rows[position] = len(rows), per_device(rows)

    @property
    def names(self) -> list[str]:
        """Those that edit come first, since one hook point can have several names."""
        return list(dict.fromkeys([*self._functions, *self._writes, *self._visits, *sorted(self.kept_hooks)]))

    def at(self, names: Iterable[str]) -> list[tuple[str, Hook]]:
        """For `Backend.hooked`."""
        return [(name, partial(self._visit, name)) for name in names]

    def through_functions(self, hook: str, activation: Activations) -> Activations:
        for function in self._functions.get(hook, ()):
            n_covered, rows = self._covered_rows[function.site.position]
            if n_covered == len(activation) > 0:
                activation = self._call(function, activation)
            elif n_covered:
                own = rows(activation.device)
                activation = activation.index_copy(0, own, self._call(function, activation[own]))
        return activation

    def _call(self, function: SiteFunction, activation: Activations) -> Activations:
        self._backend.is_in_a_function = True
        try:
            return function(activation)
        finally:
            self._backend.is_in_a_function = False

    def write_and_keep(self, hook: str, activation: Activations) -> Activations:
        """The activation as edited. The one given is left as it is, so that gradients can pass."""
        if hook in self._writes:
            activation = self._written(hook, activation)
        if hook in self._visits:
            activation = self._visited(hook, activation)
        if hook in self.kept_hooks:
            self._keep(hook, activation)
        return activation

    def _visit(self, hook: str, activation: Tensor) -> Tensor | None:
        size, shape = len(self._present), activation.shape
        if size not in (shape[0], shape[:2].numel(), shape[:-1].numel()):
            raise InputError(f"{hook} does not hold a vector for each token, so it cannot be kept.")
        flat = activation.reshape(size, -1)
        edited = self.write_and_keep(hook, self.through_functions(hook, flat))
        return None if edited is flat else edited.reshape(shape)

    def _start_covering(self, position: int | str) -> None:
        self._covered[position] = np.zeros(self.n_tokens, dtype=bool)
        self._functions.clear()
        for function in self._backend.functions:
            if function.site.position in self._covered:
                self._functions[function.hook].append(function)

    def _keep(self, hook: str, activation: Activations) -> None:
        device = self._backend.device
        chosen = activation.index_select(0, self._rows_to_keep(activation.device)).to(device)
        if len(chosen) == len(self._kept_tokens):
            self.kept[hook] = chosen
            return
        if hook not in self.kept:
            self.kept[hook] = chosen.new_zeros(len(self._kept_tokens), activation.shape[1])
        self.kept[hook].index_copy_(0, self._places_in_kept(device), chosen)

    def _visited(self, hook: str, activation: Activations) -> Activations:
        """Each visit gets its own rows, in float32 and on the model's first device."""
        located = [(visit, self._rows[numbers]) for visit, numbers in self._visits[hook]]
        present = [(visit, rows[rows >= 0]) for visit, rows in located if rows.max() >= 0]
        if not present:
            return activation
        index = to_device(np.concatenate([rows for _, rows in present]), activation.device)
        given = activation[index].to(self._backend.device, torch.float32).split([len(rows) for _, rows in present])
        results = [visit.function(own) for (visit, _), own in zip(present, given, strict=True)]
        return activation.index_copy(0, index, torch.cat(results).to(activation))

    def _written(self, hook: str, activation: Activations) -> Activations:
        """An activation is a grid of tokens by units, and each edit fills some of its cells."""
        edited = activation.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        for (turn, features), writes in sorted(self._writes[hook].items(), key=lambda item: item[0][0]):
            n_units = len(features) if features else edited.shape[1] // turn.unit_width
            cells = np.concatenate([(self._rows[at, None] * n_units + units).ravel() for at, units, _ in writes])
            values = torch.cat([value for *_, value in writes]).to(edited)
            if cells.min() < 0:  # tokens that are not present
                cells, values = cells[cells >= 0], values[to_device(np.flatnonzero(cells >= 0), values.device)]
            if features is None:
                grid, index = edited.view(-1, turn.unit_width), to_device(cells, edited.device)
                grid.index_add_(0, index, values) if turn.adds else grid.index_copy_(0, index, values)
            elif len(cells):
                edited = features.written(edited, cells // n_units, cells % n_units, values[:, 0], adds=turn.adds)
        return edited.to(activation.dtype)


def _value_at(edit: Edit, positions: Numbers) -> Float[Tensor, "token width"]:
    if len(edit.value) == len(positions):
        return edit.value
    if len(edit.value) == 1:
        return edit.value.expand(len(positions), -1)
    return edit.value[to_device(positions - edit.tokens.start, edit.value.device)]
