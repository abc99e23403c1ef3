"""What every result has in common."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby
from typing import TYPE_CHECKING

import pandas as pd

from metalocus.console import Sentence, printable
from metalocus.views.display import result_html

if TYPE_CHECKING:
    from plotly.graph_objects import Figure


class Shown:
    """A tidy `frame`, a `finding` in words, the `caveats` on it, and a figure."""

    frame: pd.DataFrame
    finding: str
    caveats: tuple[str, ...]

    def plot(self) -> "Figure":
        raise NotImplementedError

    def __str__(self) -> str:
        return printable(self.finding[:])

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {self}>"

    def html(self) -> str:
        """The finding, the figure and the caveats, as a fragment that draws offline."""
        return result_html(self.finding, self.plot(), self.caveats)

    def _repr_html_(self) -> str:
        return self.html()


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Result(Shown):
    """A result that is worked out at once."""

    frame: pd.DataFrame
    finding: str
    caveats: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "finding", Sentence(self.finding[:]))
        object.__setattr__(self, "caveats", tuple(Sentence(caveat[:]) for caveat in self.caveats))


def runs_of(blocks: Iterable[int]) -> list[list[int]]:
    """Stretches of consecutive numbers."""
    return [[block for _, block in run] for _, run in groupby(enumerate(blocks), lambda item: item[1] - item[0])]


def blocks_in_words(blocks: Iterable[int]) -> str:
    """As in `blocks 3–5, 9`."""
    runs = runs_of(blocks)
    spans = ", ".join(f"{run[0]}–{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return "no block" if not runs else f"block{'s' * (sum(map(len, runs)) > 1)} {spans}"
