"""The runner, through which every intervention reaches the engine: it sorts, batches and retries, and patches pairs."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from metalocus.backends.backend import Backend
from metalocus.backends.devices import to_device
from metalocus.capturing.session import Session
from metalocus.engine.batch import Batch
from metalocus.engine.edits import Edit, Keep, Text, Trial
from metalocus.engine.metrics import LOGITS, Metric
from metalocus.errors import InputError, NotTestableError
from metalocus.features.features import Features
from metalocus.intervene.metrics import NO_USABLE_PAIR, PairMetric, PairsInBatch, check_metric_is_finite
from metalocus.intervene.token_pairs import SOURCE, TARGET, TokenPair, matching_stretches
from metalocus.progress import ProgressBar
from metalocus.sites import Component, base_of, component_of, hook_name
from metalocus.workers import Workers

R = TypeVar("R")
MOST_PAIRS = 16  # in a batch on a CPU, where more would take memory and gain no speed
TRIALS_AT_ONCE = 4096


@dataclass(frozen=True, eq=False)
class Job:
    """Texts that are run in one batch, such as a pair's two sides."""

    about: Any
    """What the caller knows the job by."""
    texts: Sequence[Text]
    least_cost: int = 0
    """The job counts as at least so many tokens of a batch's budget."""
    turn: int = 0
    """Jobs are run in order of this, and then from the longest to the shortest."""


class Patch(NamedTuple):
    """Give one side of a pair the other's activation, at some of the target's tokens or at their counterparts."""

    component: str | Component
    layer: int
    tokens: Sequence[int]
    units: Sequence[int] | None = None
    into: int = TARGET


class Measured(NamedTuple):
    """One pair's metric on each side, and how far some interventions move it."""

    source: float
    target: float
    noise: float
    """How far an edit that changes nothing moves the target's metric."""
    changes: np.ndarray


@dataclass(frozen=True)
class Runner:
    """Runs jobs on a session's model, sharing them among the `workers`."""

    session: Session
    workers: Workers = Workers()  # noqa: RUF009 (it is frozen)

    def run(
        self,
        title: str,
        jobs: Sequence[Job],
        read: Callable[[list[Job], Batch, ProgressBar], list[R]],
        *,
        kept: Iterable[tuple[str, int]] = (),
        editable_from: int | None = None,
        room: int = 0,
    ) -> list[R]:
        """Run the jobs' texts a batch at a time, and gather what `read` makes of each batch.

        A batch that runs out of memory is tried again in parts.

        Args:
            title: Of the progress bar, which counts jobs. `read` may move it within a batch.
            kept: Each component and block whose activations `read` needs.
            editable_from: The first block that `read` will edit.
            room: How many tokens it may generate.
        """
        session, backend, kept = self.session, self.session.backend, sorted(set(kept))
        keep = Keep([hook_name(*site) for site in kept], editable_from=editable_from, room=room)
        # What a kept token holds beside its keys and values, as a multiple of those.
        kept_size = sum(backend.width(*site) for site in kept) / (2 * backend.n_layers * backend.d_model)
        kept_size += editable_from is not None

        def cost(job: Job) -> int:
            held = sum(session.cost(text, keep) + len(text.kept) * kept_size for text in job.texts)
            return int(max(job.least_cost, held))

        def run_batch(part: list[Job]) -> list[R]:
            return read(part, session.run([text for job in part for text in job.texts], keep), progress)

        own = self.workers.share(sorted(jobs, key=lambda job: (job.turn, -sum(map(len, job.texts)))))
        found, n_done = list[R](), 0
        shape = "{l_bar}{bar}| [{elapsed}<{remaining}]"
        with self.workers.progress(total=len(own), desc=title, bar_format=shape, delay=1) as progress:
            for batch in session.batches(own, list(map(cost, own)), room=room):
                found += [result for part in session.attempt(batch, run_batch) for result in part]
                n_done += len(batch)
                progress.update(n_done - progress.n)
        return self.workers.gather(found)

    def patch(
        self, title: str, pairs: Sequence[TokenPair], metric: PairMetric, joint: Mapping[int, Sequence[Sequence[Patch]]]
    ) -> dict[int, Measured]:
        """How far each joint patch moves the metric, for each pair that the metric can use, by the pair's number.

        Args:
            joint: For each pair's number, lists of patches. Those of one list are made together, into one side.
        """
        jobs, sites = [], set[tuple[str, int]]()
        for pair in pairs:
            patches = [patch for together in joint[pair.number] for patch in together]
            sites.update((base_of(patch.component), patch.layer) for patch in patches)
            start = min((patch.tokens[0] for patch in patches if patch.tokens), default=pair.last.start)
            jobs.append(self.pair_job(pair, metric.texts(pair, start), len(joint[pair.number])))

        def read(batch: PairBatch) -> dict[int, Measured]:
            return batch.measured(batch.patch(joint))

        first_block = min((layer for _, layer in sites), default=None)
        return self.run_pairs(title, jobs, metric, read, kept=sites, editable_from=first_block)

    def pair_job(self, pair: TokenPair, texts: Sequence[Text], n_trials: int = 1) -> Job:
        """The `texts` are the source's, the target's and any others that the pair's trials need."""
        backend = self.session.backend
        if max(map(len, texts)) > backend.n_ctx:
            raise InputError(f"With its answer, pairs[{pair.number}] is longer than the model's context. Shorten it.")
        least = self.session.budget // MOST_PAIRS if backend.device.type == "cpu" else 1
        return Job(pair, texts, max(least, n_trials * len(texts[TARGET].kept) // 2))

    def run_pairs(
        self,
        title: str,
        jobs: Sequence[Job],
        metric: PairMetric,
        read: Callable[["PairBatch"], Mapping[int, R]],
        *,
        kept: Iterable[tuple[str, int]],
        editable_from: int | None,
    ) -> dict[int, R]:
        """`run` for jobs that are pairs. It gives a result for each one that the metric can use, by its number."""

        def read_pairs(part: list[Job], batch: Batch, progress: ProgressBar) -> list[tuple[int, R]]:
            paired = PairBatch(batch, part, metric, editable_from, progress)
            return list(read(paired).items()) if paired.pairs else []

        found = self.run(title, jobs, read_pairs, kept=kept, editable_from=editable_from)
        if not found:
            raise NotTestableError(NO_USABLE_PAIR)
        return dict(sorted(found, key=lambda item: item[0]))


class PairBatch:
    """Pairs that have been run once, so that any site of one side can be patched into the other."""

    def __init__(
        self, batch: Batch, jobs: Sequence[Job], metric: PairMetric, editable_from: int | None, progress: ProgressBar
    ) -> None:
        self.batch, self.backend = batch, batch.backend
        self._editable_from, self._progress = editable_from, progress
        pairs: list[TokenPair] = [job.about for job in jobs]
        sources = np.cumsum([0, *(len(job.texts) for job in jobs[:-1])]).tolist()
        held = PairsInBatch(batch, pairs, sources)
        self.metric = metric.bind(held)
        self.pairs = held.told_apart_by(self.metric)
        """Those that the metric can use."""
        self._sources = {pair.number: source for pair, source in zip(pairs, sources, strict=True)}
        self._targets = {pair.number: target for pair, target in zip(pairs, held.targets, strict=True)}
        self._pair_of_text = np.repeat([pair.number for pair in pairs], [len(job.texts) for job in jobs])
        self._encoded: dict[tuple[int, int, Features, range], Float[Tensor, "token feature"]] = {}

    def patch(self, joint: Mapping[int, Sequence[Sequence[Patch]]]) -> dict[int, Float[np.ndarray, " joint"]]:
        """How far each of each pair's joint patches moves the metric."""
        wanted = [(pair, together) for pair in self.pairs for together in joint[pair.number]]
        # The engine runs together the trials that begin at one block.
        order = np.argsort([min(patch.layer for patch in together) for _, together in wanted], kind="stable")
        changes = np.zeros(len(wanted))
        changes[order] = self.changes((self._patched(*wanted[number]) for number in order), len(wanted))
        ends = np.cumsum([len(joint[pair.number]) for pair in self.pairs])
        return {pair.number: own for pair, own in zip(self.pairs, np.split(changes, ends[:-1]), strict=True)}

    def _patched(self, pair: TokenPair, together: Sequence[Patch]) -> Trial:
        edits = []
        for component, layer, tokens, units, into in together:
            other = SOURCE + TARGET - into
            # Setting a feature makes the engine encode its token again. For one alone, the old activation is known.
            adds = isinstance(component, Features) and len(together) == len(units or ()) == 1
            for both in matching_stretches(pair.alignment, tokens):
                value = self._read(pair, other, component, layer, both[other], units)
                if adds:
                    value = value - self._read(pair, into, component, layer, both[into], units)
                edits.append(Edit(component, layer, both[into], value, units, adds))
        return self.trial(pair, edits, together[0].into)

    def _read(
        self,
        pair: TokenPair,
        side: int,
        component: str | Component,
        layer: int,
        tokens: range,
        units: Sequence[int] | None,
    ) -> Float[Tensor, "token units_width"]:
        """Some units' activations on one side. A dictionary encodes each token once, and only one pair's are held."""
        kept = self.kept(pair, side, component, layer, tokens)
        if not isinstance(component, Features) or units is None:
            return component_of(component).read(kept, units, self.backend.n_units(component, layer))
        if (key := (pair.number, side, component, tokens)) not in self._encoded:
            self._encoded = {other: held for other, held in self._encoded.items() if other[0] == pair.number}
            self._encoded[key] = component.encode(kept)
        return self._encoded[key][:, to_device(units, kept.device)]

    def changes(self, trials: Iterable[Trial], total: int) -> Float[np.ndarray, " trial"]:
        """How far each of `total` trials moves the metric."""
        parts = [np.zeros(0)]
        for some in _chunks(iter(trials)):
            values, baselines = self._on_host(torch.stack(self.batch.compare(some, self.metric)), some)
            parts.append(values - baselines)
            self._progress.update(0.999 * len(self.pairs) * len(some) / total)
        return np.concatenate(parts)

    def trial(self, pair: TokenPair, edits: Sequence[Edit] = (), side: int = TARGET) -> Trial:
        return Trial(self._sources[pair.number] + side, edits, self._targets[pair.number])

    def kept(
        self, pair: TokenPair, side: int, component: str | Component, layer: int, tokens: range
    ) -> Float[Tensor, "token width"]:
        """One side's activation at some of its own tokens."""
        text = self._sources[pair.number] + side
        start = self.batch.texts[text].kept[0]
        return self.batch.kept(hook_name(component, layer), text)[tokens.start - start : tokens.stop - start]

    def difference(
        self, pair: TokenPair, component: str, layer: int, both: tuple[range, range]
    ) -> Float[Tensor, "token width"]:
        """The source's activation minus the target's, at a matching stretch of each."""
        source, target = (self.kept(pair, side, component, layer, both[side]).float() for side in (SOURCE, TARGET))
        return source - target

    def measured(self, changes: Mapping[int, np.ndarray]) -> dict[int, Measured]:
        """Each pair's changes, beside its unpatched values."""
        return {
            pair.number: Measured(source, target, noise, changes[pair.number])
            for pair, (source, target), noise in zip(self.pairs, self.unpatched, self.noise().tolist(), strict=True)
        }

    @cached_property
    def unpatched(self) -> list[list[float]]:
        """Each pair's metric on its source and on its target."""
        trials = [self.trial(pair, (), side) for pair in self.pairs for side in (SOURCE, TARGET)]
        return self._on_host(self.batch.measure(trials, self.metric)[None], trials).reshape(-1, 2).tolist()

    def noise(self) -> Float[np.ndarray, " pair"]:
        return rounding_noise(self.batch, list(map(self.trial, self.pairs)), self.metric, self._editable_from)

    def _on_host(self, values: Float[Tensor, "kind trial"], trials: Sequence[Trial]) -> Float[np.ndarray, "kind trial"]:
        """A value that is not finite is blamed on the model if its logits are not finite either, else on the metric."""
        found = values.cpu().double().numpy()
        if len(faulty := np.flatnonzero(~np.isfinite(found).all(axis=0))):
            self.backend.check_finite(self.batch.measure([trials[faulty[0]]], LOGITS).amax(-1))
            check_metric_is_finite(found.sum(axis=0), self._pair_of_text[[trial.text for trial in trials]])
        return found


def rounding_noise(
    batch: Batch, unedited: Sequence[Trial], metric: Metric, editable_from: int | None
) -> Float[np.ndarray, " trial"]:
    """How far each trial's metric moves when the last bit of some numbers in its stream changes.

    Any edit changes that much, and the later blocks then round differently. Adding zeros might not show it.
    In float32 the noise is far below any effect that a test counts, and is taken to be 0.
    """
    backend = batch.backend
    if backend.dtype == torch.float32:
        return np.zeros(len(unedited))
    depth = backend.n_layers if editable_from is None else editable_from
    site = ("resid_post", depth - 1) if depth else ("resid_pre", 0)
    nulls = []
    for trial in unedited:
        text = batch.texts[trial.text]
        tokens = range(int(text.kept_tokens[0]), len(text))
        last_bits = batch.kept(hook_name(*site), trial.text).float() * torch.finfo(backend.dtype).eps / 3
        nulls.append(Trial(trial.text, [Edit(*site, tokens, last_bits, adds=True)], trial.target))
    (noise,) = on_host(backend, [batch.measure(nulls, metric) - batch.measure(unedited, metric)])
    return np.abs(noise).astype(float)


def on_host(backend: Backend, tensors: Sequence[Tensor]) -> list[np.ndarray]:
    """The tensors in float32, copied in one piece so that the device is waited for once. They must be finite."""
    flat = torch.cat([tensor.detach().float().flatten() for tensor in tensors]).cpu()
    backend.check_finite(flat)
    pieces = flat.split([tensor.numel() for tensor in tensors])
    return [piece.view(tensor.shape).numpy() for piece, tensor in zip(pieces, tensors, strict=True)]


def _chunks(trials: Iterator[Trial]) -> Iterator[list[Trial]]:
    while some := list(islice(trials, TRIALS_AT_ONCE)):
        yield some
