"""Which questions are one unit of evidence: a named group, exact repeats, and rewordings."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
import xxhash
from jaxtyping import Int
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from metalocus.questions.keys import setting_of
from metalocus.questions.prompt import Prompt
from metalocus.questions.question import Question
from metalocus.questions.wording import DECISIVE, Wording

UNTELLING = frozenset({"yes", "no", "true", "false", *"abcde"})  # gold answers that unrelated questions share
RAREST = 3  # of a question's words are looked up
RECENT = 8  # questions that hold such a word are compared with it, which keeps the work linear


def units_of(questions: Sequence[Question], prompt: Prompt | None = None) -> Int[np.ndarray, " question"]:
    """Each question's unit, numbered in order of first appearance."""
    wordings = [Wording.of(question.text) for question in questions]
    first: dict[int, int] = {}
    links = [
        (row, first.setdefault(mark, row))
        for row, (question, wording) in enumerate(zip(questions, wordings, strict=True))
        for mark in _marks(question, wording, setting_of(question, prompt))
    ]
    return joined([*links, *_links_by_answer(questions, wordings, prompt)], len(questions))


def joined(links: Sequence[Sequence[int]], n: int) -> Int[np.ndarray, " item"]:
    """Number `n` items in order of first appearance, with one number for all that a chain of links joins."""
    ends = np.array(links, dtype=np.int64).reshape(-1, 2).T
    graph = coo_array((np.ones(len(links), dtype=bool), tuple(ends)), shape=(n, n))
    return pd.factorize(connected_components(graph, directed=False)[1])[0]


def marks_of(question: Question, prompt: Prompt | None = None) -> list[int]:
    """64-bit hashes. Two questions that share one are one unit, whatever else is in the set."""
    return _marks(question, Wording.of(question.text), setting_of(question, prompt))


def _marks(question: Question, wording: Wording, setting: str) -> list[int]:
    """The same words about another passage, or with other choices, are another question."""
    keys: list[tuple] = [("text", " ".join(question.text.casefold().split()).rstrip("?.! ？。"))]
    if len(wording.content) > 1 or wording.anchors:
        keys.append(("words", wording.asks, wording.content))
    if wording.anchors:
        # Names may move, as in "Peru's capital". Other words keep their order: metres to feet is not feet to metres.
        others = tuple(word for word in wording.content if word not in wording.anchors)
        keys.append(("parts", wording.asks, others, wording.anchors))
        if len(wording.anchors) == 1:  # for the same question in lower case, where no name shows
            keys.append(("words", wording.asks, others + wording.anchors))
    core = tuple(word for word in wording.content if word not in wording.asides or word in wording.anchors)
    if question.aliases and (len(core) > 1 or wording.anchors):
        keys.append(("core", _gold(question), core))
    if setting:
        keys = [(*key, setting) for key in keys]
        if _is_tied_to_a_name(question, wording):
            keys.append(("core", _gold(question), core))
    if question.group is not None and question.group.strip():
        keys.append(("group", question.group))
    return [xxhash.xxh3_64_intdigest(repr(key).encode()) for key in keys]


def _gold(question: Question) -> str:
    places = question.gold_choices()
    return (question.choices[places[0]] if places else question.aliases[0]).casefold().strip()


def _is_tied_to_a_name(question: Question, wording: Wording) -> bool:
    """Whether its words and its gold answer fix one fact, whatever passage or choices come with them."""
    return bool(question.aliases and wording.anchors) and _gold(question) not in UNTELLING


def _links_by_answer(
    questions: Sequence[Question], wordings: list[Wording], prompt: Prompt | None
) -> Iterator[tuple[int, int]]:
    """Freer rewordings, which are trusted only between questions with the same gold answer and setting."""
    by_answer = defaultdict(list)
    for row, question in enumerate(questions):
        if question.aliases:
            by_answer[_gold(question), setting_of(question, prompt)].append(row)
    for (gold, _), rows in by_answer.items():
        if len(rows) == 1:
            continue
        counts = Counter(word for row in rows for word in set(wordings[row].content))
        holders: dict[str, list[int]] = defaultdict(list)
        for row in rows:
            wording = wordings[row]
            words = [word for word in dict.fromkeys(wording.content) if counts[word] > 1]
            rarest = sorted(words, key=lambda word: (word in wording.asides, counts[word]))[:RAREST]
            for other in {other for word in rarest for other in holders[word][-RECENT:]}:
                if _rewords(wording, wordings[other], gold):
                    yield row, other
            for word in words:
                holders[word].append(row)


def _rewords(one: Wording, other: Wording, gold: str) -> bool:
    """Whether they have the same names and numbers, and differ in nothing that could be the subject."""
    mine, theirs = set(one.content), set(other.content)
    if not (theirs.issuperset(one.anchors) and mine.issuperset(other.anchors)):
        return False
    anchors = {*one.anchors, *other.anchors}
    if [word for word in one.content if word in anchors] != [word for word in other.content if word in anchors]:
        return False
    shared = mine & theirs
    if sorted(one.tokens) == sorted(other.tokens) and one.tokens[:1] == other.tokens[:1]:
        return False  # two words swapped places
    if (mine ^ theirs) <= one.asides | other.asides:
        return bool(anchors) or len(shared - one.asides) > 1
    if gold in UNTELLING:
        return False
    if shared in (mine, theirs):
        return bool(anchors) or len(shared) > 1
    # Other words were exchanged, so only a shared name can vouch for the subject. Two facts about it may share a year.
    named = any(anchor.isalpha() and anchor not in DECISIVE for anchor in anchors)
    enough = 3 * len(shared) >= min(len(mine), len(theirs)) and not (gold.isdigit() and shared == anchors)
    return named and enough and not _same_frame(one, other)


def _same_frame(one: Wording, other: Wording) -> bool:
    """Whether they read as one template with its blank filled in two ways."""
    start, end = _common_start(one.tokens, other.tokens), _common_start(one.tokens[::-1], other.tokens[::-1])
    names_are_in_frame = start > 2 and set(one.anchors) <= set(one.tokens[:start])
    return names_are_in_frame or start + end >= max(2, min(len(one.tokens), len(other.tokens)) / 2)


def _common_start(one: Sequence[str], other: Sequence[str]) -> int:
    differing = (place for place, (mine, theirs) in enumerate(zip(one, other, strict=False)) if mine != theirs)
    return next(differing, min(len(one), len(other)))
