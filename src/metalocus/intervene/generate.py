"""Answering with sites ablated, or steered along a direction, beside the same with random sites or directions."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from metalocus.backends.backend import Backend
from metalocus.cache.cache import Cache
from metalocus.cache.labels import is_custom
from metalocus.capturing.capture import MAX_NEW_TOKENS
from metalocus.capturing.edited import edit as edited_model
from metalocus.capturing.prompts import Prompts
from metalocus.capturing.session import Session
from metalocus.engine.batch import Batch
from metalocus.engine.edits import Trial
from metalocus.engine.generation import Answer
from metalocus.errors import InputError, checked_count, warn
from metalocus.features.features import features_of
from metalocus.grading.graders import Grader, checked_grader
from metalocus.grading.verdicts import Reply, verdicts
from metalocus.intervene.arguments import checked_direction, checked_numbers, checked_sites, session_for
from metalocus.intervene.conditions import Condition, caveats_on_features, conditions
from metalocus.intervene.controls import RANDOM_DRAWS
from metalocus.intervene.generate_result import BASELINE, Edits, Intervention, summarise
from metalocus.intervene.metrics import ENTROPY_OF_LOGITS
from metalocus.intervene.runner import Job, Runner, rounding_noise
from metalocus.questions.prompt import Prompt
from metalocus.questions.repeats import units_of
from metalocus.sites import Site
from metalocus.stats import seeded
from metalocus.text.thoughts import warn_if_no_thought

NOISE_SAMPLE = 16  # questions on which the rounding of half precision is measured


def ablate(
    model: Any,
    questions: Any,
    sites: Any,
    *,
    how: str = "mean",
    reference: Any = None,
    max_new_tokens: int | None = None,
    grader: str | Grader | None = None,
    n_random: int = RANDOM_DRAWS,
    prompt: Prompt | None = None,
    seed: int = 0,
    token_budget: int | None = None,
) -> Intervention:
    """Replace `sites` by their mean or by zero, and see what becomes of entropy, accuracy and the answers.

    This is `generate(model, questions, ablate=sites)`, which explains the options.

    Example:
        >>> result = ml.ablate(model, cache[:4], [ml.Site("head", 29, 0)], max_new_tokens=2, n_random=0)
        >>> result.frame[["entropy", "baseline_entropy"]].shape
        (4, 2)
    """
    return generate(
        model,
        questions,
        ablate=sites,
        how=how,
        reference=reference,
        max_new_tokens=max_new_tokens,
        grader=grader,
        n_random=n_random,
        prompt=prompt,
        seed=seed,
        token_budget=token_budget,
    )


def generate(
    model: Any,
    questions: Any,
    *,
    steer: Mapping[Site, Any] | None = None,
    ablate: Any = (),
    edit: Mapping[Site, Callable[[Tensor], Tensor]] | None = None,
    how: str = "mean",
    reference: Any = None,
    max_new_tokens: int | None = None,
    grader: str | Grader | None = None,
    n_random: int = RANDOM_DRAWS,
    prompt: Prompt | None = None,
    seed: int = 0,
    token_budget: int | None = None,
) -> Intervention:
    """Answer greedily with and without some edits. An edit at `"last"` or `"all"` holds through the answer.

    Args:
        questions: A `Cache`, which brings its prompt and its limit of tokens, or anything that `capture` takes.
        steer: A vector to add at each `Site`, such as `2 * cache.direction(20)`. Fit it on other questions. At a
            feature, give a number: that multiple of its decoder row is added.
        ablate: `Site`s to replace, or a circuit. Setting plain directions to `"zero"` projects out their span.
        edit: A function at each `Site`, as `metalocus.edit` takes them. It has no random control, and stands alone.
        how: Replace the ablated sites by their `"mean"` or by `"zero"`.
        reference: The questions to take the mean over; by default, those asked.
        max_new_tokens: Longer answers are cut off, and graded as far as they got. The finding says how many are wrong.
        grader: As in `grade`; by default a cache's own, if that has a name.
        n_random: How often to repeat it all with random sites, and random directions of equal length. A feature
            gives way to another that fires about as often, and a plain direction to a random one. Each repeat costs
            as much as yours; with fewer than 19, the finding can claim nothing.
        token_budget: As in `capture`.

    Example:
        >>> doubt = {ml.Site("resid_post", 20): -2 * cache.direction(20)}
        >>> ml.generate(model, ["What is the capital of France?"], steer=doubt, n_random=0).effect.value > 0
        True
    """
    _check_options(steer, how, reference)
    made = [given.manifest for given in (questions, reference) if isinstance(given, Cache)]
    stored = questions.manifest if isinstance(questions, Cache) else None
    usual = stored.max_new_tokens if stored else MAX_NEW_TOKENS
    limit = usual if max_new_tokens is None else checked_count(max_new_tokens, "max_new_tokens")
    n_random, rng = checked_count(n_random, "n_random", least=0), seeded(seed)
    grader = checked_grader(grader) or (stored.grader if stored else None)
    with session_for(model, made, prompt, token_budget, grader) as session:
        backend = session.backend
        ablated = _one_by_one(checked_sites(backend, ablate, "The sites to ablate"))
        added = _steering(backend, steer or {})
        if edit is not None and (ablated or added):
            raise InputError(
                "edit= has no random control, so it cannot be judged together with steer= or ablate=. To do those in "
                "an edited model, pass metalocus.edit(model, ...) as the model."
            )
        if not ablated and (how != "mean" or reference is not None):
            warn("how= and reference= say how to ablate, and there are no sites to ablate, so they play no part.")
        prompts = Prompts(session, questions, limit)
        session.text.warn_if_thinking()
        prompts.warn_if_poorly_reconstructed([*ablated, *added])

        unedited, caveats = Condition(prompts, {}, {}), []
        if edit is None:
            means_over = _reference(prompts, how, reference) if ablated else None
            draws = conditions(prompts, ablated, added, means_over, n_random if ablated or added else 0, rng)
            rows = _answer(session, prompts, {BASELINE: unedited, **dict(enumerate(draws))}, limit)
            caveats = caveats_on_features(prompts, draws)
        else:
            edited = Session(edited_model(model, edit), session.text.prompt, token_budget)
            prompts.warn_if_poorly_reconstructed(edit)
            after, before = (
                _answer(own, prompts, {draw: unedited}, limit) for own, draw in ((edited, 0), (session, BASELINE))
            )
            rows = pd.concat([before, after], ignore_index=True)
        noise = _noise(prompts)

    replies = rows.pop("reply").tolist()
    asked = [None if is_custom(grader) else prompts.questions[number] for number in rows["row"]]
    labels = pd.array(verdicts(asked, replies, grader), dtype="boolean")
    is_cut_off = [reply.is_cut_off for reply in replies]
    rows = rows.assign(answer=[reply.text for reply in replies], known=labels, is_cut_off=is_cut_off)
    edits = Edits(ablated, how, list(added), list(edit or ()), n_random)
    units = units_of(prompts.questions, session.text.prompt)
    result = summarise(rows, prompts.questions, edits, units, seed, noise=noise, grader=grader)
    return replace(result, caveats=(*result.caveats, *caveats))


def _check_options(steer: object, how: object, reference: object) -> None:
    if not isinstance(how, str) or how not in ("mean", "zero"):
        raise InputError(f"how must be 'mean' or 'zero', not {how!r}.")
    if not isinstance(steer, Mapping | None):
        raise InputError("steer must map each Site to a vector, as in {Site('resid_post', 20): direction}.")
    if how == "zero" and reference is not None:
        warn("reference= gives the questions to take a mean over, so with how='zero' it plays no part.")


def _steering(backend: Backend, steer: Mapping[Site, Any]) -> dict[Site, Float[Tensor, " width"]]:
    """What is added at each site: a vector, or for a feature a number."""
    added = {}
    for site in checked_sites(backend, list(steer), "The keys of steer"):
        if features_of(site) is None:
            added[site] = checked_direction(steer[site], backend.width_of(site), f"The direction at {site}")
        elif site.unit is None or np.prod(np.shape(steer[site])) != 1:
            raise InputError(
                f"{site} cannot be steered so. Give single features, each with the multiple of its decoder row that is "
                "to be added, as in {features[3]: 8.0}."
            )
        else:
            added[site] = torch.tensor(checked_numbers(steer[site], f"The multiple of {site}"), device="cpu")
    return added


def _one_by_one(sites: list[Site]) -> list[Site]:
    """A whole dictionary stands for each of its features."""
    listed = []
    for site in sites:
        features = features_of(site)
        listed += [each.at(site.position) for each in features] if features and site.unit is None else [site]
    return list(dict.fromkeys(listed))


def _reference(prompts: Prompts, how: str, reference: Any) -> Prompts | None:
    """The prompts over which the means are taken, if any are."""
    if how == "zero":
        return None
    if reference is None and len(prompts) == 1:
        warn("The mean over one question is its own activation. Pass reference= with others, or how='zero'.")
    return prompts if reference is None else Prompts(prompts.session, reference)


def _answer(session: Session, prompts: Prompts, conditions: Mapping[int, Condition], limit: int) -> pd.DataFrame:
    """A row for each question and each condition, whose key is the row's `draw`."""
    written: list[list[int]] = []

    def answer(jobs: list[Job], batch: Batch, _progress: object) -> list[tuple]:
        generation = session.generate()
        answers = generation.add(batch, limit)
        generation.finish()
        written.extend(own.token_ids for own in answers)
        return [
            (*job.about, own.token_entropy[0], _reply(session, own)) for job, own in zip(jobs, answers, strict=True)
        ]

    # A batch shares most among one question's conditions, unless the edits begin in the prefix that questions share.
    by_draw = any("all" in condition.tokens for condition in conditions.values())
    jobs = [
        Job((number, draw), [condition.text(number)], turn=-draw if by_draw else 0)
        for number in range(len(prompts))
        for draw, condition in conditions.items()
    ]
    rows = Runner(session).run("Answering", jobs, answer, room=limit)
    if session.text.prompt.thinking:
        warn_if_no_thought(thought.text for thought in map(session.text.thought_in, written) if thought)
    return pd.DataFrame(sorted(rows), columns=["row", "draw", "entropy", "reply"])


def _noise(prompts: Prompts) -> float:
    """How far, in half precision, an edit that changes nothing moves the first token's entropy."""
    if prompts.session.backend.dtype == torch.float32:
        return 0.0

    def read(jobs: list[Job], batch: Batch, _progress: object) -> list[float]:
        return rounding_noise(batch, list(map(Trial, range(len(jobs)))), ENTROPY_OF_LOGITS, 0).tolist()

    jobs = [Job(number, [prompts.text(number)]) for number in range(min(len(prompts), NOISE_SAMPLE))]
    return float(np.mean(Runner(prompts.session).run("Checking", jobs, read, editable_from=0)))


def _reply(session: Session, answer: Answer) -> Reply:
    thought = session.text.thought_in(answer.token_ids[: answer.n_tokens])
    in_thought = thought is not None and thought.is_unfinished
    return Reply(session.text.answer(answer.token_ids, thought), answer.stop == "length", in_thought)
