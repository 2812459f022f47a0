"""Means and their intervals, for the figures that are shown and for the gate's guards."""

from collections.abc import Sequence
from math import dist, fsum, sqrt

from scipy.special import stdtrit

from babylon_rl.store.eval_results import Estimate


def estimate(values: Sequence[float]) -> Estimate:
    """Return the mean of some values, with its standard error."""
    count = len(values)
    if count < 2:
        return Estimate(mean=fsum(values), standard_error=None, count=count)
    mean = fsum(values) / count
    deviation = dist(values, [mean] * count) / sqrt(count - 1)
    return Estimate(mean=mean, standard_error=deviation / sqrt(count), count=count)


def margin(value: Estimate, alpha: float = 0.025) -> float | None:
    """Return the distance by which the mean passes the truth with chance alpha, by Student's t."""
    if value.standard_error is None:
        return None
    return float(stdtrit(value.count - 1, 1 - alpha)) * value.standard_error


def is_clearly_negative(value: Estimate, alpha: float) -> bool:
    """Tell whether a t-test at alpha finds the mean to be below zero."""
    reach = margin(value, alpha)
    return reach is not None and value.mean + reach < 0
