"""What a patch sweep's tests show, and the words for it.

Any patch disturbs the model, so a change in entropy counts only where an Unknown donor does not bring it too.
"""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from metalocus.console import in_a_list
from metalocus.intervene.controls import within_noise
from metalocus.intervene.metrics import ENTROPY, PairMetric
from metalocus.stats import LEVEL, Effect
from metalocus.stats.paired import FEWEST_PAIRS
from metalocus.stats.recovery import ROUNDING
from metalocus.views.interventions import Style, styled
from metalocus.views.result import blocks_in_words

PATCH, MATCHED = "known_donor", "matched_unknown_donor"
DONORS = ("unknown_donor", MATCHED)
RIVALS = ("noise", *DONORS, "random_direction")  # a confidence signal must lower entropy more than each of these does
CONTROLS = (*RIVALS, "reverse", "norm_only")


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
