"""What a trade made, beside doing nothing, once its market's result is known."""

from dataclasses import dataclass, replace
from enum import StrEnum
from math import inf

from babylon_rl.game.actions import Trade
from babylon_rl.game.board import Holding
from babylon_rl.game.markets import Curve, Pool, Reserves, deposit_of, perp_value, signed_size
from babylon_rl.settings import GameRules


class Payout(StrEnum):
    """A rule by which a winning position is paid."""

    POOL = "pool"
    """Shares are bought on the curve. Winners get their cost, and split the losers' deposits."""
    REDEEM = "redeem"
    """Shares are bought on the curve, and redeem for 1. A favourite that wins can lose money."""
    SHARE = "share"
    """Shares are bought at the quote, and redeem for 1. It needs neither pools nor reserves."""

    def pays(self, shares: float, cost: float, pool: Pool) -> float:
        """Return what winning shares get back, their cost included. They are among the pool's."""
        return cost + pool.winnings(shares) if self is Payout.POOL else shares


@dataclass(frozen=True)
class SideOutcome:
    """How one side of a prediction market fared."""

    won: bool
    price: float
    """That side's quote when the trade was made."""
    reserves: Reserves | None = None
    pool: Pool | None = None
    """Without the trade. With no pool or no reserves, it is paid by `Payout.SHARE`."""
    payout: Payout = Payout.POOL


def bet_profit(trade: Trade, outcome: SideOutcome, rules: GameRules) -> float:
    """Return a buy's profit. In a pool a large bet dilutes itself, and needs losers to win."""
    stake = trade.stake or 0.0
    deposit = deposit_of(stake, rules)
    if not outcome.won:
        return -stake
    if not (outcome.pool and outcome.reserves):
        return deposit / outcome.price - stake
    shares, _ = outcome.reserves.buy(trade.side.is_yes, deposit)
    return outcome.payout.pays(shares, deposit, outcome.pool.plus(True, shares, deposit)) - stake


def sale_profit(trade: Trade, holding: Holding, outcome: SideOutcome, rules: GameRules) -> float:
    """Return what a sale brought, less what keeping those shares would have."""
    shares = shares_sold(trade, holding, outcome.price)
    proceeds, kept = shares * outcome.price, shares
    if outcome.pool and outcome.reserves:
        proceeds, _ = outcome.reserves.sell(trade.side.is_yes, shares)
        cost = shares * cost_of_share(holding, outcome.price)
        kept = outcome.payout.pays(shares, cost, outcome.pool)
    return proceeds * (1 - rules.prediction_fee) - (kept if outcome.won else 0)


def shares_sold(trade: Trade, holding: Holding, price: float) -> float:
    """Return the amount over the quote, and at most all that is held."""
    return min(trade.stake / price, holding.size) if trade.stake else holding.size


def cost_of_share(holding: Holding | None, price: float) -> float:
    """Return what a held share cost. Where the prompt does not say, today's odds stand in."""
    return (holding and holding.entry_price) or price / (1 - price)


@dataclass(frozen=True)
class PerpOutcome:
    """How a perpetual fared in the hour after a decision."""

    quote: float
    later: float
    """The recorded price an hour on."""
    curve: Curve | None = None
    """Before the trade. With none, a trade is filled at the quote and moves nothing."""
    recorded_size: float = 0.0
    """What the recorded trade added to the net size. `later` came after that trade."""
    prices_return: bool = True
    """Whether the price goes back within the hour once a trade has reset it."""
    is_reset_again: bool = False
    """Whether another trade came within the hour."""

    def open_fill(self, size: float) -> float:
        """Return the price at which a position is opened."""
        return self.curve.open_fill(size, self.quote) if self.curve else self.quote

    def close_fill(self, size: float, price: float) -> float:
        """Return the price at which a position is closed while the quote is `price`."""
        return self.curve.close_fill(size, price) if self.curve else price

    def later_after(self, size: float) -> float:
        """Return the price an hour on, had this been added to the net size at the decision."""
        return self.later * self._lasting_move(size) / self._lasting_move(self.recorded_size)

    def _lasting_move(self, size: float) -> float:
        if not (size and self.curve) or self.prices_return:
            return 1.0
        without = self.curve.reset(self.quote) if self.is_reset_again else self.quote
        return self.curve.after(size).reset(self.quote) / without


def size_change(trade: Trade, holding: Holding | None) -> float:
    """Return what a trade in a perpetual adds to the net size."""
    if trade.side.opens:
        return signed_size(trade.side, (trade.stake or 0) * trade.leverage)
    return -signed_size(holding.side, min(holding.size, trade.stake or inf)) if holding else 0.0


def perp_profit(
    trade: Trade, holding: Holding | None, outcome: PerpOutcome, rules: GameRules
) -> float:
    """Return what a trade in a perpetual has made an hour on.

    An open against a position first closes as much of it as it can, and opens only the rest.
    """
    change = size_change(trade, holding)
    opened, profit = change, 0.0
    if holding and change * signed_size(holding.side, 1) < 0:
        closed = replace(holding, size=min(abs(change), holding.size))
        opened += signed_size(closed.side, closed.size)
        profit += _close_profit(closed, outcome)
    if opened:
        exit_price = outcome.close_fill(opened, outcome.later_after(change))
        margin, ratio = abs(opened) / trade.leverage, exit_price / outcome.open_fill(opened)
        value = perp_value(trade.side, margin, trade.leverage, ratio, rules)
        profit += max(value, 0) - margin - abs(opened) * rules.perp_fee  # The margin caps a loss.
    return profit


def _close_profit(holding: Holding, outcome: PerpOutcome) -> float:
    """Return what closing now saves beside closing an hour later, for the same fee."""
    size, entry = signed_size(holding.side, holding.size), holding.entry_price or outcome.quote
    now = outcome.close_fill(size, outcome.quote)
    later = outcome.close_fill(size, outcome.later_after(0))
    return size * (now - later) / entry
