"""Writing market rows to the store, and queueing what they change for scoring."""

from collections import Counter
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

from sqlalchemy import func, select
from sqlalchemy.ext.asyncio import AsyncConnection

from babylon_rl.game.history import Resolution
from babylon_rl.ingestion.markets.changes import Change, queue_changes
from babylon_rl.ingestion.markets.results import Row, add_results
from babylon_rl.ingestion.scopes import MARKETS, folder_of, note_folders
from babylon_rl.store import tables
from babylon_rl.store.database import pages
from babylon_rl.store.upsert import upsert


async def write_market_rows(db: AsyncConnection, rows: Mapping[str, list[Row]]) -> Counter[str]:
    """Store rows, given by table and each with its source, and count the new or changed ones."""
    for name, listed in rows.items():
        keeps_source = "source" in tables.metadata.tables[name].c
        for row in listed:
            row["scope"] = folder_of(row["source"] if keeps_source else row.pop("source"))
    await note_folders(db, {row["scope"] for listed in rows.values() for row in listed}, MARKETS)
    news = Counter[str]()
    for table in (tables.markets, tables.market_outcomes):
        if table.name in rows:
            news[table.name] = await add_results(db, table, rows[table.name])

    scopes = {row["scope"] for row in rows.get("stock_prices", ())}
    priced_until = {scope: await _priced_until(db, scope) for scope in scopes}
    changed: dict[str, Sequence[Any]] = {}
    for table in (tables.positions, tables.prediction_prices, tables.stock_prices, tables.tickers):
        changed[table.name] = await upsert(db, table, rows.get(table.name, ()))
        news[table.name] = len(changed[table.name])

    traded = {row.market for row in (*changed["positions"], *changed["prediction_prices"])}
    changes = [Change(market, True) for market in await _resolved_among(db, list(traded))]
    changes += [Change(row.ticker, False) for row in changed["tickers"]]
    if times := [row.time for row in changed["stock_prices"]]:
        # Perpetuals from before a gap in the prices have waited to learn that it is a gap.
        waiting_since = [time for time in priced_until.values() if time]
        hours = {_hour(time) for time in (*times, *waiting_since)}
        changes += [Change(None, False, hour, hour) for hour in hours]
    await queue_changes(db, changes)
    return +news


async def _priced_until(db: AsyncConnection, scope: str) -> datetime | None:
    prices = tables.stock_prices.c
    newest: datetime | None = await db.scalar(
        select(func.max(prices.time)).where(prices.scope == scope)
    )
    return newest


async def _resolved_among(db: AsyncConnection, ids: list[str]) -> set[str]:
    """An open market's pool pays nobody yet, and its resolution will be a change of its own."""
    markets = tables.markets.c
    query = select(markets.market).where(markets.resolution != Resolution.OPEN.value)
    resolved: set[str] = set()
    for page in pages(ids):
        resolved.update(await db.scalars(query.where(markets.market.in_(page))))
    return resolved


def _hour(time: datetime) -> datetime:
    return time.replace(minute=0, second=0, microsecond=0)
