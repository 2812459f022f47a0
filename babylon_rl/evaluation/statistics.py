"""A mean, and how sure we are of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import sqrt
from statistics import fmean, stdev

from scipy.special import stdtrit


@dataclass(frozen=True)
class Estimate:
    mean: float
    standard_error: float
    count: int

    @classmethod
    def of(cls, values: Sequence[float]) -> "Estimate":
        return cls(fmean(values), stdev(values) / sqrt(len(values)), len(values))

    def margin(self, error_rate: float) -> float:
        """How far above the truth the mean lies no more often than this, by Student's t."""
        return float(stdtrit(self.count - 1, 1 - error_rate)) * self.standard_error

    def lower_bound(self, error_rate: float) -> float:
        return self.mean - self.margin(error_rate)
