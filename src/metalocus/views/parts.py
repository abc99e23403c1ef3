"""What a page shows of a result, as plain values."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import pandas as pd
from plotly.graph_objects import Figure

from metalocus.views.attention import HeadPicker
from metalocus.views.tokens import ColouredAnswer


@dataclass(frozen=True)
class Chart:
    """A figure, or several of which the reader picks one. It is saved under `name`."""

    name: str
    figures: Mapping[str, Figure]
    picker: HeadPicker | None = None
    """What a click on one of its heads opens."""

    @classmethod
    def of(cls, name: str, figure: Figure, picker: HeadPicker | None = None) -> "Chart":
        return cls(name, {"": figure}, picker)


@dataclass(frozen=True)
class Table:
    """It downloads as `name`.csv."""

    name: str
    frame: pd.DataFrame
    title: str = ""


@dataclass(frozen=True)
class View:
    finding: str
    charts: Sequence[Chart] = ()
    caveats: Sequence[str] = ()
    table: Table | None = None
    answer: ColouredAnswer | None = None

    @property
    def libraries(self) -> list[str]:
        has_text_view = any(chart.picker and chart.picker.has_text_view for chart in self.charts)
        return ["plotly"] * bool(self.charts) + ["circuitsvis"] * has_text_view
