"""What a profit is worth to an agent that wants its bankroll to grow."""

import math

_WORST_RETURN = -0.5
"""Below this, utility falls in a straight line, since ruin would be infinitely bad."""


def utility(share: float, risk_aversion: float) -> float:
    """Return the worth of gaining this share of the bankroll. For small gains it is the share.

    At a risk aversion of 1 this is log growth, which full Kelly stakes maximise. At 4 the best
    stakes are about a quarter of those, which suits edges that were estimated from few markets.
    """
    wealth = 1 + max(share, _WORST_RETURN)
    beyond = min(share - _WORST_RETURN, 0)
    if risk_aversion == 1:
        return math.log(wealth) + beyond
    return float((wealth ** (1 - risk_aversion) - 1) / (1 - risk_aversion)) + beyond
