"""The game's database as a source: reading it, sampling it, and checking that it can be read."""

from sqlalchemy import column, select, table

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
    readable = []
    for name in (TRAJECTORIES, OUTCOMES):
        if found := await find_log_table(server, name):
            async with server.transaction() as db:
                first = select(table(name, column("id"), schema=found.schema)).limit(1)
                is_empty = await db.scalar(first) is None
            if is_empty and name == TRAJECTORIES and found.hiding_warning:
                raise SourceError(found.hiding_warning)
            readable.append(found)
    usable, _ = await usable_tables(server)
    readable += usable.values()
    if not readable:
        raise _no_trajectories(server)
    names = (found.name + " (behind row-level security)" * found.hides_rows for found in readable)
    return f"{server.name} has {', '.join(names)}."


def _no_trajectories(server: Postgres) -> SourceError:
    return SourceError(
        f"{server.name} has no table named trajectories. "
        "Check the database and the ?schema= in DATABASE_URL."
    )
