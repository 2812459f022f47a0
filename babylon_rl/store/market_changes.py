"""The queue of changes in the market tables, and the markets on which each hour's scores depend."""

from collections.abc import Iterable
from datetime import datetime
from typing import NamedTuple

from sqlalchemy import delete, insert, select

from babylon_rl.store.database import Connection, pages
from babylon_rl.store.tables import market_changes, scored_markets
from babylon_rl.store.trajectories import Span


class MarketChange(NamedTuple):
    """A change in what is known of a market."""

    market: str | None
    """None stands for every perpetual."""
    is_prediction: bool
    first: datetime | None = None
    last: datetime | None = None
    """The span of the changed rows. Both are None where the rows hold at any time."""


class ScoredMarket(NamedTuple):
    """A market that a scored decision of this hour shows or trades."""

    hour: datetime
    market: str
    is_prediction: bool


async def queue_changes(db: Connection, changes: Iterable[MarketChange]) -> None:
    """Add changes to the queue."""
    rows = [change._asdict() for change in set(changes)]
    if rows:
        await db.execute(insert(market_changes), rows)


async def take_changes(db: Connection) -> set[MarketChange]:
    """Empty the queue, and return what it held."""
    taking = delete(market_changes).returning(*market_changes.c[MarketChange._fields])
    return {MarketChange(*row) for row in await db.execute(taking)}


async def replace_scored_markets(
    db: Connection, span: Span, markets: Iterable[ScoredMarket]
) -> None:
    """Replace the markets on which the scores of these hours depend."""
    hour = scored_markets.c.hour
    await db.execute(delete(scored_markets).where(hour >= span[0], hour < span[1]))
    rows = [market._asdict() for market in set(markets)]
    if rows:
        await db.execute(insert(scored_markets), rows)


async def scored_markets_named(db: Connection, names: Iterable[str]) -> list[ScoredMarket]:
    """Return the scored hours of the markets with these ids or tickers."""
    found: list[ScoredMarket] = []
    for page in pages(list(names)):
        query = select(scored_markets).where(scored_markets.c.market.in_(page))
        found += map(ScoredMarket._make, await db.execute(query))
    return found


async def hours_with_perpetuals(
    db: Connection, between: tuple[datetime, datetime] | None
) -> set[datetime]:
    """Return the scored hours that depend on any perpetual, between two times if they are given."""
    query = select(scored_markets.c.hour).where(~scored_markets.c.is_prediction).distinct()
    if between:
        query = query.where(scored_markets.c.hour.between(*between))
    return set(await db.scalars(query))
