"""Estimating every cell at once, as (source − target activation) · gradient.

The gradient at the target alone describes a tiny step, and misleads about a patch, which is a large one. Two things
mend that. The gradient is averaged over inputs between the target's and the source's (EAP-IG; Hanna, Pezzelle and
Belinkov, 2024). And since a metric such as entropy first rises and then falls between two confident answers, only
the logits are treated as linear: the metric's own curve is read along the line from the target's to the source's.
"""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from metalocus.backends.devices import to_device
from metalocus.engine.edits import Edit
from metalocus.engine.metrics import LOGITS, Metric
from metalocus.features.features import Features
from metalocus.intervene.cells import Grid
from metalocus.intervene.metrics import PairMetric
from metalocus.intervene.runner import Measured, PairBatch, Runner, on_host
from metalocus.intervene.token_pairs import SOURCE, TARGET, TokenPair, matching_stretches

EMBEDDING = ("resid_pre", 0)
# Of the way from the target's embeddings to the source's. One site's patch seldom carries a run past the middle.
STEPS = (0.05, 0.25, 0.45)
# Where on the line the metric is read: closely near the target, where nearly all cells lie.
_AHEAD = np.array([0.001, 0.01, 0.03, 0.06, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.85, 1.0, 1.25])
STOPS = np.concatenate([-_AHEAD[9::-1], [0], _AHEAD])


def attribute(runner: Runner, pairs: Sequence[TokenPair], metric: PairMetric, grid: Grid) -> Mapping[int, Measured]:
    jobs = [
        runner.pair_job(pair, metric.texts(pair, pair.changeable[0] if grid.active(pair) else pair.last.start))
        for pair in pairs
    ]
    read = partial(_estimate, grid, metric)
    return runner.run_pairs("Tracing", jobs, metric, read, kept=[EMBEDDING, *grid.sites], editable_from=0)


def _estimate(grid: Grid, metric: PairMetric, batch: PairBatch) -> dict[int, Measured]:
    found = batch.measured({pair.number: np.zeros(grid.shape(pair), dtype=np.float32) for pair in batch.pairs})
    pairs = [pair for pair in batch.pairs if grid.active(pair)]
    is_linear = batch.metric.columns is not None
    if pairs and (is_linear or metric.reads_answer):
        for pair, (change,) in zip(pairs, integrated(batch, grid, pairs, batch.metric, STEPS), strict=True):
            found[pair.number].changes[:] = change
    elif pairs:
        curves, coordinates = _lines(batch, pairs)
        # One head or neuron hardly moves a run, and such a metric turns on which tokens are likely in the target's own.
        estimates = integrated(batch, grid, pairs, coordinates, STEPS if grid.n_units == 1 else (0.0,))
        for pair, curve, (along, across) in zip(pairs, curves, estimates, strict=True):
            found[pair.number].changes[:] = np.interp(along, STOPS, curve) + across  # level beyond the last stops
    return found


def integrated(
    batch: PairBatch, grid: Grid, pairs: Sequence[TokenPair], metric: Metric, steps: Sequence[float]
) -> list[Float[np.ndarray, "output layer unit group"]]:
    """For each pair and each of the metric's outputs, each cell's difference times the mean gradient over `steps`."""

    def differences(pair: TokenPair, site: tuple[str, int], tokens: Sequence[int]) -> list[Edit]:
        stretches = matching_stretches(pair.alignment, tokens)
        return [Edit(*site, both[TARGET], batch.difference(pair, *site, both)) for both in stretches]

    traced, trials, places = list(map(grid.tokens, pairs)), [], []
    for pair, tokens in zip(pairs, traced, strict=True):
        towards_source = differences(pair, EMBEDDING, pair.changeable)
        trials += [batch.trial(pair, batch.batch.scaled(towards_source, step)) for step in steps]
        places += len(steps) * [[edit for site in grid.sites for edit in differences(pair, site, tokens)]]

    totals: dict[int, Tensor] = {}
    if isinstance(features := grid.component, Features):
        for number, gradients in batch.batch.gradients(trials, places, metric):
            totals[number // len(steps)] = totals.get(number // len(steps), 0) + torch.cat(gradients, 1) / len(steps)
        by_pair = [_of_features(batch, grid, features, pair, totals.pop(place)) for place, pair in enumerate(pairs)]
        return on_host(batch.backend, by_pair)

    for number, gradients in batch.batch.gradients(trials, places, metric):
        products = torch.cat([own * edit.value for own, edit in zip(gradients, places[number], strict=True)], dim=1)
        by_unit = products.unflatten(2, (grid.n_units, -1)).sum(-1).unflatten(1, (len(grid.layers), -1))
        totals[number // len(steps)] = totals.get(number // len(steps), 0) + by_unit / len(steps)

    by_token = on_host(batch.backend, [totals.pop(place) for place in range(len(pairs))])
    return [
        np.stack([own[:, :, np.searchsorted(tokens, group.changeable)].sum(axis=2) for group in grid.active(pair)], -1)
        for pair, tokens, own in zip(pairs, traced, by_token, strict=True)
    ]


def _of_features(
    batch: PairBatch, grid: Grid, features: Features, pair: TokenPair, gradients: Float[Tensor, "output token width"]
) -> Float[Tensor, "output layer unit group"]:
    """One pair's estimates, from the gradients of the component that the features are read from."""
    tokens, groups, device = grid.tokens(pair), grid.active(pair), gradients.device
    stretches = matching_stretches(pair.alignment, tokens)
    source, target = (
        torch.cat([batch.kept(pair, side, features, features.layer, both[side]) for both in stretches])
        for side in (SOURCE, TARGET)
    )
    units = np.unique(np.concatenate(list(map(grid.units, groups))))
    effects = features.effects(gradients, source, target, units)
    estimates = effects.new_zeros(len(effects), *grid.shape(pair))
    for number, group in enumerate(groups):
        summed = effects[:, to_device(np.searchsorted(tokens, group.changeable), device)].sum(dim=1)
        own = np.searchsorted(units, grid.units(group))
        estimates[:, 0, : len(own), number] = summed[:, to_device(own, device)]
    return estimates


def _lines(batch: PairBatch, pairs: Sequence[TokenPair]) -> tuple[Float[np.ndarray, "pair stop"], Metric]:
    """The metric's change along the straight line from each target's logits to its source's, and a reader of changes.

    Of a change in the logits, the reader gives how far along the line it goes, and what the rest does to the metric.
    """
    trials = [batch.trial(pair) for pair in pairs]
    sources = [batch.trial(pair, (), SOURCE) for pair in pairs]
    source, target = batch.batch.measure([*sources, *trials], LOGITS).float().chunk(2)
    step = (source - target).nan_to_num(0, 0, 0)
    targets = to_device([trial.target for trial in trials], step.device)

    values = torch.stack([batch.metric.read(target + stop * step, targets) for stop in STOPS.tolist()], dim=1)
    curves = values.cpu().double().numpy()
    with torch.enable_grad():
        start = target.clone().requires_grad_()
        (slope,) = torch.autograd.grad(batch.metric.read(start, targets).sum(), start)

    def dot(one: Tensor, other: Tensor) -> Tensor:
        return (one * other).sum(-1, keepdim=True)

    # The least-squares distance along the line, among the tokens that either end finds likely.
    likely = (source.softmax(-1) + target.softmax(-1)) / 2
    centred = step - dot(likely, step)
    along = likely * centred / dot(likely, centred.square()).clamp(min=1e-8)
    readers = step.new_zeros(trials[-1].target + 1, 2, step.shape[1])
    readers[targets] = torch.stack([along, slope - dot(slope, step) * along], dim=1)
    coordinates = Metric(lambda logits, own: (readers[own] @ logits.float()[..., None])[..., 0])
    return curves - curves[:, STOPS == 0], coordinates
