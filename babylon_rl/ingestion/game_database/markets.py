"""Reading the game's market tables."""

import asyncio
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from hashlib import sha256
from typing import Any

from sqlalchemy import ColumnElement, Text, cast, column, func, literal_column, select, table
from sqlalchemy.sql.expression import TableClause

from babylon_rl.ingestion.examine import Examiner
from babylon_rl.ingestion.game_database.cursor import GameTable, describe, plan_read
from babylon_rl.ingestion.inputs import Input
from babylon_rl.ingestion.markets.rows import TABLES
from babylon_rl.ingestion.raw_records import read_record
from babylon_rl.ingestion.values import fold
from babylon_rl.ingestion.writer import IngestWriter, Reading
from babylon_rl.store.cursors import move_cursor, read_cursor
from babylon_rl.store.postgres import Postgres

logger = logging.getLogger(__name__)

_ROWS_AT_ONCE = 5000


async def usable_tables(server: Postgres) -> dict[str, GameTable]:
    """Return the market tables that can be read, and warn of those that are there and cannot."""
    usable = {}
    for name, model in TABLES.items():
        found = await describe(server, name)
        if found is None:
            continue
        readable = set(map(fold, found.columns))
        missing = [
            needed for needed in model.columns(required=True) if fold(needed) not in readable
        ]
        if missing:
            logger.warning(
                "%s is left out: it has no column %s that this role may read. Grant SELECT on it.",
                found.label,
                " or ".join(missing),
            )
        else:
            usable[name] = found
    return usable


@dataclass(frozen=True)
class MarketReader:
    """Copies the columns that settle trades from the game's database into the reading stage."""

    server: Postgres
    writer: IngestWriter
    examiner: Examiner
    since: datetime | None = None
    """For a sample. Older prices, and the positions of older markets, are then not read."""

    async def read_tables(self) -> bool:
        """Read the rows written since the last time, and tell whether there is any table to read.

        `Market` goes first, so that the pool of a market that is read as resolved is read whole.
        """
        usable = await usable_tables(self.server)
        for found in usable.values():
            await self._read_table(found, usable.get("Market"))
        return bool(usable)

    async def _read_table(self, found: GameTable, markets: GameTable | None) -> None:
        wanted = {"id", *map(fold, TABLES[found.name].columns())}
        source = _as_clause(found).alias("t")
        rows = select(*(source.c[name] for name in found.columns if fold(name) in wanted))
        sampled = _recent(source, found, markets, self.since) if self.since else None
        if sampled is not None:
            rows = rows.where(sampled)
        async with self.writer.store.read() as db:
            cursor = await read_cursor(db, found.label)
        plan = plan_read(found, cursor, partial(_recent, source, found, markets))
        rows = rows.where(*plan.conditions)

        as_json = select(cast(func.row_to_json(literal_column("r")), Text))
        async with self.server.transaction() as db:
            stream = await db.stream_scalars(as_json.select_from(rows.subquery("r")))
            async for page in stream.partitions(_ROWS_AT_ONCE):
                readings = await asyncio.to_thread(_examine, page, found, self.examiner)
                await self.writer.write(readings)
        async with self.writer.store.write() as db:
            await move_cursor(db, found.label, plan.cursor)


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


def _examine(page: Sequence[str], found: GameTable, examiner: Examiner) -> list[Reading]:
    """Parse rows. They get no stamps: there are millions, and storing one twice changes nothing."""
    readings = []
    for original in map(str.encode, page):
        raw = read_record("", original)
        raw.table = found.name
        row_id = (raw.value or {}).get("id") or sha256(original).hexdigest()[:16]
        source = Input(f"{found.label}/{row_id}", "")
        readings.append(Reading(source, [examiner.examine(raw)], is_last=False))
    return readings


def _as_clause(found: GameTable) -> TableClause:
    return table(found.name, *map(column, found.columns), schema=found.schema)
