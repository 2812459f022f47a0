"""The game's database as a source: reading it, sampling it, and checking that it can be read."""

from sqlalchemy import select, table

from babylon_rl.errors import SourceError
from babylon_rl.ingestion.examine import Examiner
from babylon_rl.ingestion.game_database.logs import (
    OUTCOMES,
    TRAJECTORIES,
    LogReader,
    find_log_table,
)
from babylon_rl.ingestion.game_database.markets import MarketReader, usable_tables
from babylon_rl.ingestion.markets.changes import PRICE_REACH
from babylon_rl.ingestion.writer import IngestWriter
from babylon_rl.store.postgres import Postgres


async def read_database(url: str, writer: IngestWriter, examiner: Examiner) -> None:
    """Read the rows that have been written to the game's tables since the last time."""
    server = Postgres(url, "DATABASE_URL")
    logs = LogReader(server, writer, examiner)
    found = [
        await logs.read_table(TRAJECTORIES, writer.settings.lookback_hours),
        await logs.read_table(OUTCOMES),
        await MarketReader(server, writer, examiner).read_tables(),
    ]
    if not any(found):
        raise _no_trajectories(server)


async def sample_database(url: str, writer: IngestWriter, examiner: Examiner, count: int) -> None:
    """Read `count` recent trajectories, and the market rows since the oldest one that is staged."""
    await check_database(url)
    server = Postgres(url, "DATABASE_URL")
    logs = LogReader(server, writer, examiner)
    await logs.sample_trajectories(count)
    oldest = min(filter(None, writer.staged_hours), default=None)
    if oldest:
        await logs.read_table(OUTCOMES)
        await MarketReader(server, writer, examiner, since=oldest - PRICE_REACH).read_tables()


async def check_database(url: str) -> str:
    """Say which tables can be read. It raises what an ingest would, and takes nothing in."""
    server = Postgres(url, "DATABASE_URL")
    logs = [await find_log_table(server, name) for name in (TRAJECTORIES, OUTCOMES)]
    markets, _ = await usable_tables(server)
    with_rows, without = list[str](), list[str]()
    for found in filter(None, [*logs, *markets.values()]):
        async with server.transaction() as db:
            has_rows = await db.scalar(
                select(1).select_from(table(found.name, schema=found.schema)).limit(1)
            )
        if not has_rows and found.name == TRAJECTORIES and found.hiding_warning:
            raise SourceError(found.hiding_warning)
        name = f"{found.name} (behind row-level security)" if found.hides_rows else found.name
        (with_rows if has_rows else without).append(name)
    if not (with_rows or without):
        raise _no_trajectories(server)
    empty = f" It shows no rows in {', '.join(without)}." if without else ""
    return f"{server.name} has {', '.join(with_rows) or 'no rows yet'}.{empty}"


def _no_trajectories(server: Postgres) -> SourceError:
    return SourceError(
        f"{server.name} has no table named trajectories. "
        "Check the database and the ?schema= in DATABASE_URL."
    )
