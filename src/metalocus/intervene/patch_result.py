"""A patch sweep's result, and the tests on its rows."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from jaxtyping import Float
from plotly.graph_objects import Figure
from scipy import stats

from metalocus.errors import InputError
from metalocus.intervene.metrics import ENTROPY, PairMetric
from metalocus.intervene.patch_finding import (
    CONTROLS,
    MATCHED,
    PATCH,
    RIVALS,
    change_of,
    condition_in_words,
    condition_styles,
    finding,
    headline,
    largest_change,
    rows_of,
)
from metalocus.stats import Effect, cell_means, paired_means, proportion_interval, ratio, seeded
from metalocus.stats.recovery import without_noise
from metalocus.views.interventions import patch_curves_figure, patch_map_figure
from metalocus.views.parts import Chart, View
from metalocus.views.result import Result


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class PatchSweep(Result):
    """`frame` has a row for each pair, layer, condition and alpha."""

    tests: pd.DataFrame
    """A row for each layer and condition: the change at the largest alpha, and the paper's statistics."""
    curves: pd.DataFrame
    """Means over pairs for each layer, condition and alpha."""
    pairs: pd.DataFrame
    layer: int
    """The block that the finding is about: where entropy falls most, of those that beat the controls if any do.
    It is the model's last block only if no other was patched."""
    effect: Effect
    """The mean change in the metric there."""
    unavailable: tuple[str, ...]
    """The controls that these pairs could not supply."""
    notes: tuple[str, ...]
    _metric: PairMetric
    _names: tuple[str, str]

    def plot(self, layer: int | None = None) -> Figure:
        """One block's curves and controls; for several blocks, unless `layer` picks one, the map of all."""
        layers = self.tests["layer"].unique().tolist()
        styles = condition_styles(self._names)
        if layer is None and len(layers) > 1:
            return patch_map_figure(self.curves, self.tests, self._metric.axis_title, styles)
        layer = self.layer if layer is None else layer
        if layer not in layers:
            raise InputError(f"Layer {layer!r} was not patched. Choose from {layers}.")
        rows, curves, tests = (table[table["layer"] == layer] for table in (self.frame, self.curves, self.tests))
        return patch_curves_figure(rows, curves, tests, self.pairs, self._metric.axis_title, styles)

    def view(self) -> View:
        layers = self.tests["layer"].unique().tolist()
        by_block = {f"block {layer}": self.plot(layer) for layer in layers if len(layers) > 1}
        return View(self.finding, [Chart(self.name, {"all patched blocks": self.plot()} | by_block)], self.caveats)


def summarise(
    frame: pd.DataFrame,
    pairs: pd.DataFrame,
    controls: Sequence[str],
    names: tuple[str, str],
    notes: Sequence[str],
    seed: int,
    *,
    metric: PairMetric = ENTROPY,
    by_construction: Sequence[int] | None = None,
) -> PatchSweep:
    """The result for a sweep's rows. `by_construction` are the blocks that can tell nothing; by default the last."""
    change = frame["entropy"] - frame["baseline_entropy"] if metric is ENTROPY else frame["value"] - frame["baseline"]
    frame = frame.assign(change=without_noise(change))
    last = frame[frame["alpha"] == frame["alpha"].max()]
    ends = {
        condition: rows.pivot(index="pair", columns="layer", values="change")
        for condition, rows in last.groupby("condition", sort=False)
    }
    units = pairs["unit"]

    def over_units(changes: pd.DataFrame) -> pd.DataFrame:
        return paired_means(changes.groupby(units).mean().to_numpy(), seed=seed)

    parts = []
    for condition in (name for name in (PATCH, *CONTROLS) if name in ends):
        end = ends[condition]
        part = pd.DataFrame({"layer": end.columns, "condition": condition, "pairs": len(end)})
        part["units"] = units[end.index].nunique()
        part = part.join(over_units(end).rename(columns={"mean": "change"}))
        if condition in RIVALS:
            beyond = over_units(ends[PATCH].loc[end.index] - end)
            part = part.join(beyond.add_prefix("beyond_").rename(columns={"beyond_mean": "beyond"}))
        described = [_describe(rows, seed) for _, rows in frame[frame["condition"] == condition].groupby("layer")]
        parts.append(part.join(pd.DataFrame(described)))
    tests = pd.concat(parts, ignore_index=True)

    curves = cell_means(frame, ["layer", "condition", "alpha"], ["entropy", "change", "p_donor", "p_recipient"])

    gap = _donor_gap(last)
    tests["donor_gap"] = np.where(tests["condition"] == MATCHED, gap.mean(), np.nan)
    if by_construction is None:  # the last block has no hf_index
        by_construction = frame["layer"][frame["hf_index"].isna()].tolist() if "hf_index" in frame else []
    tests["by_construction"] = tests["layer"].isin(by_construction)
    tests["noise"] = frame["noise"].mean() if "noise" in frame else 0.0
    layer = headline(tests) if metric is ENTROPY else largest_change(tests)
    top = rows_of(tests, PATCH).loc[layer]
    unavailable = tuple(name for name in controls if name not in ends)
    spearman = f"{top['spearman']:.2f}".replace("-", "−")
    caveats = [
        f"By the paper's statistics at block {layer}, {top['negative_slopes']:.0%} of the pairs' curves slope down "
        f"(Wilcoxon p = {top['wilcoxon_p']:.2g}), and the mean curve has Spearman ρ = {spearman} and "
        f"monotonicity p = {top['monotone_p']:.2g}. The last two prove nothing: a smooth curve is monotone with no "
        "effect too.",
    ]
    caveats = caveats if np.isfinite(top["spearman"]) else [f"The mean curve at block {layer} is flat."]
    if lacking := ", ".join(condition_in_words(name, names) for name in unavailable):
        caveats.append(f"These pairs could not supply the control{'s' * (len(unavailable) > 1)}: {lacking}.")
    if len(gap):
        caveats.append(
            f"{len(gap)} of {frame['pair'].nunique()} pairs have an equally sure {names[1]} donor, whose entropy "
            f"differs from the {names[0]} donor's by {gap.mean():+.2f} nats on average."
        )
    caveats.append("A donor is the question that lends its activations, and α is the share of them that is patched in.")
    return PatchSweep(
        frame=frame,
        finding=" ".join([finding(tests, layer, names, frame["alpha"].max(), metric), *notes]),
        caveats=tuple(caveats),
        tests=tests,
        curves=curves,
        pairs=pairs,
        layer=layer,
        effect=change_of(top, metric),
        _metric=metric,
        _names=names,
        unavailable=unavailable,
        notes=tuple(notes),
    )


def _donor_gap(rows: pd.DataFrame) -> pd.Series:
    """For each pair that has a matched donor, its entropy minus the Known donor's."""
    matched, known = (
        rows[rows["condition"] == name].groupby("pair")["donor_entropy"].first() for name in (MATCHED, PATCH)
    )
    return (matched - known).dropna()


def _describe(rows: pd.DataFrame, seed: int) -> dict[str, float]:
    """One layer and condition: the paper's statistics, and whose first token is on top at the largest alpha."""
    changes = rows.pivot(index="pair", columns="alpha", values="change")
    if 0 not in changes.columns:
        changes[0.0] = 0.0
    changes = changes.sort_index(axis=1)
    alphas, curve = changes.columns.to_numpy(dtype=float), changes.mean().to_numpy()
    moved = np.ptp(curve) > 0
    slopes = changes.to_numpy() @ (alphas - alphas.mean()) / (alphas.var() * len(alphas) or 1)
    last = rows[rows["alpha"] == rows["alpha"].max()]
    telling = last[last["donor_token_id"] != last["recipient_token_id"]]
    wins: dict[str, float] = {}
    for side in ("donor", "recipient"):
        hits = (telling["top_token_id"] == telling[f"{side}_token_id"]).sum()
        shares = ratio(hits, len(telling)), *proportion_interval(hits, len(telling))
        wins |= {f"{side}_wins{end}": float(share) for end, share in zip(("", "_low", "_high"), shares, strict=True)}
    return wins | {
        "telling_pairs": len(telling),
        "entropy": last["entropy"].mean(),
        "baseline_entropy": last["baseline_entropy"].mean(),
        **{name: last[name].mean() for name in ("value", "baseline") if name in last},
        "spearman": stats.spearmanr(alphas, curve).statistic if moved else np.nan,
        "monotone_p": _monotone_p(curve, seed) if moved else 1.0,
        "slope": slopes.mean(),
        "negative_slopes": (slopes < 0).mean(),
        "wilcoxon_p": stats.wilcoxon(slopes[slopes != 0]).pvalue if slopes.any() else 1.0,
    }


def _monotone_p(curve: Float[np.ndarray, " alpha"], seed: int, draws: int = 10_000) -> float:
    """How often a shuffled curve has at least as many falling steps."""
    shuffled = seeded(seed).permuted(np.tile(curve, (draws, 1)), axis=1)
    return (1 + ((np.diff(shuffled) < 0).sum(axis=1) >= (np.diff(curve) < 0).sum()).sum()) / (1 + draws)
