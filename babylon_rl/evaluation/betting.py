"""The gate's test, which bets on the candidate in one cluster after another.

A bettor starts with a wealth of 1 and stakes part of it on the candidate's gain in each cluster.
If the candidate is no better, these bets are at best fair, so by Ville's inequality the wealth
ever reaches 1/alpha with a chance of at most alpha. That holds under any skew, and however often
the wealth is looked at. See Waudby-Smith and Ramdas, "Estimating means of bounded random
variables by betting" (2024).
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from babylon_rl.store.eval_results import BettingRecord

_BETTORS = {0.07: 0.15, 0.15: 0.25, 0.3: 0.4, 0.6: 0.2}
"""Each bettor's boldness and share of the starting wealth. The best boldness is the mean gain over
the typical gain's size, which is not known beforehand, so several are tried at once."""
_MOST_AT_STAKE = 0.75
"""The share of a bettor's wealth that one cluster's swing may win or lose."""
_MOST_LOST = 0.99
"""A result that passes its swing, as a pool's payout can, moves the wealth by at most this."""
_EFFICIENCY = 0.85
"""About the share of the best bettor's rate of growth that the mixture achieves."""


@dataclass(slots=True)
class Exposure:
    """A result in one cluster, beside what was known about its size before it came."""

    result: float = 0.0
    if_yes: float = 0.0
    if_no: float = 0.0
    at_risk: float = 0.0
    """A bound on the part that does not hang on one YES or NO."""
    expected: float = 0.0
    """The mean result if the quoted prices are right."""

    def add(self, other: "Exposure", sign: int = 1) -> None:
        """Add another exposure to this one, or with a sign of -1 take it away."""
        self.result += sign * other.result
        self.if_yes += sign * other.if_yes
        self.if_no += sign * other.if_no
        self.expected += sign * other.expected
        self.at_risk += other.at_risk

    @classmethod
    def together(cls, markets: Iterable["Exposure"]) -> "Exposure":
        """Return a cluster's exposure. One market's YES may be another's NO, so the swings add."""
        total = cls()
        for market in markets:
            total.add(cls(market.result, at_risk=market.swing, expected=market.expected))
        return total

    @property
    def swing(self) -> float:
        """Return the most that could be gained or lost, whichever way the cluster ends."""
        return max(abs(self.if_yes), abs(self.if_no)) + self.at_risk


def bet_on(record: BettingRecord, gain: Exposure) -> None:
    """Update a test with the gain in one more cluster.

    The size of the bet comes from earlier clusters and from this one's swing, never its result.
    """
    swing = gain.swing
    if not swing:
        return
    record.count += 1
    record.swing_squares += swing**2
    typical_size = math.sqrt((record.squares + record.swing_squares / record.count) / record.count)
    if not record.log_wealth:
        add_capital(record, 1)
    for index, boldness in enumerate(_BETTORS):
        wanted = boldness / typical_size
        bet = min(wanted, _MOST_AT_STAKE / swing)
        won = max(-_MOST_LOST, min(bet * gain.result, _MOST_LOST))
        # A huge stake must not hide behind the smaller bet that it forces. So the part of the bet
        # that was not placed is charged what it would be expected to lose at the quoted prices.
        unplaced = (wanted - bet) * gain.expected
        record.log_wealth[index] += math.log1p(won) + min(unplaced, 0)
        record.log_wealth_against[index] += math.log1p(-won) + min(-unplaced, 0)
    record.total += gain.result
    record.squares += gain.result**2
    joint = _log_sum(record.log_wealth)
    record.path.append(round(joint, 3))
    record.peak = max(record.peak, joint)
    record.peak_against = max(record.peak_against, _log_sum(record.log_wealth_against))


def add_capital(record: BettingRecord, amount: float) -> None:
    """Give both sides more to bet with, so that a change which begins only now can be shown.

    The p-values hold as long as all the amounts add up to at most 1.
    """
    added = [math.log(amount * share) for share in _BETTORS.values()]
    for wealth in (record.log_wealth, record.log_wealth_against):
        wealth[:] = [_log_sum(pair) for pair in zip(wealth, added, strict=False)] or added


def p_value(record: BettingRecord) -> float:
    """Return the p-value for a gain above zero. It is 1 unless the gains add up to one."""
    return math.exp(-record.peak) if record.total > 0 else 1.0


def p_value_against(record: BettingRecord) -> float:
    """Return the p-value for a gain below zero. It is 1 unless the gains add up to a loss."""
    return math.exp(-record.peak_against) if record.total < 0 else 1.0


def clusters_needed(record: BettingRecord, alpha: float, standard_errors: float = 0.0) -> float:
    """Estimate how many more clusters would make the gain significant.

    It takes the true gain to be the mean so far, raised by this many of its standard errors.
    """
    if p_value(record) <= alpha:
        return 0.0
    if not (record.squares and alpha):
        return math.inf
    z_score = record.total / math.sqrt(record.squares) + standard_errors
    if z_score <= 0:
        return math.inf
    rate = _EFFICIENCY * z_score**2 / (2 * record.count)
    return max(1.0, (math.log(1 / alpha) - record.path[-1]) / rate)


def _log_sum(logs: Sequence[float]) -> float:
    largest = max(logs)
    return largest + math.log(sum(math.exp(value - largest) for value in logs))
