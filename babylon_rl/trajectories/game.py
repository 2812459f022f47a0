"""Reading the game's PostgreSQL, in read-only transactions.

No timestamp can serve as a cursor: a row may commit long after its `createdAt`, and the game
rewrites scores in place. So the cursor is PostgreSQL's own. It is the oldest transaction that was
still running when the last read began, and each row's `xmin` says which transaction wrote it.
"""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any

from pydantic_core import to_json
from sqlalchemy import (
    BigInteger,
    ColumnElement,
    DateTime,
    Text,
    cast,
    column,
    delete,
    func,
    insert,
    literal_column,
    select,
    table,
    text,
)
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncEngine
from sqlalchemy.types import NullType

from babylon_rl.errors import SourceError
from babylon_rl.storage import tables
from babylon_rl.storage.postgres import Postgres
from babylon_rl.storage.store import pages
from babylon_rl.trajectories.examine import Examiner, Finding
from babylon_rl.trajectories.files import split_json
from babylon_rl.trajectories.inputs import Input
from babylon_rl.trajectories.ledger import Ledger, Reading

_IDS_AT_ONCE = 5000
_ROWS_AT_ONCE = 250
_XID_RANGE = 2**32
_DESCRIBE = text("""
    SELECT n.nspname AS schema, c.relkind::text IN ('r', 'p') AS has_xmin,
           c.oid::text || ' ' || pg_postmaster_start_time()::text AS identity,
           txid_snapshot_xmin(txid_current_snapshot()) AS horizon
    FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
    WHERE c.oid = to_regclass(concat(quote_ident(:schema) || '.', quote_ident(:name)))
""")


@dataclass(frozen=True)
class _Game:
    server: Postgres
    engine: AsyncEngine
    ledger: Ledger
    examine: Examiner

    @asynccontextmanager
    async def transaction(self) -> AsyncIterator[AsyncConnection]:
        """One for each page, so that a long ingest never holds back the game's vacuum."""
        with self.server.explained(SourceError):
            async with self.engine.begin() as connection:
                yield connection


async def ingest_database(url: str, ledger: Ledger, examine: Examiner) -> None:
    server = Postgres(url, "DATABASE_URL")
    engine = server.engine(execution_options={"postgresql_readonly": True})
    game = _Game(server, engine, ledger, examine)
    try:
        if not await _ingest_table(game, "trajectories", ledger.settings.lookback_hours):
            raise SourceError(
                f"{server.name} has no table named trajectories. "
                "Check the database and the ?schema= in DATABASE_URL."
            )
        await _ingest_table(game, "market_outcomes", lookback_hours=None)
    finally:
        await engine.dispose()


async def _ingest_table(game: _Game, name: str, lookback_hours: float | None) -> bool:
    """Read the rows written since the last time. False if there is no such table."""
    async with game.transaction() as db:
        found = (await db.execute(_DESCRIBE, {"schema": game.server.schema, "name": name})).first()
    if found is None:
        return False
    label, cursors = f"{game.server.name}/{found.schema}.{name}", tables.cursors
    rows = table(name, column("id"), column("startTime", DateTime), schema=found.schema).alias("t")
    whole = literal_column("t", Text)
    stamp = cast(literal_column("t.xmin"), Text) if found.has_xmin else func.md5(cast(whole, Text))
    listing = select(rows.c.id, stamp).order_by(rows.c.id).limit(_IDS_AT_ONCE)
    if lookback_hours:
        since = datetime.now(UTC).replace(tzinfo=None) - timedelta(hours=lookback_hours)
        listing = listing.where(rows.c.startTime >= since)

    position = {"identity": found.identity, "lookback": lookback_hours, "horizon": found.horizon}
    async with game.ledger.store.read() as db:
        last = await db.scalar(select(cursors.c.position).where(cursors.c.name == label))
    if found.has_xmin and _continues(last, position):
        listing = listing.where(_written_since(stamp, last["horizon"]))

    page = listing
    while True:
        async with game.transaction() as db:
            listed = (await db.execute(page)).all()
        ids = {Input(f"{label}/{row_id}", row_stamp): row_id for row_id, row_stamp in listed}
        changed = await game.ledger.changed(list(ids), recount=False)
        await _copy(game, rows, {ids[one]: one for one in changed})
        if len(listed) < _IDS_AT_ONCE:
            break
        page = listing.where(rows.c.id > listed[-1].id)

    async with game.ledger.store.write() as db:
        await db.execute(delete(cursors).where(cursors.c.name == label))
        await db.execute(insert(cursors).values(name=label, position=position))
    return True


def _continues(last: dict[str, Any] | None, now: dict[str, Any]) -> bool:
    """After a restart, a restore or a new look-back, all ids are listed and their stamps decide."""
    return (
        last is not None
        and (last["identity"], last["lookback"]) == (now["identity"], now["lookback"])
        and 0 <= now["horizon"] - last["horizon"] < _XID_RANGE // 4
    )


def _written_since(xmin: ColumnElement[Any], horizon: int) -> ColumnElement[bool]:
    """Transaction ids wrap around, so they are compared on a circle."""
    ahead = (cast(xmin, BigInteger) + (_XID_RANGE - horizon % _XID_RANGE)) % _XID_RANGE
    return ahead < _XID_RANGE // 2


async def _copy(game: _Game, rows: Any, inputs: dict[Any, Input]) -> None:
    """Fetch whole rows, with whatever columns this version of the game has."""

    async def fetch(ids: Sequence[Any]) -> list[dict[str, Any]]:
        if not ids:
            return []
        query = (
            select(literal_column("t.*", NullType())).where(rows.c.id.in_(ids)).order_by(rows.c.id)
        )
        async with game.transaction() as db:
            return [dict(row) for row in (await db.execute(query)).mappings()]

    def examine(fetched: list[dict[str, Any]]) -> list[Reading]:
        return [Reading(inputs[row["id"]], _findings(row, game.examine)) for row in fetched]

    fetched: list[dict[str, Any]] = []
    for ids in [*pages(list(inputs), _ROWS_AT_ONCE), ()]:
        readings, fetched = await asyncio.gather(asyncio.to_thread(examine, fetched), fetch(ids))
        if readings:
            await game.ledger.record(readings)


def _findings(row: dict[str, Any], examine: Examiner) -> list[Finding]:
    return list(map(examine, split_json("", to_json(row, fallback=str, bytes_mode="base64"))))
