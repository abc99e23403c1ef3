"""The cells of a trace: its blocks, its units, and the tokens that `positions=` means in each pair."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from jaxtyping import Bool, Int

from metalocus.backends.backend import Backend
from metalocus.capturing.session import Session
from metalocus.errors import InputError
from metalocus.intervene.token_pairs import TARGET, TokenPair
from metalocus.questions.question import Question
from metalocus.sites import POSITION_NAMES, Component, base_of, checked_component, checked_layers, is_whole_number

Position = int | str
Cell = tuple[int, int, int]  # places in a pair's array of changes: its layer, its unit among the group's, and its group
EACH = "each"
SEVERAL = ("all", "differing", "subject_middle")


@dataclass(frozen=True)
class TokenGroup:
    """Tokens of one pair's target that are patched together."""

    position: Position | None
    """Under which `Site.position` it is averaged with other pairs' groups, if any."""
    token: int | None
    """Its index in the target, unless it is several."""
    changeable: Sequence[int]
    """Those of its tokens that a patch can change. With none, it needs no work."""
    units: Int[np.ndarray, " unit"] | None = field(default=None, compare=False)
    """Those that are patched there, ascending, if not all are: a dictionary's silent features are left out."""

    def units_of(self, n_units: int) -> Int[np.ndarray, " unit"]:
        return np.arange(n_units) if self.units is None else self.units


@dataclass(frozen=True)
class Grid:
    """A cell for each block, each unit of a component, and each of a pair's token groups."""

    component: str | Component
    layers: list[int]
    n_units: int
    groups: Mapping[int, Sequence[TokenGroup]]
    """Each pair's, by its number."""

    @classmethod
    def of(cls, backend: Backend, pairs: Sequence[TokenPair], component: Any, layers: Any, positions: Any) -> "Grid":
        blocks = checked_component(component).blocks_among(checked_layers(layers, backend.n_layers))
        backend.check_component(component, blocks)
        n_units, *others = {backend.n_units(component, block) for block in blocks}
        if others:
            raise InputError(f"These blocks differ in their number of {component}s. Trace them one at a time.")
        return cls(component, blocks, n_units, token_groups(pairs, checked_positions(positions)))

    @property
    def sites(self) -> list[tuple[str, int]]:
        """The model's own components that the cells are read from, with their blocks."""
        return [(base_of(self.component), layer) for layer in self.layers]

    def active(self, pair: TokenPair) -> list[TokenGroup]:
        """The groups that a patch can change, which are the ones that have a place in a pair's changes."""
        return [group for group in self.groups[pair.number] if group.changeable]

    def shape(self, pair: TokenPair) -> tuple[int, int, int]:
        """Of a pair's changes. A group that has fewer units than another is padded with zeros."""
        counts = [len(self.units(group)) for group in self.active(pair)]
        return len(self.layers), max(counts, default=self.n_units), len(counts)

    def is_a_cell(self, pair: TokenPair) -> Bool[np.ndarray, "layer unit group"]:
        """Which places in a pair's changes are no padding."""
        counts, shape = [len(self.units(group)) for group in self.active(pair)], self.shape(pair)
        return np.broadcast_to(np.arange(shape[1])[:, None] < counts, shape)

    def units(self, group: TokenGroup) -> Int[np.ndarray, " unit"]:
        return group.units_of(self.n_units)

    def tokens(self, pair: TokenPair) -> list[int]:
        """All that are patched in any of the pair's groups, ascending."""
        return sorted({token for group in self.active(pair) for token in group.changeable})


def checked_positions(positions: Any) -> list[Position]:
    positions = positions.tolist() if hasattr(positions, "tolist") else positions
    listed = list(positions) if isinstance(positions, Iterable) and not isinstance(positions, str) else [positions]
    named = [isinstance(position, str) and position in POSITION_NAMES for position in listed]
    if listed == [EACH] or (listed and all(name or is_whole_number(p) for name, p in zip(named, listed, strict=True))):
        return list(dict.fromkeys(p if isinstance(p, str) else int(p) for p in listed))
    raise InputError(
        f"positions must be 'last', 'all', 'each', 'differing', 'subject', a token's index or a list of indices, "
        f"not {positions!r}."
    )


def token_groups(pairs: Sequence[TokenPair], positions: Sequence[Position]) -> dict[int, list[TokenGroup]]:
    """Each pair's groups, by its number."""
    if list(positions) != [EACH]:
        return {pair.number: [group for position in positions for group in _named(pair, position)] for pair in pairs}
    alike = len({pair.alignment for pair in pairs}) == 1
    return {pair.number: _each(pair, by_role=not alike) for pair in pairs}


def token_roles(session: Session, pairs: Sequence[TokenPair], grid: Grid) -> dict[Position, str]:
    """What a figure calls the numbered positions that hold the subject, or a piece of the prompt's template."""

    def role(pair: TokenPair, token: int) -> str | None:
        before, after = session.text.frame if isinstance(pair.sides[TARGET], Question) else (0, 0)
        if token in pair.alignment.subject.differing:
            return "subject"
        if before <= token < len(pair.target) - after:
            return None
        return "last token" if token in pair.last else "template"

    found: dict[Position, set[str | None]] = defaultdict(set)
    for pair in pairs:
        for group in grid.groups[pair.number]:
            if isinstance(group.position, int) and group.token is not None:
                found[group.position].add(role(pair, group.token))
    return {position: own for position, (own, *others) in found.items() if own and not others}


def _each(pair: TokenPair, *, by_role: bool) -> list[TokenGroup]:
    alignment, changeable = pair.alignment, set(pair.changeable)
    return [
        TokenGroup(alignment.subject.role(token) if by_role else token, token, [token] * (token in changeable))
        for token in range(len(pair.target))
        if alignment.counterpart(token) is not None
    ]


def _named(pair: TokenPair, position: Position) -> list[TokenGroup]:
    """No group, for a part of the subject that this pair lacks."""
    alignment, length = pair.alignment, len(pair.target)
    tokens = alignment.subject.tokens(position)
    changeable = sorted(set(tokens).intersection(pair.changeable))
    if isinstance(position, int) and not tokens:
        raise InputError(
            f"The target of pairs[{pair.number}] has {length} tokens, so it has no position {position}. "
            f"Give one from {-length} to {length - 1}."
        )
    if isinstance(position, int) and alignment.counterpart(tokens[0]) is None:
        raise InputError(
            f"In pairs[{pair.number}], position {position} has no counterpart in the source, which is shorter there. "
            "Use positions='each', 'differing' or 'subject', or count from the end."
        )
    if position in ("subject_first", "subject_middle") and not changeable:
        return []
    return [TokenGroup(position, None if position in SEVERAL or not tokens else tokens[0], changeable)]
