"""What `trace_edges` returns. A large model has a million edges, so their table is made when it is first asked for."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pandas as pd
from jaxtyping import Float
from plotly.graph_objects import Figure

from metalocus.console import Sentence
from metalocus.errors import checked_count
from metalocus.intervene.controls import differs_from_zero, within_noise
from metalocus.intervene.edge_graph import Edge, EdgeNumbers, edges_in
from metalocus.intervene.metrics import CUSTOM, METRICS, left_out_note
from metalocus.intervene.trace_finding import (
    MORE_ALIKE,
    NAMED,
    are_poor,
    as_share,
    checked_estimates,
    correlation,
    more_pairs,
    on_the_gap,
)
from metalocus.sites import heads_that_share
from metalocus.stats import LEVEL, Effect, ratio
from metalocus.stats.paired import FEWEST_PAIRS
from metalocus.stats.recovery import gap_test, recovery
from metalocus.views.edges import EdgeDrawing
from metalocus.views.parts import Chart, View
from metalocus.views.result import Shown

DRAWN, MOST_DRAWN = 100, 300
_KEY_OR_VALUE = re.compile(r"L(?P<layer>\d+)H(?P<unit>\d+)\.[kv]")


@dataclass(frozen=True)
class EdgeEffects:
    """How far each edge moves the metric, summed over each group of pairs."""

    method: str
    sums: Float[np.ndarray, "group edge"]
    pairs: pd.DataFrame
    """Each one's `source`, `target`, `gap`, rounding `noise`, `unit` and `group`."""
    n_left_out: int
    exact: Mapping[int, float] = field(default_factory=dict)
    """Where `sums` are estimates, the sum over all pairs of each edge that was also patched."""

    @cached_property
    def totals(self) -> Float[np.ndarray, " edge"]:
        return self.sums.sum(axis=0, dtype=np.float64)

    def largest(self, count: int | None = None) -> EdgeNumbers:
        """The edges that move the metric most, either way."""
        return np.argsort(-np.abs(self.totals), kind="stable")[:count]


class EdgeTrace(Shown):
    """How much of the gap between sources and targets each edge recovers."""

    def __init__(
        self,
        names: pd.DataFrame,
        effects: EdgeEffects,
        metric: str,
        drawing: EdgeDrawing,
        seed: int,
        notes: tuple[str, ...],
    ) -> None:
        self._names, self._effects, self._metric = names, effects, metric
        self._drawing, self._seed, self._notes = drawing, seed, notes

    @cached_property
    def cells(self) -> pd.DataFrame:
        """A row for each edge, the largest first, with its `sender`, its `receiver` and the block of each.

        `change` is the metric's mean change. `recovered` is that as a share of the gap, from `low` to `high`, and
        `exact` is the same share by exact patching, where that was done.
        """
        effects, pairs = self._effects, self._effects.pairs
        gaps = pairs.groupby("group")["gap"].sum().to_numpy()
        tests = recovery(effects.sums, gaps, units=np.arange(len(gaps)), seed=self._seed)
        cells = self._names.assign(change=effects.totals / len(pairs), recovered=tests["recovered"])
        exact = pd.Series(effects.exact, dtype=float) if effects.method == "attribution" else pd.Series(effects.totals)
        cells["exact"] = ratio(exact, gaps.sum()) if cells["recovered"].notna().any() else np.nan
        cells = cells.join(tests[["low", "high", "p_adjusted"]])
        passes = (cells["p_adjusted"] <= LEVEL) & ((cells["low"] > 0) | (cells["high"] < 0))
        cells["significant"] = passes & (cells["change"].abs() > self._noise) & self._has_gap
        return cells.take(effects.largest()).reset_index(drop=True)

    @property
    def frame(self) -> pd.DataFrame:
        """The same as `cells`. No value is kept for single pairs."""
        return self.cells

    @cached_property
    def gap(self) -> Effect:
        """The metric's mean on the sources minus that on the targets."""
        pairs = self._effects.pairs
        return gap_test(pairs["gap"].to_numpy(), pd.factorize(pairs["unit"])[0], self._seed)

    @property
    def agreement(self) -> float:
        """For an attribution, Pearson's r between estimate and exact patch over the checked edges; else NaN."""
        return correlation(*self._checked)

    def top(self, k: int = 10, *, either_way: bool = False) -> list[Edge]:
        """The `k` edges that recover most, each as (sender, receiver).

        Args:
            either_way: Go by size, so that edges which widen the gap count too.
        """
        cells = self.cells if either_way else self.cells.sort_values("recovered", ascending=False, kind="stable")
        return edges_in(cells.head(checked_count(k, "k")))

    @cached_property
    def finding(self) -> str:  # type: ignore[override]
        pairs, n_left_out = self._effects.pairs, self._effects.n_left_out
        opening, *details = self._outcome()
        if self._drawing.group_size > 1 and (shared := _KEY_OR_VALUE.search(" ".join(details))):
            details.append(f"Heads share keys and values here, so {shared[0]} is {self._in_words(shared[0])}.")
        if self._effects.method == "attribution":
            details.append(checked_estimates(*self._checked))
        gap = on_the_gap(METRICS.get(self._metric, CUSTOM), len(pairs), *pairs[["source", "target"]].mean())
        return Sentence(" ".join([opening, gap, *details, *left_out_note(n_left_out, n_left_out + len(pairs))]))

    @property
    def caveats(self) -> tuple[str, ...]:  # type: ignore[override]
        words = [
            "Intervals are from resampling pairs, and tests from flipping their signs, corrected over all edges.",
            "The shares do not add up to 100%, since an effect that passes along several edges counts in each.",
        ]
        if self._is_entry.any() and not self._is_entry.all():
            words.append(
                "The finding leaves out the edges from the embedding into block 0. They are where the tokens that "
                "differ enter the model, so they are bound to matter."
            )
        if self._noise:
            words.append(f"No change of up to {self._noise:.2g} counts, {within_noise(self._noise)}.")
        return tuple(map(Sentence, (*words, *self._notes)))

    def plot(self, k: int = DRAWN) -> Figure:
        """The `k` largest edges, as a graph by block."""
        as_shares = self.cells["recovered"].notna().any() and (self._has_gap or not self._is_testable)
        drawn = self.cells.head(checked_count(k, "k"))
        title = f"The {len(drawn):,} largest of {len(self.cells):,} edges" if k < len(self.cells) else "All edges"
        if as_shares:
            title += f", with {drawn['significant'].sum() or 'none'} shown to be more than chance" * self._is_testable
            return self._drawing.figure(drawn, "recovered", title)
        return self._drawing.figure(drawn, "change", f"{title}, though no gap was detected")

    def view(self) -> View:
        sizes = [DRAWN, *(size for size in (30, MOST_DRAWN) if min(size, DRAWN) < len(self.cells))]
        figures = {f"{min(size, len(self.cells))} edges": self.plot(size) for size in sizes}
        return View(
            self.finding, [Chart(self.name, figures, self._drawing.picker(self.cells.head(MOST_DRAWN)))], self.caveats
        )

    @property
    def _noise(self) -> float:
        return float(self._effects.pairs["noise"].mean())

    @property
    def _has_gap(self) -> bool:
        return differs_from_zero(self.gap, self._noise)

    @property
    def _is_testable(self) -> bool:
        return self._effects.pairs["unit"].nunique() >= FEWEST_PAIRS

    @property
    def _is_entry(self) -> pd.Series:
        """Whether each of `cells` runs from the embedding into the first block."""
        return self.cells["sender_layer"].isna() & (self.cells["receiver_layer"].fillna(-1) == 0)

    @property
    def _checked(self) -> tuple[pd.Series, pd.Series]:
        """The estimated and the exact changes of the edges that have both."""
        exact = pd.Series(self._effects.exact, dtype=float)
        return pd.Series(self._effects.totals[list(exact.index)], index=exact.index), exact

    def _outcome(self) -> list[str]:
        """What was found, in one sentence, and then the numbers behind it."""
        cells = self.cells
        no_gap = "No gap was detected between the two prompts of a pair, so an edge has nothing to recover."
        if cells["recovered"].isna().all():
            return ["There is no gap between the two prompts of a pair, so an edge has nothing to recover."]
        if not self._is_testable:
            return [
                "There are too few pairs to show that any edge matters.",
                f"A test needs at least {FEWEST_PAIRS} different pairs.",
                f"The largest shares of the gap are at {_listed(cells.nlargest(3, 'recovered'))}.",
            ]
        if not differs_from_zero(self.gap):
            return [no_gap, f"That may be chance ({self.gap})."]
        if not self._has_gap:
            return [no_gap, f"That gap does not count, {within_noise(self._noise)}."]
        if are_poor(*self._checked):
            checked = cells.assign(recovered=cells["exact"]).nlargest(3, "recovered").dropna(subset="recovered")
            return [
                "The estimates disagree with exact patches, so they do not show which edges matter.",
                f"Of the edges that were patched exactly, the largest shares of that gap are at {_listed(checked)}.",
            ]
        return self._what_matters()

    def _what_matters(self) -> list[str]:
        """The edges that carry the effect come first, even where only smaller ones pass the test."""
        cells, scope = self.cells, f"Of {len(self.cells):,} edge{'s' * (len(self.cells) > 1)}"
        cells = cells if self._is_entry.all() else cells[~self._is_entry]
        passing, largest = cells[cells["significant"]], cells.nlargest(3, "recovered")
        helping, opposing = passing[passing["recovered"] > 0], passing[passing["recovered"] < 0]
        if len(helping) and 2 * helping["recovered"].iloc[0] >= largest["recovered"].iloc[0]:
            sender, receiver = map(self._in_words, edges_in(helping)[0])
            how = "By an estimate from gradients, what" if self._effects.method == "attribution" else "What"
            words = [
                f"{how} {sender} passes to {receiver} makes {MORE_ALIKE}.",
                f"{scope}, {len(helping):,} can recover part of that gap, most of all {_listed(helping.head(NAMED))}.",
            ]
        elif largest["recovered"].iloc[0] <= 0:
            words = [f"No single edge makes {MORE_ALIKE}.", f"{scope}, none recovers any of that gap."]
        else:
            words = [
                "The edges with the largest effects cannot be told from chance on these pairs.",
                f"{scope}, the largest shares of that gap are at {_listed(largest)}.",
                *self._advice(largest.index[0]),
            ]
            words += [f"The largest that passes the test is {_listed(helping.head(1))}."] * (len(helping) > 0)
        if len(opposing) == 1:
            words.append(f"One widens the gap: {_listed(opposing)}.")
        elif len(opposing):
            words.append(f"Another {len(opposing):,} widen the gap, most of all {_listed(opposing.head(2))}.")
        return words

    def _advice(self, row: int) -> list[str]:
        effects, pairs = self._effects, self._effects.pairs
        by_group = effects.sums[:, effects.largest()[row]] / pairs.groupby("group").size().to_numpy()
        return more_pairs(by_group, len(pairs), self._noise, len(effects.totals), "If the first is real")

    def _in_words(self, name: str) -> str:
        """A sender or receiver, for a reader who does not know the short names yet."""
        heads, _, letter = name.partition(".")
        if self._drawing.group_size > 1 and (shared := _KEY_OR_VALUE.fullmatch(name)):
            heads = heads_that_share(int(shared["layer"]), int(shared["unit"]), self._drawing.group_size)
        if letter:
            return f"the {({'q': 'query', 'k': 'key', 'v': 'value'})[letter]} of {heads}"
        if name.endswith(("mlp_in", "mlp_out")):
            return f"the MLP of block {name.split()[0][1:]}"
        return f"the {name}" if name in ("embedding", "logits") else name


def _listed(cells: pd.DataFrame) -> str:
    return ", ".join(
        f"{edge} ({as_share(share)})" for edge, share in zip(edges_in(cells), cells["recovered"], strict=True)
    )
