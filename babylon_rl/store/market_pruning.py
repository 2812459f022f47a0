"""Pruning the market rows that only pruned hours could use."""

from datetime import datetime

from sqlalchemy import delete, func, select

from babylon_rl.game.history import Resolution
from babylon_rl.store.cursors import move_cursor, read_cursor
from babylon_rl.store.database import Connection, Store, pages
from babylon_rl.store.folders import Content, folders_holding
from babylon_rl.store.tables import (
    market_outcomes,
    markets,
    perp_positions,
    positions,
    prediction_prices,
    stock_prices,
)

_PRUNED = "market rows pruned"
_MARKETS_AT_ONCE = 20
"""Each may have thousands of rows, and other writers wait while they are deleted."""


async def prune_market_rows(store: Store, before: datetime) -> int:
    """Delete older prices, perpetuals and outcomes, and each market that closed before then.

    Return how many rows went. A market that is open stays whole, and so does one with no date.
    """
    ended, updated = markets.c.ends_at, markets.c.updated_at
    closed = select(*markets.c["scope", "market"]).where(
        markets.c.resolution != Resolution.OPEN.value,
        func.coalesce(ended, updated) < before,
        func.coalesce(updated, ended) < before,
    )
    async with store.read() as db:
        old = (await db.execute(closed.distinct())).all()
        scopes = await folders_holding(db, Content.MARKETS)
    pruned = 0
    for page in pages(old, _MARKETS_AT_ONCE):
        async with store.write() as db:
            for table in (positions, prediction_prices, markets):
                for scope, market in page:
                    its_rows = delete(table).where(table.c.scope == scope, table.c.market == market)
                    pruned += (await db.execute(its_rows)).rowcount
            await _note_pruned(db, before)
    for scope in scopes:
        async with store.write() as db:
            for time in (stock_prices.c.time, perp_positions.c.closed_at, market_outcomes.c.hour):
                older = delete(time.table).where(time.table.c.scope == scope, time < before)
                pruned += (await db.execute(older)).rowcount
            if pruned:
                await _note_pruned(db, before)
    return pruned


async def markets_pruned_before(db: Connection) -> datetime | None:
    """Return the time before which market rows have been pruned, if they ever were."""
    cursor = await read_cursor(db, _PRUNED)
    return datetime.fromisoformat(cursor["before"]) if cursor else None


async def _note_pruned(db: Connection, before: datetime) -> None:
    latest = max(before, await markets_pruned_before(db) or before)
    await move_cursor(db, _PRUNED, {"before": latest.isoformat()})
