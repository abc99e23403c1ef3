"""An estimate as a finding prints it, and the level of every test and interval."""

from dataclasses import dataclass
from math import isnan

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

    @property
    def interval(self) -> str:
        """The value with its interval, as far as there are any."""
        digits = 3 if "AUROC" in self.name else 2
        value, low, high = (f"{x:z.{digits}f}".replace("-", "−") for x in (self.value, self.low, self.high))
        return (
            "not measurable"
            if isnan(self.value)
            else value
            if isnan(self.low + self.high)
            else f"{value} [{low}, {high}]"
        )

    def __str__(self) -> str:
        if isnan(self.value):
            return f"{self.name} not measurable"
        return printable(
            f"{self.name} = {self.interval}" + ("" if self.p is None or isnan(self.p) else f", p = {self.p:.2g}")
        )
