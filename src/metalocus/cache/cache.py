"""`Cache`: what one pass of a model over a set of questions left behind."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from metalocus.cache.frame import question_frame, sample_frame, token_frame
from metalocus.cache.labels import (
    Labels,
    as_booleans,
    by_names,
    checked_names,
    graded,
    name_of,
    ungraded,
    warn_if_often_cut_off,
)
from metalocus.cache.manifest import Manifest
from metalocus.cache.rows import Rows
from metalocus.cache.selection import first_part, one_label_each, selected
from metalocus.cache.sentences import sentence_frame
from metalocus.cache.store import Store
from metalocus.console import printable
from metalocus.errors import InputError, NotTestableError, checked_count
from metalocus.grading.graders import GRADERS, Grader, checked_grader, is_grader_name
from metalocus.grading.verdicts import GRADING_RULES
from metalocus.questions.keys import identity_of
from metalocus.questions.prompt import Prompt
from metalocus.questions.question import Question
from metalocus.questions.repeats import marks_of, units_of
from metalocus.sites import checked_index, resid_post
from metalocus.stats import seeded

NAMES = ("known", "unknown")
POSITIONS = ("prompt", "subject", "thought", "answer", "answer_mean")


class Cache:
    """Answers, labels and activations, a row for each question. Make one with `capture` or `Cache.open`.

    Indexing, `split`, `balanced` and `relabel` give views that share the activations.

    Example:
        >>> cache.resid(20).shape
        torch.Size([120, 576])
        >>> calibration, test = cache.split(0.75)
        >>> len(test)
        30
    """

    def __init__(self, rows: Rows, questions: Sequence[Question], labels: Labels | None = None) -> None:
        self._rows = rows
        self._questions = list(questions)
        self._index = rows.locate(self._questions)
        self.manifest: Manifest = rows.manifest
        self._set_labels(graded(rows, self._questions, self.manifest.grader) if labels is None else labels)
        self.names = NAMES
        self.labels_are_categories = False
        self.split_off = np.zeros(0)  # for each repeated unit that `split` put elsewhere, its share of the whole
        self._whole: Cache | None = None  # what this is a view of, and which of its questions
        self._places = np.arange(len(self._questions))

    @classmethod
    def open(cls, path: str | Path) -> "Cache":
        """Open a folder that `capture` wrote. Needs no model, writes nothing, and runs no code from it."""
        return cls(*Store(path).open())

    @classmethod
    def regrade(cls, path: str | Path, grader: str | Grader | None = None) -> "Cache":
        """Replace a folder's labels by those of today's rules, or of another `grader`, for good, and open it."""
        Store(path).regrade(checked_grader(grader))
        return cls.open(path)

    def __len__(self) -> int:
        return len(self._questions)

    @property
    def prompt(self) -> Prompt:
        """The words that the model saw around each question."""
        return self.manifest.prompt

    @property
    def questions(self) -> list[Question]:
        """The questions, in the order of `frame`."""
        return list(self._questions)

    @property
    def hooks(self) -> list[str]:
        """The sites that `resid` can read."""
        return list(self.manifest.sites)

    @property
    def frame(self) -> pd.DataFrame:
        """A row for each question, in input order. `known` is missing where there is no gold answer.

        A subset numbers its rows anew, and has each one's place in the whole cache as `original_row`.
        """
        return self._frame.copy()

    @property
    def tokens(self) -> pd.DataFrame:
        """A row for each answer token: its `row` in `frame`, `position`, `token`, `logprob`, `entropy` and `locality`.

        `entropy` is of the distribution that it was chosen from, and `locality` is the mean over all heads.
        """
        return token_frame(self._rows, self._index)

    @property
    def sentences(self) -> pd.DataFrame:
        """A row for each sentence of each answer: its `row`, `start`, `end`, `text`, `logprob`, `entropy` and `doubt`.

        `text` is `answer[start:end]`. `logprob` and `entropy` are means over its tokens, and `doubt` is their largest
        surprisal, in nats.
        """
        return sentence_frame(self.column("answer").tolist(), self.tokens)

    @property
    def samples(self) -> pd.DataFrame:
        """A row for each answer that `capture(samples=n)` drew: `row`, `sample`, `answer`, `logprob` and `known`.

        `logprob` is the sum over all of its tokens, with the one that ended it.
        """
        return sample_frame(self._rows, self._index, self._labels)

    def resid(self, layer: int | str, *, position: str = "prompt") -> Float[Tensor, "question d_model"]:
        """An activation, by block or hook name.

        Args:
            position: The last token of the `"prompt"`, the `"subject"`, a `"thought"` or the `"answer"`; or the
                `"answer_mean"` over its tokens. The subject is where a question differs from the wording that most of
                its category share.
        """
        position = checked_position(position)
        if position == "thought" and not self.prompt.thinking:
            raise InputError("These answers have no thought. Capture with prompt=Prompt(thinking=True).")
        return self.tensor(f"{position}/{self.site(layer)}")

    @property
    def locality(self) -> Float[Tensor, "question layer head"]:
        """The paper's equation 3: each head's mean attention within three tokens, over the whole prompt."""
        return self.tensor("attention/locality")

    def direction(self, layer: int | str, *, position: str = "prompt") -> Float[Tensor, " d_model"]:
        """The Known mean minus the Unknown mean, at a position as in `resid`."""
        labelled, known = self.labelled(least=1)
        resid, first = labelled.resid(layer, position=position), torch.from_numpy(known)
        return resid[first].mean(0) - resid[~first].mean(0)

    def __getitem__(self, selection: Any) -> "Cache":
        """The questions picked by booleans, positions or a slice. A missing boolean leaves its question out."""
        return self._take(selected(selection, len(self)))

    __iter__ = None  # iterate over .questions or .frame

    def split(self, size: float | int = 0.5, *, seed: int = 0) -> tuple["Cache", "Cache"]:
        """Two random parts; `size` is the first one's fraction or count. Repeats and rewordings stay together."""
        sizes = np.bincount(self.units)
        first = first_part(sizes, size, seed)
        parts = self._take(np.flatnonzero(first[self.units])), self._take(np.flatnonzero(~first[self.units]))
        for part, elsewhere in zip(parts, (~first, first), strict=True):
            part.split_off = np.append(self.split_off, sizes[elsewhere & (sizes > 1)] / len(self))
        return parts

    def balanced(self, n: int | None = None, *, seed: int = 0) -> "Cache":
        """`n` random questions of each label, as in the paper; by default as many as the rarer label has."""
        labelled, known = self.labelled(least=1 if n is None else checked_count(n, "n"))
        rng, size = seeded(seed), n or min(known.sum(), (~known).sum())
        chosen = [rng.choice(np.flatnonzero(group), size, replace=False) for group in (known, ~known)]
        return labelled._take(np.sort(np.concatenate(chosen)))

    def relabel(self, labels: str | Any | Callable[[Question, str], Any], *, names: tuple[str, str] = NAMES) -> "Cache":
        """The same questions in two other groups, which findings then call by `names`.

        Args:
            labels: A column of `frame`, a value for each question, or a grader as in `grade`. True (or `names[0]`)
                is the first group, False (or `names[1]`) the second, and a missing value neither.
        """
        view, column = self._take(np.arange(len(self))), labels if isinstance(labels, str) else None
        view.names, view.labels_are_categories = checked_names(names), column == "category"
        if column in self._frame:
            labels = self._frame[column]
        elif column is not None and not is_grader_name(column):
            raise InputError(
                f"There is no column {column!r}, and no such grader. The columns are {', '.join(self._frame)}; "
                f"the graders are {', '.join(GRADERS)}."
            )
        elif column or callable(labels):
            view.manifest = replace(self.manifest, grading_rules=GRADING_RULES, grader=name_of(labels))
            unlabelled = [q if q.known is None else replace(q, known=None) for q in self._questions]
            view._set_labels(graded(self._rows, unlabelled, by_names(checked_grader(labels), view.names)), unlabelled)
            if callable(labels) and view.names != NAMES:  # its None means "in neither group", and not "wrong"
                view._labels["ungraded"] = False
            warn_if_often_cut_off(self._rows.replies(self._index), labels, self.manifest.max_new_tokens)
            return view
        known = pd.array(as_booleans(one_label_each(labels, len(self)), view.names), dtype="boolean")
        view._labels = self._labels.assign(known=known, ungraded=self.ungraded & known.isna())
        if column not in ("known", "exact_match"):
            view._labels["is_given"] = True
        return view

    def __str__(self) -> str:
        known, cut = self._labels["known"], int((self.column("stop") == "length").sum())
        first, second = ("known (answered right)", "unknown (answered wrong)") if self.names == NAMES else self.names
        counts = f"{known.sum():,} {first}, {(~known).sum():,} {second}"
        if known.isna().any():
            counts += f", {known.isna().sum():,} without a label"
        words = f"{len(self):,} questions put to {self.manifest.model} ({self.manifest.dtype}): {counts}."
        if cut:
            words += f" {cut:,} of the answers ran into the limit of {self.manifest.max_new_tokens} tokens."
        return printable(words)

    def __repr__(self) -> str:
        return f"<Cache: {self}>"

    def _repr_html_(self) -> str:
        from metalocus.views.display import cache_html

        return cache_html(str(self), self._frame, self.names, self.ungraded)

    # What follows is for the package's own analyses.

    @cached_property
    def _frame(self) -> pd.DataFrame:
        is_subset = self._whole is not None and not np.array_equal(self._places, np.arange(len(self._whole)))
        own = {"original_row": self._places} if is_subset else {}
        return question_frame(self._rows, self._index, self._questions, self._labels, own)

    @property
    def keys(self) -> list[str]:
        """What ties each question to its row."""
        return self.column("key").tolist()

    @cached_property
    def identities(self) -> np.ndarray:
        if self._whole is not None:
            return self._whole.identities[self._places]
        return np.array([identity_of(question, self.prompt) for question in self._questions], dtype=object)

    @cached_property
    def marks(self) -> list[list[int]]:
        """For each question, hashes that its rewordings share."""
        if self._whole is not None:
            return [self._whole.marks[place] for place in self._places]
        return [marks_of(question, self.prompt) for question in self._questions]

    @cached_property
    def units(self) -> Int[np.ndarray, " question"]:
        """A number for each question, shared by its repeats, its rewordings and the rest of its `group`."""
        if self._whole is None:
            return units_of(self._questions, self.prompt)
        return pd.factorize(self._whole.units[self._places])[0]

    @property
    def ungraded(self) -> Bool[np.ndarray, " question"]:
        """The answers that the grader should have labelled and could not, such as working that was cut off.

        A user could still be given them, so a certificate or an accuracy counts them as wrong. A row that `relabel` is
        given no value for is among them only if it was before.
        """
        return self._labels["ungraded"].to_numpy(copy=True)

    @property
    def has_given_label(self) -> Bool[np.ndarray, " question"]:
        """The questions whose label does not come from grading this model's own answer."""
        return self._labels["is_given"].to_numpy(copy=True)

    def column(self, name: str) -> np.ndarray:
        return self._rows.column(name, self._index)

    def answer_scores(self, name: str) -> list[Float[np.ndarray, " token"]]:
        return self._rows.answer_scores(name, self._index)

    def holds(self, name: str) -> Bool[np.ndarray, " question"]:
        """Which questions have the tensor `name`. Those captured by an earlier release may lack a newer one."""
        return self._rows.holds(name, self._index)

    def tensor(self, name: str) -> Float[Tensor, "question ..."]:
        return self._rows.tensor(name, self._index)

    def site(self, layer: int | str) -> str:
        if not isinstance(layer, str):
            return resid_post(checked_index(layer, self.manifest.n_layers, "layer"))
        if layer not in self.manifest.sites:
            raise InputError(f"The cache does not hold {layer!r}. See cache.hooks, or capture with hooks=[{layer!r}].")
        return layer

    def labelled(self, *, least: int) -> tuple["Cache", Bool[np.ndarray, " question"]]:
        """The questions that have a label, and their labels. There must be `least` of each."""
        has_label = self._labels["known"].notna()
        view = self if has_label.all() else self._take(np.flatnonzero(has_label))
        known = view._labels["known"].to_numpy(dtype=bool)
        if not len(known):
            raise NotTestableError("No question has a label. Give gold answers, or two groups with cache.relabel().")
        if min(known.sum(), (~known).sum()) < least:
            raise NotTestableError(
                f"There are {known.sum()} {self.names[0]} and {(~known).sum()} {self.names[1]} questions, and this "
                f"needs at least {least} of each. Add questions of the rarer kind."
            )
        return view, known

    def _set_labels(self, labels: Labels, as_graded: Sequence[Question] = ()) -> None:
        questions, replies = as_graded or self._questions, self._rows.replies(self._index)
        self._labels = labels.reset_index(drop=True).assign(
            ungraded=ungraded(questions, replies, labels, self.manifest.grader),
            is_given=np.array([q.known is not None or q.response is not None for q in questions], dtype=bool),
        )

    def _take(self, positions: Int[np.ndarray, " chosen"]) -> "Cache":
        view = copy(self)
        for name in ("_frame", "identities", "marks", "units"):
            view.__dict__.pop(name, None)
        view._whole, view._places = self if self._whole is None else self._whole, self._places[positions]
        view._questions = [self._questions[position] for position in positions]
        view._index, view._labels = self._index[positions], self._labels.iloc[positions].reset_index(drop=True)
        return view


def checked_position(position: object) -> str:
    """One of `POSITIONS`. A site's `"last"` is a cache's `"prompt"`."""
    if not isinstance(position, str) or position not in (*POSITIONS, "last"):
        raise InputError(f"position must be one of {', '.join(POSITIONS)}, not {position!r}.")
    return "prompt" if position == "last" else position
