"""The five scores. Each is fitted plain data, and is higher where a wrong answer is likelier."""

from dataclasses import dataclass, field, replace

import numpy as np
from jaxtyping import Float
from sklearn.metrics import roc_auc_score

from metalocus.abstain.probes import POSITIONS, RECIPE, fit_probes, probe_scores, probe_sites, spread
from metalocus.abstain.signals import Signals
from metalocus.abstain.thresholds import Scores, best_gate
from metalocus.analysis.groups import Groups, checked_r
from metalocus.analysis.ridge import FOLDS
from metalocus.analysis.variance import variance_sweep
from metalocus.cache.cache import Cache
from metalocus.sites import resid_post
from metalocus.stats import Known
from metalocus.views.result import blocks_in_words

METHODS = ("entropy", "kl_score", "or_gate", "probe", "answer_probe")


@dataclass(frozen=True)
class Scorer:
    """
    Attributes:
        blocks: Whose variance is the hidden-state signal: the locus, or else the strongest block.
        signs: For each of them, +1 where Known had the higher variance, as equation 4 assumes, and −1 elsewhere.
        probe_sites: Where the probes read.
        recipe: Which inputs the probes' numbers were fitted to.
        arrays: Every other fitted number.
    """

    method: str
    blocks: list[int]
    signs: list[int]
    locus_found: bool
    probe_sites: list[str] = field(default_factory=list)
    recipe: int = RECIPE
    arrays: dict[str, np.ndarray] = field(default_factory=dict)

    @property
    def positions(self) -> tuple[str, ...]:
        return POSITIONS[self.recipe].get(self.method, ())

    @property
    def reads_answer(self) -> bool:
        return self.method == "answer_probe"

    @property
    def sites(self) -> list[str]:
        """What a live score has to read."""
        return (
            [resid_post(block) for block in self.blocks] if self.method in ("kl_score", "or_gate") else self.probe_sites
        )

    def __call__(self, cache: Signals) -> Scores:
        arrays = self.arrays
        if self.method == "entropy":
            return cache.column("entropy")
        if self.positions:
            return probe_scores(cache, self.method, self.recipe, self.probe_sites, arrays)
        signals = self.signals(cache)
        if self.method == "kl_score":
            return (signals - arrays["mean"]) / arrays["scale"] @ arrays["mix"]
        return (_percentiles(signals, arrays["quantiles"]) - arrays["offsets"]).max(axis=1)

    def signals(self, cache: Signals) -> Float[np.ndarray, "question 2"]:
        """Entropy, and the mean variance over `blocks` signed so that higher points to Unknown."""
        columns = [cache.manifest.sites.index(resid_post(block)) for block in self.blocks]
        variance = cache.tensor("summary/variance").numpy()[:, columns].astype(np.float64)
        return np.stack([cache.column("entropy"), -(variance * self.signs).mean(axis=1)], axis=1)

    def describe(self) -> str:
        if self.method == "entropy":
            return "The score is first-token entropy."
        if self.positions:
            when = " and ".join({"prompt": "before", "answer": "after"}[position] for position in self.positions)
            return (
                f"The score joins output probabilities with probes of {len(self.sites) - 1} blocks {when} the answer."
            )
        signed = {sign: [b for b, s in zip(self.blocks, self.signs, strict=True) if s == sign] for sign in (1, -1)}
        reading = " and ".join(
            f"{'low' if sign > 0 else 'high'} variance at {blocks_in_words(blocks)}"
            for sign, blocks in signed.items()
            if blocks
        )
        words = f"High entropy and {reading} point to a wrong answer."
        if not self.locus_found:
            words += " The calibration questions showed no locus, so that is their strongest block."
        if self.method == "kl_score":
            words += (
                f" Entropy has weight {self.arrays['mix'][0]:.2f} in the paper's Knowledge Landscape score, which is "
                "not a Kullback-Leibler divergence."
            )
        return words


def fit_scorer(
    cache: Cache,
    others: list[Cache],
    method: str,
    *,
    tune_gate: bool,
    weight: float | None,
    fixed_sign: bool,
    seed: int,
) -> tuple[Scorer, Scores, Known]:
    """The scorer, with the labelled questions' scores (out of fold, for a probe) and labels."""
    groups = Groups.of(cache, least=FOLDS if method.endswith("probe") else 3)
    view, known = groups.cache, groups.known
    sweep = variance_sweep(view, seed=seed)
    blocks = sweep.locus or [sweep.peak]
    effects = sweep.frame.set_index("hook").loc[[resid_post(block) for block in blocks]]
    signs = [1 if fixed_sign or r <= 0 else -1 for r in checked_r(effects)]
    sites = probe_sites(method, view.manifest.n_layers) if method.endswith("probe") else []
    scorer = Scorer(method, blocks, signs, bool(sweep.locus), sites)
    if scorer.positions:
        fitted, scores = fit_probes([view, *others], method, sites, seed)
        return replace(scorer, arrays=fitted), scores, known

    signals, arrays = scorer.signals(view), scorer.arrays
    if method == "kl_score":
        arrays["mean"], arrays["scale"] = signals.mean(axis=0), spread(signals)
        if weight is None:  # of equally good weights, the one that trusts entropy most
            z = (signals - arrays["mean"]) / arrays["scale"]
            weight = max(np.linspace(1, 0, 21), key=lambda w: roc_auc_score(~known, z @ [w, 1 - w]))
        arrays["mix"] = np.array([weight, 1 - weight])
    elif method == "or_gate":
        arrays["quantiles"] = np.quantile(signals, np.linspace(0, 1, min(len(known), 1001)), axis=0)
        arrays["offsets"] = best_gate(_percentiles(signals, arrays["quantiles"]), known) if tune_gate else np.zeros(2)
    return scorer, scorer(view), known


def _percentiles(signals: np.ndarray, quantiles: np.ndarray) -> Float[np.ndarray, "question 2"]:
    grid = np.linspace(0, 1, len(quantiles))
    # A signal that never varied says nothing, and must not put every question at its top.
    return np.stack(
        [np.interp(s, q, grid) * (q[0] < q[-1]) for s, q in zip(signals.T, quantiles.T, strict=True)], axis=1
    )
