"""Filling a `Cache`, in memory or resumably on disk."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from metalocus.backends.backend import Backend
from metalocus.cache.cache import Cache
from metalocus.cache.labels import GRADING_RULES, grade, warn_if_outdated
from metalocus.cache.rows import Rows
from metalocus.cache.shard import Shard
from metalocus.cache.store import Store, key_of
from metalocus.capturing.manifest import manifest_of
from metalocus.capturing.observe import Observer
from metalocus.capturing.resume import take_over
from metalocus.engine.session import Session
from metalocus.errors import InputError, checked_count, warn
from metalocus.questions.load import as_questions
from metalocus.questions.prompt import Prompt
from metalocus.questions.question import Question
from metalocus.sites import block_of, kind_of, residual_sites
from metalocus.text.align import Subject, subjects
from metalocus.text.render import Tokens
from metalocus.workers import Workers

MAX_NEW_TOKENS = 16


def capture(
    model: Any,
    questions: Any,
    *,
    prompt: Prompt | None = None,
    path: str | Path | None = None,
    max_new_tokens: int = MAX_NEW_TOKENS,
    hooks: Sequence[str] = (),
    token_budget: int | None = None,
) -> Cache:
    """Ask each question once, and keep its answer, its label and all that the analyses need.

    Args:
        questions: `Question`s or strings, or anything that `load_questions` reads.
        prompt: Left out, an instruction and three examples, after which the first token is the answer's.
        path: A folder. The same call then resumes after any interruption, and more questions extend it.
        max_new_tokens: Longer answers are cut off, which may cost them their label; `frame.stop` says which were.
        hooks: More sites to keep, as `"blocks.3.hook_mlp_out"`, or `"hook_mlp_out"` for that of every block.
        token_budget: Tokens in a batch. More is faster on a GPU; fewer take less memory, and lose less to a kill.
    """
    with Session(model, prompt, token_budget) as session:
        return capture_with(Workers(), session, as_questions(questions), path, max_new_tokens, hooks)


def capture_with(
    workers: Workers,
    session: Session,
    questions: list[Question],
    path: str | Path | None,
    max_new_tokens: int,
    hooks: Sequence[str],
) -> Cache:
    max_new_tokens = checked_count(max_new_tokens, "max_new_tokens")
    observer = Observer(session, _sites(session.backend, hooks), max_new_tokens)
    texts = [question.text for question in questions]
    prompts = dict(zip(texts, session.text.encode(texts, room=max_new_tokens), strict=True))
    session.text.warn_if_thinking()
    if len(prompts) < len(texts) and workers.leads:
        warn(f"{len(texts) - len(prompts)} questions are repeats. The checks count each with its repeats as one.")
    manifest = manifest_of(session, observer.sites, max_new_tokens)
    if path is None:
        observer = replace(observer, subjects=_subjects(session, questions, prompts))
        return Cache(Rows(manifest, list(_shards(observer, observer.plan(prompts), prompts, 0, workers))), questions)

    store = Store(path)
    with store.claimed() if workers.leads else nullcontext():
        if workers.leads:
            if not store.has_shards():
                store.begin(manifest)
            everything = _merged(store.earlier_questions(), questions)
            manifest, done = take_over(store, manifest, everything, partial(_ask_again, observer))
            store.write_questions(everything, None, manifest)
        manifest = workers.gather([manifest])[0]  # the leader's
        found = workers.gather([_subjects(session, everything, prompts)] if workers.leads else [])[0]
        observer = replace(observer, subjects=found)
        batches = workers.gather(_remaining(observer, prompts, done) if workers.leads else [])
        for shard in _shards(observer, workers.share(batches), prompts, len(prompts) - sum(map(len, batches)), workers):
            store.add(shard, manifest)
        workers.wait()
        rows = Rows(manifest, store.shards(manifest))
        if not workers.leads:
            return Cache(rows, questions)
        finished = [question for question in everything if key_of(question.text) in rows.index]
        labels = grade(finished, rows.answers(finished), manifest.grading_rules)
        if len(finished) == len(everything):  # or else an earlier, larger capture is still unfinished
            store.write_questions(everything, labels, manifest)
    if manifest.grading_rules != GRADING_RULES:
        warn_if_outdated(store.path, finished, rows.answers(finished), labels)
    return Cache(rows, questions, labels if finished == questions else None)


def _shards(
    observer: Observer, batches: list[list[str]], prompts: dict[str, Tokens], done: int, workers: Workers
) -> Iterator[Shard]:
    total = done + sum(map(len, batches))
    with workers.progress(total=total, initial=done, desc="Capturing", unit=" questions") as progress:
        for batch in batches:
            for shard in observer.session.attempt(batch, lambda texts: observer(texts, prompts)):
                yield shard
                progress.update(len(shard.table))


def _subjects(session: Session, questions: list[Question], prompts: dict[str, Tokens]) -> dict[str, Subject]:
    """A category's wording is read from all of its `questions`, also those that this call does not ask."""
    others = [question.text for question in questions if question.text not in prompts]
    known = prompts | dict(zip(others, session.text.encode(others), strict=True))
    found = subjects([known[q.text] for q in questions], [q.category for q in questions], session.text.frame)
    return {question.text: subject for question, subject in zip(questions, found, strict=True)}


def _ask_again(observer: Observer, text: str) -> list[Shard]:
    prompts = {text: observer.session.text.encode([text])[0]}
    return list(observer.session.attempt([text], lambda texts: observer(texts, prompts)))


def _remaining(observer: Observer, prompts: dict[str, Tokens], done: set[str]) -> list[list[str]]:
    """The batches still to run. Untouched ones keep their members, so resuming changes no bit of the result."""
    whole = []
    strays: dict[str, Tokens] = {}
    for batch in observer.plan(prompts):
        missing = [text for text in batch if key_of(text) not in done]
        if len(missing) == len(batch):
            whole.append(batch)
        else:
            strays |= {text: prompts[text] for text in missing}
    return whole + observer.plan(strays)


def with_stored_gold(earlier: list[Question], asked: list[Question]) -> list[Question]:
    """A bare string does not erase the gold answers that a folder holds for it."""
    before = {question.text: question for question in earlier}
    return [before.get(q.text, q) if q == Question(q.text) else q for q in asked]


def _merged(earlier: list[Question], asked: list[Question]) -> list[Question]:
    """The folder's questions after this call. None is lost."""
    before, asked = {question.text for question in earlier}, with_stored_gold(earlier, asked)
    now = {question.text: question for question in asked}
    if before <= now.keys():
        return asked
    return [now.get(q.text, q) for q in earlier] + [q for q in asked if q.text not in before]


def _sites(backend: Backend, hooks: Sequence[str]) -> list[str]:
    """The residual sites, then the user's in a fixed order."""
    standard, extra = residual_sites(backend.n_layers), set()
    is_list = isinstance(hooks, Iterable) and not isinstance(hooks, str | bytes) and getattr(hooks, "ndim", 1) > 0
    for name in hooks if is_list else [] if hooks is None else [hooks]:
        if not isinstance(name, str) or name.endswith(("pattern", "attn_scores")):
            raise InputError(f"hooks takes names of sites with one vector for each token, not {name!r}.")
        short = next((form for form in (name, f"hook_{name}") if f"blocks.0.{form}" in backend.points), None)
        extra |= (
            {f"blocks.{b}.{short}" for b in range(backend.n_layers)} if short and name not in backend.points else {name}
        )
    for site in [*standard, *extra]:
        backend.point(site)
    return standard + sorted(extra - set(standard), key=lambda site: (kind_of(site), block_of(site) or 0))
