"""The two probe scores: linear readings of the residual stream, weighed against the output's own signals.

Saved abstainers depend on the columns of `output_signals` and on their order, so a change needs a new recipe.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from jaxtyping import Float
from sklearn.linear_model import LogisticRegression

from metalocus.abstain.signals import Signals
from metalocus.abstain.thresholds import Scores
from metalocus.analysis.ridge import fit_ridge, folds_of
from metalocus.cache.cache import Cache
from metalocus.sites import residual_sites

RECIPE = 2  # format 1 had the first
POSITIONS: dict[int, dict[str, tuple[str, ...]]] = {
    1: {"probe": ("prompt",), "answer_probe": ("prompt", "answer")},
    2: {"probe": ("prompt",), "answer_probe": ("answer",)},
}
Arrays = dict[str, np.ndarray]
Columns = Float[np.ndarray, "question column"]


def probe_sites(method: str, n_layers: int) -> list[str]:
    """The stream around each block that is read. After the answer, the middle blocks know the most."""
    first, last = (2 * n_layers // 5, n_layers) if method == "probe" else (n_layers // 3, -(-5 * n_layers // 6))
    return residual_sites(n_layers)[first : last + 1]


def probe_scores(signals: Signals, method: str, recipe: int, sites: Sequence[str], arrays: Arrays) -> Scores:
    readings = []
    for position in POSITIONS[recipe][method]:
        weights = zip(sites, arrays[f"{position}_weight"], strict=True)
        total = sum(signals.tensor(f"{position}/{site}").numpy() @ weight for site, weight in weights)
        readings.append(total + arrays[f"{position}_bias"])
    inputs = np.column_stack([*readings, output_signals(signals, method, recipe)])
    return inputs @ arrays["stack_weight"] + arrays["stack_bias"]


def fit_probes(caches: Sequence[Cache], method: str, sites: Sequence[str], seed: int) -> tuple[Arrays, Scores]:
    """The fitted numbers, and the first cache's scores out of fold.

    One probe is noisier than entropy, and probes of the stream itself mostly repeat each other. So there is a probe of
    what each block adds, and their mean is weighed against the output signals by a logistic regression.

    The probes learn the model's own confidence as well as the label. The regression can then take out the part
    of the label's probe that only repeats, with noise, what the output signals already say.
    """
    (position,), labels = POSITIONS[RECIPE][method], [cache.labelled(least=0)[1] for cache in caches]
    wrong = ~np.concatenate(labels)
    folds = np.concatenate([folds_of(cache, known, seed) for cache, known in zip(caches, labels, strict=True)])
    targets = np.column_stack([wrong, np.concatenate(list(map(_own_confidence, caches)))])
    streams = (np.concatenate([cache.resid(site, position=position).numpy() for cache in caches]) for site in sites)
    fits = [fit_ridge(after - before, targets, folds) for before, after in pairwise(streams)]
    on_blocks = np.stack([fit.weight for fit in fits]) / len(fits)

    outputs = np.concatenate([output_signals(cache, method, RECIPE) for cache in caches])
    inputs = np.column_stack([np.mean([fit.held_out for fit in fits], axis=0), outputs])
    mean, scale = inputs.mean(axis=0), spread(inputs)
    stack: Any = LogisticRegression(C=0.3, max_iter=1000).fit((inputs - mean) / scale, wrong)
    weight = stack.coef_[0] / scale
    arrays = {
        f"{position}_weight": -np.diff(on_blocks, axis=0, prepend=0, append=0),  # the same probes, on the sites
        f"{position}_bias": np.mean([fit.bias for fit in fits], axis=0),
        "stack_weight": weight,
        "stack_bias": stack.intercept_ - mean @ weight,
    }
    return arrays, inputs[: len(caches[0])] @ weight + arrays["stack_bias"]


def output_signals(signals: Signals, method: str, recipe: int) -> Columns:
    if method == "probe":
        return _of_first_token(signals)
    return _of_answer(signals) if recipe == RECIPE else np.hstack([_of_first_token(signals), _of_recipe_1(signals)])


def spread(values: Columns) -> Float[np.ndarray, " column"]:
    """Infinite for a column that never varied, so that it comes to weigh nothing."""
    deviation = values.std(axis=0)
    return np.where(deviation > 1e-6 * np.abs(values).max(axis=0), deviation, np.inf)


def _own_confidence(cache: Cache) -> Columns:
    whole_answer = np.exp([logprobs.sum() for logprobs in cache.column("token_logprob")])
    return np.column_stack([whole_answer, np.exp(-cache.column("entropy"))])


def _of_first_token(signals: Signals) -> Columns:
    top, entropy = np.stack(list(signals.column("top_logprob"))).astype(np.float64), signals.column("entropy")
    return np.column_stack([entropy, _root(entropy), signals.column("varentropy"), top[:, 0], np.exp(top).sum(axis=1)])


def _of_answer(signals: Signals) -> Columns:
    """None of these reads how an answer ended, which means something else on each task."""
    logprobs, entropies = (signals.answer_scores(name) for name in ("token_logprob", "token_entropy"))
    doubts = [(-own.mean(), h.mean(), h.max()) for own, h in zip(logprobs, entropies, strict=True)]
    lengths = np.log(list(map(len, logprobs)))
    return np.column_stack([_root(np.array(doubts)), _root(signals.column("entropy")), lengths])


def _of_recipe_1(signals: Signals) -> Columns:
    logprobs, entropies = (signals.answer_scores(name) for name in ("token_logprob", "token_entropy"))
    rows = [
        (own.mean(), np.exp(own.sum()), own.min(), h.mean(), h.max(), np.log(len(own)), with_end[-1])
        for own, h, with_end in zip(logprobs, entropies, signals.column("token_logprob"), strict=True)
    ]
    return np.array(rows, dtype=np.float64)


def _root(nats: np.ndarray) -> np.ndarray:
    """The log-odds of a wrong answer rise steeply over the first tenths of a nat, and then level off."""
    return np.sqrt(nats.clip(0) + 0.01)
