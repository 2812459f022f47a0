"""The one rule for what a position is worth."""

from dataclasses import dataclass

from babylon_rl.market.actions import Side

PREDICTION_FEE = 0.01
PERP_FEE = 0.002
"""Fees are shares of the amount traded, leverage included, and are paid on opening."""
MAINTENANCE_MARGIN = 0.1
"""A perpetual is liquidated once it is worth no more than this share of its margin."""


@dataclass(frozen=True)
class Position:
    """Prices are as the market quotes them: the chance of YES, or the perpetual's price."""

    market: str
    side: Side
    stake: float
    entry_price: float
    leverage: float = 1.0

    @property
    def fee(self) -> float:
        return (
            self.stake * self.leverage * (PREDICTION_FEE if self.side.is_prediction else PERP_FEE)
        )

    @property
    def shares(self) -> float:
        price = 1 - self.entry_price if self.side is Side.BUY_NO else self.entry_price
        return self.stake * self.leverage / price

    def value(self, price: float) -> float:
        """What closing at this price pays. A resolved prediction market's price is 1 or 0."""
        if self.side.is_prediction:
            return self.shares * (price if self.side is Side.BUY_YES else 1 - price)
        equity = self._equity(price)
        # A gap past the margin is owed too. If it were forgiven, leverage at random would pay.
        return min(equity, 0.0) if self.is_liquidated(price) else equity

    def profit(self, price: float) -> float:
        return self.value(price) - self.stake - self.fee

    def is_liquidated(self, price: float) -> bool:
        return (
            not self.side.is_prediction and self._equity(price) <= MAINTENANCE_MARGIN * self.stake
        )

    def _equity(self, price: float) -> float:
        direction = 1 if self.side is Side.OPEN_LONG else -1
        return self.stake + direction * self.shares * (price - self.entry_price)
