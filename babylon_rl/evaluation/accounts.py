"""A player's trades, compounded in each agent's account.

Growth is the logarithm of what a bankroll is multiplied by. It adds up over time, and it falls
when stakes are too large for the edge behind them, so staking more is no way to win.
"""

import math
from collections import defaultdict
from dataclasses import dataclass
from statistics import fmean

from babylon_rl.evaluation.betting import Exposure
from babylon_rl.evaluation.runner import StepResult

_RUIN = 0.01
"""The share of its bankroll that a ruined account is left with, since log(0) has no value."""


@dataclass(slots=True)
class _Account:
    archetype: str
    growth: float = 0.0
    peak: float = 0.0
    deepest_fall: float = 0.0


class Accounts:
    """One player's accounts. Steps must be added in the order of time."""

    def __init__(self) -> None:
        self._accounts: dict[str, _Account] = {}
        self._positions = defaultdict[str, dict[str, Exposure]](dict)
        """By cluster and then by account, as shares of the bankroll."""

    def add(self, step: StepResult) -> None:
        """Enter a step in its account. An account's trades in one cluster are one position."""
        account = self._accounts.get(step.account)
        if account is None:
            account = self._accounts[step.account] = _Account(step.archetype)
        if step.cluster is None:
            return
        position = self._positions[step.cluster].setdefault(step.account, Exposure())
        before = _growth(position, position.result)
        position.result += step.pnl / step.bankroll
        position.if_yes += step.if_yes / step.bankroll
        position.if_no += step.if_no / step.bankroll
        position.at_risk += step.at_risk / step.bankroll
        account.growth += _growth(position, position.result) - before
        account.peak = max(account.peak, account.growth)
        account.deepest_fall = max(account.deepest_fall, account.peak - account.growth)

    def growth_in(self, cluster: str) -> Exposure:
        """Return the growth that one cluster brought, summed over the accounts."""
        total = Exposure()
        for position in self._positions.get(cluster, {}).values():
            total.add(_as_growth(position))
        return total

    def growth_by_archetype(self, cluster: str) -> dict[str, float]:
        """Return the growth that one cluster brought to each archetype that traded in it."""
        totals = defaultdict[str, float](float)
        for name, position in self._positions.get(cluster, {}).items():
            totals[self._accounts[name].archetype] += _growth(position, position.result)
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


def _growth(position: Exposure, share: float) -> float:
    """Return the growth from gaining this share, with the stakes cut to what the account has."""
    overdrawn = max(1, -position.if_yes, -position.if_no)
    return math.log(max(1 + share / overdrawn, _RUIN))


def _as_growth(position: Exposure) -> Exposure:
    if_yes = _growth(position, position.if_yes)
    if_no = _growth(position, position.if_no)
    expected = min(if_yes, if_no)
    if position.if_yes * position.if_no < 0:
        fair_chance = position.if_no / (position.if_no - position.if_yes)
        expected = fair_chance * if_yes + (1 - fair_chance) * if_no
    at_risk = -math.log(max(1 - position.at_risk, _RUIN))
    return Exposure(_growth(position, position.result), if_yes, if_no, at_risk, expected)
