"""The two groups that an analysis compares, and the strata within which it is fair to compare them."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from metalocus.cache.cache import Cache
from metalocus.errors import InputError
from metalocus.stats import Effect, Known, Strata, Values, rank_biserial, within_strata

FEWEST = 3  # of each label; with fewer, no two-sided test can reach 0.05 at usual sizes
CONFOUNDED = (
    "Every category holds one group only, so the groups cannot be told from the categories. "
    "Add questions, or pass by_category=False if the categories are the groups."
)


@dataclass(frozen=True)
class Groups:
    cache: Cache
    """The questions that have a label."""
    known: Known
    strata: Strata
    names: tuple[str, str]
    scope: str
    """How the check compares, as a phrase for a finding."""
    caveats: tuple[str, ...]

    @classmethod
    def of(cls, cache: Cache, *, by_category: bool = True, least: int = FEWEST) -> "Groups":
        labelled, known = checked_cache(cache).labelled(least=least)
        categories = pd.Series([question.category for question in labelled.questions], dtype=object)
        strata = pd.factorize(categories, use_na_sentinel=False)[0]
        caveats = []
        if categories.isna().all():
            scope = "pooled, as the questions have no categories"
            caveats.append("Without categories, part of a difference may be one of topic and not of knowledge.")
        elif not by_category or cache.labels_are_categories:
            scope, strata = "pooled over categories", strata * 0
        else:
            mixed = pd.Series(known).groupby(strata).nunique() == 2
            scope = f"within {mixed.sum()} categor{'y' if mixed.sum() == 1 else 'ies'}"
            if not mixed.all():
                caveats.append(
                    f"{(~mixed).sum()} of {len(mixed)} categories ({(~mixed)[strata].sum():,} questions) hold one "
                    "group only, and are left out of the within-category check."
                )
        if len(labelled) < len(cache):
            caveats.append(f"{len(cache) - len(labelled):,} questions have no label and are left out.")
        if repeats := len(labelled) - len(set(labelled.identities)):
            caveats.append(f"{repeats:,} questions repeat others, which makes intervals too narrow.")
        return cls(labelled, known, strata, cache.names, scope, tuple(caveats))

    def compare(
        self,
        values: Values,
        *,
        strata: Strata | None = None,
        alternative: str = "two-sided",
        adjust: bool = False,
        seed: int = 0,
    ) -> pd.DataFrame:
        """A row for each column: the paper's pooled test (`r`, `p`) beside the check (`r_within`, `p_within`)."""
        check = within_strata(values, self.known, self.strata if strata is None else strata, adjust=adjust, seed=seed)
        return rank_biserial(values, self.known, alternative=alternative).join(check)

    def higher(self, r: float) -> str:
        """The name of the group with the larger values."""
        return self.names[int(r > 0)]


def checked_cache(cache: object) -> Cache:
    if not isinstance(cache, Cache):
        raise InputError(f"Expected a Cache, not {type(cache).__name__}. Make one with capture() or Cache.open(path).")
    return cache


def within_effect(row: pd.Series, p: str = "p_within") -> Effect:
    """The check's effect in a row of `Groups.compare`."""
    return Effect("r", *(float(row[name]) for name in ("r_within", "r_within_low", "r_within_high", p)))


def strongest(frame: pd.DataFrame) -> pd.Series:
    """The row with the largest checked effect, or the largest pooled one where there is no check."""
    return frame.iloc[int(np.argmax(frame["r_within"].fillna(frame["r"]).abs()))]
