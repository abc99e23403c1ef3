"""Steering: add a direction at the last prompt token, which moves no donor's answer."""

from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor
from tqdm.auto import tqdm

from metalocus.cache.cache import Cache
from metalocus.causal.options import checked_numbers, session_for
from metalocus.causal.steer_result import SteerSweep, summarise
from metalocus.engine.intervene import Bench, Edits
from metalocus.errors import InputError, checked_count
from metalocus.questions.load import as_questions
from metalocus.questions.prompt import Prompt
from metalocus.sites import checked_index
from metalocus.stats import seeded

STRENGTHS = (-4.0, -2.0, -1.0, 0.0, 1.0, 2.0, 4.0)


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
    session = session_for(model, [] if cache is None else [cache.manifest], prompt, token_budget)
    layer, steps = checked_index(layer, session.backend.n_layers, "layer"), checked_numbers(strengths, "strengths")
    vector = _checked_direction(direction, session.backend.d_model)
    rng = seeded(seed)
    noise = torch.from_numpy(rng.standard_normal((checked_count(n_random, "n_random", least=0), len(vector)))).float()
    shifts = torch.cat([vector[None], noise * vector.norm() / noise.norm(dim=-1, keepdim=True)])
    tokens = session.text.encode([question.text for question in asked])
    session.text.warn_if_thinking()
    gold = [session.text.first_tokens(question.aliases) for question in asked]

    def steer(numbers: list[int]) -> pd.DataFrame:
        frame = pd.DataFrame(product(numbers, range(len(shifts)), steps), columns=["row", "draw", "strength"])
        prompts = np.repeat(np.arange(len(numbers)), len(shifts) * len(steps))
        watch = np.full((len(numbers), max(len(gold[number]) for number in numbers)), -1)
        for place, number in enumerate(numbers):
            watch[place, : len(gold[number])] = gold[number]
        draws, scales = (frame[name].to_numpy(copy=True) for name in ("draw", "strength"))
        bench = Bench(session, [tokens[number] for number in numbers], [layer])
        read, watched = bench.read(Edits(prompts, prompts * 0 + layer, draws, scales, shifts, watch[prompts]))
        frame = frame.join(read)
        frame["p_gold"] = np.where((watch[prompts] >= 0).any(axis=1), watched.sum(axis=1), np.nan)
        frame["top_changed"] = frame["top_token_id"] != bench.top[prompts]
        return frame

    order = sorted(range(len(asked)), key=lambda number: -len(tokens[number]))
    parts: list[pd.DataFrame] = []
    with tqdm(total=len(asked), desc="Steering", unit=" questions", delay=1) as progress:
        for batch in session.batches(order, [max(32, session.cost(tokens[number], (), 0)) for number in order]):
            parts += session.attempt(batch, steer)
            progress.update(len(batch))
    frame = pd.concat(parts).sort_values("row", kind="stable", ignore_index=True)
    frame.insert(1, "question", [asked[number].text for number in frame["row"]])
    frame.insert(2, "layer", layer)
    frame.insert(3, "condition", np.where(frame["draw"] == 0, "direction", "random_direction"))
    return summarise(frame, layer, seed)


def _checked_direction(direction: Any, width: int) -> Float[Tensor, " d_model"]:
    try:
        vector = torch.as_tensor(direction).detach().cpu().float().squeeze()
    except (TypeError, ValueError, RuntimeError):
        vector = torch.zeros(0)
    if vector.shape != (width,) or not vector.isfinite().all():
        raise InputError(f"direction must be {width} finite numbers, such as cache.direction(layer).")
    return vector
