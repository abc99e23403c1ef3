"""The tests on a steering sweep's rows, and its finding."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from plotly.graph_objects import Figure
from scipy import stats

from metalocus.analysis.result import Result
from metalocus.causal.patch_result import ROUNDING
from metalocus.stats import LEVEL, Effect, cell_means, paired_means
from metalocus.views.interventions import steer_figure


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class SteerSweep(Result):
    """`frame` has a row for each question, direction and strength. `draw` 0 is yours; the others are random."""

    curves: pd.DataFrame
    """Means over questions for each draw and strength."""
    effect: Effect
    """Entropy's mean slope along your direction, in nats for each unit of strength."""
    p_random: float
    """The chance that a random direction of that length has a slope so far from the others'; NaN if untested."""

    def plot(self) -> Figure:
        return steer_figure(self.curves, int(self.frame["layer"].iloc[0]))


def summarise(frame: pd.DataFrame, layer: int, seed: int) -> SteerSweep:
    change = frame["entropy"] - frame["baseline_entropy"]
    frame["change"] = change.mask(change.abs() < ROUNDING, 0.0)
    curves = cell_means(frame, ["draw", "strength"], ["entropy", "change", "p_gold", "top_changed"])

    changes = frame.pivot(index=["draw", "row"], columns="strength", values="change")
    if 0 not in changes.columns:
        changes[0.0] = 0.0
    centred = changes.columns.to_numpy(dtype=float) - np.mean(changes.columns)
    slopes = (changes @ centred / (centred @ centred or 1)).unstack("draw").to_numpy()
    test = paired_means(slopes[:, :1], seed=seed).iloc[0]
    effect = Effect("slope in nats", *(float(test[name]) for name in ("mean", "low", "high", "p")))
    # Any fixed direction moves all questions alike to some degree, so the null is other directions, not zero.
    others, p_random = slopes[:, 1:].mean(axis=0), float("nan")
    if len(others) > 1 and others.std() > 0:
        t = (effect.value - others.mean()) / (others.std(ddof=1) * np.sqrt(1 + 1 / len(others)))
        p_random = float(2 * stats.t.sf(abs(t), len(others) - 1))

    verb = "makes no detectable change to" if test["p"] > LEVEL else "lowers" if effect.value < 0 else "raises"
    finding = f"At block {layer}, adding the direction {verb} entropy ({effect}; {len(slopes)} questions)."
    if not np.isnan(p_random):
        stands = "stands out from" if p_random <= LEVEL else "does not stand out from"
        finding += f" Its slope {stands} those of {len(others)} random directions (p = {p_random:.2g})."
    low, high = (curves[curves["draw"] == 0].iloc[end] for end in (0, -1))
    if not np.isnan(high["p_gold"]):
        finding += (
            f" From strength {low['strength']:g} to {high['strength']:g}, the gold answer's first token goes from "
            f"probability {low['p_gold']:.2f} to {high['p_gold']:.2f}."
        )
    caveats = ("The test is fair only if the direction was fitted on other questions than these.",)
    return SteerSweep(frame=frame, finding=finding, caveats=caveats, curves=curves, effect=effect, p_random=p_random)
