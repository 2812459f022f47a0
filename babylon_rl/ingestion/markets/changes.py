"""Which scores a change in the markets has outdated.

Ingest queues each change, and scoring notes the markets that each hour's decisions involve. Scoring
empties the queue before it reads any market, so a change that comes meanwhile is not missed.
"""

from collections import defaultdict
from collections.abc import Iterable
from datetime import datetime, timedelta

from babylon_rl.game.venues import due_time
from babylon_rl.ingestion.windows import Window
from babylon_rl.store.database import Connection
from babylon_rl.store.market_data import (
    MarketChange,
    ScoredMarket,
    hours_with_perpetuals,
    replace_scored_markets,
    scored_markets_named,
)

PRICE_REACH = timedelta(hours=3)
"""How far outside a window a price can matter: an episode may outlast its hour, and then a
perpetual is settled an hour later."""


def first_time_needed(window: Window) -> datetime:
    """Return the time of the oldest price or outcome that can bear on a window's scores."""
    return min(window.previous().start, window.start - PRICE_REACH)


async def note_scored_markets(
    db: Connection, window: Window, markets: Iterable[tuple[datetime, str, bool]]
) -> None:
    """Replace the markets on which a window's scores depend, each with its trajectory's hour."""
    await replace_scored_markets(db, window.span, map(ScoredMarket._make, markets))


async def outdated_hours(
    db: Connection, changes: Iterable[MarketChange], horizon: timedelta
) -> set[datetime]:
    """Return the hours, of those scored without hindsight, that these changes bear on."""
    outdated: set[datetime] = set()
    by_market = defaultdict[tuple[str, bool], list[MarketChange]](list)
    for change in changes:
        if change.market is None:
            outdated |= await hours_with_perpetuals(db, hours_reached(change, horizon))
        else:
            by_market[change.market, change.is_prediction].append(change)

    for scored in await scored_markets_named(db, {market for market, _ in by_market}):
        of_market = by_market.get((scored.market, scored.is_prediction), [])
        if any(_bears_on(change, scored.hour, horizon) for change in of_market):
            outdated.add(scored.hour)
    return outdated


def hours_reached(change: MarketChange, horizon: timedelta) -> tuple[datetime, datetime] | None:
    """Return the first and last hours whose scores a change can alter, or None for any hour.

    A prediction's outcome settles the hours before it, and a closing price only its own. A price
    that was due at a set time settles any.
    """
    if not (change.first and change.last) or due_time(change.market or ""):
        return None
    if change.market is None:
        return change.first - PRICE_REACH, change.last + PRICE_REACH
    earliest = change.first - horizon if change.is_prediction else change.first
    return earliest, change.last


def _bears_on(change: MarketChange, hour: datetime, horizon: timedelta) -> bool:
    span = hours_reached(change, horizon)
    return span is None or span[0] <= hour <= span[1]
