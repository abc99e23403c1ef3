"""How much a linear probe can read at each site, before and after the answer."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from plotly.graph_objects import Figure
from scipy.stats import norm
from torch import Tensor
from tqdm.auto import tqdm

from metalocus.analysis.groups import CONFOUNDED, RIVALS, SEPARATED, Groups, rivals_in_words
from metalocus.analysis.ridge import FOLDS, fit_ridge, folds_of
from metalocus.analysis.variance import site_frame
from metalocus.cache.cache import Cache
from metalocus.errors import InputError
from metalocus.sites import RESIDUAL_KINDS, resid_post
from metalocus.stats import LEVEL, Effect, Known, Strata, Values, rank_biserial, seeded, within_strata
from metalocus.views.depth import probe_figure
from metalocus.views.result import Result

POSITIONS = ("prompt", "answer")
# Every question trains the probes that score the others, which up to doubles the variance of out-of-fold statistics.
DEPENDENCE = np.sqrt(2)


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class ProbeSweep(Result):
    """`frame` has a row for each site and position, with out-of-fold AUROCs.

    `auroc_within` compares within categories. `auroc_beyond` also allows for the cheap rivals, and is the check.
    """

    entropy: Effect
    """First-token entropy's AUROC on the same questions, within categories."""
    rivals: pd.DataFrame
    """How well prompt length, answer length and the embedding do alone, and probes of the embedding."""
    _directions: dict[tuple[str, str], Float[Tensor, " d_model"]] = field(default_factory=dict)

    def direction(self, layer: int | str, *, position: str = "prompt") -> Float[Tensor, " d_model"]:
        """The probe's direction in raw residual units, pointing to Known.

        Its length is the distance between the two groups' means along it, so a step of 1 moves the probe's
        reading from the Unknown mean to the Known mean.
        """
        key = (layer if isinstance(layer, str) else resid_post(layer), position)
        if key not in self._directions:
            raise InputError(
                f"No probe was fitted at layer {layer!r}, position {position!r}. See .frame for the sites."
            )
        return self._directions[key].clone()

    def plot(self) -> Figure:
        return probe_figure(self.frame, self.entropy.value, self.rivals)


def probe_sweep(
    cache: Cache, *, layers: Sequence[int | str] | None = None, by_category: bool = True, seed: int = 0
) -> ProbeSweep:
    """Fit a five-fold linear probe for the label at each site, beside one for shuffled labels.

    Args:
        layers: Block numbers or hook names; by default every site in the cache.
        by_category: Word the finding from AUROCs within categories, since a probe easily learns the topic.
        seed: Of the folds and the shuffle.

    Example:
        >>> ml.probe_sweep(cache, layers=[20]).direction(20).shape
        torch.Size([576])
    """
    groups = Groups.of(cache, by_category=by_category, least=FOLDS)
    view, known = groups.cache, groups.known
    sites = (
        view.hooks if layers is None else list(dict.fromkeys(map(view.site, np.atleast_1d(np.array(layers, object)))))
    )
    if not sites:
        raise InputError("layers is empty. Give block numbers or hook names, or leave it out.")
    folds, shuffled = folds_of(view, known, seed), _shuffled(groups, seed)
    targets = np.stack([~known, ~shuffled], axis=1).astype(float)
    embeddings = (view.resid(view.hooks[0], position=position).numpy() for position in POSITIONS)
    embedded = np.column_stack([fit_ridge(x, targets, folds).held_out[:, 0] for x in embeddings])

    scores, directions = [], {}
    for position, site in tqdm([(p, s) for p in POSITIONS for s in sites], desc="Probing", unit=" sites", delay=2):
        x = view.resid(site, position=position).numpy()
        ridge = fit_ridge(x, targets, folds)
        unit = ridge.weight[:, 0] / (np.linalg.norm(ridge.weight[:, 0]) or 1)
        directions[site, position] = torch.from_numpy(unit * (unit @ (x[known].mean(0) - x[~known].mean(0)))).float()
        scores.append(ridge.held_out)
    real, control = np.stack(scores, axis=2).swapaxes(0, 1)

    where = site_frame(sites, view.manifest.n_layers)
    frame = pd.concat([where.assign(position=position) for position in POSITIONS], ignore_index=True)
    frame = frame.join(_aurocs(groups, real, embedded, folds))
    frame["shuffled_auroc"] = (1 + rank_biserial(control, shuffled)["r"]) / 2
    variance = groups.within(view.tensor("summary/variance").numpy()[:, [view.hooks.index(site) for site in sites]])
    frame["variance_auroc"] = ((1 + variance["r_within"].abs()) / 2).reindex(frame.index)
    row = groups.within(view.column("entropy")[:, None]).iloc[0]
    entropy = Effect("AUROC", *((1 + float(row[f"r_within{end}"])) / 2 for end in ("", "_low", "_high")))

    rivals = pd.concat([groups.rivals, _embedding_rivals(groups, embedded, folds)], ignore_index=True)

    caveats = [
        *groups.notes,
        *rivals_in_words(rivals),
        "The best site is picked after the fact, so its AUROC is a little high; fit_abstainer gives an honest one.",
        "With shuffled labels, AUROC runs from {:.3f} to {:.3f}.".format(*frame["shuffled_auroc"].agg(["min", "max"])),
    ]
    if np.isnan(entropy.value):
        finding = CONFOUNDED
    elif frame["auroc_within"].isna().all():
        finding = "No fold holds both groups of one category. Add questions, or pass by_category=False."
    elif frame["auroc_beyond"].isna().any():
        finding = " ".join([SEPARATED, *rivals_in_words(rivals)])
    else:
        residual = frame["kind"].isin(RESIDUAL_KINDS)
        main = frame[residual] if residual.any() else frame
        best = rivals.loc[rivals["auroc"].idxmax()]
        before, after = (_best(main[main["position"] == position]) for position in POSITIONS)
        finding = (
            f"Before the answer, a linear probe {before}; after the answer, it {after}. "
            f"First-token entropy has {entropy}. All are {groups.scope}. The cheap rivals are {RIVALS}; the best, "
            f"{best['rival']}, has AUROC {best['auroc']:.3f} alone."
        )
        extra = frame[~residual & (frame["position"] == "prompt")]
        caveats += [f"On {kind} before the answer, a probe {_best(rows)}." for kind, rows in extra.groupby("kind")]
    return ProbeSweep(
        frame=frame, finding=finding, caveats=tuple(caveats), entropy=entropy, rivals=rivals, _directions=directions
    )


def _shuffled(groups: Groups, seed: int) -> Known:
    """Each unit takes another's label. If that would leave one label only, the questions are shuffled singly."""
    first = np.unique(groups.units, return_index=True)[1]
    by_unit = seeded(seed).permutation(groups.known[first])[groups.units]
    return by_unit if 0 < by_unit.sum() < len(by_unit) else seeded(seed).permutation(groups.known)


def _aurocs(groups: Groups, scores: Values, embedded: Values, folds: Strata) -> pd.DataFrame:
    """`scores` has the prompt's sites and then the answer's. `embedded` has the embedding's probe at each of the two.

    A probe learns each category's accuracy from the other folds, which runs against the held-out labels, so the
    checks rank within each fold too.
    """
    strata = groups.strata * FOLDS + folds
    pooled = within_strata(scores, groups.known, strata * 0, units=groups.units)
    within = groups.within(scores, strata=strata)
    by_position = [
        groups.beyond(part, strata=strata, rivals=np.column_stack([groups.rival_values, embedded[:, : place + 1]]))
        for place, part in enumerate(np.hsplit(scores, len(POSITIONS)))
    ]
    beyond = pd.concat(by_position, ignore_index=True)

    columns = {}
    for name, (test, r) in {
        "auroc": (pooled, "r_within"),
        "auroc_within": (within, "r_within"),
        "auroc_beyond": (beyond, "r_beyond"),
    }.items():
        for end in ("", "_low", "_high"):
            columns[f"{name}{end}"] = (1 + _widened(test[r], test[f"{r}{end}"])) / 2
    for name, p in {"p_adjusted": within["p_within"], "p_beyond_adjusted": beyond["p_beyond"]}.items():
        columns[name] = np.minimum(1, _weakened(p) * len(p))
    return pd.DataFrame(columns)


def _embedding_rivals(groups: Groups, embedded: Values, folds: Strata) -> pd.DataFrame:
    test = groups.within(embedded, strata=groups.strata * FOLDS + folds)
    for end in ("r_within_low", "r_within_high"):
        test[end] = _widened(test["r_within"], test[end])
    names = [f"a probe of the {position}'s embedding" for position in POSITIONS]
    return test.assign(rival=names, p_within=_weakened(test["p_within"]), auroc=(1 + test["r_within"]) / 2)


def _widened(r: pd.Series, end: pd.Series) -> pd.Series:
    return (r + DEPENDENCE * (end - r)).clip(-1, 1)


def _weakened(p: pd.Series) -> np.ndarray:
    return 2 * norm.sf(norm.isf(p / 2) / DEPENDENCE)


def _place(site: pd.Series) -> str:
    return f"the {site['kind'].replace('_', ' ')}" if pd.isna(site["layer"]) else f"block {site['layer']}"


def _auroc(row: pd.Series, column: str) -> Effect:
    return Effect("AUROC", row[column], row[f"{column}_low"], row[f"{column}_high"])


def _best(rows: pd.DataFrame) -> str:
    passing = rows[(rows["p_beyond_adjusted"] <= LEVEL) & (rows["auroc_beyond"] > 0.5)]
    if len(passing):
        top = passing.loc[passing["auroc_beyond"].idxmax()]
        left = f"{top['auroc_beyond']:.3f} [{top['auroc_beyond_low']:.3f}, {top['auroc_beyond_high']:.3f}]"
        return f"does best at {_place(top)} ({_auroc(top, 'auroc_within')}, and {left} beyond the cheap rivals)"
    top = rows.loc[rows["auroc_beyond"].idxmax()]
    if top["auroc_beyond_low"] > 0.5:
        return f"is not shown to beat the cheap rivals, as its {_auroc(top, 'auroc_beyond')} is the best of many sites"
    return f"is not shown to beat the cheap rivals (at best {_auroc(top, 'auroc_beyond')} beyond them)"
