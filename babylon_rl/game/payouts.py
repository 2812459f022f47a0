"""What a trade made, beside doing nothing, once its market's result is known."""

from dataclasses import dataclass
from enum import StrEnum

from babylon_rl.game.actions import Trade
from babylon_rl.game.board import Holding
from babylon_rl.game.markets import Pool, Reserves, deposit_of, perp_move, perp_value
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


def perp_profit(trade: Trade, price_ratio: float, rules: GameRules) -> float:
    """Return the profit of opening a perpetual and closing it at that multiple of the price.

    No more than the margin and the opening fee can be lost.
    """
    margin = trade.stake or 0.0
    value = perp_value(trade.side, margin, trade.leverage, price_ratio, rules)
    return max(value, 0) - margin - margin * trade.leverage * rules.perp_fee


def close_profit(holding: Holding, price: float, later_price: float) -> float:
    """Return what closing the whole position now saves beside closing it later, for one fee."""
    entry = holding.entry_price or price
    now = perp_move(holding.side, holding.size, entry, price)
    later = perp_move(holding.side, holding.size, entry, later_price)
    return now - later
