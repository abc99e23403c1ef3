"""The five scores, and how each is fitted. A fitted score is plain data, and is higher where an error is likelier."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

import numpy as np
from jaxtyping import Bool, Float
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from metalocus.abstain.signals import Signals, output_signals
from metalocus.abstain.thresholds import Scores, best_gate
from metalocus.analysis.groups import Groups, checked_r
from metalocus.analysis.ridge import FOLDS, fit_ridge, folds_of
from metalocus.analysis.variance import variance_sweep
from metalocus.cache.cache import Cache
from metalocus.errors import NotTestableError
from metalocus.sites import resid_post, residual_sites
from metalocus.views.result import blocks_in_words

METHODS = ("entropy", "kl_score", "or_gate", "probe", "answer_probe")
# Each probe's position and output signals. None reads how an answer ended, which means something else on each task.
PROBES = {
    "probe": ("prompt", ["entropy", "root_entropy", "varentropy", "top_logprob", "top_mass"]),
    "answer_probe": (
        "answer",
        ["root_mean_surprisal", "root_mean_entropy", "root_max_entropy", "root_entropy", "log_length"],
    ),
}
Columns = Float[np.ndarray, "question column"]


@dataclass(frozen=True)
class Scorer:
    """A fitted score. Call it on a cache, or on a batch that is being answered.

    Attributes:
        blocks: Whose variance is the paper's second signal: the locus, or else the strongest block. Entropy alone
            does not read it, and has none if it was fitted without labels.
        signs: For each of them, +1 where Known had the higher variance, as equation 4 assumes, and −1 elsewhere.
        probe_sites: Where the probes read.
        positions: At which tokens they read. Only the probes have any.
        outputs: The `output_signals` that their readings are weighed against.
        arrays: Every other fitted number.
    """

    method: str
    blocks: list[int] = field(default_factory=list)
    signs: list[int] = field(default_factory=list)
    locus_found: bool = False
    probe_sites: list[str] = field(default_factory=list)
    positions: list[str] = field(default_factory=list)
    outputs: list[str] = field(default_factory=list)
    arrays: dict[str, np.ndarray] = field(default_factory=dict)

    @property
    def reads_answer(self) -> bool:
        return "answer" in self.positions

    @property
    def sites(self) -> list[str]:
        """What a live score has to read."""
        return list(map(resid_post, self.blocks)) if self.method in ("kl_score", "or_gate") else self.probe_sites

    def __call__(self, signals: Signals) -> Scores:
        arrays = self.arrays
        if self.method == "entropy":
            return signals.column("entropy")
        if self.method == "kl_score":
            return (self.papers_signals(signals) - arrays["mean"]) / arrays["scale"] @ arrays["mix"]
        if self.method == "or_gate":
            return (_percentiles(self.papers_signals(signals), arrays["quantiles"]) - arrays["offsets"]).max(axis=1)
        readings = [self._reading(signals, position) for position in self.positions]
        inputs = np.column_stack([*readings, output_signals(signals, self.outputs)])
        return inputs @ arrays["stack_weight"] + arrays["stack_bias"]

    def variance(self, signals: Signals) -> Scores:
        """The mean variance over `blocks`, signed so that higher points to Unknown."""
        columns = [signals.manifest.sites.index(resid_post(block)) for block in self.blocks]
        return -(signals.tensor("summary/variance").numpy()[:, columns].astype(np.float64) * self.signs).mean(axis=1)

    def papers_signals(self, signals: Signals) -> Float[np.ndarray, "question 2"]:
        return np.column_stack([signals.column("entropy"), self.variance(signals)])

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
            words += " On the calibration questions no block's variance passed the test, so that is the best one."
        if self.method == "kl_score":
            words += (
                f" Entropy has weight {self.arrays['mix'][0]:.2f} in the paper's Knowledge Landscape score, which is "
                "not a Kullback-Leibler divergence."
            )
        return words

    def _reading(self, signals: Signals, position: str) -> Columns:
        weights = zip(self.probe_sites, self.arrays[f"{position}_weight"], strict=True)
        total = sum(signals.tensor(f"{position}/{site}").numpy() @ weight for site, weight in weights)
        return total + self.arrays[f"{position}_bias"]


def fit_scorer(
    cache: Cache,
    others: list[Cache],
    method: str,
    *,
    tune_gate: bool,
    weight: float | None,
    fixed_sign: bool,
    seed: int,
) -> tuple[Scorer, Scores]:
    """The scorer, and the scores of `cache`, which for a probe are out of fold.

    Every question must have a label, unless the method is entropy.
    """
    try:
        groups = Groups.of(cache, least=FOLDS if method in PROBES else 3)
    except NotTestableError:
        if method != "entropy":
            raise
        return Scorer(method), cache.column("entropy")
    sweep = variance_sweep(groups.cache, seed=seed)
    blocks = sweep.locus or [sweep.peak]
    effects = checked_r(sweep.frame.set_index("hook").loc[list(map(resid_post, blocks))])
    scorer = Scorer(method, blocks, [1 if fixed_sign or r <= 0 else -1 for r in effects], bool(sweep.locus))
    if method in PROBES:
        return _fit_probes(scorer, [cache, *others], seed)
    if method == "kl_score":
        scorer = replace(scorer, arrays=_fit_weighted_sum(scorer.papers_signals(cache), ~groups.known, weight))
    elif method == "or_gate":
        signals = scorer.papers_signals(cache)
        quantiles = np.quantile(signals, np.linspace(0, 1, min(len(cache), 1001)), axis=0)
        offsets = best_gate(_percentiles(signals, quantiles), groups.known) if tune_gate else np.zeros(2)
        scorer = replace(scorer, arrays={"quantiles": quantiles, "offsets": offsets})
    return scorer, scorer(cache)


def probe_sites(method: str, n_layers: int) -> list[str]:
    """The stream around each block that is read. After the answer, the middle blocks know the most."""
    first, last = (2 * n_layers // 5, n_layers) if method == "probe" else (n_layers // 3, -(-5 * n_layers // 6))
    return residual_sites(n_layers)[first : last + 1]


def own_confidence(cache: Cache) -> Columns:
    """What the probes learn beside the label: the probability of the whole answer, and the first token's certainty."""
    whole_answer = np.exp([logprobs.sum() for logprobs in cache.column("token_logprob")])
    return np.column_stack([whole_answer, np.exp(-cache.column("entropy"))])


def fit_logistic(inputs: Columns, wrong: Bool[np.ndarray, " question"]) -> tuple[np.ndarray, np.ndarray]:
    """The weights and bias that give the log-odds of a wrong answer, in the inputs' own units."""
    mean, scale = inputs.mean(axis=0), _spread(inputs)
    fitted: Any = LogisticRegression(C=0.3, max_iter=1000).fit((inputs - mean) / scale, wrong)
    weight = fitted.coef_[0] / scale
    return weight, fitted.intercept_ - mean @ weight


def _fit_probes(scorer: Scorer, caches: Sequence[Cache], seed: int) -> tuple[Scorer, Scores]:
    """A probe of what each block adds to the stream, and a logistic regression on their mean and the output signals.

    One probe is noisier than entropy, and probes of the stream itself mostly repeat each other, hence the mean over
    blocks. The probes learn the model's own confidence as well as the label. The regression can then take out the
    part of the label's probe that only repeats, with noise, what the output signals already say.
    """
    (position, outputs), sites = PROBES[scorer.method], probe_sites(scorer.method, caches[0].manifest.n_layers)
    labels = [cache.labelled(least=0)[1] for cache in caches]
    wrong = ~np.concatenate(labels)
    folds = np.concatenate([folds_of(cache, known, seed) for cache, known in zip(caches, labels, strict=True)])
    targets = np.column_stack([wrong, np.concatenate(list(map(own_confidence, caches)))])
    streams = (np.concatenate([cache.resid(site, position=position).numpy() for cache in caches]) for site in sites)
    fits = [fit_ridge(after - before, targets, folds) for before, after in pairwise(streams)]
    on_blocks = np.stack([fit.weight for fit in fits]) / len(fits)

    readings = np.mean([fit.held_out for fit in fits], axis=0)
    inputs = np.column_stack([readings, np.concatenate([output_signals(cache, outputs) for cache in caches])])
    weight, bias = fit_logistic(inputs, wrong)
    arrays = {
        f"{position}_weight": -np.diff(on_blocks, axis=0, prepend=0, append=0),  # the same probes, on the sites
        f"{position}_bias": np.mean([fit.bias for fit in fits], axis=0),
        "stack_weight": weight,
        "stack_bias": bias,
    }
    fitted = replace(scorer, probe_sites=sites, positions=[position], outputs=outputs, arrays=arrays)
    return fitted, inputs[: len(caches[0])] @ weight + bias


def _fit_weighted_sum(
    signals: Columns, wrong: Bool[np.ndarray, " question"], weight: float | None
) -> dict[str, np.ndarray]:
    """Equation 4. Of equally good weights, the default is the one that trusts entropy most."""
    mean, scale = signals.mean(axis=0), _spread(signals)
    if weight is None:
        weight = max(np.linspace(1, 0, 21), key=lambda w: roc_auc_score(wrong, (signals - mean) / scale @ [w, 1 - w]))
    return {"mean": mean, "scale": scale, "mix": np.array([weight, 1 - weight])}


def _spread(values: Columns) -> Float[np.ndarray, " column"]:
    """Infinite for a column that never varied, so that it comes to weigh nothing."""
    deviation = values.std(axis=0)
    return np.where(deviation > 1e-6 * np.abs(values).max(axis=0), deviation, np.inf)


def _percentiles(signals: Columns, quantiles: Columns) -> Columns:
    grid = np.linspace(0, 1, len(quantiles))
    # A signal that never varied says nothing, and must not put every question at its top.
    return np.stack(
        [np.interp(s, q, grid) * (q[0] < q[-1]) for s, q in zip(signals.T, quantiles.T, strict=True)], axis=1
    )
