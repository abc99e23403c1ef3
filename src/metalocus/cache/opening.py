"""Reading a cache's folder whole, and regrading it in place."""

from collections.abc import Sequence
from dataclasses import replace

from metalocus.cache.labels import (
    GRADING_RULES,
    Grader,
    Labels,
    count_changed,
    grade,
    is_custom,
    name_of,
    warn_if_outdated,
)
from metalocus.cache.manifest import Witness
from metalocus.cache.provenance import contradicting
from metalocus.cache.rows import Rows
from metalocus.cache.store import Store
from metalocus.errors import InputError, StoreError, warn
from metalocus.questions.question import Question


def read_folder(store: Store) -> tuple[Rows, list[Question], Labels]:
    """The finished questions, with the labels that they were given."""
    rows, _, present, labels = _read(store)
    if rows.manifest.grading_rules != GRADING_RULES and rows.manifest.grader is None:
        warn_if_outdated(store.path, present, rows.answers(present), labels)
    if rows.manifest.behaviour is None:
        index = rows.locate(present)
        longest = int(rows.column("prompt_tokens", index).argmax())
        witness = Witness(present[longest].text, tuple(rows.column("top_logprob", index[[longest]])[0].tolist()))
        rows.manifest = replace(rows.manifest, witness=witness)
    return rows, present, labels


def regrade_folder(store: Store, grader: str | Grader | None) -> None:
    stored = store.manifest()  # so that no lock is left in what is not a cache
    if grader is None and is_custom(stored.grader):
        raise InputError(
            f"The cache at {store.path} was graded by a function of yours. Pass it, or a name, as grader=."
        )
    with store.claimed():
        rows, questions, present, _ = _read(store)
        grader = grader or stored.grader
        manifest = replace(rows.manifest, grading_rules=GRADING_RULES, grader=name_of(grader))
        labels = labels_of(rows, present, grader, GRADING_RULES) if present == questions else None
        store.write_manifest(manifest)  # from here on, the labels of other rules are not served
        store.write_questions(questions, labels, manifest)


def labels_of(
    rows: Rows, questions: Sequence[Question], grader: str | Grader | None = None, rules: int | None = None
) -> Labels:
    """By the cache's own grader and rules, unless others are given."""
    made = rows.manifest
    return grade(questions, rows.replies(rows.locate(questions)), rules or made.grading_rules, grader or made.grader)


def _read(store: Store) -> tuple[Rows, list[Question], list[Question], Labels]:
    manifest = store.manifest()
    questions, labels = store.questions(manifest)
    shards = store.shards(manifest)
    unchecked = manifest.format1_shards is None
    if unchecked and (twice := contradicting(shards)):
        raise StoreError(_mixed(store, f"{twice[0].name} and {twice[1].name} hold the same question"))
    rows = Rows(manifest, shards)
    present = [question for question in questions if rows.has(question)]
    if len(present) < len(questions):
        state = f"The cache at {store.path} holds {len(present):,} of its {len(questions):,} questions"
        if labels is not None or not present:
            raise StoreError(f"{state}: shards are missing. Run the same capture again to compute them.")
        warn(f"{state}, the longest ones. Run the same capture again to finish it.")
    if labels is None:
        labels = labels_of(rows, present)
        if is_custom(manifest.grader):
            warn(f"The cache at {store.path} has no labels yet. Pass your grader to cache.relabel, or capture again.")
    elif unchecked and (n := count_changed(present, rows.answers(present), labels["known"], manifest.grading_rules)):
        warn(_mixed(store, f"unless its labels were edited, {n:,} of them were given to other answers"))
    return rows, questions, present, labels


def _mixed(store: Store, evidence: str) -> str:
    return (
        f"Some shards in {store.path} come from another cache: {evidence}. Run the same capture again, which asks "
        "the model which are its own."
    )
