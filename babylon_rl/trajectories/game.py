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

from sqlalchemy import (
    BigInteger,
    ColumnElement,
    DateTime,
    Text,
    cast,
    column,
    delete,
    false,
    func,
    insert,
    literal_column,
    select,
    table,
    text,
)
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncEngine

from babylon_rl.errors import SourceError
from babylon_rl.storage import tables
from babylon_rl.storage.postgres import Postgres
from babylon_rl.storage.store import pages
from babylon_rl.trajectories.examine import Examiner, Finding
from babylon_rl.trajectories.files import split_json
from babylon_rl.trajectories.inputs import Input
from babylon_rl.trajectories.ledger import Ledger, Reading
from babylon_rl.trajectories.validation import too_old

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
            raise _no_trajectories(server)
        await _ingest_table(game, "market_outcomes", lookback_hours=None)
    finally:
        await engine.dispose()


async def check_database(url: str) -> str:
    """Raises what an ingest would, without taking anything in."""
    server, readable = Postgres(url, "DATABASE_URL"), []
    with server.explained(SourceError):
        async with server.engine().begin() as db:
            for name in ("trajectories", "market_outcomes"):
                if found := (
                    await db.execute(_DESCRIBE, {"schema": server.schema, "name": name})
                ).first():
                    await db.execute(
                        select(table(name, column("id"), schema=found.schema)).limit(1)
                    )
                    readable.append(name)
    if "trajectories" not in readable:
        raise _no_trajectories(server)
    return f"{server.name} has {' and '.join(readable)}."


def _no_trajectories(server: Postgres) -> SourceError:
    return SourceError(
        f"{server.name} has no table named trajectories. "
        "Check the database and the ?schema= in DATABASE_URL."
    )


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
    since = datetime.now(UTC).replace(tzinfo=None) - timedelta(hours=lookback_hours or 0)
    is_old = rows.c.startTime < since if lookback_hours else false()
    listing = select(rows.c.id, stamp, is_old).order_by(rows.c.id).limit(_IDS_AT_ONCE)
    position = {"identity": found.identity, "lookback": lookback_hours, "horizon": found.horizon}
    async with game.ledger.store.read() as db:
        last = await db.scalar(select(cursors.c.position).where(cursors.c.name == label))
    if found.has_xmin and _continues(last, position):
        listing = listing.where(_written_since(stamp, last["horizon"]))

    page = listing
    while True:
        async with game.transaction() as db:
            listed = (await db.execute(page)).all()
        known = {Input(f"{label}/{row[0]}", row[1]): row for row in listed}
        changed = await game.ledger.changed(list(known), recount=False)
        await _copy(game, rows, {known[one][0]: one for one in changed if not known[one][2]})
        if lookback_hours:  # Old rows are set aside without being fetched.
            unread = [Finding("", None, None, refusal=too_old(lookback_hours))]
            await game.ledger.record([Reading(one, unread) for one in changed if known[one][2]])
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
    """Fetch whole rows as JSON, so that no column's name, type or value can fail a page."""
    whole = select(rows.c.id, cast(func.row_to_json(literal_column("t")), Text)).order_by(rows.c.id)

    async def fetch(ids: Sequence[Any]) -> Sequence[Any]:
        if not ids:
            return []
        async with game.transaction() as db:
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
