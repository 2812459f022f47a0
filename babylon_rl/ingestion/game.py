"""Reading the game's PostgreSQL, in read-only transactions."""

import asyncio
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any

from sqlalchemy import DateTime, Text, cast, column, false, func, literal_column, select, table

from babylon_rl.errors import SourceError
from babylon_rl.ingestion.examine import ExaminedRecord, Examiner
from babylon_rl.ingestion.files import split_json
from babylon_rl.ingestion.game_cursor import XMIN, GameTable, describe, written_since
from babylon_rl.ingestion.inputs import Input
from babylon_rl.ingestion.markets.changes import PRICE_REACH
from babylon_rl.ingestion.markets.database import ingest_market_tables, usable_tables
from babylon_rl.ingestion.markets.results import conflicting_sources, withdraw
from babylon_rl.ingestion.validation import too_old
from babylon_rl.ingestion.writer import IngestWriter, Reading
from babylon_rl.store import tables
from babylon_rl.store.cursors import move_cursor, read_cursor
from babylon_rl.store.database import pages
from babylon_rl.store.postgres import Postgres

logger = logging.getLogger(__name__)

_IDS_AT_ONCE = 5000
_ROWS_AT_ONCE = 250
_TIME_TO_RESOLVE = timedelta(hours=3)


@dataclass(frozen=True)
class _Game:
    server: Postgres
    ledger: IngestWriter
    examine: Examiner


async def ingest_database(url: str, ledger: IngestWriter, examine: Examiner) -> None:
    """Each page has its own transaction, so a long ingest never holds back the game's vacuum."""
    game = _Game(Postgres(url, "DATABASE_URL"), ledger, examine)
    found = [
        await _ingest_table(game, "trajectories", ledger.settings.lookback_hours),
        await _ingest_table(game, "market_outcomes", lookback_hours=None),
        await ingest_market_tables(game.server, ledger, examine),
    ]
    if not any(found):
        raise _no_trajectories(game.server)


async def sample_database(url: str, ledger: IngestWriter, examine: Examiner, count: int) -> None:
    """Read `count` recent trajectories, and the market rows since the oldest one in the store."""
    await check_database(url)
    game = _Game(Postgres(url, "DATABASE_URL"), ledger, examine)
    await _sample_trajectories(game, count)
    async with ledger.store.read() as db:
        oldest = await db.scalar(select(func.min(tables.trajectories.c.hour)))
    if oldest:
        await _ingest_table(game, "market_outcomes", lookback_hours=None)
        await ingest_market_tables(game.server, ledger, examine, since=oldest - PRICE_REACH)


async def check_database(url: str) -> str:
    """Raises what an ingest would, without taking anything in."""
    server, readable = Postgres(url, "DATABASE_URL"), []
    for name in ("trajectories", "market_outcomes"):
        if found := await _find(server, name):
            async with server.transaction() as db:
                await db.execute(select(table(name, column("id"), schema=found.schema)).limit(1))
            readable.append(name)
    readable += await usable_tables(server)
    if not readable:
        raise _no_trajectories(server)
    return f"{server.name} has {', '.join(readable)}."


async def _find(server: Postgres, name: str) -> GameTable | None:
    """Describe a table. Like the other market tables, `market_outcomes` need not be granted."""
    found = await describe(server, name)
    if found and name == "market_outcomes" and not found.columns:
        logger.warning(
            "%s is left out: this role may not read it. Grant SELECT on it.", found.label
        )
        return None
    return found


def _no_trajectories(server: Postgres) -> SourceError:
    return SourceError(
        f"{server.name} has no table named trajectories. "
        "Check the database and the ?schema= in DATABASE_URL."
    )


async def _ingest_table(game: _Game, name: str, lookback_hours: float | None) -> bool:
    """Read the rows written since the last time. False if there is no such table."""
    found = await _find(game.server, name)
    if found is None:
        return False
    label = found.label
    rows = table(name, column("id"), column("startTime", DateTime), schema=found.schema).alias("t")
    whole = literal_column("t", Text)
    stamp = XMIN if found.has_xmin else func.md5(cast(whole, Text))
    since = datetime.now(UTC).replace(tzinfo=None) - timedelta(hours=lookback_hours or 0)
    is_old = rows.c.startTime < since if lookback_hours else false()
    listing = select(rows.c.id, stamp, is_old).order_by(rows.c.id).limit(_IDS_AT_ONCE)
    position = found.position | {"lookback": lookback_hours}
    async with game.ledger.store.read() as db:
        last = await read_cursor(db, label)
    if found.continues(last) and last["lookback"] == lookback_hours:  # Else the stamps decide.
        listing = listing.where(written_since(last))

    page = listing
    while True:
        async with game.server.transaction() as db:
            listed = (await db.execute(page)).all()
        known = {Input(f"{label}/{row[0]}", row[1]): row for row in listed}
        changed = await game.ledger.changed(list(known), recount=False)
        await _copy(game, rows, {known[one][0]: one for one in changed if not known[one][2]})
        if lookback_hours:  # Old rows are set aside without being fetched.
            unread = [ExaminedRecord("", None, None, refusal=too_old(lookback_hours))]
            await game.ledger.record([Reading(one, unread) for one in changed if known[one][2]])
        if len(listed) < _IDS_AT_ONCE:
            break
        page = listing.where(rows.c.id > listed[-1].id)

    await _withdraw_deleted(game, rows, label)
    async with game.ledger.store.write() as db:
        await move_cursor(db, label, position)
    return True


async def _withdraw_deleted(game: _Game, rows: Any, label: str) -> None:
    """Look for each row that is in a conflict, since no cursor sees a deletion."""
    async with game.ledger.store.read() as db:
        sources = await conflicting_sources(db)
    ids = [name.removeprefix(f"{label}/") for name in sources if name.startswith(f"{label}/")]
    row_id = cast(rows.c.id, Text)
    for page in pages(ids):
        async with game.server.transaction() as db:
            deleted = set(page) - set(await db.scalars(select(row_id).where(row_id.in_(page))))
        async with game.ledger.store.write() as db:
            await withdraw(db, [f"{label}/{name}" for name in deleted])


async def _sample_trajectories(game: _Game, count: int) -> None:
    """Half are old enough for their markets to have resolved, and the rest are the newest."""
    if (found := await describe(game.server, "trajectories")) is None:
        return
    rows = table(found.name, column("id"), column("startTime", DateTime), schema=found.schema)
    aliased = rows.alias("t")
    started = aliased.c.startTime
    listing = select(aliased.c.id, started).where(started.is_not(None)).order_by(started.desc())
    async with game.server.transaction() as db:
        if not (newest := (await db.execute(listing.limit(count))).all()):
            return
        earlier = listing.where(started <= newest[0].startTime - _TIME_TO_RESOLVE)
        older = (await db.execute(earlier.limit(count // 2))).all()
    ids = list(dict.fromkeys(row.id for row in [*older, *newest]))[:count]
    await _copy(game, aliased, {row_id: Input(f"{found.label}/{row_id}", "") for row_id in ids})


async def _copy(game: _Game, rows: Any, inputs: dict[Any, Input]) -> None:
    """Fetch whole rows as JSON, so that no column's name, type or value can fail a page."""
    whole = select(rows.c.id, cast(func.row_to_json(literal_column("t")), Text)).order_by(rows.c.id)

    async def fetch(ids: Sequence[Any]) -> Sequence[Any]:
        if not ids:
            return []
        async with game.server.transaction() as db:
            return (await db.execute(whole.where(rows.c.id.in_(ids)))).all()

    def examine(fetched: Sequence[Any]) -> list[Reading]:
        return [
            Reading(inputs[row_id], list(map(game.examine, split_json("", row.encode()))))
            for row_id, row in fetched
        ]

    fetched: Sequence[Any] = []
    for ids in [*pages(list(inputs), _ROWS_AT_ONCE), ()]:
        readings, fetched = await asyncio.gather(asyncio.to_thread(examine, fetched), fetch(ids))
        if readings:
            await game.ledger.record(readings)
