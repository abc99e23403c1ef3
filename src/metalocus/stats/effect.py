"""An estimate as a finding prints it, and the level of every test and interval."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import isnan
from typing import Any

from scipy import stats

from metalocus.console import printable

LEVEL = 0.05
Z = float(stats.norm.isf(LEVEL / 2))


@dataclass(frozen=True)
class Effect:
    """An estimate with its 95% interval."""

    name: str
    value: float
    low: float
    high: float
    p: float | None = None

    @classmethod
    def of(cls, name: str, row: Any, columns: Sequence[str] = ("mean", "low", "high", "p")) -> "Effect":
        """From the columns of a table's row that hold the value, its interval's ends and p."""
        return cls(name, *(float(row[column]) for column in columns))

    @property
    def interval(self) -> str:
        """The value with its interval, as far as there are any."""
        digits = 3 if "AUROC" in self.name else 2
        value, low, high = (f"{x:z.{digits}f}".replace("-", "−") for x in (self.value, self.low, self.high))
        if isnan(self.value):
            return "not measurable"
        return value if isnan(self.low + self.high) else f"{value} [{low}, {high}]"

    def __str__(self) -> str:
        if isnan(self.value):
            return f"{self.name} not measurable"
        return printable(
            f"{self.name} = {self.interval}" + ("" if self.p is None or isnan(self.p) else f", p = {self.p:.2g}")
        )
