"""The three ways to run edges: estimating them all, patching one at a time, and patching a whole set.

Each rests on a sender's *difference*: what it writes to the stream on the source, minus what it writes on the target.
Tokens before a pair's first difference have none, and are not run again.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from metalocus.backends.devices import to_device
from metalocus.backends.wiring import ByUnit, Reader, Stream, Wiring
from metalocus.engine.edits import Edit, HookEdit, Trial, Visit
from metalocus.features.features import Features
from metalocus.intervene.edge_graph import EMBEDDING, EdgeGraph, EdgeNumbers
from metalocus.intervene.metrics import ENTROPY, PairMetric
from metalocus.intervene.runner import PairBatch, Runner, on_host
from metalocus.intervene.token_pairs import SOURCE, TARGET, TokenPair, matching_stretches
from metalocus.sites import Component, Site, base_of, hook_name

R = TypeVar("R")
TOKENS_AT_ONCE = 32  # whose differences are held while edges are scored
MOST_NUMBERS = 2**26  # that the trials which are handed to the engine together may hold
PROBED = 8  # tokens that differ in the self-check


def run_edges(
    runner: Runner,
    title: str,
    graph: EdgeGraph,
    pairs: Sequence[TokenPair],
    metric: PairMetric,
    read: Callable[[PairBatch], Mapping[int, R]],
) -> dict[int, R]:
    """`Runner.run_pairs`, keeping all that the graph's edges need."""
    jobs = [runner.pair_job(pair, metric.texts(pair, _first_token(pair))) for pair in pairs]
    kept = {(base_of(site.component), site.layer) for site in (EMBEDDING, *graph.senders)}
    kept |= {("resid_pre", reader.layer) for reader, *_ in graph.by_reader() if reader.norm}
    kept |= {("resid_post", graph.wiring.backend.n_layers - 1)}
    with graph.wiring.shown():
        return runner.run_pairs(title, jobs, metric, read, kept=kept, editable_from=0)


def _first_token(pair: TokenPair) -> int:
    return pair.changeable[0] if pair.changeable else pair.last.start


class Point(NamedTuple):
    """What one of a pair's runs between its two embeddings leaves for the estimates."""

    streams: Mapping[int, Stream]
    """Before each block whose readers have a norm."""
    gradients: Sequence[Float[Tensor, "token width"]]
    """At each reader's hook."""


class Differences:
    """One pair's two runs, at the target's `tokens`: those from the first difference on, and any answer that is fed."""

    def __init__(self, wiring: Wiring, batch: PairBatch, pair: TokenPair) -> None:
        self.wiring, self.batch, self.pair = wiring, batch, pair
        self.tokens = range(_first_token(pair), len(batch.batch.texts[batch.trial(pair).text]))
        answer = range(len(pair.target), self.tokens.stop)
        self._stretches = matching_stretches(pair.alignment, [*pair.changeable, *answer])

    def target(self, component: str | Component, layer: int) -> Float[Tensor, "token width"]:
        return self.batch.kept(self.pair, TARGET, component, layer, self.tokens).float()

    def source(self, component: str, layer: int) -> Float[Tensor, "token width"]:
        """At each token's counterpart. A token that has none keeps the target's activation, and so sends nothing."""
        aligned, start = self.target(component, layer).clone(), self.tokens.start
        for in_source, in_target in self._stretches:
            kept = self.batch.kept(self.pair, SOURCE, component, layer, in_source)
            aligned[in_target.start - start : in_target.stop - start] = kept
        return aligned

    def of(self, senders: Sequence[Site], rows: slice = slice(None)) -> ByUnit:
        """The senders' differences, at some of the tokens."""
        parts = []
        for (component, layer, position), own in _together(senders):
            source, target = (side(base_of(component), layer)[rows] for side in (self.source, self.target))
            parts.append(self.between(own, source, target))
            if position != "all":
                sends = np.isin(self.tokens, self.pair.alignment.subject.tokens(position))[rows]
                parts[-1] = parts[-1] * to_device(sends, source.device, torch.float32)[:, None]
        return torch.cat(parts)

    def between(
        self, senders: Sequence[Site], one: Float[Tensor, "token width"], other: Float[Tensor, "token width"]
    ) -> ByUnit:
        """What senders of one component and block write at one activation of it, minus what they write at another."""
        component, units = senders[0].component, [site.unit or 0 for site in senders]
        if isinstance(component, Features):
            return _feature_differences(component, units, one, other)
        if component == "head":
            return self.wiring.heads[senders[0].layer].difference(one, other, units)
        return (one - other)[None]

    def visit(
        self, component: str | Component, layer: int, function: Callable[[Tensor], Tensor], hook: str = ""
    ) -> Visit:
        name = hook or hook_name(component, layer)
        return Visit(component, layer, self.tokens, torch.empty(0), name=name, function=function)

    def watching(self, layer: int, streams: dict[int, Stream]) -> Visit:
        """A visit that notes the stream which enters a block."""

        def note(stream: Stream) -> Stream:
            streams[layer] = stream.detach()
            return stream

        return self.visit("resid_pre", layer, note)

    def addition(self, reader: Reader, value: Float[Tensor, "token width"], units: Sequence[int] | None) -> Edit:
        return HookEdit(reader.component, reader.layer, self.tokens, value, units, adds=True, name=reader.hook)


def _feature_differences(features: Features, units: Sequence[int], one: Stream, other: Stream) -> ByUnit:
    """What each feature alone adds to the `other` activation when it is set to its value in `one`."""
    tokens, values = np.arange(len(one)), features.encode(one, units).T
    patched = (
        features.written(other, tokens, np.full(len(one), unit), own, adds=False)
        for unit, own in zip(units, values, strict=True)
    )
    return torch.stack([activation - other for activation in patched])


def _together(senders: Sequence[Site]) -> Iterator[tuple[tuple[str | Component, int, int | str], list[Site]]]:
    for place, own in groupby(senders, lambda site: (site.component, site.layer, site.position)):
        yield place, list(own)


# Estimating every edge


def estimates(graph: EdgeGraph, batch: PairBatch, steps: int) -> Iterator[tuple[TokenPair, Float[Tensor, " edge"]]]:
    """Each pair, with each edge's difference times its receiver's gradient (EAP-IG).

    The gradient is averaged over `steps` inputs, evenly spaced from the target's embeddings towards the source's.
    """
    backend, runs = batch.backend, [Differences(graph.wiring, batch, pair) for pair in batch.pairs]
    readers = [reader for reader, *_ in graph.by_reader()]
    normed = sorted({0, *(reader.layer for reader in readers if reader.norm)})
    trials, places, streams = [], [], list[dict[int, Stream]]()
    for run in runs:
        towards_source = [Edit("resid_pre", 0, run.tokens, run.of([EMBEDDING])[0])]
        zero = torch.zeros(len(run.tokens), 1, device=backend.device)
        at_readers = [run.addition(r, zero.expand(-1, backend.width(r.component, r.layer)), None) for r in readers]
        for step in range(steps):
            streams.append({})
            watching = [run.watching(layer, streams[-1]) for layer in normed]
            trials.append(batch.trial(run.pair, [*batch.batch.scaled(towards_source, step / steps), *watching]))
            places.append(at_readers)

    waiting: dict[int, list[Point]] = {}
    for number, gradients in batch.batch.gradients(trials, places, batch.metric):
        points = waiting.setdefault(number // steps, [])
        points.append(Point(streams[number].copy(), [gradient[0] for gradient in gradients]))
        streams[number].clear()  # or the trials would hold every pair's until the batch is done
        if len(points) == steps:
            run = runs[number // steps]
            yield run.pair, _scores(graph, run, waiting.pop(number // steps))


def _scores(graph: EdgeGraph, run: Differences, points: Sequence[Point]) -> Float[Tensor, " edge"]:
    scores = torch.zeros(len(graph), device=run.batch.backend.device)
    for start in range(0, len(run.tokens), TOKENS_AT_ONCE):
        rows, by_reader = slice(start, start + TOKENS_AT_ONCE), []
        differences = run.of(graph.senders, rows).flatten(1)
        for place, (reader, units, n_senders) in enumerate(graph.by_reader()):
            stream = torch.cat([point.streams[reader.layer][rows] for point in points]) if reader.norm else None
            at_hook = torch.cat([point.gradients[place][rows] for point in points])
            mean = reader.gradient(stream, at_hook, units).unflatten(1, (len(points), -1)).mean(1)
            by_reader.append((mean.flatten(1) @ differences[:n_senders].T).flatten())
        scores += torch.cat(by_reader)
    return scores


# Patching exactly


def patched_alone(graph: EdgeGraph, batch: PairBatch, edges: EdgeNumbers) -> Float[np.ndarray, "pair edge"]:
    """How far the metric moves when each edge alone carries its sender's output from the source."""
    runs, order = [Differences(graph.wiring, batch, pair) for pair in batch.pairs], np.argsort(edges)

    def trials() -> Iterator[tuple[Trial, int]]:
        for sender, place in zip(*graph.ends(edges[order]), strict=True):
            reader, units = graph.receivers[place].reader, [graph.receivers[place].unit]
            for run in runs:
                stream = run.target("resid_pre", reader.layer) if reader.norm else None
                change = reader.change(stream, run.of([graph.senders[sender]]), units).flatten(1)
                yield batch.trial(run.pair, [run.addition(reader, change, units)]), change.numel()

    changes = np.zeros((len(runs), len(edges)))
    changes[:, order] = _changes(batch, trials(), changes.size).reshape(len(edges), len(runs)).T
    return changes


def patched_together(
    graph: EdgeGraph, batch: PairBatch, kept: Sequence[EdgeNumbers], cut: Sequence[EdgeNumbers] = ()
) -> Float[np.ndarray, "pair set"]:
    """For pairs of equal length: how far each `kept` set moves the target's metric, and each `cut` set the source's."""
    runs = [Differences(graph.wiring, batch, pair) for pair in batch.pairs]

    def trials() -> Iterator[tuple[Trial, int]]:
        for edges, is_kept in [*((edges, True) for edges in kept), *((edges, False) for edges in cut)]:
            wired = _EdgeSet(graph, edges)
            for run in runs:
                live = _LiveRun(wired, run, is_kept=is_kept)
                yield live.trial(), live.differences.numel()

    n_sets = len(kept) + len(cut)
    return _changes(batch, trials(), n_sets * len(runs)).reshape(n_sets, len(runs)).T


def _changes(batch: PairBatch, trials: Iterable[tuple[Trial, int]], total: int) -> Float[np.ndarray, " trial"]:
    """`PairBatch.changes`, of trials that each come with how many numbers they hold."""
    parts, waiting, held = [], list[Trial](), 0
    for trial, size in trials:
        waiting.append(trial)
        held += size
        if held > MOST_NUMBERS:
            parts.append(batch.changes(waiting, total))
            waiting, held = [], 0
    return np.concatenate([*parts, batch.changes(waiting, total)])


class _EdgeSet:
    """Some edges, as a matrix for each reader that says which of its units read which of the set's `senders`."""

    def __init__(self, graph: EdgeGraph, edges: EdgeNumbers) -> None:
        self.graph = graph
        senders, receivers = graph.ends(np.sort(edges))
        used, columns = np.unique(senders, return_inverse=True)
        self.senders = [graph.senders[place] for place in used]
        self.places: dict[tuple[str | Component, int], slice] = {}
        """Where each component of each block lies among the senders."""
        start = 0
        for (component, layer, _), together in _together(self.senders):
            self.places[component, layer] = slice(start, start := start + len(together))
        self.readers: list[tuple[Reader, list[int], Float[Tensor, "unit sender"]]] = []
        for reader, own in groupby(np.unique(receivers), lambda place: graph.receivers[place].reader):
            places = list(own)
            entering = slice(*receivers.searchsorted([places[0], places[-1] + 1]))
            matrix = np.zeros((len(places), columns[entering].max() + 1), dtype=np.float32)
            matrix[np.searchsorted(places, receivers[entering]), columns[entering]] = 1
            units = [graph.receivers[place].unit for place in places]
            self.readers.append((reader, units, to_device(matrix, graph.wiring.backend.device, torch.float32)))


class _LiveRun:
    """A trial in which each of a set's senders is noted as it runs, and its receivers get what it has just written.

    A sender's live difference is its output in this trial minus that on the target. To keep only the set's edges, the
    target is run with the source's embedding as the first sender's output. Every output is put back to the target's
    once it is noted, and each receiver gains its senders' differences. To cut the set's edges, the source is run, and
    each receiver loses them.
    """

    def __init__(self, edges: _EdgeSet, run: Differences, *, is_kept: bool) -> None:
        self._edges, self._run, self._is_kept = edges, run, is_kept
        backend = run.batch.backend
        self.differences = torch.zeros(len(edges.senders), len(run.tokens), backend.d_model, device=backend.device)
        self._streams: dict[int, Stream] = {}

    def trial(self) -> Trial:
        run, edges = self._run, self._edges
        if edges.senders[:1] == [EMBEDDING]:
            self.differences[:1] = run.of([EMBEDDING])
        visits = [run.watching(layer, self._streams) for layer in {0, *(r.layer for r, *_ in edges.readers if r.norm)}]
        for (component, layer, _), _ in _together(edges.graph.senders[1:]):
            visits.append(run.visit(component, layer, partial(self._send, component, layer)))
        for reader, units, matrix in edges.readers:
            receive = partial(self._receive, reader, units, matrix)
            visits.append(run.visit(reader.component, reader.layer, receive, reader.hook))
        return run.batch.trial(run.pair, visits, TARGET if self._is_kept else SOURCE)

    def _send(
        self, component: str | Component, layer: int, live: Float[Tensor, "token width"]
    ) -> Float[Tensor, "token width"]:
        rows = slice(-len(live), None)
        on_target = self._run.target(component, layer)[rows]
        if places := self._edges.places.get((component, layer)):
            self.differences[places, rows] = self._run.between(self._edges.senders[places], live, on_target)
        return on_target if self._is_kept else live

    def _receive(
        self,
        reader: Reader,
        units: list[int],
        matrix: Float[Tensor, "unit sender"],
        shown: Float[Tensor, "token width"],
    ) -> Float[Tensor, "token width"]:
        rows = slice(-len(shown), None)
        carried = torch.einsum("us,std->utd", matrix, self.differences[: matrix.shape[1], rows])
        stream = self._streams[reader.layer][rows] if reader.norm else None
        change = reader.change(stream, carried if self._is_kept else -carried, units)
        by_unit = shown.unflatten(1, (reader.n_units, -1))
        return by_unit.index_add(1, to_device(units, shown.device), change).flatten(1)


# The self-check


def check_wiring(runner: Runner, wiring: Wiring, pairs: Sequence[TokenPair]) -> None:
    """Refuse a model in which all edges together do not turn one prompt's run into another's.

    The two are the longest target, and a copy with other last tokens. A user's hook may act at any token, so under
    one all that the pairs can change are replaced.
    """
    backend, graph = wiring.backend, EdgeGraph.of(wiring)
    longest = max(pairs, key=lambda pair: len(pair.target))
    start = min(map(_first_token, pairs)) if backend.runs_users_code else max(0, len(longest.target) - PROBED)
    other = longest.target.copy()
    other[start:] = (other[start:] % 64 + 33) % backend.d_vocab  # ordinary tokens, each unlike the one it replaces
    probe = replace(longest, source=other, changeable=range(start, len(other)))

    def read(batch: PairBatch) -> dict[int, np.ndarray]:
        run = Differences(wiring, batch, probe)
        live = _LiveRun(_EdgeSet(graph, np.arange(len(graph))), run, is_kept=True)
        batch.batch.measure([live.trial()], batch.metric)
        expected, last = run.of(graph.senders, slice(-1, None))[:, 0], backend.n_layers - 1
        stream = (run.source("resid_post", last) - run.target("resid_post", last))[-1]
        errors = torch.cat([live.differences[:, -1] - expected, (expected.sum(0) - stream)[None]])
        sizes = torch.cat([expected, stream[None]])
        return {probe.number: on_host(backend, [torch.stack([errors, sizes]).square().sum(-1)])[0]}

    ((errors, sizes),) = run_edges(runner, "Checking", graph, [probe], ENTROPY, read).values()
    # Each sender is judged together with those before it, since the rounding of a quiet one can exceed its own size.
    wrong = np.flatnonzero(np.cumsum(errors) > _tolerance(wiring) ** 2 * np.cumsum(sizes))
    if len(wrong):
        where = f"from block {graph.senders[wrong[0]].layer} on" if wrong[0] < len(graph.senders) else "at the logits"
        hooks = ". A hook of your own is on it, which may be the cause" * backend.runs_users_code
        raise wiring.undefined(f"all edges together do not give the model's own run, {where}{hooks}")


def _tolerance(wiring: Wiring) -> float:
    """Rounding, as a share of the differences. A GPU may multiply float32 numbers with ten bits of each."""
    if wiring.backend.dtype != torch.float32:
        return 0.2
    return 1e-2 if wiring.backend.device.type == "cuda" else 1e-3
