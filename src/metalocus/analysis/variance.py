"""Experiment 3: where does the residual stream's variance tell the groups apart?"""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from plotly.graph_objects import Figure

from metalocus.analysis.groups import (
    Groups,
    checked_effect,
    effect_of,
    site_frame,
    sites_with_values,
    strongest,
)
from metalocus.cache.cache import Cache, checked_position
from metalocus.errors import checked_fraction
from metalocus.sites import FINAL_NORM, RESIDUAL_KINDS
from metalocus.stats import LEVEL, Effect
from metalocus.views.depth import PLACES, variance_figure
from metalocus.views.result import Result, blocks_in_words

TOP_DIMENSIONS = 5


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class VarianceSweep(Result):
    """`frame` has a row for each site. `paper_locus` marks p < 0.05, pooled and uncorrected; `passes` is the check."""

    locus: list[int]
    """The blocks whose output passes the family-wise test with |`r_beyond`| of at least `min_effect`."""
    peak: int
    """The block with the largest |`r_beyond`|: of the locus, or of all if the locus is empty."""
    effect: Effect
    """At the peak, within categories. Negative r means that the first group's variance is higher, as in the paper."""
    beyond: Effect
    """The same among questions that are alike in the `rivals`. The finding is worded from this."""
    rivals: pd.DataFrame
    """How well prompt length, answer length and the embedding tell the groups apart, each alone."""
    names: tuple[str, str]
    position: str = "prompt"

    def plot(self) -> Figure:
        return variance_figure(self.frame, self.locus, self.names, self.position)


def variance_sweep(
    cache: Cache, *, position: str = "prompt", min_effect: float = 0.1, by_category: bool = True, seed: int = 0
) -> VarianceSweep:
    """Compare the variance across `d_model` of one token between the groups, at every site.

    Args:
        position: Which token, as in `Cache.resid`. By default the prompt's last, as in the paper.
        min_effect: The smallest |r| in the locus; with enough questions, every site is significant.
        by_category: Rank and permute within categories, so that a difference between topics makes no locus.
        seed: The random seed of the permutation test.

    Example:
        >>> sweep = ml.variance_sweep(cache)
        >>> sweep.frame["hook"][21], 0 <= sweep.peak < 30
        ('blocks.20.hook_resid_post', True)
    """
    min_effect = checked_fraction(min_effect, "min_effect", closed=True)
    position = checked_position(position)
    groups = Groups.of(cache, by_category=by_category, position=position)
    sites, notes = sites_with_values(groups.cache, cache.hooks)
    variance, norm, share = _summaries(groups.cache, sites, position)
    frame = site_frame(cache, sites)
    # With the gain folded away, the final norm's output has mean square 1, and what varies is its epsilon.
    frame["folded"] = (frame["hook"] == FINAL_NORM) & (np.abs(norm**2 / cache.manifest.d_model - 1) < 0.01).all(axis=0)
    variance[:, frame["folded"]] = variance[:, frame["folded"]].mean(axis=0)

    # Each extra kind of site is its own family, so that keeping more sites never changes the locus.
    family = frame["kind"].mask(frame["kind"].isin(RESIDUAL_KINDS), "residual")
    tests = [
        groups.compare(variance[:, rows], adjust=True, seed=seed).set_axis(rows)
        for rows in frame.groupby(family).indices.values()
    ]
    frame = frame.join(pd.concat(tests))
    frame["paper_locus"] = frame["p"] < LEVEL
    frame["passes"] = (frame["p_beyond_adjusted"] <= LEVEL) & (frame["r_beyond"].abs() >= min_effect)
    for side, rows in (("known", groups.known), ("unknown", ~groups.known)):
        frame[f"{side}_se"] = variance[rows].std(axis=0, ddof=1, dtype=np.float64) / np.sqrt(rows.sum())
        frame[f"{side}_norm"] = norm[rows].mean(axis=0, dtype=np.float64)
    frame["top_share"] = share.mean(axis=0, dtype=np.float64)

    blocks = frame[frame["kind"] == "resid_post"]
    locus = blocks[blocks["passes"]]
    top = strongest(locus if len(locus) else blocks)
    caveats = [
        *groups.caveats,
        *notes,
        "The paper calls the blocks where variance differs the locus. Its looser rule, p < 0.05 with no controls and "
        f"no allowance for testing many blocks, marks {blocks_in_words(blocks['layer'][blocks['paper_locus']])}.",
        "Variance is taken across one token's dimensions, so it follows the squared norm. "
        f"At block {top['layer']} the mean norms are {top['known_norm']:.4g} "
        f"({groups.names[0]}) and {top['unknown_norm']:.4g} ({groups.names[1]}), and the five largest dimensions hold "
        f"{top['top_share']:.0%} of the variance. probe_sweep shows what a linear probe finds at the same sites.",
    ]
    if frame["folded"].any():
        caveats.append("The final norm has no gain (folded weights), so its variance is about 1 and is not tested.")
    for kind, rows_of_kind in frame[family != "residual"].groupby("kind"):
        best = strongest(rows_of_kind)
        caveats.append(
            f"Variance differs at {rows_of_kind['passes'].sum()} of {len(rows_of_kind)} {kind} sites. The largest "
            f"effect size is at {best['hook']} ({checked_effect(best)})."
        )
    return VarianceSweep(
        frame=frame,
        finding=_finding(groups, locus, top, position, min_effect),
        caveats=tuple(caveats),
        locus=locus["layer"].tolist(),
        peak=int(top["layer"]),
        effect=effect_of(top, "r_within", "p_adjusted"),
        beyond=checked_effect(top),
        rivals=groups.rivals,
        names=groups.names,
        position=position,
    )


def _summaries(cache: Cache, sites: list[str], position: str) -> Float[np.ndarray, "3 question site"]:
    """Variance, norm, and the largest dimensions' share of the variance. A cache stores these for the prompt."""
    if position == "prompt":
        stored = torch.stack([cache.tensor(f"summary/{name}") for name in ("variance", "norm", "top_share")])
        return stored[:, :, [cache.hooks.index(site) for site in sites]].numpy()
    columns = []
    for state in (cache.resid(site, position=position) for site in sites):
        squares = (state - state.mean(-1, keepdim=True)).square()
        largest = squares.topk(min(TOP_DIMENSIONS, state.shape[1])).values.sum(-1)
        columns.append(torch.stack([state.var(-1), state.norm(dim=-1), largest / squares.sum(-1).clamp(min=1e-30)]))
    return torch.stack(columns, dim=-1).numpy()


def _finding(groups: Groups, locus: pd.DataFrame, top: pd.Series, position: str, min_effect: float) -> str:
    effect, variance = checked_effect(top), "residual stream's variance"
    variance += "" if position == "prompt" else f" {PLACES[position]}"
    if np.isnan(effect.value):
        return groups.untestable()
    if locus.empty:
        opening = f"No block was found where the {variance} differs between {groups.both_in_words}"
        largest = f"The largest effect size is at block {top['layer']} ({effect})"
        if effect.is_significant:
            opening, largest = f"{opening} by enough to count", f"{largest}, and one needs to reach ±{min_effect:g}"
        return f"{opening}. {largest}. {groups.method_in_words}"
    sides = " and ".join(
        f"for {name} questions at {blocks_in_words(blocks['layer'])}"
        for name, blocks in locus.groupby(locus["r_beyond"].map(groups.higher), sort=False)
    )
    return (
        f"The {variance} differs between {groups.both_in_words}. It is higher {sides}. The difference is largest at "
        f"block {top['layer']}, where it is higher for {groups.higher(effect.value)} (effect size {effect}). "
        f"{groups.method_in_words}"
    )
