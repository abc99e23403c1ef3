"""The two groups that an analysis compares, and what it has to allow for to compare them fairly."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from metalocus.cache.cache import Cache
from metalocus.errors import InputError, NotTestableError
from metalocus.stats import Effect, Known, Strata, Units, Values, matched_strata, rank_biserial, within_strata

FEWEST = 3  # of each label; with fewer, no two-sided test can reach 0.05 at usual sizes
CONFOUNDED = (
    "Every category holds one group only, so the groups cannot be told from the categories. "
    "Add questions, or pass by_category=False if the categories are the groups."
)
RIVALS = "prompt length, answer length and the embedding"
SEPARATED = f"The groups do not overlap in {RIVALS}, so they cannot be told from those. Add questions that do."
BEYOND = {
    "r_within": "r_beyond",
    "r_within_low": "r_beyond_low",
    "r_within_high": "r_beyond_high",
    "p_within": "p_beyond",
    "p_adjusted": "p_beyond_adjusted",
}


@dataclass(frozen=True)
class Groups:
    cache: Cache
    """The questions that have a label."""
    known: Known
    strata: Strata
    names: tuple[str, str]
    scope: str
    """How the check compares, as a phrase for a finding."""
    notes: tuple[str, ...]

    @classmethod
    def of(cls, cache: Cache, *, by_category: bool = True, least: int = FEWEST) -> "Groups":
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
                    "group only, and are left out of the within-category check."
                )
        if len(labelled) < len(cache):
            notes.append(f"{len(cache) - len(labelled):,} questions have no label and are left out.")
        if (n_units := labelled.units.max() + 1) < len(labelled):
            notes.append(
                f"Repeats, rewordings and named groups make the {len(labelled):,} questions {n_units:,} units. The "
                "checks count each unit once; the paper's pooled tests do not, so their p-values are too small."
            )
        return cls(labelled, known, strata, cache.names, scope, tuple(notes))

    @property
    def units(self) -> Units:
        return self.cache.units

    @cached_property
    def rival_values(self) -> pd.DataFrame:
        """What can tell the groups apart without any knowledge, for each question."""
        return pd.DataFrame(
            {
                "prompt length": self.cache.column("prompt_tokens"),
                "answer length": self.cache.column("answer_tokens"),
                "embedding": self.cache.tensor("summary/variance").numpy()[:, 0],  # stands for the token and its place
            },
            dtype=float,
        )

    @cached_property
    def rivals(self) -> pd.DataFrame:
        """How well each rival does alone. `auroc` is within categories, in the rival's better direction."""
        frame = self.within(self.rival_values.to_numpy())
        frame.insert(0, "rival", self.rival_values.columns)
        return frame.assign(auroc=(1 + frame["r_within"].abs()) / 2)

    @property
    def caveats(self) -> tuple[str, ...]:
        return (*self.notes, *rivals_in_words(self.rivals))

    def compare(
        self,
        values: Values,
        *,
        strata: Strata | None = None,
        alternative: str = "two-sided",
        adjust: bool = False,
        seed: int = 0,
    ) -> pd.DataFrame:
        """A row for each column: the paper's pooled `r`, `r_within` categories, and `r_beyond` the rivals too.

        `strata` replace the categories in `r_within` alone.
        """
        within = self.within(values, strata=strata, adjust=adjust, seed=seed)
        if (self.rival_values.nunique() == 1).all():
            beyond = within.rename(columns=BEYOND)
        else:
            beyond = self.beyond(values, adjust=adjust, seed=seed)
        return rank_biserial(values, self.known, alternative=alternative).join([within, beyond])

    def within(
        self, values: Values, *, strata: Strata | None = None, adjust: bool = False, seed: int = 0
    ) -> pd.DataFrame:
        strata = self.strata if strata is None else strata
        return within_strata(values, self.known, strata, units=self.units, adjust=adjust, seed=seed)

    def beyond(
        self,
        values: Values,
        *,
        strata: Strata | None = None,
        rivals: Values | None = None,
        adjust: bool = False,
        seed: int = 0,
    ) -> pd.DataFrame:
        """Among questions that match in the rivals, with what differences remain in them regressed out."""
        rivals = self.rival_values.to_numpy() if rivals is None else rivals
        matched = matched_strata(self.strata if strata is None else strata, rivals, self.known, self.units.max() + 1)
        test = within_strata(values, self.known, matched, units=self.units, covariates=rivals, adjust=adjust, seed=seed)
        return test.rename(columns=BEYOND)

    def untestable(self, row: pd.Series) -> str:
        """Why a row of `compare` has no `r_beyond`."""
        return CONFOUNDED if np.isnan(row["r_within"]) else SEPARATED

    def higher(self, r: float) -> str:
        """The name of the group with the larger values."""
        return self.names[int(r > 0)]


def checked_cache(cache: object) -> Cache:
    if not isinstance(cache, Cache):
        raise InputError(f"Expected a Cache, not {type(cache).__name__}. Make one with capture() or Cache.open(path).")
    return cache


def effect_of(row: pd.Series, r: str, p: str) -> Effect:
    """One of the effects in a row of `Groups.compare`, by its columns."""
    return Effect.of("r", row, (r, f"{r}_low", f"{r}_high", p))


def checked_r(frame: pd.DataFrame) -> pd.Series:
    """Each row's r by the strictest comparison that could be made."""
    return frame["r_beyond"].fillna(frame["r_within"]).fillna(frame["r"])


def strongest(frame: pd.DataFrame) -> pd.Series:
    return frame.iloc[int(np.argmax(checked_r(frame).abs()))]


def rivals_in_words(rivals: pd.DataFrame) -> list[str]:
    """One sentence, or none if the rivals could not be tested."""
    parts = [f"{row.rival} {row.auroc:.3f}" for row in rivals.dropna(subset="auroc").itertuples()]
    return [f"The cheap rivals alone have these AUROCs: {', '.join(parts)}."] if parts else []


def _check_units(cache: Cache, known: Known, least: int) -> None:
    counts = [len(np.unique(cache.units[side])) for side in (known, ~known)]
    if min(counts) < least:
        raise NotTestableError(
            f"Counting repeats, rewordings and each named group once, there are {counts[0]} {cache.names[0]} and "
            f"{counts[1]} {cache.names[1]} questions, and this needs at least {least} of each. Add other questions."
        )
