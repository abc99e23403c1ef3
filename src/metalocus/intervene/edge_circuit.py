"""What `find_circuit` does in its own way for edges: ranking them, patching sets, random sets, and the result."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float
from plotly.graph_objects import Figure

from metalocus.backends.wiring import HEAD_INPUTS, Wiring
from metalocus.errors import InputError, checked_count
from metalocus.intervene.circuit_result import Circuit, HeldOut, scored
from metalocus.intervene.edge_graph import EMBEDDING, Edge, EdgeGraph, EdgeNumbers, Receiver, edges_in
from metalocus.intervene.edge_runs import check_wiring, patched_together, run_edges
from metalocus.intervene.edges import checked_edge_method, measure_edges, patterns_of
from metalocus.intervene.metrics import PairMetric
from metalocus.intervene.runner import PairBatch, Runner
from metalocus.intervene.token_pairs import TokenPair
from metalocus.sites import checked_layers
from metalocus.stats import ratio
from metalocus.views.edges import EdgeDrawing
from metalocus.views.explanations import curve_figure
from metalocus.views.parts import Chart, View

MOST_DRAWN = 500
MOST_MISSES = 50  # draws in a row that give no new set


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class EdgeCircuit(Circuit):
    """`frame` has a row for each edge, with the share that it recovers `alone` on the pairs that chose it.

    Its `sites` are the heads and MLPs that send on its edges.
    """

    edges: list[Edge]
    """Each as (sender, receiver), the largest effect first; empty if there is no gap to recover."""
    _drawing: EdgeDrawing = field(repr=False)

    def plot(self, k: int = MOST_DRAWN) -> Figure:
        """The circuit's `k` largest edges, as a graph by block."""
        size, k = len(self.edges), checked_count(k, "k")
        title = f"The circuit's {size:,} edges" if size <= k else f"The {k:,} largest of the circuit's {size:,} edges"
        return self._drawing.figure(self.frame.head(k), "alone", title if size else "No circuit was found")

    def view(self) -> View:
        sizes = [MOST_DRAWN, *(size for size in (100, 30) if size < len(self.edges))]
        graphs = {f"{min(size, len(self.edges))} edges": self.plot(size) for size in sizes}
        charts = [Chart(self.name, graphs, self._drawing.picker(self.frame.head(MOST_DRAWN)))]
        if self.edges:
            curve = curve_figure(self.curve, len(self.edges), self.random_sets, self.target)
            charts.append(Chart.of(f"{self.name}-by-size", curve))
        return View(self.finding, charts, self.caveats)


@dataclass(frozen=True)
class EdgeHalf:
    """The pairs that choose a circuit of edges, or those that test it."""

    runner: Runner
    pairs: Sequence[TokenPair]
    metric: PairMetric
    graph: EdgeGraph
    method: str

    @classmethod
    def of(
        cls,
        runner: Runner,
        pairs: Sequence[TokenPair],
        metric: PairMetric,
        components: Sequence[object],
        layers: Any,
        positions: Any,
        method: str | None,
    ) -> "EdgeHalf":
        """All the pairs, once `find_circuit`'s arguments and the model are shown to suit edges."""
        backend = runner.session.backend
        if len(components) > 1:
            raise InputError("A circuit of edges holds nothing else. Give 'edge' alone.")
        all_tokens = isinstance(positions, str) and positions in ("last", "all")  # the first is the default
        if not all_tokens or len(checked_layers(layers, backend.n_layers)) < backend.n_layers:
            raise InputError("A circuit of edges spans all blocks and all tokens. Leave layers and positions out.")
        if unequal := [pair for pair in pairs if pair.alignment.shift]:
            raise InputError(
                f"The prompts of pairs[{unequal[0].number}] have {len(unequal[0].source)} and {len(unequal[0].target)} "
                "tokens, and a circuit of edges needs each pair's to be of one length. Use "
                "make_pairs(cache, equal_length=True), or leave such pairs out."
            )
        method, wiring = checked_edge_method(method or "attribution"), Wiring(backend)
        check_wiring(runner, wiring, pairs)
        return cls(runner, pairs, metric, EdgeGraph.of(wiring), method)

    @property
    def numbers(self) -> list[int]:
        return [pair.number for pair in self.pairs]

    def ranked(self) -> pd.Series:
        """The share that each edge recovers alone, by its number, in the order in which a circuit takes them."""
        effects = measure_edges(self.runner, self.graph, self.pairs, self.metric, self.method)
        order = in_whole_paths(self.graph, effects.largest())
        return pd.Series(ratio(effects.totals[order], effects.pairs["gap"].sum()), index=order)

    def changes(self, kept: Sequence[EdgeNumbers], cut: Sequence[EdgeNumbers] = ()) -> Float[np.ndarray, "pair set"]:
        """How far each `kept` set moves the target's metric, and each `cut` set the source's."""

        def read(batch: PairBatch) -> dict[int, np.ndarray]:
            changes = patched_together(self.graph, batch, kept, cut)
            return {pair.number: own for pair, own in zip(batch.pairs, changes, strict=True)}

        found = run_edges(self.runner, "Patching sets", self.graph, self.pairs, self.metric, read)
        return np.stack([found[number] for number in self.numbers])

    def random_sets(self, edges: EdgeNumbers, n: int, rng: np.random.Generator) -> list[EdgeNumbers]:
        """`n` different sets of as many edges; fewer if the model has no more.

        Edges that are drawn freely seldom join up, and any path beats them. So each set is these edges with every
        block's heads shuffled, which keeps their blocks and paths. They are drawn freely only if that gives too few.
        """

        def distinct(draw: Callable[[], EdgeNumbers]) -> Iterator[EdgeNumbers]:
            seen, n_misses = {np.sort(edges).tobytes()}, 0
            while n_misses < MOST_MISSES:
                drawn, n_misses = np.sort(draw()), n_misses + 1
                if drawn.tobytes() not in seen:
                    seen.add(drawn.tobytes())
                    n_misses = 0
                    yield drawn

        shuffled = list(islice(distinct(lambda: self._on_other_heads(edges, rng)), n))
        if len(shuffled) == n:
            return shuffled
        return list(islice(distinct(lambda: rng.choice(len(self.graph), len(edges), replace=False)), n))

    def summarise(
        self, chosen: pd.Series, curve: pd.Series, held_out: HeldOut, target: float, seed: int
    ) -> EdgeCircuit:
        chosen = chosen.sort_values(key=abs, ascending=False, kind="stable")
        numbers = chosen.index.to_numpy()
        frame = self.graph.frame(numbers).assign(alone=chosen.to_numpy())
        edges, senders = edges_in(frame), [self.graph.senders[place] for place in self.graph.ends(numbers)[0]]
        how = "an estimate of its own effect" if self.method == "attribution" else "its own effect"
        return EdgeCircuit(
            frame=frame,
            caveats=(
                f"Each edge is ranked by {how}, so one that matters only together with another is missed.",
                "Edges that widen the gap are ranked by their size too, since the model uses them.",
                "An edge is taken only as part of a whole path from the embedding to the logits.",
            ),
            sites=[site for site in dict.fromkeys(senders) if site != EMBEDDING],
            edges=edges,
            _drawing=self.graph.drawing(patterns_of(self.runner.session, self.pairs, frame.head(MOST_DRAWN))),
            **scored("edge", list(map(repr, edges)), curve, held_out, self.metric, target, len(self.pairs), seed),
        )

    def without_edges(self, nothing: Circuit) -> EdgeCircuit:
        frame = self.graph.frame(np.arange(0)).assign(alone=np.zeros(0))
        return EdgeCircuit(**vars(replace(nothing, frame=frame)), edges=[], _drawing=self.graph.drawing([]))

    def _on_other_heads(self, edges: EdgeNumbers, rng: np.random.Generator) -> EdgeNumbers:
        """Heads that share their keys and values move together."""
        graph, backend = self.graph, self.graph.wiring.backend
        in_groups = np.arange(backend.n_heads).reshape(backend.n_kv_heads, -1)
        groups = [rng.permutation(backend.n_kv_heads) for _ in range(backend.n_layers)]
        heads = [rng.permuted(in_groups[order], axis=1).ravel() for order in groups]
        # A block's units lie side by side, so a sender or receiver moves as far as its unit does.
        sender_moves = [0 if site.unit is None else heads[site.layer][site.unit] - site.unit for site in graph.senders]
        receiver_moves = [
            (heads if one.reader.component == "query" else groups)[one.reader.layer][one.unit] - one.unit
            if one.reader.component in HEAD_INPUTS
            else 0
            for one in graph.receivers
        ]
        senders, receivers = graph.ends(edges)
        return graph.edges(senders + np.take(sender_moves, senders), receivers + np.take(receiver_moves, receivers))


def in_whole_paths(graph: EdgeGraph, order: EdgeNumbers) -> EdgeNumbers:
    """All of a model's edges in this order, except that each waits until it is on a path from embedding to logits.

    Until then it adds nothing to a circuit: its sender hears of no difference, or no one hears of its receiver's.
    A path is whole at the rank of its last-ranked edge, and an edge's turn comes with the first such path through it.
    """
    ranks, fed = np.argsort(order), _senders_fed(graph)
    entering = np.split(ranks, np.cumsum(graph.n_senders)[:-1])  # for each receiver, by sender

    reached, from_embedding = np.full(len(graph.senders), len(graph)), []
    reached[0] = 0  # the embedding
    for own, senders in zip(entering, fed, strict=True):
        from_embedding.append(np.maximum(own, reached[: len(own)]))
        reached[senders] = np.minimum(reached[senders], from_embedding[-1].min())

    heard, to_logits = np.full(len(graph.senders), len(graph)), []
    for own, senders in zip(entering[::-1], fed[::-1], strict=True):
        to_logits.append(np.maximum(own, heard[senders].min() if senders else 0))
        heard[: len(own)] = np.minimum(heard[: len(own)], to_logits[-1])

    turns = np.maximum(np.concatenate(from_embedding), np.concatenate(to_logits[::-1]))
    return np.lexsort((ranks, turns))


def _senders_fed(graph: EdgeGraph) -> list[list[int]]:
    """For each receiver, the places of the senders whose input it is: its heads, its MLP, or none for the logits."""
    places = {(site.component, site.layer, site.unit): place for place, site in enumerate(graph.senders)}

    def fed_by(receiver: Receiver) -> list[int]:
        reader = receiver.reader
        if reader.component not in HEAD_INPUTS:
            return [places["mlp_out", reader.layer, None]] if reader.component == "mlp_out" else []
        n_sharing = graph.wiring.backend.n_heads // reader.n_units
        return [places["head", reader.layer, receiver.unit * n_sharing + head] for head in range(n_sharing)]

    return list(map(fed_by, graph.receivers))
