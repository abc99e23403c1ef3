"""An estimate as a finding prints it, and the level of every test and interval."""

from dataclasses import dataclass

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

    def __str__(self) -> str:
        digits = 3 if "AUROC" in self.name else 2
        value, low, high = (f"{x:.{digits}f}".replace("-", "−") for x in (self.value, self.low, self.high))
        return printable(f"{self.name} = {value} [{low}, {high}]" + ("" if self.p is None else f", p = {self.p:.2g}"))
