"""What one source's markets did around a window: all that is needed to settle its decisions."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from enum import StrEnum
from functools import cached_property
from operator import itemgetter

from babylon_rl.game.markets import Pool, PoolPosition, Reserves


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
        count = self._trades_until(time)
        return self.trades[count - 1][1] if count else None

    def cut_down_for(self, user: str, time: datetime | None) -> "MarketRecord":
        """Return it with only the trade and the positions that a user's decision at a time needs.

        That trade is the last until then, or else the first.
        """
        count = max(self._trades_until(time), 1) if time else 1
        return replace(
            self,
            trades=self.trades[count - 1 : count],
            positions=self.positions and self.positions_of(user),
            whole_pool=self.pool,
        )

    def _trades_until(self, time: datetime) -> int:
        return bisect_right(self.trades, time, key=itemgetter(0))

    @cached_property
    def _positions_by_user(self) -> dict[str, list[PoolPosition]]:
        by_user: dict[str, list[PoolPosition]] = {}
        for held in self.positions or ():
            by_user.setdefault(held.user, []).append(held)
        return by_user


@dataclass(frozen=True)
class MarketHistory:
    """What one source's markets did around one window.

    Market ids and tickers are in capitals, and times are UTC.
    """

    source: str = ""
    """Tells one world's markets from another's, where they have the same ids."""
    markets: Mapping[str, MarketRecord] = field(default_factory=dict)
    prices: Mapping[str, Sequence[tuple[datetime, float]]] = field(default_factory=dict)
    """Each ticker's prices around the window, oldest first."""
    priced_until: datetime | None = None
    """The time of the source's newest price, of any ticker. Later ones may yet arrive."""
    window_outcomes: Mapping[tuple[str, bool], Mapping[datetime, float | None]] = field(
        default_factory=dict
    )
    """From `market_outcomes`: by market and whether it is a prediction, and then by hour, the
    closing price, or 1 for YES and 0 for NO, or None while it is unresolved."""

    def last_price(self, ticker: str, time: datetime) -> tuple[datetime, float] | None:
        """Return the ticker's last price at or before this time, and when that was."""
        prices = self.prices.get(ticker, ())
        count = bisect_right(prices, time, key=itemgetter(0))
        return prices[count - 1] if count else None

    def knows(self, market: str, is_prediction: bool) -> bool:
        """Tell whether the source reports on this market at all."""
        in_tables = self.markets if is_prediction else self.prices
        return (
            market.upper() in in_tables or (market.upper(), is_prediction) in self.window_outcomes
        )
