"""A mean, and how sure we are of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import fsum, hypot, inf, sqrt

from scipy.special import ndtr, stdtrit

_SIGN_FLIP_FACTOR = 3.18
"""A normalised sum of random signs has a tail at most this many times the normal's (Bentkus and
Dzindzalieva, 2015)."""


@dataclass(frozen=True)
class Estimate:
    mean: float
    standard_error: float
    count: int

    @classmethod
    def of(cls, values: Sequence[float]) -> "Estimate":
        if (count := len(values)) < 2:
            return cls(fsum(values), inf, count)
        mean = fsum(values) / count
        spread = hypot(*(value - mean for value in values)) / sqrt(count - 1)
        return cls(mean, spread / sqrt(count), count)

    def margin(self, error_rate: float = 0.025) -> float:
        """How far above the truth the mean lies no more often than this, by Student's t."""
        if self.count < 2:
            return inf
        return float(stdtrit(self.count - 1, 1 - error_rate)) * self.standard_error

    def is_surely_negative(self, error_rate: float) -> bool:
        return self.mean + self.margin(error_rate) < 0


def chance_of_luck(gains: Sequence[float]) -> float:
    """At most how likely so high a sum is, were each gain as likely to have been that loss.

    Unlike a t-test's, the bound holds for any number of clusters and for tails of any weight.
    """
    size = hypot(*gains)
    return min(1.0, _SIGN_FLIP_FACTOR * float(ndtr(-fsum(gains) / size))) if size else 1.0
