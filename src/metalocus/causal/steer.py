"""Steering: add a direction at the last prompt token, which moves no donor's answer."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from plotly.graph_objects import Figure
from scipy import stats
from torch import Tensor
from tqdm.auto import tqdm

from metalocus.analysis.result import Result
from metalocus.cache.cache import Cache
from metalocus.causal.options import checked_numbers, runner_for
from metalocus.causal.patch_result import ROUNDING
from metalocus.errors import InputError, checked_count
from metalocus.model.intervene import Bench, Edits
from metalocus.questions.load import as_questions
from metalocus.questions.prompt import Prompt
from metalocus.sites import checked_index
from metalocus.stats import LEVEL, Effect, cell_means, paired_means, seeded
from metalocus.views.interventions import steer_figure

STRENGTHS = (-4.0, -2.0, -1.0, 0.0, 1.0, 2.0, 4.0)


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class SteerSweep(Result):
    """`frame` has a row for each question, direction and strength. `draw` 0 is yours; the others are random."""

    curves: pd.DataFrame
    """Means over questions for each draw and strength."""
    effect: Effect
    """Entropy's mean slope along your direction, in nats for each unit of strength."""
    p_random: float
    """The chance that a random direction of that length has a slope so far from the others'; NaN if untested."""

    def plot(self) -> Figure:
        return steer_figure(self.curves, int(self.frame["layer"].iloc[0]))


def steer_sweep(
    model: Any,
    questions: Any,
    direction: Float[Tensor, " d_model"] | np.ndarray,
    layer: int,
    strengths: Sequence[float] = STRENGTHS,
    *,
    n_random: int = 10,
    prompt: Prompt | None = None,
    seed: int = 0,
    token_budget: int | None = None,
) -> SteerSweep:
    """Add `strength * direction` to the last prompt token after block `layer`, and read the next token.

    `p_gold` is the probability that the answer begins with the first token of one of the gold aliases.

    Args:
        questions: A `Cache`, which brings its prompt, or anything that `capture` takes.
        direction: From `Cache.direction`, a probe or you. Fit it on other questions than these.
        n_random: Random directions of equal length. Each costs as much as yours; the test needs at least 2.
    """
    cache = questions if isinstance(questions, Cache) else None
    asked = as_questions(questions if cache is None else cache.questions)
    runner = runner_for(model, [] if cache is None else [cache._manifest], prompt, token_budget)
    layer, steps = checked_index(layer, runner.lens.n_layers, "layer"), checked_numbers(strengths, "strengths")
    vector = _checked_direction(direction, runner.lens.d_model)
    rng = seeded(seed)
    noise = torch.from_numpy(rng.standard_normal((checked_count(n_random, "n_random", least=0), len(vector)))).float()
    shifts = torch.cat([vector[None], noise * vector.norm() / noise.norm(dim=-1, keepdim=True)])
    tokens = runner.text.encode([question.text for question in asked])
    runner.text.warn_if_thinking()
    gold = [runner.text.first_tokens(question.aliases) for question in asked]

    def steer(numbers: list[int]) -> pd.DataFrame:
        frame = pd.DataFrame(product(numbers, range(len(shifts)), steps), columns=["row", "draw", "strength"])
        prompts = np.repeat(np.arange(len(numbers)), len(shifts) * len(steps))
        watch = np.full((len(numbers), max(len(gold[number]) for number in numbers)), -1)
        for place, number in enumerate(numbers):
            watch[place, : len(gold[number])] = gold[number]
        draws, scales = (frame[name].to_numpy(copy=True) for name in ("draw", "strength"))
        bench = Bench(runner, [tokens[number] for number in numbers], [layer])
        read, watched = bench.read(Edits(prompts, prompts * 0 + layer, draws, scales, shifts, watch[prompts]))
        frame = frame.join(read)
        frame["p_gold"] = np.where((watch[prompts] >= 0).any(axis=1), watched.sum(axis=1), np.nan)
        frame["top_changed"] = frame["top_token_id"] != bench.top[prompts]
        return frame

    order = sorted(range(len(asked)), key=lambda number: -len(tokens[number]))
    parts: list[pd.DataFrame] = []
    with tqdm(total=len(asked), desc="Steering", unit=" questions", delay=1) as progress:
        for batch in runner.batches(order, [max(32, runner.cost(tokens[number], (), 0)) for number in order]):
            parts += runner.attempt(batch, steer)
            progress.update(len(batch))
    frame = pd.concat(parts).sort_values("row", kind="stable", ignore_index=True)
    frame.insert(1, "question", [asked[number].text for number in frame["row"]])
    frame.insert(2, "layer", layer)
    frame.insert(3, "condition", np.where(frame["draw"] == 0, "direction", "random_direction"))
    return _summarise(frame, layer, seed)


def _checked_direction(direction: Any, width: int) -> Float[Tensor, " d_model"]:
    try:
        vector = torch.as_tensor(direction).detach().cpu().float().squeeze()
    except (TypeError, ValueError, RuntimeError):
        vector = torch.zeros(0)
    if vector.shape != (width,) or not vector.isfinite().all():
        raise InputError(f"direction must be {width} finite numbers, such as cache.direction(layer).")
    return vector


def _summarise(frame: pd.DataFrame, layer: int, seed: int) -> SteerSweep:
    change = frame["entropy"] - frame["baseline_entropy"]
    frame["change"] = change.mask(change.abs() < ROUNDING, 0.0)
    curves = cell_means(frame, ["draw", "strength"], ["entropy", "change", "p_gold", "top_changed"])

    changes = frame.pivot(index=["draw", "row"], columns="strength", values="change")
    if 0 not in changes.columns:
        changes[0.0] = 0.0
    centred = changes.columns.to_numpy(dtype=float) - np.mean(changes.columns)
    slopes = (changes @ centred / (centred @ centred or 1)).unstack("draw").to_numpy()
    test = paired_means(slopes[:, :1], seed=seed).iloc[0]
    effect = Effect("slope in nats", *(float(test[name]) for name in ("mean", "low", "high", "p")))
    # Any fixed direction moves all questions alike to some degree, so the null is other directions, not zero.
    others, p_random = slopes[:, 1:].mean(axis=0), float("nan")
    if len(others) > 1 and others.std() > 0:
        t = (effect.value - others.mean()) / (others.std(ddof=1) * np.sqrt(1 + 1 / len(others)))
        p_random = float(2 * stats.t.sf(abs(t), len(others) - 1))

    verb = "makes no detectable change to" if test["p"] > LEVEL else "lowers" if effect.value < 0 else "raises"
    finding = f"At block {layer}, adding the direction {verb} entropy ({effect}; {len(slopes)} questions)."
    if not np.isnan(p_random):
        stands = "stands out from" if p_random <= LEVEL else "does not stand out from"
        finding += f" Its slope {stands} those of {len(others)} random directions (p = {p_random:.2g})."
    low, high = (curves[curves["draw"] == 0].iloc[end] for end in (0, -1))
    if not np.isnan(high["p_gold"]):
        finding += (
            f" From strength {low['strength']:g} to {high['strength']:g}, the gold answer's first token goes from "
            f"probability {low['p_gold']:.2f} to {high['p_gold']:.2f}."
        )
    caveats = ("The test is fair only if the direction was fitted on other questions than these.",)
    return SteerSweep(frame=frame, finding=finding, caveats=caveats, curves=curves, effect=effect, p_random=p_random)
