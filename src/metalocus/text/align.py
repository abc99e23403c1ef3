"""Where one prompt differs from another, or from the usual wording of its kind, and which tokens correspond."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from metalocus.text.render import Tokens, shared_length


@dataclass(frozen=True)
class Subject:
    """The stretch of a prompt of `length` tokens that is its own."""

    length: int
    differing: tuple[int, ...]
    """Ascending, and empty only for a prompt that differs in nothing."""

    @property
    def start(self) -> int:
        return self.differing[0] if self.differing else self.length

    @property
    def stop(self) -> int:
        return self.differing[-1] + 1 if self.differing else self.length

    def tokens(self, position: int | str) -> Sequence[int]:
        """The tokens that a `Site.position` means in this prompt, which may be none."""
        if not isinstance(position, str):
            return [position % self.length] if -self.length <= position < self.length else []
        stretch = range(self.start, self.stop)
        named: dict[str, Sequence[int]] = {
            "last": [self.length - 1],
            "all": range(self.length),
            "differing": self.differing,
            "subject_first": stretch[:-1][:1],
            "subject_middle": stretch[1:-1],
            "subject": stretch[-1:],
        }
        return named[position]

    def role(self, token: int) -> int | str | None:
        """The `Site.position` under which prompts of any shape share this token; none before the stretch."""
        if token < self.start:
            return None
        if token >= self.stop:
            return token - self.length
        return "subject" if token == self.stop - 1 else "subject_first" if token == self.start else "subject_middle"


@dataclass(frozen=True)
class Alignment:
    """Two prompts matched by their common start and common end, and the stretch between them at its last token."""

    subject: Subject
    """Of the target."""
    shift: int
    """The source's length minus the target's."""

    @classmethod
    def of(cls, source: Tokens, target: Tokens) -> "Alignment":
        if len(source) == len(target):
            return cls(Subject(len(target), tuple(np.flatnonzero(source != target).tolist())), 0)
        # Where one prompt only adds words, the stretch takes in the next token, so that each side has a last one.
        room = min(len(source), len(target)) - 1
        start = min(shared_length(source, target), room)
        end = min(shared_length(source[::-1], target[::-1]), room - start)
        return cls(Subject(len(target), tuple(range(start, len(target) - end))), len(source) - len(target))

    def counterpart(self, token: int) -> int | None:
        """The source's token for one of the target's. The first tokens of a longer stretch have none."""
        if token < self.subject.start:
            return token
        return token + self.shift if token + self.shift >= self.subject.start else None

    @property
    def changeable(self) -> range:
        """The target's tokens that a patch can change: those with a counterpart, from the first difference on."""
        return range(self.subject.start + max(0, -self.shift), self.subject.length)


def subjects(prompts: Sequence[Tokens], categories: Sequence[object], frame: tuple[int, int]) -> list[Subject]:
    """Where each prompt departs from the opening and closing words that most of its category share.

    Args:
        frame: How many tokens the prompt itself puts before and after any question: all that one alone is known by.
    """
    members: dict[object, dict[bytes, Tokens]] = {}
    for prompt, category in zip(prompts, categories, strict=True):
        members.setdefault(category, {})[prompt.tobytes()] = prompt
    wordings = {
        category: (_usual_start(list(own.values())), _usual_start([prompt[::-1] for prompt in own.values()]))
        for category, own in members.items()
    }
    found = []
    for prompt, category in zip(prompts, categories, strict=True):
        opening, closing = wordings[category]
        stop = max(1, len(prompt) - max(frame[1], shared_length(prompt[::-1], closing)))
        start = min(stop - 1, max(frame[0], shared_length(prompt, opening)))
        found.append(Subject(len(prompt), tuple(range(start, stop))))
    return found


def stretches(tokens: Sequence[int]) -> list[range]:
    """Ascending tokens as unbroken ranges."""
    runs = [list(run) for _, run in groupby(enumerate(tokens), lambda item: item[1] - item[0])]
    return [range(run[0][1], run[-1][1] + 1) for run in runs]


def _usual_start(prompts: list[Tokens]) -> Tokens:
    """The longest beginning that more than half of the prompts share, and at least two."""
    needed, usual = max(2, len(prompts) // 2 + 1), list[int]()
    while True:
        place = len(usual)
        counts = Counter(int(prompt[place]) for prompt in prompts if len(prompt) > place).most_common(1)
        if not counts or counts[0][1] < needed:
            return np.array(usual, dtype=np.int32)
        usual.append(counts[0][0])
        prompts = [prompt for prompt in prompts if len(prompt) > place and prompt[place] == usual[-1]]
