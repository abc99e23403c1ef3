"""The tests on a patch sweep's rows, and the words for them.

Any patch disturbs the model, so a change in entropy counts only where an Unknown donor does not bring it too.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from jaxtyping import Float
from plotly.graph_objects import Figure
from scipy import stats

from metalocus.console import in_a_list
from metalocus.errors import InputError
from metalocus.intervene.controls import within_noise
from metalocus.intervene.metrics import ENTROPY, PairMetric
from metalocus.stats import LEVEL, Effect, cell_means, paired_means, proportion_interval, ratio, seeded
from metalocus.stats.paired import FEWEST_PAIRS
from metalocus.stats.recovery import ROUNDING, without_noise
from metalocus.views.interventions import Style, patch_curves_figure, patch_map_figure, styled
from metalocus.views.parts import Chart, View
from metalocus.views.result import Result, blocks_in_words

PATCH, MATCHED = "known_donor", "matched_unknown_donor"
DONORS = ("unknown_donor", MATCHED)
RIVALS = ("noise", *DONORS, "random_direction")  # a confidence signal must lower entropy more than each of these does
CONTROLS = (*RIVALS, "reverse", "norm_only")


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


@dataclass(frozen=True)
class Movement:
    """Where a Known donor moves entropy, and moves it further that way than an Unknown donor does."""

    falls: list[int]
    rises: list[int]
    control: str | None
    """The Unknown donor that says so. Without one, nothing is shown."""

    @classmethod
    def of(cls, tests: pd.DataFrame) -> "Movement":
        control = next((name for name in DONORS if (tests["condition"] == name).any()), None)
        if control is None:
            return cls([], [], None)
        patch, other = rows_of(tests, PATCH), rows_of(tests, control)
        shown = (patch["p_adjusted"] <= LEVEL) & (other["beyond_p_adjusted"] <= LEVEL) & ~patch["by_construction"]
        shown &= np.minimum(patch["change"].abs(), other["beyond"].abs()) > patch["noise"]
        falls = shown & (patch["change"] < 0) & (other["beyond"] < -ROUNDING)
        rises = shown & (patch["change"] > 0) & (other["beyond"] > ROUNDING)
        return cls(patch.index[falls].tolist(), patch.index[rises].tolist(), control)


def rows_of(tests: pd.DataFrame, condition: str) -> pd.DataFrame:
    return tests[tests["condition"] == condition].set_index("layer")


def beaten(tests: pd.DataFrame, layer: int) -> dict[str, bool]:
    """For each rival control that ran, whether the patch lowers entropy more than it does.

    Matched donors are a little less certain than the Known ones, and a late patch passes that gap on whole.
    """
    rivals = tests[(tests["layer"] == layer) & tests["condition"].isin(RIVALS)]
    passes = (rivals["beyond_p_adjusted"] <= LEVEL) & (rivals["beyond"] < -rivals["noise"])
    beats = passes & (rivals["beyond_high"] < -np.fmax(rivals["donor_gap"], 0) - ROUNDING)
    return dict(zip(rivals["condition"], beats.tolist(), strict=True))


def headline(tests: pd.DataFrame) -> int:
    """The block with the largest fall among the best supported ones, or else with the largest rise that is shown."""
    patch, movement = rows_of(tests, PATCH), Movement.of(tests)
    if movement.rises and not movement.falls:
        return int(patch.loc[movement.rises, "change"].idxmax())
    beat_all = [layer for layer in movement.falls if all(beaten(tests, layer).values())]
    informative = patch.index[~patch["by_construction"]].tolist()
    return int(patch.loc[beat_all or movement.falls or informative or patch.index, "change"].idxmin())


def largest_change(tests: pd.DataFrame) -> int:
    """For another metric than entropy, which may rise or fall: the best supported block that moves it most."""
    patch, movement = rows_of(tests, PATCH), Movement.of(tests)
    informative = patch.index[~patch["by_construction"]].tolist()
    return int(patch.loc[movement.falls + movement.rises or informative or patch.index, "change"].abs().idxmax())


def change_of(row: pd.Series, metric: PairMetric) -> Effect:
    return Effect.of(f"change in {metric.unit or metric.noun}", row, ("change", "low", "high", "p_adjusted"))


def finding(tests: pd.DataFrame, layer: int, names: tuple[str, str], alpha: float, metric: PairMetric) -> str:
    patch, movement = rows_of(tests, PATCH), Movement.of(tests)
    top = patch.loc[layer]
    beats = beaten(tests, layer) if layer in movement.falls and metric is ENTROPY else {}
    outcome, *reasons = _outcome(top, movement, beats, names, metric.noun)
    words = [
        f"Patching activations from {names[0]} questions into {names[1]} ones {outcome}.",
        f"Over {top['pairs']} pair{'s' * bool(top['pairs'] > 1)}, with {alpha:.0%} of the residual stream replaced at "
        f"block {layer} (α = {alpha:g}), {change_in_words(top, metric)}.",
        *reasons,
    ]
    if not np.isnan(top["donor_wins"]):
        words.append(
            f"Of the {top['telling_pairs']} pairs whose answers begin differently, the top token becomes the "
            f"{names[0]} question's in {top['donor_wins']:.0%} and stays as it was in {top['recipient_wins']:.0%}"
            + (": the patch transplants the answer." if top["donor_wins"] > 0.5 else ".")
        )
    if len(patch) > 1:
        words.append(_over_blocks(patch, movement, metric.noun, names))
    return " ".join(words)


def change_in_words(top: pd.Series, metric: PairMetric) -> str:
    before, after = top[["baseline_entropy", "entropy"] if metric is ENTROPY else ["baseline", "value"]]
    levels = f"{metric.noun} goes from {before:.2f} to {after:.2f} {metric.unit}".rstrip().replace(" -", " −")
    if top["units"] < FEWEST_PAIRS:
        return levels
    return f"{levels} ({replace(change_of(top, metric), name='change')})"


def _outcome(
    top: pd.Series, movement: Movement, beats: dict[str, bool], names: tuple[str, str], noun: str
) -> list[str]:
    """What the patch does at the block `top`, as the end of a sentence, and then any sentences that say why."""
    if top["units"] < FEWEST_PAIRS:
        return ["could not be tested", f"A test needs {FEWEST_PAIRS} different pairs, and there are {top['units']}."]
    if top["by_construction"]:
        return [
            "shows nothing here",
            "What a patch does there follows by construction, as after the last block, where it simply hands over "
            "the other question's prediction. Patch another block, or fewer tokens.",
        ]
    undetected = f"makes no detectable change to {noun}"
    if top["p_adjusted"] > LEVEL:
        is_alone_enough = bool(top["p"] <= LEVEL)
        return [undetected, *["That would pass the test alone, but p allows for the other blocks."] * is_alone_enough]
    if abs(top["change"]) <= top["noise"]:
        return [undetected, f"That does not count, {within_noise(top['noise'])}."]
    if movement.control is None:
        return [f"moves {noun}, but any patch might", f"No patch from other {names[1]} questions ran as a control."]
    control = f"patching from {control_in_words(movement.control, names)} does"
    if top.name not in (*movement.falls, *movement.rises):
        return [f"is not shown to move {noun} more than {control}"]
    if not beats:
        return [f"{'lowers' if top.name in movement.falls else 'raises'} {noun}, and by more than {control}"]
    extent = "and does so more than" if all(beats.values()) else "but is not shown to beat"
    return [f"lowers {noun}, {extent} all of the control patches", _against_controls(beats, names)]


def control_in_words(condition: str, names: tuple[str, str]) -> str:
    """What one of the `RIVALS` patches from."""
    return {
        "noise": "noise",
        "unknown_donor": f"other {names[1]} questions",
        MATCHED: f"{names[1]} questions of which the model is equally sure",
        "random_direction": "a random direction",
    }[condition]


def _against_controls(beats: dict[str, bool], names: tuple[str, str]) -> str:
    won = in_a_list([control_in_words(name, names) for name in beats if beats[name]], "or")
    lost = in_a_list([control_in_words(name, names) for name in beats if not beats[name]], "or")
    if not lost:
        return f"The fall is larger than with patches from {won}."
    larger = f" It is larger than with patches from {won}." if won else ""
    return f"The fall is not shown to be larger than with patches from {lost}.{larger}"


def _over_blocks(patch: pd.DataFrame, movement: Movement, noun: str, names: tuple[str, str]) -> str:
    informative = patch[~patch["by_construction"]]
    moves = {"falls": movement.falls, "rises": movement.rises}
    shown = " and ".join(f"{verb} at {blocks_in_words(blocks)}" for verb, blocks in moves.items() if blocks)
    effect = (
        f"{noun} {shown}, by more than with patches from {control_in_words(str(movement.control), names)}"
        if shown
        else f"none is shown to matter for {noun}"
    )
    takeover = blocks_in_words(informative.index[informative["donor_wins"] > 0.5])
    words = f"Of the {len(patch)} blocks that were patched, {effect}. "
    words += f"The {names[0]} question's answer takes over at {takeover}."
    if len(informative) < len(patch):
        given = blocks_in_words(patch.index[patch["by_construction"]])
        words += f" That leaves out {given}, where what a patch does follows by construction."
    return words


def condition_in_words(condition: str, names: tuple[str, str]) -> str:
    return {
        PATCH: f"{names[0]} donor",
        "unknown_donor": f"{names[1]} donor",
        MATCHED: f"equally sure {names[1]} donor",
        "reverse": "roles reversed",
        "norm_only": "donor's length alone",
    }.get(condition, condition.replace("_", " "))


def condition_styles(names: tuple[str, str]) -> dict[str, Style]:
    """Each condition's label and colour, the patch's first."""
    return styled({condition: condition_in_words(condition, names) for condition in (PATCH, *CONTROLS)})
