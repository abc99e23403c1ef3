"""Confidence neurons (Stolfo and others, 2024): last-block neurons that set entropy through the final norm's scale."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from plotly.graph_objects import Figure
from torch import Tensor

from metalocus.backends.backend import Backend
from metalocus.backends.norms import Norm
from metalocus.cache.cache import Cache
from metalocus.capturing.prompts import Prompts
from metalocus.capturing.session import Session
from metalocus.console import in_a_list
from metalocus.engine.metrics import entropy_of, in_pieces, log_probabilities
from metalocus.errors import ModelError, NotTestableError, checked_count
from metalocus.intervene.arguments import session_for
from metalocus.intervene.controls import RANDOM_DRAWS, ControlTest, Coverage, Standing, random_sets
from metalocus.questions.prompt import Prompt
from metalocus.sites import FINAL_NORM, Site, hook_name, resid_post
from metalocus.stats import Effect, percentile_interval, ratio, resamples, seeded
from metalocus.views.explanations import neurons_figure
from metalocus.views.result import Result

ROWS_AT_ONCE = 256


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class ConfidenceNeurons(Result):
    """`frame` has a row for each neuron of the last block, the likeliest first.

    `logit_variance` is the variance of its output weight's cosine with the unembedding's columns, and `length` is that
    weight's. A tested neuron also has `effect` and `frozen_effect`, the mean size of the change in entropy when it is
    mean-ablated with the norm's scale free and frozen, and `through_norm`, the share that freezing removes.
    """

    tests: pd.DataFrame
    """The same for the top neurons together, as `draw` 0, and for each random set; empty without questions."""
    _k: int

    def top(self, k: int = 6) -> list[Site]:
        return [Site("neuron", row.layer, row.unit) for row in self.frame.head(checked_count(k, "k")).itertuples()]

    def plot(self) -> Figure:
        return neurons_figure(self.frame, self.tests, self._k)


def confidence_neurons(
    model: Any,
    questions: Any = None,
    *,
    k: int = 6,
    n_random: int = RANDOM_DRAWS,
    prompt: Prompt | None = None,
    seed: int = 0,
    token_budget: int | None = None,
) -> ConfidenceNeurons:
    """Rank the last block's neurons by how little their output weights move any logit. That reads weights alone.

    Args:
        questions: Adds the frozen-norm test, at the last prompt token: a `Cache`, or anything that `capture` takes.
        k: How many of the likeliest neurons to test, alone and together.
        n_random: Random sets of as many neurons. With fewer than 19, the finding can claim nothing.

    Example:
        >>> print(*ml.confidence_neurons(model).top(2))
        L29N684 L29N78
    """
    k, n_random, rng = checked_count(k, "k"), checked_count(n_random, "n_random", least=0), seeded(seed)
    made = [questions.manifest] if isinstance(questions, Cache) else []
    with session_for(model, made, prompt, token_budget) as session, session.backend.evaluating():
        backend, layer = session.backend, session.backend.n_layers - 1
        backend.check_component("neuron", [layer])
        if getattr(backend.model, "ln_final", None) is None:
            raise ModelError(f"{backend.name} has no final norm, so no neuron can act through its scale.")
        norm = Norm(backend.model.ln_final, backend)
        frame = _ranked(backend, norm)
        top = frame["unit"].to_numpy(copy=True)[:k]
        tests = pd.DataFrame()
        if questions is not None:
            chosen, at_last = [Site("neuron", layer, unit) for unit in top], Coverage(True, False, False)
            drawn = random_sets(backend, chosen, n_random, rng, {"last": at_last}, layers=[layer])
            randoms = [np.array([site.unit for site in sites]) for sites in drawn]
            found = _frozen_norm_test(
                session, norm, *_last_block(session, questions), [*top[:, None], top, *randoms], seed
            )
            frame = frame.join(found[: len(top)])
            tests = found[len(top) :].reset_index(drop=True).rename_axis("draw").reset_index()

    names = in_a_list([str(Site("neuron", layer, unit)) for unit in top])
    usual, best = frame.median(), frame[:k].median()
    by_weights = (
        f"Beside the last block's median neuron, their output weights have "
        f"{best['logit_variance'] / usual['logit_variance']:.2g} times the variance over the logits, and are "
        f"{best['length'] / usual['length']:.2g} times as long."
    )
    outcome, evidence = _verdict(tests)
    finding = (
        f"The neurons whose weights make them likeliest to set the model's confidence{outcome} {names}. "
        f"{by_weights} {evidence}"
    )
    return ConfidenceNeurons(frame=frame, finding=finding, tests=tests, _k=k)


def _ranked(backend: Backend, norm: Norm) -> pd.DataFrame:
    layer = backend.n_layers - 1
    projection = backend.driver.projection("neuron", layer)
    weights = projection.weight(backend.device, backend.dtype).to(backend.device).float()
    if projection.norm is not None:
        weights = weights * Norm(projection.norm, backend).gain
    weights = norm.centred(weights)

    unembedding = backend.driver.unembedding()
    pieces = unembedding.split(4096)  # a large vocabulary is never held whole in float32
    mean = sum(piece.float().sum(0) for piece in pieces).to(backend.device) / len(unembedding)  # type: ignore[union-attr]
    second_moment = torch.zeros(backend.d_model, backend.d_model, device=backend.device)
    centre = torch.zeros_like(mean)
    for piece in pieces:
        columns = torch.nn.functional.normalize(norm.centred((piece.to(mean) - mean) * norm.gain), dim=1)
        second_moment += columns.T @ columns / len(unembedding)
        centre += columns.sum(0) / len(unembedding)
    covariance = second_moment - torch.outer(centre, centre)

    directions, length = torch.nn.functional.normalize(weights, dim=1), weights.norm(dim=1)
    variance = ((directions @ covariance) * directions).sum(1).masked_fill(length == 0, torch.nan)
    columns_of_frame = {"logit_variance": variance.cpu().double().numpy(), "length": length.cpu().double().numpy()}
    frame = pd.DataFrame({"layer": layer, "unit": np.arange(len(weights)), **columns_of_frame})
    return frame.sort_values("logit_variance", kind="stable", ignore_index=True)


def _last_block(session: Session, questions: Any) -> tuple[Float[Tensor, "row neuron"], Float[Tensor, "row d_model"]]:
    """Its neurons and its output at the last prompt token: from a cache that kept both, or else from the model."""
    layer = session.backend.n_layers - 1
    hooks = hook_name("neuron", layer), resid_post(layer)
    for function in session.backend.functions:
        if function.hook in (hook_name("mlp_out", layer), resid_post(layer)):
            raise ModelError(
                f"The model is edited at {function.site!r}, between the last block's neurons and the final norm, "
                "which the frozen-norm test would pass by. Use ablate(model, questions, found.top())."
            )
    if isinstance(questions, Cache) and hooks[0] in questions.hooks:
        neurons, resid = (questions.resid(hook).to(session.backend.device) for hook in hooks)
    else:
        prompts, sites = Prompts(session, questions), [Site("neuron", layer), Site("resid_post", layer)]
        parts = list(prompts.read(sites))
        order = np.argsort([number for numbers, _ in parts for number in numbers])
        neurons, resid = (torch.cat([by_site[site] for _, by_site in parts])[order] for site in sites)
    if len(neurons) < 2:
        raise NotTestableError("The frozen-norm test takes each neuron's mean over the questions, so it needs several.")
    return neurons, resid


def _frozen_norm_test(
    session: Session,
    norm: Norm,
    neurons: Float[Tensor, "row neuron"],
    resid: Float[Tensor, "row d_model"],
    sets: list[np.ndarray],
    seed: int,
) -> pd.DataFrame:
    """A row for each set of neurons. They write straight into the last residual, so no block need run again."""
    backend, layer = session.backend, session.backend.n_layers - 1
    projection = backend.driver.projection("neuron", layer)
    baseline, rows = _entropy(backend, norm, resid, resid), []
    rest = resid - projection.output(neurons.to(backend.dtype))
    for units in sets:
        ablated = neurons.clone()
        ablated[:, units] = neurons[:, units].mean(0)
        moved = rest + projection.output(ablated.to(backend.dtype))
        free, frozen = (np.abs(_entropy(backend, norm, moved, scaled_as) - baseline) for scaled_as in (moved, resid))
        draws = np.concatenate(
            [1 - ratio(counts @ frozen, counts @ free) for counts in resamples(len(free), seed=seed)]
        )
        rows.append((free.mean(), frozen.mean(), 1 - ratio(frozen.sum(), free.sum()), *percentile_interval(draws)))
    return pd.DataFrame(rows, columns=["effect", "frozen_effect", "through_norm", "low", "high"], dtype=float)


def _entropy(
    backend: Backend, norm: Norm, resid: Float[Tensor, "row d_model"], scaled_as: Float[Tensor, "row d_model"]
) -> Float[np.ndarray, " row"]:
    """With the final norm dividing by the scale of another residual."""
    parts = []
    for rows, factor in zip(
        resid.split(ROWS_AT_ONCE), (norm.scale(resid) / norm.scale(scaled_as)).split(ROWS_AT_ONCE), strict=True
    ):

        def rescaled(normed: Tensor, factor: Tensor = factor) -> Tensor:
            flat = normed.reshape(len(factor), -1).to(factor)
            return ((flat - norm.bias) * factor + norm.bias).to(normed).view_as(normed)

        with backend.hooked([(FINAL_NORM, rescaled)]):
            logits = backend.driver.unembed(rows.to(backend.dtype))
        parts.append(in_pieces(lambda piece: entropy_of(log_probabilities(piece)), logits))
    backend.check_finite(*parts)
    return torch.cat(parts).cpu().double().numpy()


def _verdict(tests: pd.DataFrame) -> tuple[str, str]:
    """What the opening sentence says of the neurons, up to their names, and the evidence for it."""
    if tests.empty:
        return " are", "Weights alone confirm nothing: pass questions= to test them by ablation."
    own, others = tests.iloc[0], tests.iloc[1:]
    if np.isnan(own["through_norm"]):
        return " have no effect on these questions. They are", "Mean-ablating them changes nothing."
    words = (
        f"Mean-ablated together, they move entropy by {own['effect']:.3f} nats, of which freezing the norm's scale "
        f"removes {own['through_norm']:.0%} [{own['low']:.0%}, {own['high']:.0%}]"
    )
    if len(others):
        usual = others[["effect", "through_norm"]].mean()
        words += (
            f"; for {len(others)} random sets, those are {usual['effect']:.3f} nats and {usual['through_norm']:.0%}"
        )
    share = Effect.of("share", own, ("through_norm", "low", "high"))
    test = ControlTest(share, others["through_norm"].fillna(0).to_numpy(), either_way=False)
    p = test.p if len(others) else 1.0
    if test.standing is Standing.SHOWN:
        outcome = f"change entropy {'mostly' if own['low'] > 0.5 else 'in part'} through the final norm's scale"
    else:
        outcome = "are not shown to act through the final norm's scale more than other neurons do"
    return f" {outcome}. They are", f"{words.replace(' -', ' −').replace('[-', '[−')} (p = {p:.2g})."
