"""A cell's direct effect: what its patch makes the site write is added to the last residual, and no block reacts."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from metalocus.backends.projection import Projection
from metalocus.engine.edits import Edit, Trial
from metalocus.errors import InputError, ModelError
from metalocus.intervene.cells import Grid
from metalocus.intervene.metrics import PairMetric
from metalocus.intervene.runner import Measured, PairBatch, Runner
from metalocus.intervene.token_pairs import TARGET, TokenPair, matching_stretches
from metalocus.sites import Component, base_of, component_of

PARTS = ("resid_pre", "attn_out", "mlp_out")  # which must add up to a block's output


def direct_effects(
    runner: Runner, pairs: Sequence[TokenPair], metric: PairMetric, grid: Grid
) -> Mapping[int, Measured]:
    if component_of(grid.component).enters_attention:
        raise InputError(
            f"A {grid.component} reaches the logits only through attention, so it has no direct path. Use "
            "method='patch', or the component 'head'."
        )
    jobs = [runner.pair_job(p, metric.texts(p, p.last.start), len(grid.layers) * grid.n_units) for p in pairs]
    kept = [(part, layer) for part in (*PARTS, "resid_post", base_of(grid.component)) for layer in grid.layers]
    n_layers = runner.session.backend.n_layers
    return runner.run_pairs("Tracing", jobs, metric, partial(_read, grid), kept=kept, editable_from=n_layers)


def _read(grid: Grid, batch: PairBatch) -> dict[int, Measured]:
    backend = batch.backend
    # No token but the last has a direct path.
    has_last = {p.number: [p.last.start in group.changeable for group in grid.active(p)] for p in batch.pairs}
    pairs, checks = [pair for pair in batch.pairs if any(has_last[pair.number])], list[Tensor]()

    def trials() -> Iterator[Trial]:
        for layer in grid.layers:
            is_projected = component_of(grid.component).projected_to is not None
            projection = backend.driver.projection(base_of(grid.component), layer) if is_projected else None
            for pair in pairs:
                written, adds_up = _written(batch, grid, pair, layer, projection)
                checks.append(adds_up)
                for row in written.split(1):
                    yield batch.trial(pair, [Edit("resid_post", backend.n_layers - 1, pair.last, row, adds=True)])

    shape = len(grid.layers), len(pairs), grid.n_units
    found = batch.changes(trials(), int(np.prod(shape))).reshape(shape)
    if checks and not all(passed := torch.stack(checks).tolist()):
        raise ModelError(
            f"Block {grid.layers[passed.index(False) // len(pairs)]} of {backend.name} does not simply add its parts "
            "to the residual stream, or is edited, so they have no direct path to the logits. Use method='patch'."
        )
    changes = {pair.number: np.zeros(grid.shape(pair)) for pair in batch.pairs}
    for place, pair in enumerate(pairs):
        changes[pair.number][:, :, has_last[pair.number]] = found[:, place, :, None]
    return batch.measured(changes)


def _written(
    batch: PairBatch, grid: Grid, pair: TokenPair, layer: int, projection: Projection | None
) -> tuple[Float[Tensor, "unit d_model"], Bool[Tensor, ""]]:
    """What patching each unit at the last token adds to the stream, and whether the block's parts add up as assumed."""

    def target(component: str | Component) -> Tensor:
        return batch.kept(pair, TARGET, component, layer, pair.last)

    def agree(ours: Tensor, theirs: Tensor) -> Tensor:
        tolerance = 1e-3 if batch.backend.dtype == torch.float32 else 0.05
        return (ours - theirs.float()).norm() <= tolerance * theirs.float().norm()

    adds_up = agree(torch.stack([target(part).float() for part in PARTS]).sum(0), target("resid_post"))
    (last_tokens,) = matching_stretches(pair.alignment, pair.last)
    difference = batch.difference(pair, base_of(grid.component), layer, last_tokens)
    if projection is None:
        return difference, adds_up
    unpatched = projection.output(target(grid.component))
    written = projection.written(target(grid.component), difference.view(grid.n_units, -1)) - unpatched
    return written, adds_up & agree(unpatched, target(str(component_of(grid.component).projected_to)))
