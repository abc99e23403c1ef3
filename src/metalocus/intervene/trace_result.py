"""What `trace` returns. Neurons give millions of cells, so each table is made when it is first asked for."""

from collections.abc import Mapping, Sequence
from functools import cached_property

import pandas as pd
from plotly.graph_objects import Figure

from metalocus.console import Sentence
from metalocus.errors import InputError, checked_count
from metalocus.features.features import Features
from metalocus.intervene.cells import Position
from metalocus.intervene.controls import within_noise
from metalocus.intervene.metrics import CUSTOM, METRICS
from metalocus.intervene.trace_data import TraceData
from metalocus.intervene.trace_finding import agreement_of, finding, site_of
from metalocus.sites import Site, component_of
from metalocus.stats import Effect
from metalocus.views.attention import Folded, HeadPicker
from metalocus.views.feature_trace import feature_trace_figure
from metalocus.views.parts import Chart, View
from metalocus.views.result import Shown
from metalocus.views.traces import position_label, trace_figure

MOST_CHOICES = 24  # positions that a page offers one by one


class Trace(Shown):
    """How much of the gap between sources and targets each cell recovers."""

    def __init__(
        self,
        data: TraceData,
        patterns: Sequence[Folded] = (),
        notes: tuple[str, ...] = (),
        roles: Mapping[Position, str] | None = None,
    ) -> None:
        self.data, self.patterns, self._notes, self._roles = data, patterns, notes, roles or {}

    @cached_property
    def frame(self) -> pd.DataFrame:
        """A row for each pair and cell: the metric's `value` after the patch, and on the `source` and `target`."""
        return self.data.frame()

    @cached_property
    def cells(self) -> pd.DataFrame:
        """Means over pairs. `recovered` is 0 for no effect and 1 for the whole gap, from `low` to `high`."""
        return self.data.cells()

    @cached_property
    def finding(self) -> str:  # type: ignore[override]
        return Sentence(finding(self.data, self.cells, METRICS.get(self.data.metric, CUSTOM)))

    @property
    def caveats(self) -> tuple[str, ...]:  # type: ignore[override]
        words = ["Intervals come from resampling pairs. Tests flip the pairs' signs, and allow for all the patches."]
        if count := int(self.cells["by_construction"].sum()):
            patches = "1 patch, whose effect follows" if count == 1 else f"{count} patches, whose effects follow"
            words.append(
                f"The finding leaves out {patches} by construction. That is so for the residual stream after the last "
                "block at the last token, in the first block at the tokens that differ, and at all tokens at once."
            )
        component = component_of(self.data.component)
        if component.enters_attention and component.seen_by_later_tokens and self.data.positions in (["last"], [-1]):
            words.append(
                f"The last token's {component.noun} matters only as far as that token attends to itself. To patch what "
                "it reads from other tokens, give positions='all' or 'subject'."
            )
        if isinstance(component, Features):
            words.append(_on_features(component))
        if self.data.noise:
            words.append(f"No change of up to {self.data.noise:.2g} counts, {within_noise(self.data.noise)}.")
        if self.data.metric == "entropy":
            words.append(
                "A patch can lower entropy by moving an answer or by moving confidence. To tell which, repeat the "
                "trace on pairs of two known questions, and on pairs of two unknown ones."
            )
        return tuple(map(Sentence, (*words, *self._notes)))

    @property
    def gap(self) -> Effect:
        """The metric's mean on the sources minus that on the targets."""
        return self.data.gap

    @property
    def agreement(self) -> float:
        """For an attribution, Pearson's r between estimate and exact patch over the checked cells; else NaN."""
        return agreement_of(self.cells)

    def top(self, k: int = 10, *, either_way: bool = False) -> list[Site]:
        """The `k` cells that recover most; those that few pairs have, or that are true by construction, come last.

        Args:
            either_way: Go by size, so that cells which widen the gap count too.
        """
        cells = self.cells
        effect = cells["recovered"] if cells["recovered"].notna().any() else (cells["value"] - cells["target"]).abs()
        ranked = cells.assign(effect=-(effect.abs() if either_way else effect))
        chosen = ranked.sort_values(["by_construction", "few_pairs", "effect"], kind="stable")
        chosen = chosen.head(checked_count(k, "k"))
        return [site_of(self.data.component, cell) for _, cell in chosen.iterrows()]

    def plot(self, position: Position | None = None) -> Figure:
        """Block by token, head or neuron. Of several positions, it shows each unit's strongest, or the one given."""
        cells, positions = self.cells, self.data.positions
        if position is not None and position not in positions:
            raise InputError(f"Position {position!r} was not traced. Choose from {positions}.")
        if position is not None:
            cells, positions = cells[cells["position"] == position], [position]
        as_shares = cells["recovered"].notna().any() and (self.data.has_gap or not self.data.is_testable)
        component, n_pairs = component_of(self.data.component), len(self.data.pairs)
        if isinstance(component, Features):
            return feature_trace_figure(cells, component, positions, roles=self._roles, as_shares=as_shares)
        return trace_figure(
            cells, component, positions, n_pairs, roles=self._roles, as_shares=as_shares, heads_each=self._heads_each
        )

    @property
    def _heads_each(self) -> int:
        """How many of the heads that a click can open belong to one unit: several may share a key and value."""
        n_cells = len(self.data.layers) * self.data.n_units
        return len(self.patterns[0].heads) // n_cells if self.patterns else 1

    @property
    def picker(self) -> HeadPicker | None:
        """For a trace of heads, what a click on the figure opens."""
        if not self.patterns:
            return None
        first = self.top(1)[0]
        return HeadPicker(self.patterns, f"{first.layer}.{(first.unit or 0) * self._heads_each}")

    @property
    def name(self) -> str:
        component = self.data.component
        return "trace-" + (component.replace("_", "-") if isinstance(component, str) else f"{component.noun}s")

    def view(self) -> View:
        figures, positions = {"each one's strongest token": self.plot()}, self.data.positions
        if component_of(self.data.component).has_units and 1 < len(positions) <= MOST_CHOICES:
            figures |= {
                position_label(position, None, self._roles.get(position)): self.plot(position) for position in positions
            }
        return View(self.finding, [Chart(self.name, figures, self.picker)], self.caveats)


def _on_features(features: Features) -> str:
    if features.are_directions:
        return (
            f"Any direction recovers a little: a random one, about 1/{features.width:,} of what the whole "
            f"{component_of(features.component).noun} does there."
        )
    return (
        "Features that fire on neither side of a pair are not listed, since patching them changes nothing. What the "
        "dictionary fails to reconstruct is not patched, so the features' shares need not add up to the whole."
    )
