"""Reading the market tables of the game's PostgreSQL.

Finding every row written since the cursor takes a scan of the whole table. A large table is
therefore swept only once a day. In between, the game's own indexes lead to the recent rows.
"""

import asyncio
import logging
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from hashlib import sha256
from typing import Any

from sqlalchemy import ColumnElement, Text, cast, column, func, literal_column, select, table
from sqlalchemy.sql.expression import TableClause

from babylon_rl.ingestion.examine import Examiner
from babylon_rl.ingestion.files import RawRecord
from babylon_rl.ingestion.game_cursor import GameTable, describe, written_since
from babylon_rl.ingestion.inputs import Input
from babylon_rl.ingestion.markets.rows import TABLES
from babylon_rl.ingestion.values import fold, parse_json
from babylon_rl.ingestion.writer import IngestWriter, Reading
from babylon_rl.store.cursors import move_cursor, read_cursor
from babylon_rl.store.postgres import Postgres

logger = logging.getLogger(__name__)

LARGE_TABLE_BYTES = 64 << 20
SWEEP_EVERY = timedelta(days=1)
_RECENT = timedelta(hours=6)
"""How long before the last read a row may be dated, and still be found without a sweep."""
_ROWS_AT_ONCE = 5000


async def usable_tables(server: Postgres) -> dict[str, GameTable]:
    """Return the market tables that can be read, and warn of those that are there and cannot."""
    usable = {}
    for name, model in TABLES.items():
        if (found := await describe(server, name)) is None:
            continue
        readable = set(map(fold, found.columns))
        if missing := [it for it in model.columns(required=True) if fold(it) not in readable]:
            logger.warning(
                "%s is left out: it has no column %s that this role may read. Grant SELECT on it.",
                found.label,
                " or ".join(missing),
            )
        else:
            usable[name] = found
    return usable


async def ingest_market_tables(
    server: Postgres, ledger: IngestWriter, examine: Examiner, since: datetime | None = None
) -> bool:
    """Read the rows written since the last time. False if there is no table to read.

    `Market` goes first, so that the pool of a market that is read as resolved is read whole.
    With `since`, which is for a sample, older prices and older markets' positions are not read.
    """
    usable = await usable_tables(server)
    for found in usable.values():
        await _ingest_table(server, found, usable.get("Market"), ledger, examine, since)
    return bool(usable)


async def _ingest_table(
    server: Postgres,
    found: GameTable,
    markets: GameTable | None,
    ledger: IngestWriter,
    examine: Examiner,
    since: datetime | None,
) -> None:
    wanted = {"id", *map(fold, TABLES[found.name].columns())}
    source = _as_clause(found).alias("t")
    rows = select(*(source.c[name] for name in found.columns if fold(name) in wanted))
    if since and (sampled := _recent(source, found, markets, since)) is not None:
        rows = rows.where(sampled)
    now = datetime.now(UTC)
    async with ledger.store.read() as db:
        cursor = await read_cursor(db, found.label)

    position = found.position | {"at": now.isoformat()}
    last, moved = cursor.get("swept", {}), {"read": position, "swept": position}
    if last and found.bytes > LARGE_TABLE_BYTES and now - _time_of(last) < SWEEP_EVERY:
        recent = _recent(source, found, markets, _time_of(cursor["read"]) - _RECENT)
        if recent is not None:
            rows, last, moved = rows.where(recent), cursor["read"], cursor | {"read": position}
    if found.continues(last):
        rows = rows.where(written_since(last))

    query = select(cast(func.row_to_json(literal_column("r")), Text))
    async with server.transaction() as db:
        stream = await db.stream_scalars(query.select_from(rows.subquery("r")))
        async for page in stream.partitions(_ROWS_AT_ONCE):
            await ledger.record(await asyncio.to_thread(_examine, page, found, examine))
    async with ledger.store.write() as db:
        await move_cursor(db, found.label, moved)


def _recent(
    rows: Any, found: GameTable, markets: GameTable | None, since: datetime
) -> ColumnElement[bool] | None:
    """Return a condition on recent rows that one of the game's indexes serves, if there is one."""
    naive = since.replace(tzinfo=None)
    if found.name == "StockPrice" and "timestamp" in found.columns:
        return rows.c.timestamp >= naive  # type: ignore[no-any-return]
    if "marketId" in found.columns and markets and "endDate" in markets.columns:
        market = _as_clause(markets).c
        is_live = ~market.resolved.is_(True) | (market.endDate >= naive)
        live_ids = func.array(select(market.id).where(is_live).scalar_subquery())
        return rows.c.marketId == func.any(live_ids)  # type: ignore[no-any-return]
    return None


def _examine(page: Sequence[str], found: GameTable, examine: Examiner) -> list[Reading]:
    """These rows get no stamps: there are millions, and storing one twice changes nothing."""
    readings = []
    for payload in map(str.encode, page):
        row = parse_json(payload)
        name = f"{found.label}/{row.get('id') or sha256(payload).hexdigest()[:16]}"
        finding = examine(RawRecord("", payload, row, table=found.name))
        readings.append(Reading(Input(name, ""), [finding], last=False))
    return readings


def _as_clause(found: GameTable) -> TableClause:
    return table(found.name, *map(column, found.columns), schema=found.schema)


def _time_of(position: dict[str, Any]) -> datetime:
    return datetime.fromisoformat(position["at"])
