"""A mean, and how sure we are of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import dist, fsum, hypot, inf, sqrt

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
        spread = dist(values, [mean] * count) / sqrt(count - 1)
        return cls(mean, spread / sqrt(count), count)

    def margin(self, error_rate: float = 0.025) -> float:
        """How far above the truth the mean lies no more often than this, by Student's t."""
        if self.count < 2:
            return inf
        return float(stdtrit(self.count - 1, 1 - error_rate)) * self.standard_error

    def is_surely_negative(self, error_rate: float) -> bool:
        return self.mean < 0 and self.mean + self.margin(error_rate) < 0


def p_value(gains: Sequence[float]) -> float:
    """At most how likely so high a sum is, were each gain as likely to have been that loss.

    Unlike a t-test's, the bound holds for any number of clusters and for tails of any weight.
    Small wins between rare large losses look surer than they are, so where the gains lean that way
    the figure is lowered by the Edgeworth term for skew. That can only raise the bound.
    """
    if not (size := hypot(*gains)):
        return 1.0
    score = fsum(gains) / size
    mean = fsum(gains) / len(gains)
    spread = dist(gains, [mean] * len(gains))
    lean = (
        -fsum((gain - mean) ** 3 for gain in gains) / (3 * spread**3) if score > 1 and spread else 0
    )
    if lean > 1e-6:
        score = (sqrt(1 + 4 * lean * (score - lean / 2)) - 1) / (2 * lean)
    return min(1.0, _SIGN_FLIP_FACTOR * float(ndtr(-score)))
