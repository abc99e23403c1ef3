"""Experiment 2: do attention heads look nearer or further when the model knows?"""

from dataclasses import dataclass
from itertools import product

import numpy as np
import pandas as pd
from plotly.graph_objects import Figure

from metalocus.analysis.groups import Groups, checked_effect, checked_r, effect_of, strongest
from metalocus.cache.cache import Cache
from metalocus.errors import NotTestableError, checked_fraction
from metalocus.sites import Site
from metalocus.stats import LEVEL, Effect, Values
from metalocus.views.observations import locality_figure
from metalocus.views.result import Result, blocks_in_words

NAMED = 4  # heads in each of most_local, most_global and most_different
SINK = 0.5


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class HeadLocality(Result):
    """`frame` has a row for each head. Its `r_within` compares questions of one category and one prompt length."""

    types: pd.DataFrame
    """The paper's test of one mean for each question and head type, on the whole prompt and on its own rows."""
    effect: Effect
    """The strongest single head's, with its family-wise p."""
    beyond: Effect
    """That head's among questions that are alike in all of the `rivals`. The finding is worded from this."""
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
    """Measure each head's locality, which is its attention within three tokens, and compare it between the groups.

    Args:
        min_effect: The smallest |r| that counts as a difference; with enough questions, any r is significant.
        by_category: Compare within categories as well as within prompt lengths.
        seed: The random seed of the permutation test.

    Example:
        >>> len(ml.head_locality(cache).frame)  # 30 blocks of 9 heads
        270
    """
    min_effect = checked_fraction(min_effect, "min_effect", closed=True)
    groups = Groups.of(cache, by_category=by_category)
    view = groups.cache
    blocks, notes = _blocks_with_attention(view)
    whole, own, sink = (
        view.tensor(f"attention/{name}")[:, blocks].flatten(1).numpy() for name in ("locality", "own_locality", "sink")
    )
    lengths = view.column("prompt_tokens")

    def compare(values: Values) -> pd.DataFrame:
        """Single heads or head types can each reverse the paper's claim, so each family gets half of the level."""
        strata = groups.strata * (lengths.max() + 1) + lengths
        tests = groups.compare(values, strata=strata, adjust=True, families=2, seed=seed)
        significant = tests["p_beyond_adjusted"] <= LEVEL
        return tests.assign(significant=significant, differs=significant & (tests["r_beyond"].abs() >= min_effect))

    mean = whole.mean(axis=0, dtype=np.float64)
    members = {"local": mean >= np.quantile(mean, 0.75), "global": mean <= np.quantile(mean, 0.25)}
    frame = pd.DataFrame(product(blocks, range(len(mean) // len(blocks))), columns=["layer", "head"])
    frame["type"] = np.select(list(members.values()), list(members), "middle")
    frame["locality"], frame["own_locality"] = mean, own.mean(axis=0, dtype=np.float64)
    frame["sink"] = sink.mean(axis=0, dtype=np.float64)
    frame = frame.join(compare(whole))
    frame["difference"] = frame["known_mean"] - frame["unknown_mean"]

    means = [scores[:, heads].mean(axis=1, dtype=np.float64) for scores in (whole, own) for heads in members.values()]
    types = pd.DataFrame({"type": [*members] * 2, "rows": ["whole prompt"] * 2 + ["question's own"] * 2})
    types = types.join(compare(np.stack(means, axis=1)))

    top = strongest(frame[frame["differs"]] if frame["differs"].any() else frame)
    sinks = int((frame["sink"][members["global"]] > SINK).sum())
    caveats = (
        *groups.caveats,
        "A head is the more local, the more it attends to nearby tokens. The paper calls the top quarter local "
        "and the bottom one global. Its "
        f"test, which ignores prompt length, gives p = {types['p'][0]:.2g} for local heads and p = {types['p'][1]:.2g} "
        "for global ones. Short prompts score as more local, so the finding compares prompts of like length.",
        f"{sinks} of the {members['global'].sum()} global heads put most of their attention on the first token. "
        "Such a head is an attention sink: it rests there, and does not read the whole prompt.",
    )
    return HeadLocality(
        frame=frame,
        finding=" ".join([_finding(groups, frame, types, top, min_effect), *notes]),
        caveats=caveats,
        types=types,
        effect=effect_of(top, "r_within", "p_adjusted"),
        beyond=checked_effect(top),
        rivals=groups.rivals,
        differs=bool(frame["differs"].any() or types["differs"][2:].any()),
        names=groups.names,
    )


def _blocks_with_attention(cache: Cache) -> tuple[list[int], list[str]]:
    """With a sentence on them, if they are not all: a hybrid model's other blocks hold NaN."""
    has_attention = ~cache[:1].locality[0].isnan().all(dim=1).numpy()
    if not has_attention.any():
        raise NotTestableError(
            f"No block of {cache.manifest.model} has attention, so it has no heads to compare. "
            "entropy_test, variance_sweep and probe_sweep need none."
        )
    blocks = np.flatnonzero(has_attention).tolist()
    return blocks, [] if has_attention.all() else [f"This model has attention only at {blocks_in_words(blocks)}."]


def _finding(groups: Groups, frame: pd.DataFrame, types: pd.DataFrame, top: pd.Series, min_effect: float) -> str:
    effect, count, head = checked_effect(top), int(frame["differs"].sum()), Site("head", top["layer"], top["head"])
    if np.isnan(effect.value):
        return groups.untestable()

    own_rows, first, second = types[2:], groups.first_in_words, groups.names[1]
    if count or own_rows["differs"].any():
        opening = f"Some heads look nearer or further back on {first} than on {second} ones."
    else:
        enough = ", by enough to count" * bool(effect.is_significant or own_rows["significant"].any())
        opening = f"No head is shown to look nearer or further back on {first} than on {second} ones{enough}."
    if count:
        single = (
            f"That is so for {count} of {len(frame)} heads, most of all {head}, which looks nearer on "
            f"{groups.higher(effect.value)} questions (effect size {effect})."
        )
    else:
        needed = f", and one needs to reach ±{min_effect:g}" * effect.is_significant
        single = f"Of {len(frame)} heads, {head} has the largest effect size ({effect}){needed}."

    def differ(row: pd.Series) -> str:
        if row["differs"]:
            return f"looks nearer on {groups.higher(row['r_beyond'])} questions ({checked_effect(row)})"
        how = "differs too little to count" if row["significant"] else "shows no detectable difference"
        return f"{how} ({checked_effect(row)})"

    nearest, furthest = (differ(row) for _, row in own_rows.iterrows())
    by_type = f"As a whole, the most local quarter of heads {nearest}, and the least local quarter {furthest}."
    return f"{opening} {single} {by_type} {groups.method_in_words}"
