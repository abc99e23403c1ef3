"""Questions as texts of the engine, in which a site's position means each one's own tokens."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from metalocus.cache.cache import Cache
from metalocus.capturing.reading import read_sites, warn_if_poorly_reconstructed
from metalocus.capturing.session import Session
from metalocus.engine.edits import Edit, Text
from metalocus.errors import InputError
from metalocus.features.features import Features, features_of
from metalocus.questions.load import as_questions
from metalocus.questions.prompt import row_name
from metalocus.sites import Site, base_of
from metalocus.text.align import Subject, subjects
from metalocus.text.ids import as_ids
from metalocus.text.render import Tokens


class Moments(NamedTuple):
    """Means over some tokens, for each of a site's numbers."""

    firing: Float[Tensor, " width"]
    """The share of the tokens at which it is not zero."""
    mean: Float[Tensor, " width"]
    square: Float[Tensor, " width"]


class Prompts:
    """A `Cache`'s questions, or any that `capture` takes, in the session's prompt with `room` left for an answer."""

    def __init__(self, session: Session, questions: Any, room: int = 0) -> None:
        self.session, self._cache = session, questions if isinstance(questions, Cache) else None
        self.questions = as_questions(questions if self._cache is None else self._cache.questions)
        self.wordings = [question.text for question in self.questions]
        self.tokens = session.text.encode(self.questions, room=room)
        self._moments: dict[Site, Float[Tensor, "3 width"]] = {}

    def __len__(self) -> int:
        return len(self.tokens)

    @cached_property
    def subjects(self) -> list[Subject]:
        stored = None if self._cache is None else _stored_subjects(self._cache, self.tokens)
        return stored or subjects(self.tokens, [q.category for q in self.questions], self.session.text.frame)

    def at(self, position: int | str, *, may_be_empty: bool = False) -> list[Sequence[int]]:
        """Each prompt's tokens at a position. Only with `may_be_empty` may all of them lack a part of the subject."""
        found = [subject.tokens(position) for subject in self.subjects]
        if isinstance(position, int) and not all(found):
            number = found.index([])
            length = len(self.tokens[number])
            raise InputError(
                f"{self._name(number)} has {length} tokens, so it has no position "
                f"{position}. Give one from {-length} to {length - 1}."
            )
        if not (any(found) or may_be_empty):
            raise InputError(f"No question has a token at {position!r}. Use 'subject'.")
        return found

    def read(self, sites: Sequence[Site]) -> Iterator[tuple[list[int], dict[Site, Float[Tensor, "token width"]]]]:
        """Batch by batch: some prompts' numbers, and each site's activations at their tokens."""
        return read_sites(self.session, self.tokens, self.subjects, sites)

    def text(self, number: int, *, edits: Sequence[Edit] = (), kept: Sequence[int] = (-1,)) -> Text:
        subject = self.subjects[number]
        return Text(self.tokens[number], edits, kept, subject=range(subject.start, subject.stop))

    def moments(self, sites: Collection[Site]) -> dict[Site, Moments]:
        """Each site's, over every token that its position names in every question."""
        self._measure({replace(site, unit=None) for site in sites}.difference(self._moments))
        backend, found = self.session.backend, {}
        for site in sites:
            whole, n_units = self._moments[replace(site, unit=None)], backend.n_units(site.component, site.layer)
            found[site] = Moments(*(whole if site.unit is None else whole.view(3, n_units, -1)[:, site.unit]))
        return found

    def firing(self, features: Features, position: int | str) -> Float[np.ndarray, " feature"]:
        whole = Site(features, features.layer, position=position)
        return self.moments([whole])[whole].firing.cpu().numpy()

    def warn_if_poorly_reconstructed(self, sites: Collection[Site]) -> None:
        if wholes := {replace(site, unit=None) for site in sites if features_of(site)}:
            uses = [(features_of(site), self.at(site.position, may_be_empty=True)) for site in wholes]
            warn_if_poorly_reconstructed(self.session, self.tokens, self.subjects, uses)

    def _name(self, number: int) -> str:
        return row_name(number, self.questions[number])

    def _measure(self, wholes: Collection[Site]) -> None:
        """A dictionary's features are read a few tokens at a time, since they may be very many."""
        if not wholes:
            return
        bases = {whole: replace(whole, component=base_of(whole.component)) for whole in wholes}
        counts = {whole: sum(map(len, self.at(whole.position))) for whole in wholes}
        totals: dict[Site, Any] = dict.fromkeys(wholes, 0.0)
        for _, by_site in self.read(list(set(bases.values()))):
            for whole, base in bases.items():
                features = features_of(whole)
                for chunk in features.encode_in_chunks(by_site[base]) if features else [by_site[base]]:
                    totals[whole] += torch.stack([(chunk != 0).float().sum(0), chunk.sum(0), chunk.square().sum(0)])
        self._moments |= {whole: total / counts[whole] for whole, total in totals.items()}


class TokenPrompts(Prompts):
    """Rows of token ids, which are taken as given. They have no `questions`."""

    def __init__(self, session: Session, rows: Sequence[Any]) -> None:
        self.session, self._moments = session, {}
        self.tokens = [session.checked_ids(as_ids(row)) for row in rows]
        self.wordings = [session.backend.tokenizer.decode(ids.tolist()) for ids in self.tokens]

    @cached_property
    def subjects(self) -> list[Subject]:
        return subjects(self.tokens, [None] * len(self), (0, 0))

    def _name(self, number: int) -> str:
        return f"Row {number}"


def _stored_subjects(cache: Cache, prompts: Sequence[Tokens]) -> list[Subject] | None:
    """A cache knows its questions' subjects from all that it was captured with, unless it is too old, or was made
    with another prompt or tokenizer."""
    starts, stops = cache.column("subject_start"), cache.column("subject_stop")
    if np.isnan(starts).any() or not all(map(np.array_equal, cache.column("prompt_ids"), prompts)):
        return None
    return [Subject(len(ids), tuple(range(int(a), int(b)))) for ids, a, b in zip(prompts, starts, stops, strict=True)]
