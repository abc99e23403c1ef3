"""A circuit's scores on the pairs that did not choose it, and its finding."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float
from plotly.graph_objects import Figure

from metalocus.features.features import features_of
from metalocus.intervene.controls import (
    RANDOM_DRAWS,
    ControlTest,
    Standing,
    differs_from_zero,
    few_alternatives,
    within_noise,
)
from metalocus.intervene.metrics import PairMetric
from metalocus.intervene.trace_finding import MORE_ALIKE, sites_in_words
from metalocus.sites import Site, names_of, tags_of
from metalocus.stats import LEVEL, Effect, ratio
from metalocus.stats.recovery import gap_test, recovery
from metalocus.views.explanations import circuit_figure
from metalocus.views.result import Result

NAMED = {"site": 12, "edge": 4}
GAP_LEVEL = 0.01  # stricter than usual: any chance gap has a "circuit" that carries it
COLUMNS = ["site", "component", "layer", "unit", "position", "token", "alone"]
CURVE = ["size", "choosing", "recovered", "low", "high"]


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Circuit(Result):
    """`frame` has a row for each site, with the share that it recovers `alone` on the pairs that chose it."""

    sites: list[Site]
    """In order of effect; empty if there is no gap to recover."""
    sufficiency: Effect
    """The share of the gap that patching the sites into the held-out targets recovers."""
    necessity: Effect
    """The share that is lost when the held-out sources get the targets' activations at the sites."""
    random_sets: Float[np.ndarray, " draw"]
    """The sufficiency of each random set of the same size."""
    curve: pd.DataFrame
    """By `size`: the share on the `choosing` pairs, and `recovered` on the held-out ones with its interval."""
    target: float
    _roles: Mapping[int | str, str] = field(default_factory=dict)

    @property
    def recovered(self) -> float:
        return self.sufficiency.value

    @property
    def random(self) -> float:
        """The mean sufficiency of the random sets."""
        return float(self.random_sets.mean()) if len(self.random_sets) else float("nan")

    def plot(self) -> Figure:
        named = self.frame.assign(site=names_of(self.sites))
        return circuit_figure(named, self.curve, self.random_sets, self.target, self._roles)


@dataclass(frozen=True)
class HeldOut:
    """How far each joint patch moves the metric."""

    by_size: Float[np.ndarray, "pair size"]
    random: Float[np.ndarray, "pair draw"]
    reversed: Float[np.ndarray, "pair 1"]
    pairs: pd.DataFrame
    """Each one's `unit`, `gap` and rounding `noise`."""
    n_random: int
    """How many random sets were asked for."""


def has_gap(pairs: pd.DataFrame, seed: int) -> bool:
    smallest_p = 2 / 2 ** pairs["unit"].nunique()
    gap, level = _gap(pairs, seed), GAP_LEVEL if smallest_p < GAP_LEVEL / 2 else LEVEL
    return differs_from_zero(gap, pairs["noise"].mean()) and gap.p is not None and gap.p <= level


def no_circuit(pairs: pd.DataFrame, metric: PairMetric, seed: int) -> Circuit:
    gap = _gap(pairs, seed)
    no_gap, hedge = f"the two prompts of a pair show no clear gap in {metric.noun}", ""
    if has_gap(pairs, seed):
        reason = f"no patch recovers any of the gap in {metric.noun} between the two prompts of a pair"
        hedge = ". Try other positions or components"
    elif differs_from_zero(gap) and not differs_from_zero(gap, noise := pairs["noise"].mean()):
        reason, hedge = no_gap, f". That does not count, {within_noise(noise)}"
    elif differs_from_zero(gap):
        reason, hedge = no_gap, f". A search needs p of at most {GAP_LEVEL}, so give more pairs"
    else:
        reason = f"{no_gap}, so there is nothing to recover"
    return Circuit(
        frame=pd.DataFrame(columns=COLUMNS),
        finding=f"No circuit was found: {reason}. Over {len(pairs)} pairs, {gap}{hedge}.",
        sites=[],
        sufficiency=Effect("share recovered", np.nan, np.nan, np.nan),
        necessity=Effect("share lost", np.nan, np.nan, np.nan),
        random_sets=np.zeros(0),
        curve=pd.DataFrame(columns=CURVE, dtype=float),
        target=np.nan,
    )


def summarise(
    chosen: pd.DataFrame,
    curve: pd.Series,
    held_out: HeldOut,
    metric: PairMetric,
    target: float,
    n_choosing: int,
    seed: int,
) -> Circuit:
    sites: list[Site] = chosen["site"].tolist()
    where = {name: [getattr(site, name) for site in sites] for name in ("layer", "unit", "position")}
    where["component"] = [f"{site.component}{tag}" for site, tag in zip(sites, tags_of(sites), strict=True)]
    return Circuit(
        frame=chosen.assign(**where).astype({"unit": "Int64"})[COLUMNS],
        caveats=_caveats(sites),
        sites=sites,
        **scored("site", sites_in_words(sites), curve, held_out, metric, target, n_choosing, seed),
    )


def scored(
    noun: str,
    names: Sequence[str],
    curve: pd.Series,
    held_out: HeldOut,
    metric: PairMetric,
    target: float,
    n_choosing: int,
    seed: int,
) -> dict[str, Any]:
    """The scores and finding of a `Circuit` whose sites or edges have these `names`."""
    gaps, units, size = held_out.pairs["gap"].to_numpy(), pd.factorize(held_out.pairs["unit"])[0], len(names)

    def share(name: str, changes: Float[np.ndarray, " pair"]) -> Effect:
        row = recovery(changes[:, None], gaps, units=units, seed=seed).iloc[0]
        return Effect.of(name, row, ("recovered", "low", "high", "p_adjusted"))

    by_size = recovery(np.hstack([held_out.by_size, held_out.random]), gaps, units=units, seed=seed)
    table = by_size[: len(curve)].assign(size=curve.index, choosing=curve.to_numpy())[CURVE]
    sufficiency = share("share recovered", held_out.by_size[:, curve.index.get_loc(size)])
    necessity = share("share lost", -held_out.reversed[:, 0])
    random_sets = by_size["recovered"][len(curve) :].to_numpy()
    noise = float(ratio(held_out.pairs["noise"].mean(), abs(gaps.mean())))
    test = ControlTest(sufficiency, random_sets, int(units.max()) + 1, noise, either_way=False)

    n_named = NAMED[noun]
    listed = f"{size:,} {noun}{'s' * (size > 1)} ({', '.join(names[:n_named])}{', …' * (size > n_named)})"
    words, aim = [_opening(test)], f"{target:.0%} of the gap in {metric.noun} between the two prompts"
    if curve[size] >= target:
        words.append(f"It has {listed}, chosen on {n_choosing} pairs to recover {aim}.")
    else:
        words.append(
            f"No set recovers {aim}. This is the best, at {curve[size]:.0%} on {n_choosing} pairs, with {listed}."
        )
    words.append(
        f"On {len(gaps)} held-out pairs, patching it into the second prompt recovers {_percent(sufficiency)}, and "
        f"patching the other way, into the first, loses {_percent(necessity)}. {_verdict(test, held_out.n_random)}"
    )
    if necessity.high < 0:
        words.append("But both patches move the metric the same way, so it may only be reacting to being patched.")
    return {
        "finding": " ".join(words),
        "sufficiency": sufficiency,
        "necessity": necessity,
        "random_sets": random_sets,
        "curve": table,
        "target": target,
    }


def _caveats(sites: list[Site]) -> tuple[str, ...]:
    words = ["Sites are ranked by their own effects, so one that matters only together with another is missed."]
    are_directions = {features.are_directions for site in sites if (features := features_of(site))}
    if False in are_directions:
        words.append("In the random sets, each feature gives way to another that fires in about as many pairs.")
    if True in are_directions:
        words.append(
            "Directions are compared with random directions, which hold little of what any two prompts differ in. So "
            "beating them is easy, and the share that the circuit recovers says more than its p does."
        )
    return tuple(words)


def _opening(test: ControlTest) -> str:
    if test.standing is Standing.SHOWN:
        return f"Patching this circuit makes {MORE_ALIKE}, and more so than random sets of its size do."
    if test.standing is Standing.TOO_FEW_CONTROLS:
        return "A circuit was chosen, but too few random sets ran to test it against chance."
    return "A circuit was chosen, but is not confirmed on the pairs that were held out."


def _verdict(test: ControlTest, n_asked: int) -> str:
    if not len(test.controls) and not n_asked:
        return "No random set ran as a control, so any such set might do that."
    count, p = len(test.controls), f"p = {test.p:.2g}"
    random = f"{count} random sets, which recover {test.controls.sum() / max(count, 1):z.0%} on average".replace(
        "-", "−"
    )
    if test.standing is Standing.SHOWN:
        return f"The circuit recovers more than {random} ({p})."
    if test.standing is Standing.ROUNDING:
        return f"What it recovers does not count, {within_noise(test.noise)}."
    if test.standing in (Standing.NO_CHANGE, Standing.TOO_FEW_QUESTIONS):
        reason = "its interval reaches zero" if (test.effect.p or 1) <= LEVEL else f"p = {test.effect.p:.2g}"
        return f"What it recovers may be chance ({reason})" + (f"; beside it are {random}." if count else ".")
    if count < min(n_asked, RANDOM_DRAWS):
        return f"That is not tested against chance: {few_alternatives(count)}." + f" Beside it are {random}." * bool(
            count
        )
    return f"The circuit is not shown to recover more than {random} ({p})."


def _gap(pairs: pd.DataFrame, seed: int) -> Effect:
    return gap_test(pairs["gap"].to_numpy(), pd.factorize(pairs["unit"])[0], seed)


def _percent(effect: Effect) -> str:
    if np.isnan(effect.value):
        return "an undefined share, as they have no gap"
    return f"{effect.value:z.0%} [{effect.low:z.0%}, {effect.high:z.0%}]".replace("-", "−")
