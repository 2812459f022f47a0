"""The one valuation of a profit, which scoring, every objective and the gate share."""

import math
import sys

_STEEPEST = 100
"""Near ruin a dollar counts for at most this many, or losing everything would be infinitely bad."""


def value(share: float, risk_aversion: float) -> float:
    """Return the worth of gaining this share of one's wealth. For small gains it is the share.

    This is isoelastic utility. At a risk aversion of 1 it is log growth, which Kelly stakes
    maximise, at 4 the best stakes are about a quarter of those, and at 0 it is the share itself.
    No win is capped, since that would teach against a good long shot.

    >>> [round(value(share, 1), 3) for share in (0.45, -0.05, -1)]
    [0.372, -0.051, -5.605]
    """
    if not risk_aversion:
        return share
    wealth = max(1 + share, _STEEPEST ** (-1 / risk_aversion), sys.float_info.min)
    beyond = _STEEPEST * (1 + share - wealth)
    if risk_aversion == 1:
        return math.log(wealth) + beyond
    return math.expm1((1 - risk_aversion) * math.log(wealth)) / (1 - risk_aversion) + beyond
