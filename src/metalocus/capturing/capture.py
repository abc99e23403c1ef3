"""Filling a `Cache`, in memory or resumably on disk."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from metalocus.backends.backend import Backend
from metalocus.backends.devices import release_freed_memory
from metalocus.cache.cache import Cache
from metalocus.cache.labels import (
    ABSENT,
    Labels,
    check_gold,
    graded,
    labels_at,
    name_of,
    warn_if_often_cut_off,
    warn_if_outdated,
)
from metalocus.cache.manifest import Manifest
from metalocus.cache.rows import Rows
from metalocus.cache.shard import Shard
from metalocus.cache.store import Store
from metalocus.capturing.jobs import QuestionJob, jobs_for, with_subjects
from metalocus.capturing.manifest import manifest_of
from metalocus.capturing.observe import Observer
from metalocus.capturing.resume import resume
from metalocus.capturing.samples import Sampling
from metalocus.capturing.session import Session
from metalocus.errors import InputError, MetalocusError, checked_count, warn
from metalocus.grading.graders import Grader, checked_grader
from metalocus.questions.load import as_questions
from metalocus.questions.prompt import Prompt, checked_slots, default_prompt
from metalocus.questions.question import Question
from metalocus.sites import block_of, kind_of, residual_sites
from metalocus.text.thoughts import warn_if_no_thought
from metalocus.workers import Workers

MAX_NEW_TOKENS = 16
MANY_BATCHES = 3  # over fewer, the heap has no time to fragment


class GraderError(InputError):
    """A grader failed after the answers were made. `cache` holds them, ready for `relabel`."""

    cache: Cache


def capture(
    model: Any,
    questions: Any,
    *,
    prompt: Prompt | None = None,
    path: str | Path | None = None,
    max_new_tokens: int = MAX_NEW_TOKENS,
    grader: str | Grader | None = None,
    hooks: Sequence[str] = (),
    token_budget: int | None = None,
    samples: int | None = None,
    seed: int | None = None,
) -> Cache:
    """Ask each question once, and keep its answer, its label and all that the analyses need.

    A question with a `response` is not answered: that text is scored.

    Args:
        questions: `Question`s or strings, or anything that `load_questions` reads.
        prompt: By default, an instruction and examples that make the model begin with its answer. Under
            `grader="number"` they ask for the working.
        path: A folder. The same call then resumes after any interruption, and more questions extend it.
        max_new_tokens: Longer answers are cut off, which may cost them their label; `frame.stop` says which were.
            Working needs a few hundred, and a thought more.
        grader: As in `grade`. A folder remembers it.
        hooks: More sites to keep, as `"blocks.3.hook_mlp_out"`, or `"hook_mlp_out"` for that of every block.
        token_budget: Tokens in a batch. More is faster on a GPU; fewer take less memory, and lose less to a kill.
        samples: Also draw this many answers to each question, at temperature 1. `Cache.samples` has them, and `frame`
            gains `p_right`, `agreement` and `semantic_entropy`. A folder remembers it, and cannot gain samples later.
        seed: The random seed of the samples. It is 0, unless the folder was made with another.

    Example:
        >>> asked = ml.capture(model, [ml.Question("What is the capital of France?", ["Paris"])])
        >>> asked.frame[["answer", "known"]].to_dict("records")
        [{'answer': 'Paris', 'known': True}]
    """
    questions = list(questions) if isinstance(questions, Iterator) else questions
    strings = _strings_among(questions)
    with session_in(path, model, prompt, checked_grader(grader), token_budget) as session:
        observer = observer_in(path, session, max_new_tokens, hooks, samples, seed)
        return capture_with(Workers(), observer, as_questions(questions), path, grader, strings)


def session_in(
    path: str | Path | None, model: Any, prompt: Prompt | None, grader: object, budget: int | None
) -> Session:
    """A session that asks as the folder's questions were asked, where the call leaves that open."""
    stored = _stored_manifest(path)
    if stored is not None and prompt is None:
        is_default = stored.prompt in [default_prompt(chat=stored.chat, grader=name) for name in ("alias", "number")]
        prompt = stored.prompt if is_default and grader in (None, stored.grader) else None
    session = Session(model, prompt, budget, grader=grader)
    if stored is not None and stored.prompt.text_only != session.text.prompt.text_only:
        return Session(model, replace(session.text.prompt, text_only=stored.prompt.text_only), budget)
    return session


def observer_in(
    path: str | Path | None,
    session: Session,
    max_new_tokens: int,
    hooks: Sequence[str],
    samples: int | None,
    seed: int | None,
) -> Observer:
    """What to keep of each question. The samples are drawn as the folder's were, where the call leaves that open."""
    stored = _stored_manifest(path)
    usual = Sampling(stored.samples, stored.sample_seed) if stored else Sampling()
    sampling = Sampling.checked(usual.n if samples is None else samples, usual.seed if seed is None else seed)
    limit = checked_count(max_new_tokens, "max_new_tokens")
    return Observer(session, _sites(session.backend, hooks), limit, sampling=sampling)


def capture_with(
    workers: Workers,
    observer: Observer,
    questions: list[Question],
    path: str | Path | None,
    grader: str | Grader | None,
    strings: Collection[str] = (),
) -> Cache:
    """`capture`, shared among `workers`. `strings` is as in `resume`."""
    session, limit, sampling = observer.session, observer.max_new_tokens, observer.sampling
    jobs = jobs_for(session, questions, limit, sampling.n)
    if workers.leads:
        _warn_before_the_work(session, questions, len(jobs), grader, limit)
    manifest = replace(
        manifest_of(session, observer.sites, limit),
        grader=name_of(grader),
        slots=tuple(checked_slots(session.text.prompt, questions)),
        samples=sampling.n,
        sample_seed=sampling.seed,
    )
    if path is not None:
        return _into_folder(Store(path), workers, observer, manifest, questions, jobs, grader, strings)
    check_gold(questions, grader)
    batches = observer.plan(list(with_subjects(session, jobs, questions).values()))
    rows = Rows(manifest, list(_shards(observer, batches, 0, workers)))
    return Cache(rows, questions, _labels(rows, questions, grader))


def _into_folder(
    store: Store,
    workers: Workers,
    observer: Observer,
    live: Manifest,
    questions: list[Question],
    jobs: dict[str, QuestionJob],
    grader: str | Grader | None,
    strings: Collection[str],
) -> Cache:
    """The leader prepares the folder and grades. Every worker computes its share of the batches."""
    manifest, batches, labels = live, [], None
    with store.claimed() if workers.leads else nullcontext():
        if workers.leads:
            folder = resume(store, live, questions, strings, grader, partial(_ask_again, observer))
            located = with_subjects(observer.session, jobs, folder.questions)
            manifest, batches = folder.manifest, _remaining(observer, list(located.values()), folder.done)
        manifest, batches = workers.from_leader((manifest, batches))
        for shard in _shards(observer, workers.share(batches), len(jobs) - sum(map(len, batches)), workers):
            store.add(shard, manifest)
        workers.wait()
        rows = store.rows(manifest)
        if workers.leads:
            labels = _labels(rows, folder.questions, grader, folder.labels)
            store.write_labelled(folder.questions, labels, manifest)
            warn_if_outdated(store.path, rows, folder.questions, labels)
            labels = graded(rows, questions, grader or manifest.grader, labels_at(labels, folder.places))
    return Cache(rows, questions, workers.from_leader(labels))


def _stored_manifest(path: str | Path | None) -> Manifest | None:
    return Store(path).find_manifest() if path is not None and Store(path).has_shards() else None


def _strings_among(questions: object) -> set[str]:
    is_list = isinstance(questions, list | tuple | set | np.ndarray | pd.Series) and np.iterable(questions)
    items: Any = questions if is_list else [questions]
    return {item for item in items if isinstance(item, str)}


def _labels(rows: Rows, questions: list[Question], grader: str | Grader | None, kept: Labels | None = None) -> Labels:
    made, answered = rows.manifest, [question for question in questions if rows.has(question)]
    try:
        labels = graded(rows, questions, grader or made.grader, kept)
    except MetalocusError as cause:
        error = GraderError(f"{cause} No answer is lost: this error's .cache holds them all, ready for relabel.")
        error.cache = Cache(rows, answered, graded(rows, answered, ABSENT))
        raise error from cause.__cause__
    index = rows.locate(answered)
    warn_if_often_cut_off(rows.replies(index), made.grader, made.max_new_tokens)
    if made.prompt.thinking:
        warn_if_no_thought(rows.column("thought", index))
    return labels


def _warn_before_the_work(session: Session, questions: list[Question], n_jobs: int, grader: object, limit: int) -> None:
    session.text.warn_if_thinking()
    if n_jobs < len(questions):
        warn(f"{len(questions) - n_jobs} questions are repeats. The checks count each with its repeats as one.")
    generates = any(question.response is None for question in questions)
    if generates and limit == MAX_NEW_TOKENS and (grader == "number" or session.text.prompt.thinking):
        warn(
            f"Answers are cut off at {limit} tokens, which is seldom enough to work or think in. Raise max_new_tokens."
        )


def _shards(observer: Observer, batches: list[list[QuestionJob]], done: int, workers: Workers) -> Iterator[Shard]:
    total = done + sum(map(len, batches))
    with workers.progress(total=total, initial=done, desc="Capturing", unit=" questions") as progress:
        for batch in batches:
            for shard in observer.session.attempt(batch, observer):
                if len(batches) > MANY_BATCHES:
                    release_freed_memory()
                yield shard
                progress.update(len(shard.table))


def _ask_again(observer: Observer, everything: list[Question], question: Question) -> list[Shard]:
    session, jobs = observer.session, jobs_for(observer.session, [question], 0)
    jobs = with_subjects(session, jobs, everything) if session.edits_subject else jobs
    return list(session.attempt(list(jobs.values()), replace(observer, sampling=Sampling())))


def _remaining(observer: Observer, jobs: list[QuestionJob], done: set[str]) -> list[list[QuestionJob]]:
    """The batches still to run. Untouched ones keep their members, so resuming changes no bit of the result."""
    whole, strays = [], list[QuestionJob]()
    for batch in observer.plan(jobs):
        missing = [job for job in batch if job.key not in done]
        if len(missing) == len(batch):
            whole.append(batch)
        else:
            strays += [replace(job, lead=0) for job in missing]
    return whole + observer.plan(strays)


def _sites(backend: Backend, hooks: Sequence[str]) -> list[str]:
    """The residual sites, then the user's in a fixed order."""
    standard, extra = residual_sites(backend.n_layers), set()
    is_list = isinstance(hooks, Iterable) and not isinstance(hooks, str | bytes) and getattr(hooks, "ndim", 1) > 0
    single = [] if hooks is None else [hooks]
    for name in hooks if is_list else single:
        if not isinstance(name, str) or name.endswith(("pattern", "attn_scores")):
            raise InputError(f"hooks takes names of sites with one vector for each token, not {name!r}.")
        short = next((form for form in (name, f"hook_{name}") if f"blocks.0.{form}" in backend.points), None)
        if short and name not in backend.points:
            extra |= {f"blocks.{block}.{short}" for block in range(backend.n_layers)}
        else:
            extra.add(name)
    for site in [*standard, *extra]:
        backend.point(site)
    return standard + sorted(extra - set(standard), key=lambda site: (kind_of(site), block_of(site) or 0))
