"""What one source's markets did around a window: all that is needed to settle its decisions."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from enum import StrEnum
from functools import cached_property
from math import sqrt
from operator import itemgetter
from typing import Any, TypeVar

from babylon_rl.game.markets import Curve, Pool, PoolPosition, Reserves
from babylon_rl.game.payouts import Payout

Prices = Sequence[tuple[datetime, float]]
"""A perpetual's prices, oldest first."""
T = TypeVar("T", bound=tuple[Any, ...])

QUOTE_ROUNDING = 0.0051
"""Prompts quote whole percentages, and whole cents."""
_QUOTE_AGE = timedelta(minutes=2)
"""How old the quotes of a prompt can be. An agent's whole tick has 90 seconds."""
_QUOTE_LEAD = timedelta(seconds=30)
"""How long after a step's timestamp its prompt can be written."""
_QUOTE_TOLERANCE = 0.001
_CHANCE_TOLERANCE = 0.05
_HOURLY_DRIFT = 0.12
"""Three times what a perpetual moves in an hour, for prices that were recorded sparsely."""


def count_until(series: Sequence[tuple[Any, ...]], time: datetime) -> int:
    """Count the entries of a series, each of which starts with its time, up to and at a time."""
    return bisect_right(series, time, key=itemgetter(0))


def _in_force(series: Sequence[T], until: datetime) -> Sequence[T]:
    """Return the entries that held at some moment of the few minutes up to a time."""
    first = max(count_until(series, until - _QUOTE_LEAD - _QUOTE_AGE) - 1, 0)
    return series[first : count_until(series, until)]


def was_priced(prices: Prices, until: datetime, price: float, tolerance: float) -> bool | None:
    """Tell whether a perpetual had this price just before a time, or None if it had none yet."""
    if not (recent := _in_force(prices, until)):
        return None
    unrecorded = max((until - recent[-1][0] - _QUOTE_AGE) / timedelta(hours=1), 0)
    allowed = QUOTE_ROUNDING + price * (tolerance + _HOURLY_DRIFT * sqrt(unrecorded))
    return any(abs(known - price) <= allowed for _, known in recent)


class Resolution(StrEnum):
    """How a prediction market ended, if it has."""

    OPEN = "open"
    YES = "yes"
    NO = "no"
    CANCELLED = "cancelled"


@dataclass(frozen=True)
class MarketRecord:
    """A prediction market, from the game's own tables."""

    resolution: Resolution
    ends_at: datetime | None = None
    last_reserves: Reserves | None = None
    trades: Sequence[tuple[datetime, Reserves]] = ()
    """The reserves after each trade around the window, oldest first."""
    positions: Sequence[PoolPosition] | None = None
    """None where the source has no positions for any market, and so no pools."""
    whole_pool: Pool | None = None
    """The sum of all its positions, where `positions` keeps only one user's."""
    resolved_at: datetime | None = None
    payout: Payout | None = Payout.POOL
    """The rule that its books show, or else the source's. None if they fit no rule."""
    is_proven: bool = False
    """Whether its own winners' `pnl` shows that rule, and so that no position is missing."""

    @cached_property
    def pool(self) -> Pool | None:
        """The sum of its positions as it resolved, or None if it has none."""
        if self.whole_pool or not self.positions:
            return self.whole_pool
        return Pool.of(self.positions, self.resolution is Resolution.YES)

    def positions_of(self, user: str) -> list[PoolPosition]:
        """Return one user's positions."""
        return self._positions_by_user.get(user, [])

    def reserves_at(self, time: datetime) -> Reserves | None:
        """Return the reserves after the last trade at or before this time."""
        count = count_until(self.trades, time)
        return self.trades[count - 1][1] if count else None

    def contradicts(self, chance: float, time: datetime) -> bool:
        """Tell whether its trades had left a quote well behind by the time that it was shown."""
        recent = _in_force(self.trades, time + _QUOTE_LEAD)
        is_near = (abs(reserves.chance - chance) <= _CHANCE_TOLERANCE for _, reserves in recent)
        return self.reserves_at(time - _QUOTE_AGE) is not None and not any(is_near)

    def cut_down_for(self, user: str, time: datetime | None) -> "MarketRecord":
        """Return it with only the trades and positions that a user's decision at a time needs."""
        recent = _in_force(self.trades, time + _QUOTE_LEAD) if time else ()
        return replace(
            self,
            trades=recent or self.trades[:1],
            positions=self.positions and self.positions_of(user),
            whole_pool=self.pool,
        )

    @cached_property
    def _positions_by_user(self) -> dict[str, list[PoolPosition]]:
        by_user: dict[str, list[PoolPosition]] = {}
        for held in self.positions or ():
            by_user.setdefault(held.user, []).append(held)
        return by_user


@dataclass(frozen=True)
class PerpRecord:
    """A perpetual, from the game's books. With none, it is opened at the quote."""

    base: float | None = None
    """The base price of the curve that it is opened on, or None if it is opened at the quote."""
    trades: Sequence[tuple[datetime, float, float]] = ()
    """The net size and the open interest after each open and close, oldest first."""
    adds_up: bool = True
    """Whether the rule reproduces its recorded fills."""
    prices_return: bool = False
    """Whether the source's prices go back to the old quote once a trade has reset them."""

    def curve_at(self, time: datetime | None) -> Curve | None:
        """Return its curve after the last trade at or before this time."""
        count = count_until(self.trades, time) if time else 0
        return Curve(self.base, self.trades[count - 1][1] if count else 0) if self.base else None

    def open_interest_at(self, time: datetime | None) -> float:
        """Return the size of all its open positions at this time."""
        count = count_until(self.trades, time) if time else 0
        return self.trades[count - 1][2] if count else 0


@dataclass(frozen=True)
class MarketHistory:
    """What one source's markets did around one window.

    Market ids and tickers are in capitals, and times are UTC.
    """

    source: str = ""
    """Tells one world's markets from another's, where they have the same ids."""
    markets: Mapping[str, MarketRecord] = field(default_factory=dict)
    prices: Mapping[str, Prices] = field(default_factory=dict)
    """Each ticker's prices around the window."""
    priced_until: datetime | None = None
    """The time of the source's newest price, of any ticker. Later ones may yet arrive."""
    window_outcomes: Mapping[tuple[str, bool], Mapping[datetime, float | None]] = field(
        default_factory=dict
    )
    """From `market_outcomes`: by market and whether it is a prediction, and then by hour, the
    closing price, or 1 for YES and 0 for NO, or None while it is unresolved."""
    perpetuals: Mapping[str, PerpRecord] = field(default_factory=dict)
    """Empty where the source has no books of perpetuals."""

    def last_price(self, ticker: str, time: datetime) -> tuple[datetime, float] | None:
        """Return the ticker's last price at or before this time, and when that was."""
        prices = self.prices.get(ticker, ())
        count = count_until(prices, time)
        return prices[count - 1] if count else None

    def contradicts(self, ticker: str, quote: float, time: datetime) -> bool:
        """Tell whether the ticker's prices had no such quote at the time that it was shown.

        Where the source has books, prices that begin only later are cut short or in another zone.
        """
        prices = self.prices.get(ticker, ())
        if not count_until(prices, time):
            return ticker in self.perpetuals and bool(prices) and prices[0][0] > time + _QUOTE_AGE
        return not was_priced(prices, time + _QUOTE_LEAD, quote, _QUOTE_TOLERANCE)

    def knows(self, market: str, is_prediction: bool) -> bool:
        """Tell whether the source reports on this market at all."""
        in_tables = self.markets if is_prediction else self.prices
        return (
            market.upper() in in_tables or (market.upper(), is_prediction) in self.window_outcomes
        )
