"""Which of a dictionary's features a trace tries: for each pair and token, those that fire on either side."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from jaxtyping import Int

from metalocus.capturing.reading import warn_if_poorly_reconstructed
from metalocus.errors import NotTestableError
from metalocus.features.features import Features
from metalocus.intervene.cells import Grid, TokenGroup
from metalocus.intervene.metrics import PairMetric
from metalocus.intervene.runner import PairBatch, Runner
from metalocus.intervene.token_pairs import SOURCE, TARGET, TokenPair, matching_stretches

NONE = np.zeros(0, dtype=np.int32)


def without_silent_features(runner: Runner, pairs: Sequence[TokenPair], metric: PairMetric, grid: Grid) -> Grid:
    """Patching a feature that is zero on both sides changes nothing, and nearly all of a dictionary's are."""
    features = grid.component
    if not isinstance(features, Features) or features.are_directions:
        return grid
    traced = list(map(grid.tokens, pairs))
    targets, subjects = [pair.target for pair in pairs], [pair.alignment.subject for pair in pairs]
    warn_if_poorly_reconstructed(runner.session, targets, subjects, [(features, traced)])

    def read(batch: PairBatch) -> dict[int, list[TokenGroup]]:
        return {pair.number: _with_firing_features(batch, features, pair, grid) for pair in batch.pairs}

    jobs = [
        runner.pair_job(pair, metric.texts(pair, min(tokens, default=pair.last.start)))
        for pair, tokens in zip(pairs, traced, strict=True)
    ]
    found = runner.run_pairs("Encoding", jobs, metric, read, kept=grid.sites, editable_from=None)
    silent = {number: [replace(group, units=NONE) for group in own] for number, own in grid.groups.items()}
    grid = replace(grid, groups=silent | found)
    if not any(len(grid.units(group)) for pair in pairs for group in grid.active(pair)):
        raise NotTestableError(
            "None of the dictionary's features fires at those tokens, where the pairs differ, so there is nothing to "
            "patch. Try other positions, and check that it was trained on this model."
        )
    return grid


def _with_firing_features(batch: PairBatch, features: Features, pair: TokenPair, grid: Grid) -> list[TokenGroup]:
    """The pair's groups, each told its features."""
    tokens = grid.tokens(pair)
    by_token: dict[int, list[Int[np.ndarray, " feature"]]] = {token: [] for token in tokens}
    for side in (SOURCE, TARGET) if tokens else ():
        stretches = matching_stretches(pair.alignment, tokens)
        activation = torch.cat([batch.kept(pair, side, features, features.layer, both[side]) for both in stretches])
        batch.backend.check_finite(activation)
        fires = (row for chunk in features.encode_in_chunks(activation) for row in (chunk != 0).cpu().numpy())
        for token, row in zip(tokens, fires, strict=True):
            by_token[token].append(np.flatnonzero(row).astype(np.int32))

    def firing_in(group: TokenGroup) -> Int[np.ndarray, " feature"]:
        return np.unique(np.concatenate([NONE, *(own for token in group.changeable for own in by_token[token])]))

    return [replace(group, units=firing_in(group)) for group in grid.groups[pair.number]]
