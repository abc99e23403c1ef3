"""How much a linear probe can read at each site, by default before and after the answer."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from plotly.graph_objects import Figure
from torch import Tensor

from metalocus.analysis.groups import Groups, rivals_in_words, site_frame, sites_with_values
from metalocus.analysis.ridge import FOLDS, Ridge, fit_ridge, folds_of
from metalocus.cache.cache import Cache, checked_position
from metalocus.console import in_a_list
from metalocus.errors import InputError
from metalocus.progress import ProgressBar
from metalocus.sites import EMBEDDING, RESIDUAL_KINDS, resid_post
from metalocus.stats import LEVEL, Effect, Known, Strata, Values, ratio, seeded, within_strata
from metalocus.views.depth import PLACES, probe_figure
from metalocus.views.result import Result

Direction = Float[Tensor, " d_model"]
# Every question trains the probes that score the others, which up to doubles the variance of out-of-fold statistics.
MOST_INFLATION = 2.0
NOISE_DRAWS = 16
STRONG = 0.9  # an AUROC that fails its test only for want of questions


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class ProbeSweep(Result):
    """`frame` has a row for each site and position, with out-of-fold AUROCs.

    `auroc_within` compares within categories. `auroc_beyond` also controls for the `rivals`, and is the check.
    """

    entropy: Effect
    """First-token entropy's AUROC on the same questions, within categories."""
    rivals: pd.DataFrame
    """How well prompt length, answer length and the embedding do alone, and probes of the embedding."""
    _cache: Cache
    _directions: dict[tuple[str, str], Direction] = field(default_factory=dict)

    def direction(self, layer: int | str, *, position: str = "prompt") -> Direction:
        """The probe's direction in raw residual units, pointing to Known, at any position that the cache holds.

        Its length is the distance between the two groups' means along it, so a step of 1 moves the probe's
        reading from the Unknown mean to the Known mean.
        """
        site, position = layer if isinstance(layer, str) else resid_post(layer), checked_position(position)
        if site not in self.frame["hook"].to_numpy():
            raise InputError(f"No probe was fitted at layer {layer!r}. See .frame for the sites.")
        if (site, position) in self._directions:
            return self._directions[site, position].clone()
        if position == "prompt":  # the default, so it may be an oversight
            swept = self.frame["position"][0]
            raise InputError(f"This sweep left out the prompt. Pass position={swept!r}, or sweep the prompt too.")
        states, known = self._cache.resid(site, position=position).numpy(), self._cache.labelled(least=0)[1]
        return _direction(fit_ridge(states, ~known[:, None], folds=None), states, known)

    def plot(self) -> Figure:
        return probe_figure(self.frame, self.entropy.value, self.rivals)


def probe_sweep(
    cache: Cache,
    *,
    layers: Sequence[int | str] | None = None,
    position: str | Sequence[str] = ("prompt", "answer"),
    by_category: bool = True,
    seed: int = 0,
) -> ProbeSweep:
    """Fit a five-fold linear probe for the label at each site, beside one for shuffled labels.

    Args:
        layers: Block numbers or hook names; by default every site in the cache.
        position: Which token to read, as in `Cache.resid`, or a list of them.
        by_category: Word the finding from AUROCs within categories, since a probe easily learns the topic.
        seed: The random seed of the folds, the shuffle and the permutation test.

    Example:
        >>> ml.probe_sweep(cache, layers=[20], position="subject").direction(20, position="subject").shape
        torch.Size([576])
    """
    positions = list(dict.fromkeys(map(checked_position, _listed(position, "position"))))
    each = {at: Groups.of(cache, by_category=by_category, least=FOLDS, position=at) for at in positions}
    groups = each[positions[0]]
    asked = cache.hooks if layers is None else list(dict.fromkeys(map(cache.site, _listed(layers, "layers"))))
    sites, notes = sites_with_values(groups.cache, asked)
    swept = {at: _sweep(own, sites, at, len(positions), seed) for at, own in each.items()}
    frame = pd.concat([own.frame for own in swept.values()], ignore_index=True)
    rivals = pd.concat([own.rivals for own in swept.values()]).drop_duplicates("rival", ignore_index=True)
    entropy = _auroc(_as_auroc(groups.within(groups.cache.column("entropy")[:, None])).iloc[0], "auroc_within")

    is_residual = frame["kind"].isin(RESIDUAL_KINDS)
    main, extra = (frame[is_residual], frame[~is_residual]) if is_residual.any() else (frame, frame[:0])
    caveats = [
        *groups.notes,
        *notes,
        *rivals_in_words(rivals),
        "The best site is picked after the fact, so its AUROC is a little high. That of fit_abstainer is not.",
        "With shuffled labels, AUROC runs from {:.3f} to {:.3f}.".format(*frame["shuffled_auroc"].agg(["min", "max"])),
    ]
    for kind, rows in extra[extra["position"] == positions[0]].groupby("kind"):
        caveats.append(f"On {kind} {PLACES[positions[0]]}, a probe {_best(rows)}.")
    return ProbeSweep(
        frame=frame,
        finding=_finding(groups, main, entropy, rivals),
        caveats=tuple(caveats),
        entropy=entropy,
        rivals=rivals,
        _cache=groups.cache,
        _directions={(site, at): direction for at, own in swept.items() for site, direction in own.directions.items()},
    )


@dataclass(frozen=True)
class _AtPosition:
    """One position's part of a sweep."""

    frame: pd.DataFrame
    rivals: pd.DataFrame
    directions: dict[str, Direction]


def _sweep(groups: Groups, sites: list[str], position: str, n_positions: int, seed: int) -> _AtPosition:
    """A probe learns each category's accuracy from the other folds, which runs against the held-out labels.

    So `auroc_within` ranks within each fold. Matching leaves too few questions for that, so the probe behind
    `auroc_beyond` is taught only how a question differs from its category.
    """
    cache, known = groups.cache, groups.known
    folds, shuffled = folds_of(cache, known, seed), _shuffled(groups, seed)
    by_fold, own_fold = groups.strata * FOLDS + folds, (np.arange(len(folds)), folds)
    centred = np.column_stack([_centred(~known, groups.strata, folds != fold) for fold in range(FOLDS)])

    rival, embedding = (
        f"a probe of the {position.replace('_', ' ')}'s embedding",
        cache.resid(EMBEDDING, position=position).numpy(),
    )
    of_embedding = fit_ridge(embedding, centred, folds).held_out[own_fold]
    alone = groups.within(of_embedding[:, None], strata=by_fold, inflation=MOST_INFLATION)
    rivals = pd.concat([groups.rivals, alone.assign(rival=rival, auroc=(1 + alone["r_within"]) / 2)])
    groups = replace(groups, rival_values=groups.rival_values.assign(**{rival: of_embedding}))

    targets = np.column_stack([~known, ~shuffled, centred, _label_parts(groups, seed)])
    columns, inflation, directions = [], [], {}
    for site in ProgressBar(sites, desc=f"Probing {PLACES[position]}", unit=" sites", delay=2):
        states = cache.resid(site, position=position).numpy()
        ridge = fit_ridge(states, targets, folds)
        of_labels, of_centred, of_parts = np.hsplit(ridge.held_out, [2, 2 + FOLDS])
        columns.append([*of_labels.T, of_centred[own_fold], states.var(axis=1)])
        inflation.append(_inflation(of_parts, groups))
        directions[site] = _direction(ridge, states, known)
    scores, control, checked, variance = np.transpose(columns, (1, 2, 0))

    one_stratum, adjusted = np.zeros_like(folds), {"adjust": True, "families": n_positions, "seed": seed}
    pooled = within_strata(scores, known, one_stratum, units=groups.units, inflation=MOST_INFLATION)
    tests = [
        pooled[["r", "low", "high"]].set_axis(["r", "r_low", "r_high"], axis=1),
        groups.within(scores, strata=by_fold, inflation=MOST_INFLATION, **adjusted),
        groups.beyond(checked, inflation=np.array(inflation), **adjusted),
    ]
    frame = site_frame(cache, sites).assign(position=position).join(list(map(_as_auroc, tests)))
    frame["n_matched"] = groups.is_matched.sum()
    frame["passes"] = (frame["p_beyond_adjusted"] <= LEVEL) & (frame["auroc_beyond"] > 0.5)
    frame["shuffled_auroc"] = (1 + within_strata(control, shuffled, one_stratum)["r"]) / 2
    frame["variance_auroc"] = (1 + groups.within(variance)["r_within"].abs()) / 2
    return _AtPosition(frame, rivals, directions)


def _centred(labels: Known, strata: Strata, among: np.ndarray | bool = True) -> Float[np.ndarray, " question"]:
    """Each label minus its stratum's mean, which is taken over the questions `among`."""
    return labels - pd.Series(np.where(among, labels, np.nan)).groupby(strata).transform("mean").fillna(0).to_numpy()


def _label_parts(groups: Groups, seed: int) -> Values:
    """Targets for `_inflation`: the label's part between matched strata, then its part within, with random signs."""
    in_category, in_stratum = (_centred(~groups.known, strata) for strata in (groups.strata, groups.matched))
    signs = seeded(seed).choice([-1, 1], (groups.units.max() + 1, NOISE_DRAWS))[groups.units]
    return np.column_stack([in_category - in_stratum, in_stratum[:, None] * signs])


def _inflation(learned: Values, groups: Groups) -> float:
    """How much the folds' dependence widens the matched test, from probes that `learned` the label's parts.

    A probe is linear in its labels. The test takes each stratum's share of them as given, so what a probe learns
    from those shares is as good as a fixed score. Only what it learns from the rest has its variance doubled.
    """
    scores, strata = pd.DataFrame(learned[groups.is_matched]), groups.matched[groups.is_matched]
    from_shares, *from_noise = ((scores - scores.groupby(strata).transform("mean")) ** 2).sum()
    return 1 + float(np.nan_to_num(ratio(np.mean(from_noise), np.mean(from_noise) + from_shares), nan=1))


def _direction(ridge: Ridge, states: Float[np.ndarray, "question width"], known: Known) -> Direction:
    unit = ridge.weight[:, 0] / (np.linalg.norm(ridge.weight[:, 0]) or 1)
    return torch.from_numpy(unit * (unit @ (states[known].mean(0) - states[~known].mean(0)))).float()


def _shuffled(groups: Groups, seed: int) -> Known:
    """Each unit takes another's label. If that would leave one label only, the questions are shuffled singly."""
    first = np.unique(groups.units, return_index=True)[1]
    by_unit = seeded(seed).permutation(groups.known[first])[groups.units]
    return by_unit if 0 < by_unit.sum() < len(by_unit) else seeded(seed).permutation(groups.known)


def _listed(given: object, name: str) -> list:
    if not (values := np.atleast_1d(np.array(given, dtype=object)).tolist()):
        raise InputError(f"{name} is empty. Give at least one, or leave it out.")
    return values


def _as_auroc(test: pd.DataFrame) -> pd.DataFrame:
    """The same table with each r as an AUROC."""
    r = test.filter(regex="^r")
    return ((1 + r) / 2).rename(columns=lambda name: f"auroc{name[1:]}").join(test.drop(columns=r.columns))


def _auroc(row: pd.Series, column: str, suffix: str = "") -> Effect:
    return Effect.of("AUROC", row, (column, f"{column}_low{suffix}", f"{column}_high{suffix}"))


def _finding(groups: Groups, frame: pd.DataFrame, entropy: Effect, rivals: pd.DataFrame) -> str:
    if frame["auroc_beyond"].isna().all():
        return " ".join([groups.untestable(), *rivals_in_words(rivals)])
    best = rivals.loc[rivals["auroc"].idxmax()]
    by_position = [
        f"{PLACES[str(position)].capitalize()}, it {_best(rows)}."
        for position, rows in frame.groupby("position", sort=False)
    ]
    if places := [PLACES[position] for position in frame["position"][frame["passes"]].unique()]:
        opening = f"A linear probe can tell {groups.first_in_words} from {groups.names[1]} ones {in_a_list(places)}."
    else:
        opening = f"A linear probe is not shown to tell {groups.first_in_words} from {groups.names[1]} ones."
    return (
        f"{opening} {' '.join(by_position)} {groups.method_in_words} Without those controls, first-token entropy has "
        f"{entropy}, and the strongest of the controls, {best['rival']}, has {best['auroc']:.3f}."
    )


def _best(rows: pd.DataFrame) -> str:
    """The best site that passes, or else the best of all, with the interval that holds for all sites at once."""
    if rows["auroc_beyond"].isna().all():
        return "cannot be tested, as the groups do not overlap in what is controlled for"
    top = rows.sort_values(["passes", "auroc_beyond", "auroc"], ascending=False, kind="stable").iloc[0]
    checked = _auroc(top, "auroc_beyond", "_adjusted")
    if not top["passes"] and checked.value >= STRONG:
        return f"reaches {checked}, but on only {top['n_matched']} comparable questions, too few to rule out chance"
    if not top["passes"]:
        return f"is not shown to beat chance (at best {checked})"
    place = f"the {top['kind'].replace('_', ' ')}" if pd.isna(top["layer"]) else f"block {top['layer']}"
    return f"does best at {place} ({checked}; without the controls, {_auroc(top, 'auroc_within').interval})"
