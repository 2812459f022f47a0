"""The markets' pools and prices, and the perpetuals' tickers."""

from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import TypeVar

from sqlalchemy import select

from babylon_rl.store.database import Connection, pages
from babylon_rl.store.market_rows import MarketRow, StoredPrice
from babylon_rl.store.tables import metadata, positions, stock_prices
from babylon_rl.store.upsert import upsert

R = TypeVar("R", bound=MarketRow)

_NAME_COLUMNS = {"stock_prices": "organization", "tickers": "ticker"}
"""The column that says what a row is about, in the tables where it is not `market`."""


async def save_market_rows(db: Connection, kind: type[R], rows: Iterable[R]) -> list[R]:
    """Insert or update rows of one kind, and return those that were new or had changed."""
    changed = await upsert(db, metadata.tables[kind.table], map(vars, rows))
    return [kind(**row._mapping) for row in changed]


async def find_market_rows(
    db: Connection,
    kind: type[R],
    scopes: Sequence[str],
    names: Iterable[str],
    between: tuple[datetime, datetime] | None = None,
) -> list[R]:
    """Return the rows of one kind about these markets, organizations or tickers.

    The rows of the first scope come first. `between` limits the times of a table of prices.
    """
    table = metadata.tables[kind.table]
    name = table.c[_NAME_COLUMNS.get(kind.table, "market")]
    query = select(table).where(table.c.scope.in_(scopes))
    if between:
        query = query.where(table.c.time.between(*between))
    found: list[R] = []
    for page in pages(sorted(names)):
        rows = await db.execute(query.where(name.in_(page)))
        found += (kind(**row) for row in rows.mappings())
    return sorted(found, key=lambda row: scopes.index(row.scope))


async def has_positions(db: Connection, scopes: Sequence[str]) -> bool:
    """Tell whether these scopes have a position in any market."""
    query = select(positions.c.id).where(positions.c.scope.in_(scopes))
    return await db.scalar(query.limit(1)) is not None


async def newest_price(db: Connection, scope: str) -> StoredPrice | None:
    """Return a scope's latest stock price, of any organization."""
    query = select(stock_prices).where(stock_prices.c.scope == scope)
    rows = await db.execute(query.order_by(stock_prices.c.time.desc()).limit(1))
    row = rows.mappings().first()
    return StoredPrice(**row) if row else None
