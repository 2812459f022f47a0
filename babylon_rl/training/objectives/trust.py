"""When exact GRPO may trust the policy's forecasts: once luck cannot explain their profit."""

import math
from collections.abc import Sequence
from statistics import fmean, variance

_JUDGED_STEPS, _FEWEST_JUDGED_STEPS = 60, 10
_OUTCOME_VARIANCE = 0.25
"""The most that the profit on one share can have."""
_LUCK = 2
"""A mean profit of up to this many standard errors earns no trust. One more earns all of it."""


def trust_in_forecasts(profits: Sequence[float], markets: int) -> float:
    """Return from 0 to 1 how clearly the forecasts have made money, given each step's profit.

    The steps share the results of the batch's `markets`, whose luck no number of steps evens out.
    """
    recent = profits[-_JUDGED_STEPS:]
    if len(recent) < _FEWEST_JUDGED_STEPS or not markets:
        return 0.0
    standard_error = math.sqrt(variance(recent) / len(recent) + _OUTCOME_VARIANCE / markets)
    return min(max(fmean(recent) / standard_error - _LUCK, 0.0), 1.0)
