"""Pairs of a Known and an Unknown question, and the Unknown donors that serve as their controls."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float
from sklearn.feature_extraction.text import TfidfVectorizer

from metalocus.analysis.groups import checked_cache
from metalocus.cache.cache import Cache
from metalocus.cache.manifest import Manifest
from metalocus.errors import InputError, NotTestableError, checked_count, warn
from metalocus.grading.graders import normalize
from metalocus.questions.keys import identity_of
from metalocus.questions.load import load_pairs
from metalocus.questions.prompt import Prompt
from metalocus.questions.question import Question
from metalocus.questions.repeats import joined, marks_of, units_of
from metalocus.stats import seeded

USUAL_PAIRS = 100
CALIPER = 0.25  # nats between a Known donor's entropy and that of its matched Unknown donor
POOL = 2000  # questions of each label that are searched in a category, unless more pairs are asked for


@dataclass(frozen=True)
class Origin:
    """The cache that a pair came from."""

    manifest: Manifest
    names: tuple[str, str]
    by_wording: bool


class Pair(tuple[Question, Question]):
    """A (known, unknown) tuple that remembers its cache, so its prompt survives slicing and filtering."""

    origin: Origin | None = None
    donors: Mapping[str, Question] = {}


class Pairs(list[Pair]):
    """What `make_pairs` returns."""

    @property
    def prompt(self) -> Prompt | None:
        return self[0].origin.manifest.prompt if self and self[0].origin else None

    @property
    def frame(self) -> pd.DataFrame:
        """A row for each pair. Pairs that share a question, a rewording or a group have one `unit`."""
        return self.frame_under(self.prompt)

    def frame_under(self, prompt: Prompt | None) -> pd.DataFrame:
        """Questions of one wording are different ones where the prompt fills its slots from them differently."""
        rows: list[tuple] = [
            (number, k.category, k.text, _gold(k), u.text, _gold(u)) for number, (k, u) in enumerate(self)
        ]
        rows = [tuple(np.nan if value is None else value for value in row) for row in rows]
        frame = pd.DataFrame(rows, columns=["pair", "category", "known", "known_answer", "unknown", "unknown_answer"])
        units = units_of([question for pair in self for question in pair], prompt).reshape(-1, 2)
        return frame.assign(unit=joined(units.tolist(), 2 * len(self))[units[:, 0]])

    def __repr__(self) -> str:
        by_wording = self and self[0].origin and self[0].origin.by_wording
        how = "by wording, as the questions have no categories" if by_wording else "within categories"
        return f"{len(self)} pairs, matched {how}."

    def _repr_html_(self) -> str:
        return f"<p>{self!r}</p>{self.frame.to_html(index=False, max_rows=10)}"


def make_pairs(cache: Cache, n: int | None = None, *, seed: int = 0, equal_length: bool = False) -> Pairs:
    """Pair Known with Unknown questions of one category and different gold answers, using each question once.

    Only one question of each unit (repeats, rewordings, a named group) is used. Categories take turns.
    Questions without a category are paired by their wording.

    Args:
        n: By default, up to 100.
        equal_length: Pair only prompts with as many tokens as each other, so that every token has a counterpart.

    Example:
        >>> known, unknown = ml.make_pairs(cache, n=6)[0]
        >>> known.category == unknown.category
        True
    """
    if not isinstance(equal_length, bool | np.bool_):
        raise InputError(f"equal_length must be True or False, not {equal_length!r}.")
    pairs = find_pairs(cache, USUAL_PAIRS if n is None else checked_count(n, "n"), seed, equal_length=equal_length)
    if n is not None and len(pairs) < n:
        warn(f"Only {len(pairs)} of the {n} pairs asked for could be made, using each question once.")
    return pairs


def find_pairs(cache: Cache, wanted: int, seed: int, *, equal_length: bool = False) -> Pairs:
    view, known = checked_cache(cache).labelled(least=1)
    rng, questions = seeded(seed), view.questions
    if view.labels_are_categories:
        questions = [replace(question, category=None) for question in questions]
    entropy = dict(zip(questions, view.column("entropy"), strict=True))
    sides: dict[str | None, tuple[list[Question], list[Question]]] = defaultdict(lambda: ([], []))
    shuffled = rng.permutation(np.sort(np.unique(view.identities, return_index=True)[1]))
    for row in shuffled[~pd.Index(view.units[shuffled]).duplicated()]:
        side = sides[questions[row].category][int(not known[row])]
        if len(side) < max(POOL, wanted):
            side.append(questions[row])

    lengths = dict(zip(questions, view.column("prompt_tokens"), strict=True)) if equal_length else None
    matches = [_match(*both, wanted, view.prompt, lengths, by_wording=kind is None) for kind, both in sides.items()]
    pairs = Pairs([pair for turn in zip_longest(*matches) for pair in turn if pair][:wanted])
    if not pairs:
        raise NotTestableError(
            f"There are no pairs: no category holds a {view.names[0]} and a {view.names[1]} question with different "
            f"gold answers{' and prompts of one length' * equal_length}. Add questions, or pass your own pairs."
        )
    origin = Origin(view.manifest, view.names, by_wording=any(pair[0].category is None for pair in pairs))
    donors = choose_donors(pairs, [q for _, unknown in sides.values() for q in unknown], entropy, seed, view.prompt)
    for pair, chosen in zip(pairs, donors, strict=True):
        pair.origin, pair.donors = origin, chosen
    return pairs


def as_pairs(pairs: Any) -> Pairs:
    """Pairs from tuples of strings or `Question`s, a file or a table."""
    if isinstance(pairs, str | Path | pd.DataFrame) or hasattr(pairs, "column_names"):
        pairs = load_pairs(pairs)
    checked = Pairs()
    for number, pair in enumerate(pairs if np.iterable(pairs) else [pairs]):
        if not isinstance(pair, tuple | list | np.ndarray) or not np.iterable(pair) or len(pair) != 2:
            raise InputError(f"pairs[{number}] is not a (known, unknown) pair. Pass such tuples, or make_pairs(cache).")
        checked.append(
            pair if isinstance(pair, Pair) else Pair(q if isinstance(q, Question) else Question(q) for q in pair)
        )
    if not checked:
        raise InputError("There are no pairs. Pass (known, unknown) tuples, or make_pairs(cache).")
    return checked


def choose_donors(
    pairs: Sequence[Pair],
    pool: Sequence[Question],
    entropy: Mapping[Question, float] | None,
    seed: int,
    prompt: Prompt | None,
) -> list[dict[str, Question]]:
    """For each pair, Unknown questions from `pool` to stand in for its Known donor, each used once in each role.

    One is chosen as the Known donor was: at random in the category, or by wording. The other has the Known donor's
    `entropy`, to within the caliper. A pair goes without where the pool has no such question.
    """
    rng = seeded(seed)
    donors: list[dict[str, Question]] = [{} for _ in pairs]
    for category in dict.fromkeys(unknown.category for _, unknown in pairs):
        numbers = [number for number, pair in enumerate(pairs) if pair[1].category == category]
        candidates = list({identity_of(q, prompt): q for q in pool if q.category == category}.values())
        recipients = [pairs[number][1] for number in numbers]
        barred = _conflicts(recipients, candidates, prompt)
        barred |= _conflicts(
            [replace(pairs[number][0], aliases=(), group=None) for number in numbers], candidates, prompt
        )
        costs = {
            "unknown_donor": -_similarity(recipients, candidates) if category is None else rng.random(barred.shape)
        }
        if entropy is not None:
            gaps = np.subtract.outer([entropy[pairs[i][0]] for i in numbers], [entropy[q] for q in candidates])
            costs["matched_unknown_donor"] = np.where(np.abs(gaps) <= CALIPER, np.abs(gaps), np.inf)
        for role, cost in costs.items():
            for row, column in _cheapest(np.where(barred, np.inf, cost), len(numbers)):
                donors[numbers[row]][role] = candidates[column]
    return donors


def _match(
    known: list[Question],
    unknown: list[Question],
    n: int,
    prompt: Prompt,
    lengths: Mapping[Question, int] | None,
    *,
    by_wording: bool,
) -> list[Pair]:
    """Up to `n` pairs. Given the prompts' `lengths`, a pair's two must be equal."""
    if not known or not unknown:
        return []
    cost = -_similarity(known, unknown) if by_wording else np.add.outer(np.arange(len(known)), np.arange(len(unknown)))
    barred = _conflicts(known, unknown, prompt)
    if lengths is not None:
        barred |= np.not_equal.outer([lengths[q] for q in known], [lengths[q] for q in unknown])
    return [Pair((known[i], unknown[j])) for i, j in _cheapest(np.where(barred, np.inf, cost), n)]


def _cheapest(cost: Float[np.ndarray, "row column"], n: int) -> list[tuple[int, int]]:
    """Up to `n` finite cells, cheapest first, no two in one row or column."""
    cells: dict[int, int] = {}
    taken, order = set(), np.argsort(cost, axis=None, kind="stable")[: np.isfinite(cost).sum()]
    for cell in order:
        row, column = divmod(int(cell), cost.shape[1])
        if row not in cells and column not in taken:
            cells[row] = column
            taken.add(column)
            if len(cells) == min(n, *cost.shape):
                break
    return list(cells.items())


def _conflicts(left: Sequence[Question], right: Sequence[Question], prompt: Prompt | None) -> np.ndarray:
    """Where two questions are one unit, or share a gold answer."""

    def marks(question: Question) -> set[int | str]:
        return {*marks_of(question, prompt), *(normalize(gold) or gold for gold in question.gold_answers())}

    holders = defaultdict(list)
    for column, question in enumerate(right):
        for mark in marks(question):
            holders[mark].append(column)
    shared = np.zeros((len(left), len(right)), dtype=bool)
    for row, question in enumerate(left):
        shared[row, [column for mark in marks(question) for column in holders[mark]]] = True
    return shared


def _similarity(left: Sequence[Question], right: Sequence[Question]) -> Float[np.ndarray, "left right"]:
    """The cosine of word and word-pair counts. Common words keep their weight: they are the wording."""
    words = TfidfVectorizer(use_idf=False, binary=True, ngram_range=(1, 2), token_pattern=r"\w+|[^\w\s]")
    vectors = words.fit_transform([question.text for question in (*left, *right)])
    return (vectors[: len(left)] @ vectors[len(left) :].T).toarray()


def _gold(question: Question) -> str | None:
    return question.aliases[0] if question.aliases else None
