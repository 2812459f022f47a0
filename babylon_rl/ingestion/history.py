"""Looking up what the markets did, for the trajectories of one window."""

from collections import defaultdict
from collections.abc import Mapping, Sequence, Set
from datetime import datetime, timedelta

from babylon_rl.game.history import MarketHistory, MarketRecord
from babylon_rl.game.markets import PoolPosition, Reserves
from babylon_rl.ingestion.markets.changes import PRICE_REACH
from babylon_rl.ingestion.markets.lookup import TradingRows, WindowRows, trading_rows, window_rows
from babylon_rl.ingestion.scopes import MarketScopes, worlds_of
from babylon_rl.ingestion.windows import Window
from babylon_rl.store.database import Connection, pages
from babylon_rl.store.market_rows import StoredMarket

_MARKETS_AT_ONCE = 4
"""A busy market has thousands of rows, which take far more room than its record does."""


async def load_histories(
    db: Connection,
    markets: Mapping[str, Set[tuple[str, bool]]],
    window: Window,
    horizon: timedelta,
) -> dict[str, MarketHistory]:
    """Return the history for each trajectory whose source has one.

    `markets` has, by trajectory key, the markets that it shows or trades: each id or ticker in
    capitals, with whether it is a prediction market.
    """
    world_of = await worlds_of(db, list(markets))
    wanted = defaultdict[MarketScopes, set[tuple[str, bool]]](set)
    for key, world in world_of.items():
        wanted[world] |= markets[key]
    histories = {}
    for world, names in wanted.items():
        rows = await window_rows(db, world, names, window, horizon)
        records: dict[str, MarketRecord] = {}
        for page in pages(rows.markets, _MARKETS_AT_ONCE):
            traded = await trading_rows(db, world, [market.market for market in page], window)
            records |= _market_records(page, traded, rows.has_pools)
            del traded  # Or two pages would be held while the next is loaded.
        histories[world] = _as_history(rows, records, world, window)
    return {key: histories[world] for key, world in world_of.items()}


def _as_history(
    rows: WindowRows, records: dict[str, MarketRecord], world: MarketScopes, window: Window
) -> MarketHistory:
    outcomes = defaultdict[tuple[str, bool], dict[datetime, float | None]](dict)
    for outcome in rows.outcomes:
        if outcome.hour:
            outcomes[outcome.market, outcome.is_prediction][outcome.hour] = outcome.price
    prices = defaultdict[str, list[tuple[datetime, float]]](list)
    for price in rows.prices:
        prices[price.organization].append((price.time, price.price))
    newest = rows.newest_price
    return MarketHistory(
        source=world.scopes[-1],
        markets=records,
        prices={
            ticker: prices[organization]
            for ticker, organization in rows.organizations.items()
            if organization in prices
        },
        # Later prices were not fetched, so none that was may pass for the last.
        priced_until=min(newest.time, window.end + PRICE_REACH) if newest else None,
        window_outcomes=dict(outcomes),
    )


def _market_records(
    markets: Sequence[StoredMarket], traded: TradingRows, has_pools: bool
) -> dict[str, MarketRecord]:
    trades = defaultdict[str, list[tuple[datetime, Reserves]]](list)
    for trade in traded.trades:
        trades[trade.market].append((trade.time, Reserves(trade.yes_reserve, trade.no_reserve)))
    positions = defaultdict[str, list[PoolPosition]](list)
    for held in traded.positions:
        position = PoolPosition(held.user, held.yes, held.shares, held.average_price)
        positions[held.market].append(position)
    return {
        market.market: MarketRecord(
            resolution=market.resolution,
            ends_at=market.ends_at,
            last_reserves=_last_reserves(market),
            trades=trades[market.market],
            positions=positions[market.market] if has_pools else None,
        )
        for market in markets
    }


def _last_reserves(market: StoredMarket) -> Reserves | None:
    if market.yes_reserve and market.no_reserve:
        return Reserves(market.yes_reserve, market.no_reserve)
    return None
