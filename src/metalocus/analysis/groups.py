"""The two groups that an analysis compares, and what it has to control for to compare them fairly."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool

from metalocus.cache.cache import NAMES, Cache
from metalocus.errors import InputError, NotTestableError
from metalocus.sites import EMBEDDING, block_of, hf_index, kind_of
from metalocus.stats import Effect, Known, Strata, Units, Values, matched_strata, rank_biserial, within_strata

FEWEST = 3  # of each label; with fewer, no two-sided test can reach 0.05 at usual sizes
RIVALS = "prompt length, answer length and the embedding"
CONFOUNDED = (
    "The groups cannot be compared: every category holds one group only, so a difference might be one of category. "
    "Add questions, or pass by_category=False if the categories are the groups."
)
SEPARATED = (
    f"The groups cannot be compared: they do not overlap in {RIVALS}, so a difference might come from those. "
    "Add questions in which they do."
)


@dataclass(frozen=True)
class Groups:
    """The labelled questions of a cache, ready to be compared in any values.

    A *rival* is something that can tell the groups apart without any knowledge, such as the prompt's length.
    """

    cache: Cache
    known: Known
    strata: Strata
    names: tuple[str, str]
    scope: str
    """How the check compares, as a phrase for a finding."""
    notes: tuple[str, ...]
    rival_values: pd.DataFrame
    """A column for each rival."""

    @classmethod
    def of(cls, cache: Cache, *, by_category: bool = True, least: int = FEWEST, position: str = "prompt") -> "Groups":
        """For values read at `position`, whose token is one more rival. There must be `least` of each label."""
        labelled, known = checked_cache(cache).labelled(least=least)
        _check_units(labelled, known, least)
        categories = pd.Series([question.category for question in labelled.questions], dtype=object)
        strata = pd.factorize(categories, use_na_sentinel=False)[0]
        notes = []
        if categories.isna().all():
            scope = "pooled, as the questions have no categories"
            notes.append("Without categories, part of a difference may be one of topic and not of knowledge.")
        elif not by_category or cache.labels_are_categories:
            scope, strata = "pooled over categories", strata * 0
        else:
            mixed = pd.Series(known).groupby(strata).nunique() == 2
            scope = f"within {mixed.sum()} categor{'y' if mixed.sum() == 1 else 'ies'}"
            if not mixed.all():
                notes.append(
                    f"{(~mixed).sum()} of {len(mixed)} categories ({(~mixed)[strata].sum():,} questions) hold one "
                    "group only, and are left out of the comparison within categories."
                )
        if len(labelled) < len(cache):
            notes.append(f"{len(cache) - len(labelled):,} questions have no label and are left out.")
        if (n_units := labelled.units.max() + 1) < len(labelled):
            notes.append(
                f"The {len(labelled):,} questions count as {n_units:,}, as repeats, rewordings and each named group "
                "count once. The paper's own tests count them all, so their p-values are too small."
            )
        return cls(labelled, known, strata, cache.names, scope, tuple(notes), _rival_values(labelled, position))

    @property
    def units(self) -> Units:
        return self.cache.units

    @cached_property
    def matched(self) -> Strata:
        """Strata of questions that share a category and are alike in the rivals."""
        return matched_strata(self.strata, self.rival_values.to_numpy(), self.known, self.units.max() + 1)

    @property
    def is_matched(self) -> Bool[np.ndarray, " question"]:
        """Which questions share their matched stratum with one of the other group. `beyond` rests on these alone."""
        return pd.Series(self.known).groupby(self.matched).transform("nunique").to_numpy() == 2

    @cached_property
    def rivals(self) -> pd.DataFrame:
        """How well each rival does alone. `auroc` is within categories, in the rival's better direction."""
        frame = self.within(self.rival_values.to_numpy())
        frame.insert(0, "rival", self.rival_values.columns)
        return frame.assign(auroc=(1 + frame["r_within"].abs()) / 2)

    @property
    def caveats(self) -> tuple[str, ...]:
        n_matched, notes = self.is_matched.sum(), [*self.notes, *rivals_in_words(self.rivals)]
        if 0 < n_matched < len(self.known) / 2:
            notes.append(
                f"The comparison rests on only {n_matched:,} of {len(self.known):,} questions. The rest have no match "
                f"in the other group for category, {RIVALS}."
            )
        notes.append(
            f"The effect size r runs from −1 to 1. It is 0 for no difference, and above 0 where {self.names[1]} "
            "questions have the larger values. Brackets hold 95% intervals."
        )
        return tuple(notes)

    @property
    def first_in_words(self) -> str:
        """The first group, for a finding's opening sentence."""
        return f"{self.names[0]} questions" + " (those answered right)" * (self.names == NAMES)

    @property
    def both_in_words(self) -> str:
        return f"{self.first_in_words} and {self.names[1]} ones"

    @property
    def method_in_words(self) -> str:
        """The sentence that says how `beyond` compares."""
        return f"The comparison is {self.scope}, and controls for {RIVALS}."

    def compare(
        self, values: Values, *, strata: Strata | None = None, alternative: str = "two-sided", **options: Any
    ) -> pd.DataFrame:
        """A row for each column: the paper's pooled `r`, `r_within` categories, and `r_beyond` the rivals too.

        `strata` replace the categories in `r_within` alone. The `options` are those of `within_strata`.
        """
        checks = [self.within(values, strata=strata, **options), self.beyond(values, **options)]
        return rank_biserial(values, self.known, alternative=alternative).join(checks)

    def within(self, values: Values, *, strata: Strata | None = None, **options: Any) -> pd.DataFrame:
        """Among questions of one category, or else of one of `strata`."""
        test = within_strata(values, self.known, self.strata if strata is None else strata, units=self.units, **options)
        return _named(test, "within").rename(columns={"p_within_adjusted": "p_adjusted"})

    def beyond(self, values: Values, **options: Any) -> pd.DataFrame:
        """Among questions of one category that are also alike in the rivals. Every finding is worded from this."""
        rivals = self.rival_values.to_numpy()
        test = within_strata(values, self.known, self.matched, units=self.units, covariates=rivals, **options)
        return _named(test, "beyond")

    def untestable(self) -> str:
        """Why `compare` has no `r_beyond`."""
        return CONFOUNDED if self.rivals["r_within"].isna().all() else SEPARATED

    def higher(self, r: float) -> str:
        """The name of the group with the larger values."""
        return self.names[int(r > 0)]


def checked_cache(cache: object) -> Cache:
    if not isinstance(cache, Cache):
        raise InputError(f"Expected a Cache, not {type(cache).__name__}. Make one with capture() or Cache.open(path).")
    return cache


def ungraded_as_wrong(cache: Cache) -> Cache:
    """The labels that a certificate or an accuracy needs: an answer that could not be graded may reach a user too."""
    if not (ungraded := checked_cache(cache).ungraded).any():
        return cache
    return cache.relabel(cache.frame["known"].mask(ungraded, False), names=cache.names)


def effect_of(row: pd.Series, r: str, p: str) -> Effect:
    """One of the effects in a row of `Groups.compare`, by its columns, with the interval that belongs to that p."""
    adjusted = "_adjusted" * p.endswith("_adjusted")
    return Effect.of("r", row, (r, f"{r}_low{adjusted}", f"{r}_high{adjusted}", p))


def checked_effect(row: pd.Series) -> Effect:
    """The effect that a finding over many sites states: beyond the rivals, and adjusted for all of the sites."""
    return effect_of(row, "r_beyond", "p_beyond_adjusted")


def checked_r(frame: pd.DataFrame) -> pd.Series:
    """Each row's r by the strictest comparison that could be made."""
    return frame["r_beyond"].fillna(frame["r_within"]).fillna(frame["r"])


def strongest(frame: pd.DataFrame) -> pd.Series:
    """The row with the largest checked effect; of equals, the one with the largest pooled effect."""
    return frame.iloc[np.lexsort([-frame["r"].abs(), -checked_r(frame).abs().round(9)])[0]]


def rivals_in_words(rivals: pd.DataFrame) -> list[str]:
    """One sentence, or none if the rivals could not be tested."""
    parts = [f"{row.rival} {row.auroc:.3f}" for row in rivals.dropna(subset="auroc").itertuples()]
    opening = "Lengths and embeddings are controlled for, as they might tell the groups apart with no knowledge."
    return [f"{opening} Alone, their AUROCs (0.5 is guessing) are: {', '.join(parts)}."] if parts else []


def site_frame(cache: Cache, sites: Sequence[str]) -> pd.DataFrame:
    """The columns that say where each site is."""
    return pd.DataFrame(
        {
            "hook": sites,
            "kind": [kind_of(site) for site in sites],
            "layer": pd.array([block_of(site) for site in sites], dtype="Int64"),
            "hf_index": pd.array([hf_index(site, cache.manifest.n_layers) for site in sites], dtype="Int64"),
        }
    )


def sites_with_values(cache: Cache, sites: Sequence[str]) -> tuple[list[str], list[str]]:
    """Those of `sites` that the model has, and a note on any others: a hybrid's blocks do not all have attention."""
    is_empty = cache[:1].tensor("summary/variance")[0].isnan()
    empty = [site for site in sites if is_empty[cache.hooks.index(site)]]
    if len(empty) == len(sites):
        raise NotTestableError(f"This model has no attention at {', '.join(empty)}. Choose other sites.")
    notes = [f"{len(empty)} sites are left out, as their blocks have no attention."] if empty else []
    return [site for site in sites if site not in empty], notes


def _rival_values(cache: Cache, position: str) -> pd.DataFrame:
    """An embedding's variance stands for its token and that token's place."""
    rivals = {
        "prompt length": cache.column("prompt_tokens"),
        "answer length": cache.column("answer_tokens"),
        "embedding": cache.tensor("summary/variance").numpy()[:, 0],
    }
    if position != "prompt":
        rivals[f"the {position.replace('_', ' ')}'s embedding"] = (
            cache.resid(EMBEDDING, position=position).var(-1).numpy()
        )
    return pd.DataFrame(rivals, dtype=float)


def _named(test: pd.DataFrame, scope: str) -> pd.DataFrame:
    """The columns of `within_strata` as `r_beyond`, `r_beyond_low`, `p_beyond` and so on."""
    return test.rename(columns=lambda name: f"{name[0]}_{scope}{name[1:]}" if name[0] in "rp" else f"r_{scope}_{name}")


def _check_units(cache: Cache, known: Known, least: int) -> None:
    counts = [len(np.unique(cache.units[side])) for side in (known, ~known)]
    if min(counts) < least:
        raise NotTestableError(
            f"Counting repeats, rewordings and each named group once, there are {counts[0]} {cache.names[0]} and "
            f"{counts[1]} {cache.names[1]} questions, and this needs at least {least} of each. Add other questions."
        )
