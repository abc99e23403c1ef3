"""Finding a small set of sites whose joint patch carries an effect, and testing it on pairs that did not choose it."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from metalocus.errors import InputError, NotTestableError, checked_count, checked_fraction
from metalocus.features.features import Features, with_directions_joined
from metalocus.intervene.arguments import session_for
from metalocus.intervene.cells import Grid, Position, token_roles
from metalocus.intervene.circuit_result import Circuit, HeldOut, has_gap, no_circuit, summarise
from metalocus.intervene.controls import RANDOM_DRAWS, Coverage, random_sets
from metalocus.intervene.edge_circuit import EdgeHalf
from metalocus.intervene.feature_controls import feature_controls
from metalocus.intervene.metrics import PairMetric, checked_metric
from metalocus.intervene.runner import Patch, Runner
from metalocus.intervene.token_pairs import SOURCE, TARGET, TokenPair, as_sides, encode_pairs, origins_of
from metalocus.intervene.trace import checked_method, measure_cells
from metalocus.intervene.trace_data import TraceData
from metalocus.intervene.trace_result import Trace
from metalocus.questions.prompt import Prompt
from metalocus.sites import Component, Site, component_of
from metalocus.stats import seeded
from metalocus.stats.paired import FEWEST_PAIRS

MOST_SITES = 2048
FEW_SITES = 32  # directions or features that are quicker to patch one by one than to estimate
SIZES_AT_ONCE = 12
EDGE_SIZES_AT_ONCE = 4  # each set of edges runs every block again


def find_circuit(
    model: Any,
    pairs: Any,
    component: str | Features | Sequence[str | Features] = "head",
    *,
    target: float = 0.8,
    seed: int = 0,
    layers: int | Sequence[int] | str = "all",
    positions: int | Sequence[int] | str = "last",
    metric: str | Callable[..., Any] = "entropy",
    method: str | None = None,
    answers: Any = None,
    prompt: Prompt | None = None,
    n_random: int = RANDOM_DRAWS,
    token_budget: int | None = None,
) -> Circuit:
    """The smallest set of sites, in order of their own effects, whose joint patch recovers `target` of the gap.

    It is chosen on a random half of the pairs and scored on the others. The other options are those of `trace`.

    Args:
        component: One, or a list such as `["head", "mlp_out"]`. A `Features` is a component too. With `"edge"`, it is
            a circuit of the edges that `trace_edges` scores, over all blocks and tokens, and the result has `.edges`.
        method: How single sites are ranked: by default `"attribution"` for edges, for neurons and for more than a
            few features, and else `"patch"`. Sets are always patched exactly.
        n_random: Random sets of the same size, from the same blocks or those beside them. With fewer than 19, the
            finding can claim nothing.

    Example:
        >>> circuit = ml.find_circuit(model, pairs, "attn_out", layers=range(22, 30), metric="logit_diff", n_random=2)
        >>> circuit.recovered > 0.5
        True
    """
    listed = component if isinstance(component, list | tuple) else [component]
    components = list(dict.fromkeys(each if isinstance(each, Features) else str(each) for each in listed))
    if not components:
        raise InputError("component is empty. Give one, such as 'head'.")
    target, n_random = checked_fraction(target, "target", closed=True), checked_count(n_random, "n_random", least=0)
    sides, rng, chosen = as_sides(pairs), seeded(seed), checked_metric(metric)
    if method is not None:
        checked_method(method, chosen, components)
    with session_for(model, origins_of(sides), prompt, token_budget) as session:
        runner, encoded = Runner(session), encode_pairs(session, sides, answers)
        if "edge" in components:
            edges = EdgeHalf.of(runner, encoded, chosen, components, layers, positions, method)
            return _circuit_of_edges(edges, target, n_random, rng, seed)
        grids = [Grid.of(session.backend, encoded, name, layers, positions) for name in components]
        facts = _unpatched(runner, encoded, chosen)
        everything = _Half(runner, [encoded[number] for number in facts.index], chosen, grids[0])
        choosing, held_out = (replace(everything, pairs=half) for half in _halves(everything.pairs, rng))
        traces = {grid.component: _alone(choosing, grid, method, seed) for grid in grids if has_gap(facts, seed)}
        if not traces or (ranked := _ranked(traces.values())).empty:
            return no_circuit(facts, chosen, seed)

        order = ranked["site"].tolist()
        curve = _search(choosing, order, facts["gap"], target)
        size = _size(curve, target)
        coverage = {position: choosing.coverage(position) for position in {site.position for site in order[:size]}}
        alike = feature_controls(order[:size], lambda features, at: traces[features].firing(at), n_random, rng)
        randoms = random_sets(session.backend, order[:size], n_random, rng, coverage, features=alike)
        changes = held_out.changes([*(order[:n] for n in curve.index), *randoms], [order[:size]])
        roles = token_roles(session, encoded, grids[0])
    by_size, random, patched_out = np.split(changes, [len(curve), len(curve) + len(randoms)], axis=1)
    scores = HeldOut(by_size, random, patched_out, facts.loc[held_out.numbers], n_random)
    circuit = summarise(ranked.head(size), curve, scores, chosen, target, len(choosing.pairs), seed)
    return replace(circuit, _roles=roles)


def _circuit_of_edges(
    everything: EdgeHalf, target: float, n_random: int, rng: np.random.Generator, seed: int
) -> Circuit:
    metric, pairs = everything.metric, everything.pairs
    facts = _unpatched(everything.runner, pairs, metric)
    choosing, held_out = (replace(everything, pairs=half) for half in _halves([pairs[n] for n in facts.index], rng))
    if not has_gap(facts, seed):
        return everything.without_edges(no_circuit(facts, metric, seed))

    ranked = choosing.ranked()
    order = ranked.index.to_numpy()
    curve = _search(choosing, order, facts["gap"], target, EDGE_SIZES_AT_ONCE)
    size = _size(curve, target)
    randoms = everything.random_sets(order[:size], n_random, rng)
    changes = held_out.changes([*(order[:n] for n in curve.index), *randoms], [order[:size]])
    by_size, random, patched_out = np.split(changes, [len(curve), len(curve) + len(randoms)], axis=1)
    scores = HeldOut(by_size, random, patched_out, facts.loc[held_out.numbers], n_random)
    return choosing.summarise(ranked.head(size), curve, scores, target, seed)


def _unpatched(runner: Runner, pairs: Sequence[TokenPair], metric: PairMetric) -> pd.DataFrame:
    """The `unit`, `gap` and rounding `noise` of each pair that the metric can use, by its number."""
    found = runner.patch("Measuring", pairs, metric, {pair.number: [] for pair in pairs})
    rows = [(pairs[number].unit, own.source - own.target, own.noise) for number, own in found.items()]
    return pd.DataFrame(rows, index=list(found), columns=["unit", "gap", "noise"])


@dataclass(frozen=True)
class _Half:
    """The pairs that choose a circuit, or those that test it. The `grid` says which tokens each position means."""

    runner: Runner
    pairs: Sequence[TokenPair]
    metric: PairMetric
    grid: Grid

    @property
    def numbers(self) -> list[int]:
        return [pair.number for pair in self.pairs]

    def changes(
        self, into_target: Sequence[Sequence[Site]], into_source: Sequence[Sequence[Site]] = ()
    ) -> Float[np.ndarray, "pair set"]:
        """How far the joint patch of each set of sites moves the metric."""
        sets = [(_units_by_block(sites), TARGET) for sites in into_target]
        sets += [(_units_by_block(sites), SOURCE) for sites in into_source]

        def patches(pair: TokenPair, by_block: dict, into: int) -> list[Patch]:
            return [
                Patch(component, layer, self._tokens(pair, position), units, into)
                for (component, layer, position), units in by_block.items()
            ]

        joint = {pair.number: [patches(pair, *each) for each in sets] for pair in self.pairs}
        found = self.runner.patch("Patching sets", self.pairs, self.metric, joint)
        return np.stack([found[number].changes for number in self.numbers])

    def coverage(self, position: Position) -> Coverage:
        return Coverage.of(position, [(pair.alignment.subject, self._tokens(pair, position)) for pair in self.pairs])

    def _tokens(self, pair: TokenPair, position: Position) -> list[int]:
        return [token for group in self.grid.active(pair) if group.position == position for token in group.changeable]


def _units_by_block(sites: Sequence[Site]) -> dict[tuple[str | Component, int, Position], list[int] | None]:
    """The units of each component and block at each position, which one patch can take together."""
    together: dict[tuple[str | Component, int, Position], list] = defaultdict(list)
    for site in with_directions_joined(sites):
        together[site.component, site.layer, site.position].append(site.unit)
    return {where: None if None in units else units for where, units in together.items()}


def _halves(pairs: Sequence[TokenPair], rng: np.random.Generator) -> list[list[TokenPair]]:
    """A pair and its repeats stay on one side."""
    units = list(dict.fromkeys(pair.unit for pair in pairs))
    if len(units) < FEWEST_PAIRS:
        raise NotTestableError(
            f"There are too few pairs to hold any out: {len(units)} different ones that the metric can use, and a "
            f"circuit needs at least {FEWEST_PAIRS}. Give 20 or more."
        )
    n_choosing = len(units) - len(units) // 2
    chosen = {units[number] for number in rng.permutation(len(units))[:n_choosing]}
    return [[pair for pair in pairs if (pair.unit in chosen) == side] for side in (True, False)]


def _alone(half: _Half, grid: Grid, method: str | None, seed: int) -> TraceData:
    """What each of a component's sites does by itself."""
    are_few = not component_of(grid.component).has_many_units or len(grid.layers) * grid.n_units <= FEW_SITES
    way = method or ("patch" if are_few else "attribution")
    return measure_cells(half.runner, half.pairs, half.metric, grid, way, seed=seed)


def _ranked(traces: Iterable[TraceData]) -> pd.DataFrame:
    """The sites that recover something alone, best first."""
    parts = []
    for traced in map(Trace, traces):
        cells = traced.cells.query("not by_construction and not few_pairs and recovered > 0")
        best = cells.nlargest(MOST_SITES, "recovered")
        sites = traced.top(len(best)) if len(best) else []
        parts.append(pd.DataFrame({"site": sites, "token": best["token"].array, "alone": best["recovered"].array}))
    return pd.concat(parts).nlargest(MOST_SITES, "alone").reset_index(drop=True)


def _search(
    half: _Half | EdgeHalf, order: Any, gaps: pd.Series, target: float, at_once: int = SIZES_AT_ONCE
) -> pd.Series:
    """The share that the first n in `order` recover, by n: for small n, then in growing steps, then closing in."""
    curve, gap = pd.Series(dtype=float), gaps[half.numbers].sum()
    sizes = np.arange(1, min(at_once, len(order)) + 1)
    while len(sizes):
        shares = half.changes([order[:size] for size in sizes]).sum(axis=0) / gap
        curve = pd.concat([curve, pd.Series(shares, index=sizes)]).sort_index()
        enough = curve.index[curve >= target]
        high = enough[0] if len(enough) else len(order)
        low = max(curve.index[curve.index < high], default=high)
        steps = np.unique(np.geomspace(low, high, at_once + 2).round().astype(int))
        sizes = steps[~np.isin(steps, curve.index)]
    return curve


def _size(curve: pd.Series, target: float) -> int:
    """The smallest that reaches the target, or else the best."""
    return int(curve.index[curve >= target][0] if (curve >= target).any() else curve.idxmax())
