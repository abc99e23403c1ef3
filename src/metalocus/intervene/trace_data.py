"""A trace's numbers, kept as arrays, and the tables that are made from them."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import compress

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from metalocus.intervene.cells import Cell, Position, TokenGroup
from metalocus.intervene.controls import Coverage, differs_from_zero, is_by_construction
from metalocus.sites import Component, component_of, position_order
from metalocus.stats import LEVEL, Effect, ratio
from metalocus.stats.paired import FEWEST_PAIRS
from metalocus.stats.recovery import gap_test, recovery
from metalocus.text.align import Subject


@dataclass(frozen=True)
class PairTrace:
    """One pair's part of a trace."""

    number: int
    unit: int
    source: float
    target: float
    subject: Subject
    tokens: list[str]
    groups: list[TokenGroup]
    changes: Float[np.ndarray, "layer unit group"]
    """Of the metric, at the groups that a patch can change."""
    exact: Mapping[Cell, float] = field(default_factory=dict)
    """Where `changes` are estimates, those that were also patched."""

    @property
    def active(self) -> list[TokenGroup]:
        return [group for group in self.groups if group.changeable]

    def exact_changes(self) -> Float[np.ndarray, "layer unit group"]:
        changes = np.full(self.changes.shape, np.nan, dtype=np.float32)
        for cell, change in self.exact.items():
            changes[cell] = change
        return changes


@dataclass(frozen=True, kw_only=True)
class TraceData:
    """All that a trace measured, which is what a run's folder stores."""

    component: str | Component
    layers: list[int]
    n_units: int
    n_layers: int
    metric: str
    method: str
    seed: int
    pairs: Sequence[PairTrace]
    n_left_out: int
    noise: float = 0.0
    """The mean size of what rounding in half precision does to the metric under an edit that changes nothing."""

    @cached_property
    def positions(self) -> list[Position]:
        """Those under which groups are averaged, in the order of the text."""
        return sorted(self.units_at, key=position_order)

    @cached_property
    def units_at(self) -> dict[Position, Int[np.ndarray, " unit"]]:
        """For each position, the units that have a cell there: all, or a dictionary's features that ever fire."""
        has_cell: dict[Position, np.ndarray] = defaultdict(lambda: np.zeros(self.n_units, dtype=bool))
        for group in (group for pair in self.pairs for group in pair.groups):
            if group.position is not None and len(units := group.units_of(self.n_units)):
                has_cell[group.position][units] = True
        return {position: np.flatnonzero(flags) for position, flags in has_cell.items()}

    def firing(self, position: Position) -> Float[np.ndarray, " unit"]:
        """For a dictionary, the share of the pairs' groups at a position in which each feature fires on either side."""
        groups = [group for pair in self.pairs for group in pair.groups if group.position == position]
        units = np.concatenate([group.units_of(self.n_units) for group in groups])
        return np.bincount(units, minlength=self.n_units) / len(groups)

    @property
    def gaps(self) -> Float[np.ndarray, " pair"]:
        return np.array([pair.source - pair.target for pair in self.pairs])

    @property
    def units(self) -> np.ndarray:
        return pd.factorize(np.array([pair.unit for pair in self.pairs]))[0]

    @cached_property
    def gap(self) -> Effect:
        return gap_test(self.gaps, self.units, self.seed)

    @property
    def is_testable(self) -> bool:
        return self.units.max() + 1 >= FEWEST_PAIRS

    @property
    def has_gap(self) -> bool:
        """Whether the sources are shown to differ from the targets, so that there is something to recover."""
        return differs_from_zero(self.gap, self.noise)

    def changes(self, position: Position, *, exact: bool = False) -> Float[np.ndarray, "pair cell"]:
        """Each pair's mean over its groups at a position, for each layer and unit; NaN where it has none."""
        units = self.units_at[position]
        by_pair = np.zeros((len(self.pairs), len(self.layers), len(units)), dtype=np.float32)
        for row, pair in zip(by_pair, self.pairs, strict=True):
            changes = pair.exact_changes() if exact else pair.changes
            for number, group in enumerate(pair.active):
                if group.position == position:
                    own = group.units_of(self.n_units)
                    row[:, units.searchsorted(own)] += changes[:, : len(own), number]
            row /= sum(group.position == position for group in pair.groups) or np.nan
        return by_pair.reshape(len(self.pairs), -1)

    def largest(self, count: int) -> list[tuple[int, int, Position]]:
        """The cells with the largest mean change either way, as (the layer's place, unit, position)."""
        found = []
        for position in self.positions:
            units, sizes = self.units_at[position], np.abs(np.nanmean(self.changes(position), axis=0))
            for cell in np.argsort(-sizes, kind="stable")[: min(count, np.count_nonzero(sizes))].tolist():
                found.append((sizes[cell], (cell // len(units), int(units[cell % len(units)]), position)))
        return [cell for _, cell in sorted(found, key=lambda item: -item[0])[:count]]

    def frame(self) -> pd.DataFrame:
        """A row for each pair and cell."""
        return pd.concat(map(self._rows_of, self.pairs), ignore_index=True)

    def cells(self) -> pd.DataFrame:
        """A row for each cell, averaged over the pairs that have it."""
        tests = recovery(map(self.changes, self.positions), self.gaps, units=self.units, seed=self.seed)
        parts = []
        for position in self.positions:
            has_it = [any(group.position == position for group in pair.groups) for pair in self.pairs]
            source, target = np.mean([(pair.source, pair.target) for pair in compress(self.pairs, has_it)], axis=0)
            units = self.units_at[position]
            part = self._named(np.repeat(self.layers, len(units)), np.tile(units, len(self.layers))).assign(
                position=position, token=self._usual_token(position), source=source, target=target
            )
            part["position"] = part["position"].astype(object)
            part["by_construction"] = np.repeat(self._by_construction(position), len(units))
            if self.method == "attribution":
                exact = self.changes(position, exact=True)[has_it].mean(axis=0, dtype=np.float64)
                part["exact"] = target + np.where(self._has_active(position), exact, np.nan)
            parts.append(part)
        cells = pd.concat(parts, ignore_index=True).join(tests)
        cells["value"] = cells["target"] + cells["change"]
        passes = (cells["p_adjusted"] <= LEVEL) & ((cells["low"] > 0) | (cells["high"] < 0))
        cells["significant"] = passes & (cells["change"].abs() > self.noise) & self.has_gap
        cells["few_pairs"] = cells["pairs"] < min(len(self.pairs), max(FEWEST_PAIRS, len(self.pairs) / 2))
        columns = ["layer", "unit", "position", "token", "pairs", "value", "source", "target", "recovered", "low"]
        columns += ["high", "p_adjusted", "significant", "by_construction", "few_pairs"]
        if self.method == "attribution":
            gap = (cells["source"] - cells["target"]).where(cells["recovered"].notna())
            cells["exact_recovered"] = ratio(cells["exact"] - cells["target"], gap)
            columns += ["exact", "exact_recovered"]
        if all(isinstance(position, int) for position in self.positions):
            cells["position"] = cells["position"].astype(int)
        return cells[columns].sort_values(["layer", "unit"], kind="stable", ignore_index=True)

    def _named(self, layers: Int[np.ndarray, " cell"], units: Int[np.ndarray, " cell"]) -> pd.DataFrame:
        is_whole = np.full(len(units), not component_of(self.component).has_units)
        return pd.DataFrame({"layer": layers, "unit": pd.arrays.IntegerArray(units.astype(np.int64), is_whole)})

    def _rows_of(self, pair: PairTrace) -> pd.DataFrame:
        """In order of layer, unit and group. No patch changes anything at a group that is not active."""
        by_group = [group.units_of(self.n_units) for group in pair.groups]
        units = np.full((max(map(len, by_group), default=0), len(by_group)), -1)
        for number, own in enumerate(by_group):
            units[: len(own), number] = own
        place, group_of_row = np.nonzero(units >= 0)
        order = np.argsort(units[place, group_of_row], kind="stable")
        place, group_of_row = (np.tile(each[order], len(self.layers)) for each in (place, group_of_row))
        layer_of_row = np.repeat(np.arange(len(self.layers)), len(order))
        is_active = np.array([bool(group.changeable) for group in pair.groups], dtype=bool)

        def values(changes: Float[np.ndarray, "layer unit group"], elsewhere: float) -> Float[np.ndarray, " row"]:
            spread = np.full((len(self.layers), *units.shape), elsewhere)
            spread[:, :, is_active] = changes[:, : len(units)]
            return pair.target + spread[layer_of_row, place, group_of_row]

        rows = self._named(np.array(self.layers)[layer_of_row], units[place, group_of_row])
        words = [None if group.token is None else pair.tokens[group.token] for group in pair.groups]
        rows.insert(0, "pair", pair.number)
        rows["position"] = pd.array([group.token for group in pair.groups], dtype="Int64").take(group_of_row)
        rows["token"] = pd.array(words, dtype="string").take(group_of_row)
        rows = rows.assign(value=values(pair.changes, 0.0), source=pair.source, target=pair.target)
        return rows.assign(exact=values(pair.exact_changes(), np.nan)) if self.method == "attribution" else rows

    def _has_active(self, position: Position) -> bool:
        return any(group.position == position for pair in self.pairs for group in pair.active)

    def _usual_token(self, position: Position) -> str | float:
        """The token that most pairs have at this position, if there is one."""
        groups = [(pair, group) for pair in self.pairs for group in pair.groups if group.position == position]
        words = Counter(pair.tokens[group.token] for pair, group in groups if group.token is not None).most_common(1)
        return words[0][0] if words and 2 * words[0][1] > len(groups) else np.nan

    def _by_construction(self, position: Position) -> list[bool]:
        """For each layer."""
        patched = [
            (p.subject, group.changeable) for p in self.pairs for group in p.active if group.position == position
        ]
        covers = Coverage.of(position, patched)
        return [is_by_construction(self.component, layer, covers, self.n_layers) for layer in self.layers]
