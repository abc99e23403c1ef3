"""Steering: add a direction at one position of the prompt, which moves no other question's answer into it."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from plotly.graph_objects import Figure
from torch import Tensor

from metalocus.cache.cache import Cache
from metalocus.capturing.prompts import Prompts
from metalocus.engine.batch import Batch
from metalocus.engine.edits import Edit, Trial
from metalocus.engine.metrics import padded_ids
from metalocus.errors import InputError, checked_count
from metalocus.intervene.arguments import checked_direction, checked_numbers, session_for
from metalocus.intervene.controls import RANDOM_DRAWS, ControlTest, random_directions
from metalocus.intervene.metrics import ENTROPY_OF_LOGITS
from metalocus.intervene.next_token import read_next_token
from metalocus.intervene.runner import Job, Runner, rounding_noise
from metalocus.questions.prompt import Prompt
from metalocus.questions.repeats import units_of
from metalocus.sites import Site, checked_index
from metalocus.stats import Effect, Units, cell_means, paired_means, seeded
from metalocus.stats.recovery import without_noise
from metalocus.text.align import stretches
from metalocus.views.interventions import steer_figure
from metalocus.views.result import Result

STRENGTHS = (-4.0, -2.0, -1.0, 0.0, 1.0, 2.0, 4.0)
LEAST_COST = 32  # tokens of a batch's budget that a question counts as, for the sake of its many trials


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class SteerSweep(Result):
    """`frame` has a row for each question, direction and strength. `draw` 0 is yours; the others are random."""

    curves: pd.DataFrame
    """Means over questions for each draw and strength."""
    effect: Effect
    """Entropy's mean slope along your direction, in nats for each unit of strength."""
    p_random: float
    """The chance that a random direction of that length has as steep a slope, either way; NaN if there were none."""

    def plot(self) -> Figure:
        return steer_figure(self.curves, int(self.frame["layer"].iloc[0]))


def steer_sweep(
    model: Any,
    questions: Any,
    direction: Float[Tensor, " d_model"] | np.ndarray,
    layer: int,
    strengths: Sequence[float] = STRENGTHS,
    *,
    position: int | str = "last",
    n_random: int = RANDOM_DRAWS,
    prompt: Prompt | None = None,
    seed: int = 0,
    token_budget: int | None = None,
) -> SteerSweep:
    """Add `strength * direction` to the stream after block `layer`, and read the next token.

    `p_gold` is the probability that the answer begins with the first token of one of the gold aliases.

    Args:
        questions: A `Cache`, which brings its prompt, or anything that `capture` takes.
        direction: From `Cache.direction`, a probe or you. Fit it on other questions than these.
        position: The prompt's `"last"` token, which a cache calls `"prompt"`; the `"subject"`; or another of a `Site`.
        n_random: Random directions of equal length. Each costs as much as yours; with fewer than 19, the finding can
            claim nothing.

    Example:
        >>> fit, test = cache.split(112)
        >>> ml.steer_sweep(model, test, fit.direction(20), 20, strengths=[-2, 2], n_random=2).effect.value < 0
        True
    """
    position, steps = _checked_position(position), checked_numbers(strengths, "strengths")
    n_random, rng = checked_count(n_random, "n_random", least=0), seeded(seed)
    made = [questions.manifest] if isinstance(questions, Cache) else []
    with session_for(model, made, prompt, token_budget) as session:
        layer = checked_index(layer, session.backend.n_layers, "layer")
        vector = checked_direction(direction, session.backend.d_model)
        directions = torch.cat([vector[None], random_directions(vector, n_random, rng)]).to(session.backend.device)
        prompts = Prompts(session, questions)
        session.text.warn_if_thinking()
        frame = _steer(prompts, layer, position, directions, steps)
    frame.insert(1, "question", [prompts.questions[number].text for number in frame["row"]])
    frame.insert(2, "layer", layer)
    frame.insert(3, "condition", np.where(frame["draw"] == 0, "direction", "random_direction"))
    return summarise(frame, layer, seed, units_of(prompts.questions, session.text.prompt), position)


def _checked_position(position: Any) -> int | str:
    if isinstance(position, str) and position in ("answer", "answer_mean", "thought"):
        raise InputError(
            f"steer_sweep reads the answer's first token, so it cannot steer at {position!r}, which comes later. Use "
            "'last' or 'subject'; generate(steer=...) steers through the whole answer."
        )
    is_prompt = isinstance(position, str) and position == "prompt"
    return Site("resid_post", 0, position="last" if is_prompt else position).position


def _steer(
    prompts: Prompts, layer: int, position: int | str, directions: Float[Tensor, "draw d_model"], steps: list[float]
) -> pd.DataFrame:
    """A row for each question, direction and strength."""
    session, tokens = prompts.session, prompts.at(position)
    gold = list(map(session.text.first_tokens, (q.gold_answers() for q in prompts.questions), prompts.tokens))

    def read(jobs: list[Job], batch: Batch, _progress: object) -> list[pd.DataFrame]:
        numbers, trials = [job.about for job in jobs], []
        for (place, number), shift in product(enumerate(numbers), directions):
            edits = [Edit("resid_post", layer, stretch, shift[None]) for stretch in stretches(tokens[number])]
            trials += [Trial(place, batch.scaled(edits, strength), place) for strength in steps]
        watched = padded_ids([gold[number] for number in numbers], session.backend.device)
        following = read_next_token(session, batch, trials, watched)
        rows = pd.DataFrame(product(numbers, range(len(directions)), steps), columns=["row", "draw", "strength"])
        has_gold = rows["row"].map(lambda number: bool(gold[number]))
        noise = rounding_noise(batch, list(map(Trial, range(len(jobs)))), ENTROPY_OF_LOGITS, layer + 1)
        rows = rows.join(following.frame).assign(
            p_gold=np.where(has_gold, following.watched.sum(axis=1), np.nan),
            top_changed=following.frame["top_token_id"] != following.baseline_top,
            noise=np.repeat(noise, len(directions) * len(steps)),
        )
        return [rows]

    jobs = []
    for number, (prompt, own) in enumerate(zip(prompts.tokens, tokens, strict=True)):
        kept = range(own[0] if own else len(prompt) - 1, len(prompt))
        jobs.append(Job(number, [prompts.text(number, kept=kept)], LEAST_COST))
    parts = Runner(session).run("Steering", jobs, read, editable_from=layer + 1)
    return pd.concat(parts).sort_values("row", kind="stable", ignore_index=True)


def summarise(frame: pd.DataFrame, layer: int, seed: int, units: Units, position: int | str = "last") -> SteerSweep:
    noise = float(frame.pop("noise").mean()) if "noise" in frame else 0.0
    frame["change"] = without_noise(frame["entropy"] - frame["baseline_entropy"])
    curves = cell_means(frame, ["draw", "strength"], ["entropy", "change", "p_gold", "top_changed"])

    slopes = pd.DataFrame(_slopes(frame)).groupby(units).mean().to_numpy()
    effect = Effect.of("slope in nats", paired_means(slopes[:, :1], seed=seed).iloc[0])
    strongest = frame["strength"].abs().max() or 1.0  # where a slope's change is to stand out from the noise
    test = ControlTest(effect, slopes[:, 1:].mean(axis=0), len(slopes), noise / strongest)

    where = f"block {layer}" + ("" if position == "last" else f" and position {position!r}")
    count = f"{len(slopes):,} distinct question{'s' * (len(slopes) > 1)}"
    finding = f"On {count}, adding the direction at {where} {test.on_entropy('directions')}"
    low, high = (curves[curves["draw"] == 0].iloc[end] for end in (0, -1))
    if not np.isnan(high["p_gold"]) and low["strength"] < high["strength"]:
        finding += (
            f" From strength {low['strength']:g} to {high['strength']:g}, the gold answer's first token goes from "
            f"probability {low['p_gold']:.2f} to {high['p_gold']:.2f}."
        )
    caveats = ("The test is fair only if the direction was fitted on other questions than these.",)
    return SteerSweep(frame=frame, finding=finding, caveats=caveats, curves=curves, effect=effect, p_random=test.p)


def _slopes(frame: pd.DataFrame) -> Float[np.ndarray, "question draw"]:
    """Of the least-squares line through entropy against strength, with strength 0 always among its points."""
    changes = frame.pivot(index=["draw", "row"], columns="strength", values="change")
    if 0 not in changes.columns:
        changes[0.0] = 0.0
    centred = changes.columns.to_numpy(dtype=float) - np.mean(changes.columns)
    return (changes @ centred / (centred @ centred or 1)).unstack("draw").to_numpy()
