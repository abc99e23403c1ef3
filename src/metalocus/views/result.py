"""What every result has in common."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby
from numbers import Real
from pathlib import Path
from typing import Any

import pandas as pd
from plotly.graph_objects import Figure

from metalocus.console import Sentence, printable
from metalocus.errors import InputError
from metalocus.files import checked_path, write_atomically
from metalocus.views.display import page_html, view_html
from metalocus.views.export import COLUMN, IMAGES, csv_bytes, exact_bytes, file_kind, image_bytes
from metalocus.views.parts import Chart, View

FILE_KINDS = (*IMAGES, "html", "csv", "parquet")


class Shown:
    """A tidy `frame`, a `finding` in words, the `caveats` on it, and a figure."""

    frame: pd.DataFrame
    finding: str
    caveats: tuple[str, ...]

    def plot(self) -> Figure:
        raise NotImplementedError

    def save(self, path: str | Path, *, width: float = COLUMN, **plot_options: Any) -> None:
        """Write the figure (`.pdf`, `.svg`, `.png`, `.jpg`), the whole view (`.html`) or `frame` (`.csv`, `.parquet`).

        Args:
            width: Of a figure, in inches: 3.3 is one column of a paper, and 7.2 is two. Its text is 8 points.
            plot_options: For `plot`, such as `layer=20`.
        """
        path = checked_path(path)
        kind = file_kind(path, FILE_KINDS)
        if not isinstance(width, Real) or not 3 <= float(width) <= 20:
            raise InputError(f"width must be from 3 to 20 inches, not {width!r}.")
        if kind in IMAGES:
            data = image_bytes(self.plot(**plot_options), kind, float(width))
        elif plot_options:
            raise InputError(f"A .{kind} file holds the whole result, so it takes no {next(iter(plot_options))}.")
        elif kind == "html":
            data = page_html(self.name.replace("-", " "), self.html()).encode()
        else:
            data = csv_bytes(self.frame) if kind == "csv" else exact_bytes(self.frame)
        write_atomically(path, data)

    def html(self) -> str:
        """The finding, the figure and the caveats, as a fragment that draws offline."""
        return view_html(self.view())

    def __str__(self) -> str:
        return printable(self.finding[:])

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {self}>"

    def _repr_html_(self) -> str:
        return self.html()

    # What follows is for the package's own pages.

    @property
    def name(self) -> str:
        """Of the files that a page saves it as."""
        return "-".join(re.findall("[A-Z][a-z]*", type(self).__name__)).lower()

    def view(self) -> View:
        return View(self.finding, [Chart.of(self.name, self.plot())], self.caveats)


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
