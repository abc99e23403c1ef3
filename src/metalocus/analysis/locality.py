"""Experiment 2: do attention heads look nearer or further when the model knows?"""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from plotly.graph_objects import Figure

from metalocus.analysis.groups import SEPARATED, Groups, checked_r, effect_of, strongest
from metalocus.cache.cache import Cache
from metalocus.errors import checked_fraction
from metalocus.stats import LEVEL, Effect
from metalocus.views.observations import locality_figure
from metalocus.views.result import Result

NAMED = 4  # heads in each of most_local, most_global and most_different
SINK = 0.5


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class HeadLocality(Result):
    """`frame` has a row for each head. The check compares questions of one category and one prompt length."""

    types: pd.DataFrame
    """The paper's test of one mean for each question and head type, on the whole prompt and on its own rows."""
    effect: Effect
    """The strongest single head's, with its family-wise p."""
    beyond: Effect
    """That head's once all of the cheap rivals are allowed for. The finding is worded from this."""
    rivals: pd.DataFrame
    """How well prompt length, answer length and the embedding tell the groups apart, each alone."""
    differs: bool
    """Whether a head type or a single head differs, by at least `min_effect` and after correction."""
    names: tuple[str, str]

    @property
    def most_local(self) -> list[tuple[int, int]]:
        return self._in_order(-self.frame["locality"])[:NAMED]

    @property
    def most_global(self) -> list[tuple[int, int]]:
        return self._in_order(self.frame["locality"])[:NAMED]

    @property
    def most_different(self) -> list[tuple[int, int]]:
        return self.by_difference[:NAMED]

    @property
    def by_difference(self) -> list[tuple[int, int]]:
        """Every head, the one that differs most between the groups first."""
        return self._in_order(-checked_r(self.frame).abs())

    def plot(self) -> Figure:
        return locality_figure(self.frame, self.names)

    def _in_order(self, order: pd.Series) -> list[tuple[int, int]]:
        chosen = self.frame.loc[order.sort_values(kind="stable").index]
        return list(zip(chosen["layer"].tolist(), chosen["head"].tolist(), strict=True))


def head_locality(cache: Cache, *, min_effect: float = 0.1, by_category: bool = True, seed: int = 0) -> HeadLocality:
    """Sort heads into local and global by the paper's equation 3, and compare their locality between the groups.

    Args:
        min_effect: The smallest |r| that counts as a difference; with enough questions, any r is significant.
        by_category: Compare within categories as well as within prompt lengths.
        seed: Of the permutation test.

    Example:
        >>> len(ml.head_locality(cache).frame)  # 30 blocks of 9 heads
        270
    """
    min_effect = checked_fraction(min_effect, "min_effect", closed=True)
    groups = Groups.of(cache, by_category=by_category)
    view, n_heads = groups.cache, groups.cache.manifest.n_heads
    whole, own = (view.tensor(f"attention/{name}").flatten(1).numpy() for name in ("locality", "own_locality"))
    lengths = view.column("prompt_tokens")
    strata = groups.strata * (lengths.max() + 1) + lengths

    mean = whole.mean(axis=0, dtype=np.float64)
    members = {"local": mean >= np.quantile(mean, 0.75), "global": mean <= np.quantile(mean, 0.25)}
    frame = pd.DataFrame(dict(zip(("layer", "head"), np.divmod(np.arange(len(mean)), n_heads), strict=True)))
    frame["type"] = np.select(list(members.values()), list(members), "middle")
    frame["locality"], frame["own_locality"] = mean, own.mean(axis=0, dtype=np.float64)
    frame["sink"] = view.tensor("attention/sink").flatten(1).numpy().mean(axis=0, dtype=np.float64)
    frame = frame.join(groups.compare(whole, strata=strata, adjust=True, seed=seed))
    frame["difference"] = frame["known_mean"] - frame["unknown_mean"]

    means = [scores[:, heads].mean(axis=1, dtype=np.float64) for scores in (whole, own) for heads in members.values()]
    types = pd.DataFrame({"type": [*members] * 2, "rows": ["whole prompt"] * 2 + ["question's own"] * 2})
    types = types.join(groups.compare(np.stack(means, axis=1), strata=strata, adjust=True, seed=seed))
    for family in (frame, types):  # either can reverse the claim, so each gets half of the level
        for p in ("p_adjusted", "p_beyond_adjusted"):
            family[p] = (2 * family[p]).clip(upper=1)
        # Equal lengths leave no room to match the other rivals, so that is a second test, and both must pass.
        both = (family["p_adjusted"] <= LEVEL) & (family["p_beyond_adjusted"] <= LEVEL)
        family["significant"] = both & (family["r_within"] * family["r_beyond"] > 0)
        family["differs"] = family["significant"] & (family["r_beyond"].abs() >= min_effect)

    top = strongest(frame[frame["differs"]] if frame["differs"].any() else frame)
    beyond = _beyond(top)
    sinks = int((frame["sink"][members["global"]] > SINK).sum())
    caveats = (
        *groups.caveats,
        f"The paper's test, which ignores prompt length, gives p = {types['p'][0]:.2g} for local heads and "
        f"p = {types['p'][1]:.2g} for global ones. Short prompts score as more local, so the check compares "
        "prompts of equal length.",
        f"{sinks} of the {members['global'].sum()} global heads put most of their attention on the first token: "
        "they are sinks, not diffuse.",
    )
    return HeadLocality(
        frame=frame,
        finding=_finding(groups, frame, types, top, beyond),
        caveats=caveats,
        types=types,
        effect=effect_of(top, "r_within", "p_adjusted"),
        beyond=beyond,
        rivals=groups.rivals,
        differs=bool(frame["differs"].any() or types["differs"][2:].any()),
        names=groups.names,
    )


def _beyond(row: pd.Series) -> Effect:
    return effect_of(row, "r_beyond", "p_beyond_adjusted")


def _finding(groups: Groups, frame: pd.DataFrame, types: pd.DataFrame, top: pd.Series, effect: Effect) -> str:
    if np.isnan(top["r_within"]):
        return (
            "No prompt length holds both groups within a category, so locality cannot be told from length. "
            "Add questions of matching lengths."
        )
    if np.isnan(effect.value):
        return SEPARATED

    def verb(row: pd.Series) -> str:
        if row["differs"]:
            return f"are more local for {groups.higher(row['r_beyond'])} questions"
        return "differ too little to count" if row["significant"] else "show no detectable difference"

    by_type = " and ".join(f"{row['type']} heads {verb(row)} ({_beyond(row)})" for _, row in types[2:].iterrows())
    count, head = int(frame["differs"].sum()), f"{top['layer']}.{top['head']}"
    single = (
        f"{count} of {len(frame)} single heads differ; most of all head {head}, which is more local for "
        f"{groups.higher(effect.value)} questions ({effect})."
        if count
        else f"None of the {len(frame)} single heads differs after correction (the largest, head {head}: {effect})."
    )
    return f"At equal prompt length, {groups.scope}, allowing for answer length and the embedding, {by_type}. {single}"
