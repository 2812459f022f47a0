"""A player's trades, compounded in each agent's account.

Growth is the logarithm of what a bankroll is multiplied by. It adds up over time, and it falls
when stakes are too large for the edge behind them, so staking more is no way to win. The gate
tests the one valuation of a profit, which at the default risk aversion is that growth.
"""

import math
from collections import defaultdict
from dataclasses import dataclass
from statistics import fmean

from babylon_rl.evaluation.betting import Exposure
from babylon_rl.evaluation.runner import StepResult
from babylon_rl.rewards.valuation import value


@dataclass(slots=True)
class _Account:
    archetype: str
    growth: float = 0.0
    peak: float = 0.0
    deepest_fall: float = 0.0


class Accounts:
    """One player's accounts. Steps are added in the order in which they are settled."""

    def __init__(self, risk_aversion: float = 1.0) -> None:
        self._risk_aversion = risk_aversion
        self._accounts: dict[str, _Account] = {}
        self._positions = defaultdict[str, dict[str, Exposure]](dict)
        """By market and then by account, as shares of the bankroll."""

    def add(self, step: StepResult) -> None:
        """Enter a step in its account. An account's trades in one market are one position."""
        account = self._accounts.get(step.account)
        if account is None:
            account = self._accounts[step.account] = _Account(step.archetype)
        if step.cluster is None:
            return
        position = self._positions[step.cluster].setdefault(step.account, Exposure())
        before = _worth(position, position.result, 1)
        position.result += step.pnl / step.bankroll
        position.if_yes += step.if_yes / step.bankroll
        position.if_no += step.if_no / step.bankroll
        position.at_risk += step.at_risk / step.bankroll
        account.growth += _worth(position, position.result, 1) - before
        account.peak = max(account.peak, account.growth)
        account.deepest_fall = max(account.deepest_fall, account.peak - account.growth)

    def growth_in(self, market: str) -> Exposure:
        """Return the value of what one market brought, summed over the accounts."""
        total = Exposure()
        for position in self._positions.get(market, {}).values():
            total.add(_valued(position, self._risk_aversion))
        return total

    def growth_by_archetype(self, market: str) -> dict[str, float]:
        """Return the value of what one market brought to each archetype that traded in it."""
        totals = defaultdict[str, float](float)
        for name, position in self._positions.get(market, {}).items():
            worth = _worth(position, position.result, self._risk_aversion)
            totals[self._accounts[name].archetype] += worth
        return totals

    @property
    def growth(self) -> float:
        """Return the share by which the typical account has grown, as a geometric mean."""
        mean = fmean([account.growth for account in self._accounts.values()] or [0])
        return math.expm1(min(mean, 700))  # Any more would overflow.

    @property
    def drawdown(self) -> float:
        """Return the mean over the accounts of the deepest fall from a peak, as a share of it."""
        falls = [-math.expm1(-account.deepest_fall) for account in self._accounts.values()]
        return fmean(falls or [0])


def _worth(position: Exposure, share: float, risk_aversion: float) -> float:
    """Return the value of gaining this share, with the stakes cut to what the account has."""
    overdrawn = max(1, -position.if_yes, -position.if_no)
    return value(max(share / overdrawn, -1), risk_aversion)


def _valued(position: Exposure, risk_aversion: float) -> Exposure:
    result, if_yes, if_no = (
        _worth(position, share, risk_aversion)
        for share in (position.result, position.if_yes, position.if_no)
    )
    expected = min(if_yes, if_no)
    if position.if_yes * position.if_no < 0:
        fair_chance = position.if_no / (position.if_no - position.if_yes)
        expected = fair_chance * if_yes + (1 - fair_chance) * if_no
    at_risk = -value(-min(position.at_risk, 1), risk_aversion)
    return Exposure(result, if_yes, if_no, at_risk, expected)
