"""Filling a `Cache`, in memory or resumably on disk."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from metalocus.backends.backend import Backend
from metalocus.cache.cache import Cache, grade
from metalocus.cache.rows import Rows
from metalocus.cache.shard import Shard
from metalocus.cache.store import Store, key_of
from metalocus.capturing.manifest import manifest_of
from metalocus.capturing.observe import Observer
from metalocus.engine.session import Session
from metalocus.errors import InputError, StoreError, checked_count, warn
from metalocus.questions.load import as_questions
from metalocus.questions.prompt import Prompt
from metalocus.questions.question import Question
from metalocus.sites import FINAL_NORM, block_of, kind_of, residual_sites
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
    return capture_with(
        Workers(), Session(model, prompt, token_budget), as_questions(questions), path, max_new_tokens, hooks
    )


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
        warn(
            f"{len(texts) - len(prompts)} questions are repeats. The statistics count each row as a separate question."
        )
    manifest = manifest_of(session, observer.sites, max_new_tokens)
    if path is None:
        return Cache(Rows(manifest, list(_shards(observer, observer.plan(prompts), prompts, 0, workers))), questions)

    store = Store(path)
    with store.claimed(manifest) if workers.leads else nullcontext():
        if workers.leads:
            earlier, done = store.earlier_questions(), store.repair()
            if manifest.user_hooks and (stored := [q for q in earlier if key_of(q.text) in done]):
                _check_hooks_are_unchanged(observer, store, stored[0])
            everything = _merged(earlier, questions)
            store.write_questions(everything, None)
        batches = workers.gather(_remaining(observer, prompts, done) if workers.leads else [])
        for shard in _shards(observer, workers.share(batches), prompts, len(prompts) - sum(map(len, batches)), workers):
            store.add(shard)
        workers.wait()
        rows = Rows(store.manifest(), store.shards())
        if not workers.leads:
            return Cache(rows, questions)
        if any(key_of(question.text) not in rows.index for question in everything):
            return Cache(rows, questions)  # an earlier, larger capture is still unfinished
        labels = grade(everything, rows.answers(everything))
        store.write_questions(everything, labels)
        return Cache(rows, questions, labels if everything == questions else None)


def _shards(
    observer: Observer, batches: list[list[str]], prompts: dict[str, Tokens], done: int, workers: Workers
) -> Iterator[Shard]:
    total = done + sum(map(len, batches))
    with workers.progress(total=total, initial=done, desc="Capturing", unit=" questions") as progress:
        for batch in batches:
            for shard in observer.session.attempt(batch, lambda texts: observer(texts, prompts)):
                yield shard
                progress.update(len(shard.table))


def _check_hooks_are_unchanged(observer: Observer, store: Store, question: Question) -> None:
    """The manifest says where the user's hooks are. What they do shows only by asking a stored question again."""
    prompts = {question.text: observer.session.text.encode([question.text])[0]}
    again = list(observer.session.attempt([question.text], lambda texts: observer(texts, prompts)))
    then, now = (Cache(Rows(store.manifest(), shards), [question]) for shards in (store.shards(), again))
    drift = (then.resid(FINAL_NORM) - now.resid(FINAL_NORM)).norm() / then.resid(FINAL_NORM).norm()
    if drift > 1e-3 or abs(then.frame["entropy"][0] - now.frame["entropy"][0]) > 1e-3:
        raise StoreError(
            f"The cache at {store.path} was made with other settings: the hooks attached to the model now give "
            "other numbers. It is unchanged. Use the same hooks, or another path."
        )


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


def _merged(earlier: list[Question], asked: list[Question]) -> list[Question]:
    """The folder's questions after this call. None is lost, and a bare string does not erase its gold answers."""
    before = {question.text: question for question in earlier}
    asked = [before.get(q.text, q) if q == Question(q.text) else q for q in asked]
    now = {question.text: question for question in asked}
    if before.keys() <= now.keys():
        return asked
    return [now.get(q.text, q) for q in earlier] + [q for q in asked if q.text not in before]


def _sites(backend: Backend, hooks: Sequence[str]) -> list[str]:
    """The residual sites, then the user's in a fixed order."""
    standard, extra = residual_sites(backend.n_layers), set()
    for name in [hooks] if isinstance(hooks, str) else hooks or ():
        if not isinstance(name, str) or name.endswith(("pattern", "attn_scores")):
            raise InputError(f"hooks takes names of sites with one vector for each token, not {name!r}.")
        short = next((form for form in (name, f"hook_{name}") if f"blocks.0.{form}" in backend.points), None)
        extra |= (
            {f"blocks.{b}.{short}" for b in range(backend.n_layers)} if short and name not in backend.points else {name}
        )
    for site in [*standard, *extra]:
        backend.point(site)
    return standard + sorted(extra - set(standard), key=lambda site: (kind_of(site), block_of(site) or 0))
