"""Perpetuals: prices that wander with no drift, traded at a leverage of 1."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from math import exp
from random import Random

from babylon_rl.game.actions import Side, Trade
from babylon_rl.game.board import Holding
from babylon_rl.sim.live.books import RULES, Account, Receipt

PRICE_INTERVAL = timedelta(minutes=15)
_VOLATILITY = 0.01
"""The standard deviation of one interval's move."""
_HOUR = timedelta(hours=1)


@dataclass(frozen=True)
class Perp:
    """A perpetual, with every price that it will have."""

    ticker: str
    name: str
    start: datetime
    prices: list[float]
    """One for each interval from the start of play to its end."""

    @classmethod
    def draw(cls, ticker: str, name: str, start: datetime, end: datetime, rng: Random) -> "Perp":
        """Draw a perpetual's prices from the start of play to its end."""
        prices = [round(rng.uniform(80, 400), 2)]
        for _ in range((end - start) // PRICE_INTERVAL):
            move = exp(rng.gauss(-(_VOLATILITY**2) / 2, _VOLATILITY))
            prices.append(round(prices[-1] * move, 2))
        return cls(ticker, name, start, prices)

    def price_at(self, time: datetime) -> float:
        """Return the last price at or before this time."""
        return self.prices[self._index(time)]

    def last_day(self, time: datetime) -> list[float]:
        """Return the prices of the 24 hours up to this time."""
        return self.prices[max(self._index(time - 24 * _HOUR), 0) : self._index(time) + 1]

    def trade(self, account: Account, trade: Trade, time: datetime) -> Receipt:
        """Open or close a position. Its profit is set against closing it an hour later."""
        price = self.price_at(time)
        if trade.side.opens:
            held = Holding(self.ticker, trade.side, trade.stake or 0, price)
            account.perps[self.ticker] = (held, time)
            cash = -held.size * (1 + RULES.perp_fee)
            account.pnl += cash + held.size
        else:
            held, _ = account.perps.pop(self.ticker)
            cash = _proceeds(held, price)
            account.pnl += cash - held.size
        account.balance += cash
        receipt = Receipt(held.size / price, cash)
        if self._index(time + _HOUR) < len(self.prices) - 1:
            later = _proceeds(held, self.price_at(time + _HOUR))
            receipt.profit = cash + later if trade.side.opens else cash - later
        return receipt

    def _index(self, time: datetime) -> int:
        return (time - self.start) // PRICE_INTERVAL


def _proceeds(held: Holding, price: float) -> float:
    ratio = price / (held.entry_price or price)
    worth = ratio if held.side is Side.OPEN_LONG else 2 - ratio
    return held.size * (worth - RULES.perp_fee)
