"""The five scores. Each is fitted plain data, and is higher where a wrong answer is likelier."""

from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np
from jaxtyping import Float
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from metalocus.abstain.signals import Signals
from metalocus.abstain.thresholds import Scores, best_gate
from metalocus.analysis.groups import Groups, checked_r
from metalocus.analysis.ridge import FOLDS, fit_ridge, folds_of
from metalocus.analysis.variance import variance_sweep
from metalocus.cache.cache import Cache
from metalocus.sites import resid_post, residual_sites
from metalocus.stats import Known
from metalocus.views.result import blocks_in_words

METHODS = ("entropy", "kl_score", "or_gate", "probe", "answer_probe")
Readings = Float[np.ndarray, "question target"]


@dataclass(frozen=True)
class Scorer:
    """
    Attributes:
        blocks: Whose variance is the hidden-state signal: the locus, or else the strongest block.
        signs: For each of them, +1 where Known had the higher variance, as equation 4 assumes, and −1 elsewhere.
        probe_sites: Where the probes read.
        arrays: Every other fitted number.
    """

    method: str
    blocks: list[int]
    signs: list[int]
    locus_found: bool
    probe_sites: list[str] = field(default_factory=list)
    arrays: dict[str, np.ndarray] = field(default_factory=dict)

    @property
    def positions(self) -> tuple[str, ...]:
        return {"probe": ("prompt",), "answer_probe": ("prompt", "answer")}.get(self.method, ())

    @property
    def reads_answer(self) -> bool:
        return self.method == "answer_probe"

    @property
    def reads_attention(self) -> bool:
        return False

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
            readings = [self._reading(cache, position) for position in self.positions]
            return _stack_inputs(cache, readings) @ arrays["stack_weight"] + arrays["stack_bias"]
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
            when = "before and after" if self.method == "answer_probe" else "before"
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

    def _reading(self, cache: Signals, position: str) -> Readings:
        weights = zip(self.probe_sites, self.arrays[f"{position}_weight"], strict=True)
        total = sum(cache.tensor(f"{position}/{site}").numpy() @ weight for site, weight in weights)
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
) -> tuple[Scorer, Scores, Known]:
    """The scorer, with the labelled questions' scores (out of fold, for a probe) and labels."""
    groups = Groups.of(cache, least=FOLDS if method.endswith("probe") else 3)
    view, known = groups.cache, groups.known
    sweep = variance_sweep(view, seed=seed)
    blocks = sweep.locus or [sweep.peak]
    effects = sweep.frame.set_index("hook").loc[[resid_post(block) for block in blocks]]
    signs = [1 if fixed_sign or r <= 0 else -1 for r in checked_r(effects)]
    sites = _probe_sites(view) if method.endswith("probe") else []
    scorer = Scorer(method, blocks, signs, bool(sweep.locus), sites)
    if scorer.positions:
        return scorer, _fit_probes(scorer, view, known, seed), known

    signals, arrays = scorer.signals(view), scorer.arrays
    if method == "kl_score":
        arrays["mean"], arrays["scale"] = signals.mean(axis=0), _spread(signals)
        if weight is None:  # of equally good weights, the one that trusts entropy most
            z = (signals - arrays["mean"]) / arrays["scale"]
            weight = max(np.linspace(1, 0, 21), key=lambda w: roc_auc_score(~known, z @ [w, 1 - w]))
        arrays["mix"] = np.array([weight, 1 - weight])
    elif method == "or_gate":
        arrays["quantiles"] = np.quantile(signals, np.linspace(0, 1, min(len(known), 1001)), axis=0)
        arrays["offsets"] = best_gate(_percentiles(signals, arrays["quantiles"]), known) if tune_gate else np.zeros(2)
    return scorer, scorer(view), known


def _probe_sites(cache: Cache) -> list[str]:
    """The residual stream around each of the later three fifths of the blocks."""
    n_layers = cache.manifest.n_layers
    return residual_sites(n_layers)[2 * n_layers // 5 : -1]


def _fit_probes(scorer: Scorer, cache: Cache, known: Known, seed: int) -> Scores:
    """Average a probe of what each block adds to the stream, then weigh that against the output signals.

    One probe is noisier than entropy, and probes of the stream itself mostly repeat each other. A logistic
    regression does the weighing, from out-of-fold readings.

    The probes learn the model's own confidence as well as the label. The regression can then take out the part
    of the label's probe that only repeats, with noise, what the output signals already say.
    """
    folds = folds_of(cache, known, seed)
    answer_probability = np.exp([logprobs.sum() for logprobs in cache.column("token_logprob")])
    targets = np.column_stack([~known, answer_probability, np.exp(-cache.column("entropy"))])
    readings = []
    for position in scorer.positions:
        streams = (cache.resid(site, position=position).numpy() for site in scorer.probe_sites)
        fits = [fit_ridge(after - before, targets, folds) for before, after in pairwise(streams)]
        on_blocks = np.stack([fit.weight for fit in fits]) / len(fits)
        scorer.arrays[f"{position}_weight"] = -np.diff(on_blocks, axis=0, prepend=0, append=0)  # the same, on sites
        scorer.arrays[f"{position}_bias"] = np.mean([fit.bias for fit in fits], axis=0)
        readings.append(np.mean([fit.held_out for fit in fits], axis=0))
    inputs = _stack_inputs(cache, readings)
    mean, scale = inputs.mean(axis=0), _spread(inputs)
    stack: Any = LogisticRegression(C=0.3, max_iter=1000).fit((inputs - mean) / scale, ~known)
    scorer.arrays["stack_weight"] = stack.coef_[0] / scale
    scorer.arrays["stack_bias"] = stack.intercept_ - mean @ scorer.arrays["stack_weight"]
    return inputs @ scorer.arrays["stack_weight"] + scorer.arrays["stack_bias"]


def _stack_inputs(cache: Signals, readings: list[Readings]) -> Float[np.ndarray, "question input"]:
    """The probes' readings and the output signals. Saved abstainers depend on these columns and their order."""
    top = np.stack(list(cache.column("top_logprob"))).astype(np.float64)
    entropy = cache.column("entropy")
    columns = [
        *readings,
        entropy,
        np.sqrt(entropy.clip(0) + 0.01),
        cache.column("varentropy"),
        top[:, 0],
        np.exp(top).sum(axis=1),
    ]
    if len(readings) > 1:
        logprobs, entropies = (cache.answer_scores(name) for name in ("token_logprob", "token_entropy"))
        per_answer = [
            (lp.mean(), np.exp(lp.sum()), lp.min(), h.mean(), h.max(), np.log(len(lp)), whole[-1])
            for lp, h, whole in zip(logprobs, entropies, cache.column("token_logprob"), strict=True)
        ]
        columns += list(np.array(per_answer, dtype=np.float64).T)
    return np.column_stack(columns)


def _percentiles(signals: np.ndarray, quantiles: np.ndarray) -> Float[np.ndarray, "question 2"]:
    grid = np.linspace(0, 1, len(quantiles))
    # A signal that never varied says nothing, and must not put every question at its top.
    return np.stack(
        [np.interp(s, q, grid) * (q[0] < q[-1]) for s, q in zip(signals.T, quantiles.T, strict=True)], axis=1
    )


def _spread(values: np.ndarray) -> np.ndarray:
    spread = values.std(axis=0)
    return np.where(spread > 1e-6 * np.abs(values).max(axis=0), spread, np.inf)
