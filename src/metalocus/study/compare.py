"""Several caches on one axis of relative depth, and paired on the questions that they share."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd
from plotly.graph_objects import Figure

from metalocus.analysis.groups import RIVALS, Groups, checked_cache
from metalocus.analysis.variance import VarianceSweep, variance_sweep
from metalocus.cache.cache import NAMES, Cache
from metalocus.console import in_a_list
from metalocus.errors import InputError, NotTestableError, warn
from metalocus.questions.keys import setting_of
from metalocus.sites import resid_post
from metalocus.stats import LEVEL, Effect, Weights, percentile_interval, resamples, weighted_r
from metalocus.views.depth import comparison_figure
from metalocus.views.result import Result, blocks_in_words

PAIRED = ["name", "measure", "depth", "reference_layer", "layer", "difference", "low", "high"]
FLIPS = ["question", "answer_reference", "known_reference", "answer", "known"]


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Comparison(Result):
    """`frame` has each cache's variance sweep, a row for each block, with its relative `depth`."""

    summary: pd.DataFrame
    """A row for each cache: its size, accuracy, entropy effect and locus, and the AUROC of each control."""
    paired: pd.DataFrame
    """Each cache's r minus the first cache's, on shared questions: for entropy, and for variance at each depth."""
    flips: pd.DataFrame
    """The shared questions whose label differs from the first cache's."""
    _second_group: str

    def plot(self) -> Figure:
        return comparison_figure(self.frame, self.summary, self._second_group)


def compare(caches: Mapping[str, Cache], *, seed: int = 0) -> Comparison:
    """Compare caches by name, as in `{"base": cache, "tuned": other}`. The first is the reference.

    Example:
        >>> first, second = cache.split(0.5)
        >>> ml.compare({"first": first, "second": second}).summary["name"].tolist()
        ['first', 'second']
    """
    if not isinstance(caches, Mapping) or len(caches) < 2:
        raise InputError("compare takes two or more caches by name, as in {'base': cache, 'tuned': other}.")
    sweeps, summary, words, has_locus = [], [], [], {}
    for name, cache in caches.items():
        try:
            groups, sweep = Groups.of(checked_cache(cache)), variance_sweep(cache, seed=seed)
        except NotTestableError as error:
            raise NotTestableError(f"{name}: {error}") from None
        blocks = sweep.frame[sweep.frame["kind"] == "resid_post"]
        sweeps.append(blocks.assign(name=name, depth=(blocks["layer"].astype(float) + 1) / len(blocks)))
        summary.append({"name": name, **_summary(cache, groups, sweep)})
        has_locus[name] = _has_locus(sweep, blocks, len(caches))
        words += _locus_in_words(name, sweep, blocks, len(caches))

    (first, reference), *others = caches.items()
    paired, flips = [], []
    caveats = [
        f"The test of each cache's variance controls for {RIVALS}. Differences between two caches' effect sizes are "
        "within categories, and do not."
    ]
    for name, cache in caches.items():
        if count := cache.ungraded.sum():
            caveats.append(
                f"{count:,} of {name}'s answers could not be graded. Its accuracy counts them as wrong, and all else "
                "leaves them out."
            )
    for name, cache in others:
        if cache.manifest.identity()["prompt"] != reference.manifest.identity()["prompt"]:
            caveats.append(f"{name} and {first} have different prompts, so a difference may come from the prompt.")
            warn(caveats[-1])
        both = _labelled(reference).merge(_labelled(cache), on=["question", "setting"], suffixes=("_reference", ""))
        changed = both[both["known"] != both["known_reference"]]
        flips.append(changed[FLIPS].assign(name=name))
        if both.empty:
            words.append(f"{name} shares no labelled question with {first}.")
            continue
        sentence = _flips_in_words(both, first, name, cache.names)
        if min(both["known"].nunique(), both["known_reference"].nunique()) == 2:
            rows = _paired(name, reference[both["row_reference"].to_numpy()], cache[both["row"].to_numpy()], seed)
            paired += rows
            sentence += f". Its effect size for entropy, minus {first}'s, is {Effect('r', *rows[0][-3:]).interval}"
        words.append(sentence + ".")
    return Comparison(
        frame=pd.concat(sweeps, ignore_index=True),
        finding=" ".join([_opening(has_locus), *words]),
        caveats=tuple(caveats),
        summary=pd.DataFrame(summary),
        paired=pd.DataFrame(paired, columns=PAIRED),
        flips=pd.concat(flips, ignore_index=True),
        _second_group=" or ".join(dict.fromkeys(cache.names[1] for cache in caches.values())),
    )


def _summary(cache: Cache, groups: Groups, sweep: VarianceSweep) -> dict[str, object]:
    entropy, ends = groups.compare(groups.cache.column("entropy")[:, None]).iloc[0], ("", "_low", "_high")
    return {
        "model": groups.cache.manifest.model,
        "questions": len(groups.known),
        "accuracy": groups.known.sum() / (len(groups.known) + cache.ungraded.sum()),
        **{f"entropy_r{end}": entropy[f"r_within{end}"] for end in ends},
        "locus": sweep.locus,
        "peak": sweep.peak,
        **{f"entropy_r_beyond{end}": entropy[f"r_beyond{end}"] for end in ends},
        **{f"{row.rival.replace(' ', '_')}_auroc": row.auroc for row in groups.rivals.itertuples()},
    }


def _has_locus(sweep: VarianceSweep, blocks: pd.DataFrame, n_caches: int) -> bool:
    """Each cache is one more chance of a false locus, so they share the level."""
    return bool(sweep.locus) and blocks["p_beyond_adjusted"][blocks["passes"]].min() <= LEVEL / n_caches


def _locus_in_words(name: str, sweep: VarianceSweep, blocks: pd.DataFrame, n_caches: int) -> list[str]:
    if not sweep.locus:
        return []
    if not _has_locus(sweep, blocks, n_caches):
        return [f"In {name} it would pass the test alone, but not once p allows for {n_caches} caches."]
    return [
        f"In {name} it differs at {blocks_in_words(sweep.locus)}, and most at {(sweep.peak + 1) / len(blocks):.0%} of "
        f"the model's depth (effect size {sweep.beyond})."
    ]


def _opening(has_locus: Mapping[str, bool]) -> str:
    shown, others = ([str(name) for name in has_locus if has_locus[name] == side] for side in (True, False))
    variance, between = "The residual stream's variance", "between the two groups of questions"
    if not shown:
        return f"{variance} is not shown to differ {between} in {in_a_list(others, 'or')}."
    but = f", but is not shown to in {in_a_list(others, 'or')}" if others else ""
    return f"{variance} differs {between} in {in_a_list(shown)}{but}."


def _labelled(cache: Cache) -> pd.DataFrame:
    """A row for each distinct question. Of one that has several supplied responses, the same is taken in any order."""
    frame = cache.frame[["question", "answer", "known"]].reset_index(names="row")
    frame["setting"] = [setting_of(question, cache.prompt) for question in cache.questions]
    frame["is_given"] = cache.has_given_label | (cache.names != NAMES)
    ordered = frame.dropna(subset="known").sort_values(["answer", "known"], kind="stable")
    return ordered.drop_duplicates(["question", "setting"]).sort_index()


def _flips_in_words(both: pd.DataFrame, first: str, name: str, names: tuple[str, str]) -> str:
    """Labels that were given, and are the same on both sides, are fixed: no model could have turned them."""
    differs, is_given = both["known"] != both["known_reference"], both["is_given"] | both["is_given_reference"]
    n_fixed = 0 if (differs & is_given).any() else is_given.sum()
    if n_fixed == len(both):
        return f"{name} shares {len(both):,} questions with {first}, and their labels are fixed"
    gains, losses = (both[differs][side].sum() for side in ("known", "known_reference"))
    return (
        f"Of {len(both) - n_fixed:,} questions shared with {first}{' whose labels are not fixed' if n_fixed else ''}, "
        f"{name} turns {gains:,} from {names[1]} to {names[0]} and {losses:,} the other way"
    )


def _paired(name: str, reference: Cache, other: Cache, seed: int) -> list[tuple]:
    """Each cache keeps its own labels. One bootstrap over units serves both, which pairs them."""
    counts = [cache.manifest.n_layers for cache in (reference, other)]
    depths = np.arange(1, counts[0] + 1) / counts[0]
    layers = [np.maximum(np.round(depths * count).astype(int) - 1, 0) for count in counts]
    sides = []
    for cache, blocks in zip((reference, other), layers, strict=True):
        variance = cache.tensor("summary/variance").numpy()[:, [cache.hooks.index(resid_post(b)) for b in blocks]]
        sides.append((Groups.of(cache, least=1), [cache.column("entropy"), *variance.T]))

    def differences(weights: Weights) -> np.ndarray:
        before, after = (np.array([weighted_r(v, g.known, weights, g.strata) for v in values]) for g, values in sides)
        return after - before

    units = min(reference.units, other.units, key=np.max)  # one cache may name groups that the other does not
    share = 1 / np.bincount(units)[units]
    values = differences(share[None])[:, 0]
    draws = np.hstack([differences(share * counts) for counts in resamples(len(units), units=units, seed=seed)])
    places = [
        ("entropy", np.nan, np.nan, np.nan),
        *(("variance", *place) for place in zip(depths, *layers, strict=True)),
    ]
    return [
        (name, *place, value, *percentile_interval(draw))
        for place, value, draw in zip(places, values, draws, strict=True)
    ]
