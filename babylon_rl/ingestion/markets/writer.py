"""Writing market rows to the store, and queueing what they change for scoring."""

from collections import Counter
from collections.abc import Sequence
from typing import TypeVar

from babylon_rl.ingestion.markets.results import add_results
from babylon_rl.ingestion.scopes import folder_of
from babylon_rl.store.database import Connection
from babylon_rl.store.folders import Content, note_folders
from babylon_rl.store.market_data import MarketChange, newest_price, queue_changes, save_market_rows
from babylon_rl.store.market_results import resolved_among
from babylon_rl.store.market_rows import (
    MarketRow,
    ResultRow,
    StoredBasePrice,
    StoredMarket,
    StoredOutcome,
    StoredPerpPosition,
    StoredPosition,
    StoredPrice,
    StoredReserves,
    StoredTicker,
)

R = TypeVar("R", bound=MarketRow)


async def write_market_rows(
    db: Connection, sourced_rows: Sequence[tuple[str, MarketRow]]
) -> Counter[str]:
    """Store rows, each given with its source, and count the new or changed ones by table."""
    for source, row in sourced_rows:
        row.scope = row.scope or folder_of(source)
        if isinstance(row, ResultRow):
            row.source = source
    rows = [row for _, row in sourced_rows]
    await note_folders(db, {row.scope for row in rows}, Content.MARKETS)
    counts = Counter[str]()
    for kind in (StoredMarket, StoredOutcome):
        if results := _of_kind(rows, kind):
            counts[kind.table] = await add_results(db, kind, results)

    async def save(kind: type[R]) -> list[R]:
        changed = await save_market_rows(db, kind, _of_kind(rows, kind))
        counts[kind.table] = len(changed)
        return changed

    # An open market's pool pays nobody yet, and its resolution will be a change of its own.
    traded = {row.market for row in await save(StoredPosition)}
    traded |= {row.market for row in await save(StoredReserves)}
    changes = [MarketChange(market, True) for market in await resolved_among(db, traded)]
    changes += [MarketChange(row.ticker, False) for row in await save(StoredTicker)]
    if await save(StoredBasePrice):
        changes.append(MarketChange(None, False))

    priced = {row.scope for row in _of_kind(rows, StoredPrice)}
    newest_before = [await newest_price(db, scope) for scope in priced]
    times = [price.time for price in await save(StoredPrice)]
    if times:  # Perpetuals from before a gap in the prices have waited to learn that it is a gap.
        times += [price.time for price in newest_before if price]
    for held in await save(StoredPerpPosition):
        times += [held.opened_at, held.closed_at or held.opened_at]
    hours = {time.replace(minute=0, second=0, microsecond=0) for time in times}
    changes += [MarketChange(None, False, hour, hour) for hour in hours]
    await queue_changes(db, changes)
    return +counts


def _of_kind(rows: Sequence[MarketRow], kind: type[R]) -> list[R]:
    return [row for row in rows if type(row) is kind]
