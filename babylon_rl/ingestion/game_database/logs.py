"""Reading the game's `trajectories` and `market_outcomes`, whose rows are kept whole.

Each page has its own transaction, so a long ingest never holds back the game's vacuum.
"""

import asyncio
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any

from sqlalchemy import (
    ColumnElement,
    DateTime,
    FromClause,
    Text,
    cast,
    column,
    false,
    func,
    literal_column,
    select,
    table,
)

from babylon_rl.ingestion.examine import ExaminedRecord, Examiner
from babylon_rl.ingestion.game_database.cursor import XMIN, GameTable, describe, plan_read
from babylon_rl.ingestion.inputs import Input
from babylon_rl.ingestion.markets.results import conflicting_sources
from babylon_rl.ingestion.raw_records import split_json
from babylon_rl.ingestion.validation import too_old
from babylon_rl.ingestion.windows import Window
from babylon_rl.ingestion.writer import IngestWriter, Reading
from babylon_rl.store.cursors import move_cursor, read_cursor
from babylon_rl.store.database import pages
from babylon_rl.store.market_results import withdraw_results
from babylon_rl.store.postgres import Postgres

logger = logging.getLogger(__name__)

TRAJECTORIES = "trajectories"
OUTCOMES = "market_outcomes"

_IDS_AT_ONCE = 5000
_ROWS_AT_ONCE = 100
"""A live row is 100 KB."""
_SAMPLED_TIME = timedelta(hours=6)
"""Long enough for most of a sample's trades to have settled."""


async def find_log_table(server: Postgres, name: str) -> GameTable | None:
    """Describe a table of logs, or return None if it is missing.

    A `market_outcomes` that the role may not read counts as missing, with a warning.
    """
    found = await describe(server, name)
    if found and name == OUTCOMES and not found.columns:
        logger.warning(
            "%s is left out: this role may not read it. Grant SELECT on it.", found.label
        )
        return None
    return found


@dataclass(frozen=True)
class LogReader:
    """Copies whole rows from the game's database into the reading stage."""

    server: Postgres
    writer: IngestWriter
    examiner: Examiner

    async def read_table(self, name: str, lookback_hours: float | None = None) -> bool:
        """Read the rows written since the last time, and tell whether there is such a table."""
        found = await find_log_table(self.server, name)
        if found is None:
            return False
        if found.hiding_warning:
            logger.warning(found.hiding_warning)
        rows = _as_clause(found)
        stamp = XMIN if found.has_xmin else func.md5(cast(literal_column("t"), Text))
        earliest = datetime.now(UTC).replace(tzinfo=None) - timedelta(hours=lookback_hours or 0)
        is_old = rows.c.startTime < earliest if lookback_hours else false()
        listing = select(rows.c.id, stamp.label("stamp"), is_old.label("is_old"))
        listing = listing.order_by(rows.c.id).limit(_IDS_AT_ONCE)
        async with self.writer.store.read() as db:
            last_read = await read_cursor(db, found.label)
        # Where the cursor does not hold, every id is listed, and the rows' stamps decide.
        is_alike = last_read.get("lookback") == lookback_hours
        plan = plan_read(found, last_read if is_alike else {}, partial(_recent, rows, found))
        listing = listing.where(*plan.conditions)

        next_page = listing
        while True:
            async with self.server.transaction() as db:
                listed = (await db.execute(next_page)).all()
            await self._read_listed(found, listed, lookback_hours)
            if len(listed) < _IDS_AT_ONCE:
                break
            next_page = listing.where(rows.c.id > listed[-1].id)

        await self._withdraw_deleted(found)
        async with self.writer.store.write() as db:
            await move_cursor(db, found.label, plan.cursor | {"lookback": lookback_hours})
        return True

    async def sample_trajectories(self, count: int) -> None:
        """Read `count` trajectories, spread over the log's last hours, or else its newest."""
        found = await describe(self.server, TRAJECTORIES)
        if found is None:
            return
        rows = _as_clause(found)
        started = rows.c.startTime
        listing = select(rows.c.id, started).where(started.is_not(None)).order_by(started.desc())
        async with self.server.transaction() as db:
            newest = (await db.execute(listing.limit(count))).all()
            if not newest:
                return
            recent = listing.where(started >= newest[0].startTime - _SAMPLED_TIME)
            listed = max(newest, (await db.execute(recent)).all(), key=len)
        ids = {listed[place * len(listed) // count].id for place in range(count)}
        await self._copy(found, {row_id: Input(f"{found.label}/{row_id}", "") for row_id in ids})

    async def _read_listed(
        self, found: GameTable, listed: Sequence[Any], lookback_hours: float | None
    ) -> None:
        """Copy the listed rows that have changed. Old rows are set aside without being fetched."""
        row_of = {Input(f"{found.label}/{row.id}", row.stamp): row for row in listed}
        changed = await self.writer.changed(list(row_of), recount=False)
        recent = {row_of[source].id: source for source in changed if not row_of[source].is_old}
        await self._copy(found, recent)
        if lookback_hours:
            unread = [ExaminedRecord("", refusal=too_old(lookback_hours))]
            old = [source for source in changed if row_of[source].is_old]
            await self.writer.write([Reading(source, unread) for source in old])

    async def _withdraw_deleted(self, found: GameTable) -> None:
        """Look for each row that is in a conflict, since no cursor sees a deletion."""
        prefix = f"{found.label}/"
        async with self.writer.store.read() as db:
            sources = await conflicting_sources(db)
        ids = [source.removeprefix(prefix) for source in sources if source.startswith(prefix)]
        row_id = cast(_as_clause(found).c.id, Text)
        for page in pages(ids):
            async with self.server.transaction() as db:
                present = set(await db.scalars(select(row_id).where(row_id.in_(page))))
            async with self.writer.store.write() as db:
                await withdraw_results(db, [prefix + name for name in page if name not in present])

    async def _copy(self, found: GameTable, inputs: Mapping[Any, Input]) -> None:
        """Fetch whole rows as JSON, so that no column's name, type or value can fail a page."""
        rows = _as_clause(found)
        as_json = cast(func.row_to_json(literal_column("t")), Text)
        # As text, one emoji would make Python hold a whole row in four times the room.
        as_bytes = func.convert_to(as_json, "UTF8")
        whole_rows = select(rows.c.id, as_bytes).order_by(rows.c.id)

        async def fetch(ids: Sequence[Any]) -> Sequence[Any]:
            if not ids:
                return []
            async with self.server.transaction() as db:
                return (await db.execute(whole_rows.where(rows.c.id.in_(ids)))).all()

        def examine(fetched: Sequence[Any]) -> list[Reading]:
            readings = []
            for row_id, original in fetched:
                records = map(self.examiner.examine, split_json("", original))
                readings.append(Reading(inputs[row_id], list(records)))
            return readings

        # Each page is parsed while the next is fetched, so an empty page comes last.
        fetched: Sequence[Any] = []
        for ids in [*pages(list(inputs), _ROWS_AT_ONCE), ()]:
            parsing = asyncio.to_thread(examine, fetched)
            readings, fetched = await asyncio.gather(parsing, fetch(ids))
            if readings:
                await self.writer.write(readings)


def _recent(rows: FromClause, found: GameTable, since: datetime) -> ColumnElement[bool] | None:
    """Return a condition on recent rows that the game's index of `windowId` serves."""
    if "windowId" not in found.columns:
        return None
    return rows.c.windowId.is_(None) | (rows.c.windowId >= Window.containing(since).id)


def _as_clause(found: GameTable) -> FromClause:
    columns: list[Any] = [column("id"), column("startTime", DateTime), column("windowId", Text)]
    return table(found.name, *columns, schema=found.schema).alias("t")
