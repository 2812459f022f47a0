"""Which scores a change in the markets has outdated.

Ingest queues each change, and scoring notes the markets that each hour's decisions involve. Scoring
empties the queue before it reads any market, so a change that comes meanwhile is not missed.
"""

from collections.abc import Iterable
from datetime import datetime, timedelta
from typing import NamedTuple

from sqlalchemy import delete, insert, select
from sqlalchemy.ext.asyncio import AsyncConnection

from babylon_rl.ingestion.windows import Window
from babylon_rl.store.database import pages
from babylon_rl.store.tables import market_changes, scored_markets

PRICE_REACH = timedelta(hours=3)
"""How far outside a window a price can matter: an episode may outlast its hour, and then a
perpetual is settled an hour later."""


class Change(NamedTuple):
    market: str | None
    """None for every perpetual."""
    is_prediction: bool
    first: datetime | None = None
    last: datetime | None = None
    """The span of the changed rows. None where they hold at any time."""


async def queue_changes(db: AsyncConnection, changes: Iterable[Change]) -> None:
    if rows := [change._asdict() for change in set(changes)]:
        await db.execute(insert(market_changes), rows)


async def note_scored_markets(
    db: AsyncConnection, window: Window, markets: Iterable[tuple[datetime, str, bool]]
) -> None:
    """Replace the markets on which a window's scores depend, each with its trajectory's hour."""
    hour = scored_markets.c.hour
    await db.execute(delete(scored_markets).where(hour >= window.start, hour < window.end))
    names = scored_markets.c.keys()
    if rows := [dict(zip(names, market, strict=True)) for market in set(markets)]:
        await db.execute(insert(scored_markets), rows)


async def take_outdated_hours(db: AsyncConnection, horizon: timedelta) -> set[datetime]:
    """Empty the queue, and return the scored hours that its changes bear on."""
    queued = await db.execute(delete(market_changes).returning(*market_changes.c[Change._fields]))
    changes = {Change(*row) for row in queued}
    scored = scored_markets.c
    outdated: set[datetime] = set()
    for change in changes:
        if change.market is None:
            hours = select(scored.hour).where(~scored.is_prediction).distinct()
            if change.first and change.last:
                span = (change.first - PRICE_REACH, change.last + PRICE_REACH)
                hours = hours.where(scored.hour.between(*span))
            outdated.update(await db.scalars(hours))

    by_market: dict[tuple[str | None, bool], list[Change]] = {}
    for change in changes:
        by_market.setdefault((change.market, change.is_prediction), []).append(change)
    for page in pages(list({market for market, _ in by_market if market})):
        for hour, *market in await db.execute(select(*scored).where(scored.market.in_(page))):
            if any(_bears_on(change, hour, horizon) for change in by_market.get((*market,), ())):
                outdated.add(hour)
    return outdated


def _bears_on(change: Change, hour: datetime, horizon: timedelta) -> bool:
    """A prediction's outcome settles the hours before it, and a closing price only its own."""
    if not (change.first and change.last):
        return True
    earliest = change.first - horizon if change.is_prediction else change.first
    return earliest <= hour <= change.last
