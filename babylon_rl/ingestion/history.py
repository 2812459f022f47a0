"""Looking up what the markets did, for the trajectories of one window."""

from collections import defaultdict
from collections.abc import Mapping, Set
from datetime import datetime, timedelta

from sqlalchemy.ext.asyncio import AsyncConnection

from babylon_rl.game.history import MarketHistory, MarketRecord, Resolution
from babylon_rl.game.markets import PoolPosition, Reserves
from babylon_rl.ingestion.markets.changes import PRICE_REACH
from babylon_rl.ingestion.markets.lookup import WindowRows, window_rows
from babylon_rl.ingestion.markets.results import Row
from babylon_rl.ingestion.scopes import World, worlds_of
from babylon_rl.ingestion.windows import Window


async def load_histories(
    db: AsyncConnection,
    markets: Mapping[str, Set[tuple[str, bool]]],
    window: Window,
    horizon: timedelta,
) -> dict[str, MarketHistory]:
    """Return the history for each trajectory whose source has one.

    `markets` has, by trajectory key, the markets that it shows or trades: each id or ticker in
    capitals, with whether it is a prediction market.
    """
    world_of = await worlds_of(db, list(markets))
    wanted = defaultdict[World, set[tuple[str, bool]]](set)
    for key, world in world_of.items():
        wanted[world] |= markets[key]
    histories = {}
    for world, names in wanted.items():
        rows = await window_rows(db, world, names, window, horizon)
        histories[world] = _as_history(rows, world, window)
    return {key: histories[world] for key, world in world_of.items()}


def _as_history(rows: WindowRows, world: World, window: Window) -> MarketHistory:
    outcomes = defaultdict[tuple[str, bool], dict[datetime, float | None]](dict)
    for row in rows.outcomes:
        outcomes[row["market"], row["is_prediction"]][row["hour"]] = row["price"]
    prices = defaultdict[str, list[tuple[datetime, float]]](list)
    for row in rows.prices:
        prices[row["organization"]].append((row["time"], row["price"]))
    newest = rows.newest_price
    return MarketHistory(
        source=world.scopes[-1],
        markets=_market_records(rows),
        prices={
            ticker: prices[organization]
            for ticker, organization in rows.organizations.items()
            if organization in prices
        },
        # Later prices were not fetched, so none that was may pass for the last.
        priced_until=min(newest["time"], window.end + PRICE_REACH) if newest else None,
        window_outcomes=dict(outcomes),
    )


def _market_records(rows: WindowRows) -> dict[str, MarketRecord]:
    trades = defaultdict[str, list[tuple[datetime, Reserves]]](list)
    for row in rows.trades:
        trades[row["market"]].append((row["time"], _reserves(row)))
    positions = defaultdict[str, list[PoolPosition]](list)
    for row in rows.positions:
        held = PoolPosition(row["user"], row["yes"], row["shares"], row["average_price"])
        positions[row["market"]].append(held)
    return {
        row["market"]: MarketRecord(
            resolution=Resolution(row["resolution"]),
            ends_at=row["ends_at"],
            last_reserves=_reserves(row) if row["yes_reserve"] else None,
            trades=trades[row["market"]],
            positions=positions[row["market"]] if rows.has_pools else None,
        )
        for row in rows.markets
    }


def _reserves(row: Row) -> Reserves:
    return Reserves(row["yes_reserve"], row["no_reserve"])
