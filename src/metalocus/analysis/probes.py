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

from metalocus.analysis.groups import CONFOUNDED, Groups
from metalocus.analysis.result import Result
from metalocus.analysis.ridge import FOLDS, fit_ridge, folds_of
from metalocus.analysis.variance import site_frame
from metalocus.cache.cache import Cache
from metalocus.errors import InputError
from metalocus.sites import RESIDUAL_KINDS, resid_post
from metalocus.stats import LEVEL, Effect, Strata, Values, rank_biserial, seeded
from metalocus.views.depth import probe_figure

POSITIONS = ("prompt", "answer")


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class ProbeSweep(Result):
    """`frame` has a row for each site and position. Its AUROCs are out of fold; `auroc_within` is the check."""

    entropy: Effect
    """First-token entropy's AUROC on the same questions, within categories."""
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
        return probe_figure(self.frame, self.entropy.value)


def probe_sweep(
    cache: Cache, *, layers: Sequence[int | str] | None = None, by_category: bool = True, seed: int = 0
) -> ProbeSweep:
    """Fit a five-fold linear probe for the label at each site, beside one for shuffled labels.

    Args:
        layers: Block numbers or hook names; by default every site in the cache.
        by_category: Word the finding from AUROCs within categories, since a probe easily learns the topic.
        seed: Of the folds and the shuffle.
    """
    groups = Groups.of(cache, by_category=by_category, least=FOLDS)
    view, known = groups.cache, groups.known
    sites = (
        view.hooks if layers is None else list(dict.fromkeys(map(view.site, np.atleast_1d(np.array(layers, object)))))
    )
    if not sites:
        raise InputError("layers is empty. Give block numbers or hook names, or leave it out.")
    folds = folds_of(view.identities, known, seed)
    shuffled = seeded(seed).permutation(known)
    targets = np.stack([~known, ~shuffled], axis=1).astype(float)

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
    frame = frame.join(_aurocs(groups, real, folds))
    frame["shuffled_auroc"] = (1 + rank_biserial(control, shuffled)["r"]) / 2
    variance = groups.compare(view.tensor("summary/variance").numpy()[:, [view.hooks.index(site) for site in sites]])
    frame["variance_auroc"] = ((1 + variance["r_within"].abs()) / 2).reindex(frame.index)
    row = groups.compare(view.column("entropy")[:, None]).iloc[0]
    entropy = Effect("AUROC", *((1 + float(row[f"r_within{end}"])) / 2 for end in ("", "_low", "_high")))

    caveats = [
        *groups.caveats,
        "The best site is picked after the fact, so its AUROC is a little high; fit_abstainer gives an honest one.",
        "With shuffled labels, AUROC runs from {:.3f} to {:.3f}.".format(*frame["shuffled_auroc"].agg(["min", "max"])),
    ]
    if np.isnan(entropy.value):
        finding = CONFOUNDED
    elif frame["auroc_within"].isna().all():
        finding = "No fold holds both groups of one category. Add questions, or pass by_category=False."
    else:
        residual = frame["kind"].isin(RESIDUAL_KINDS)
        main = frame[residual] if residual.any() else frame
        before, after = (_best(main[main["position"] == position]) for position in POSITIONS)
        finding = (
            f"Before the answer, a linear probe {before}; after the answer, it {after}. "
            f"First-token entropy has {entropy}. All are {groups.scope}."
        )
        extra = frame[~residual & (frame["position"] == "prompt")]
        caveats += [f"On {kind} before the answer, a probe {_best(rows)}." for kind, rows in extra.groupby("kind")]
    return ProbeSweep(frame=frame, finding=finding, caveats=tuple(caveats), entropy=entropy, _directions=directions)


def _aurocs(groups: Groups, scores: Values, folds: Strata) -> pd.DataFrame:
    """Out-of-fold scores need two corrections.

    A probe learns each category's accuracy from the other folds, which runs against the held-out labels, so the
    check ranks within each fold too. And every question trains the probes that score the others, which up to
    doubles the variance, so intervals and tests allow for twice that of fixed scores.
    """
    tests, columns = groups.compare(scores, strata=groups.strata * FOLDS + folds), {}
    for scope in ("", "_within"):
        r = tests[f"r{scope}"]
        for end in ("", "_low", "_high"):
            columns[f"auroc{scope}{end}"] = (1 + (r + np.sqrt(2) * (tests[f"r{scope}{end}"] - r)).clip(-1, 1)) / 2
    p = 2 * norm.sf(norm.isf(tests["p_within"] / 2) / np.sqrt(2))
    return pd.DataFrame(columns).assign(p_adjusted=np.minimum(1, p * len(p)))


def _place(site: pd.Series) -> str:
    return f"the {site['kind'].replace('_', ' ')}" if pd.isna(site["layer"]) else f"block {site['layer']}"


def _best(rows: pd.DataFrame) -> str:
    top = rows.loc[rows["auroc_within"].idxmax()]
    effect = Effect("AUROC", top["auroc_within"], top["auroc_within_low"], top["auroc_within_high"])
    if top["p_adjusted"] <= LEVEL and effect.value > 0.5:
        return f"does best at {_place(top)} ({effect})"
    return f"does no better than chance (at best {effect})"
