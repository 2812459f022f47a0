"""The original records of the accepted trajectories. An original never changes once stored.

A trajectory has one record, and one more for each copy that brought it other scores.
"""

from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from typing import Any, NamedTuple

from pydantic import BaseModel
from sqlalchemy import Select, func, insert, select

from babylon_rl.store.database import Connection, pages
from babylon_rl.store.originals import read_original
from babylon_rl.store.tables import records, trajectories
from babylon_rl.store.trajectories import TrajectoryFilter, matching

_RECORDS_AT_ONCE = 100


class StoredRecord(BaseModel):
    """A record as it came."""

    key: str
    source: str
    original: bytes
    scenario_hint: str | None
    """The scenario that the collection around it was filed under."""


class Revision(NamedTuple):
    """Where a record came from, and a digest of the scores that it brought."""

    source: str
    digest: str


class ParsedTrajectory(NamedTuple):
    """A trajectory in the form in which it is staged. It is cheap to send between processes."""

    key: str
    earlier_key: str | None
    """The key under which an older store may hold this chat row."""
    revision: str
    facts_json: str

    @property
    def keys(self) -> tuple[str, ...]:
        """The keys under which it may be stored already."""
        return (self.key, self.earlier_key) if self.earlier_key else (self.key,)


class NewRecord(NamedTuple):
    """A record that has just been read."""

    source: str
    position: str
    scenario_hint: str | None
    payload: bytes
    parsed: ParsedTrajectory


async def add_records(db: Connection, new: Sequence[NewRecord]) -> None:
    """Add some records, of which there is at least one, to their stored trajectories."""
    rows = [
        {
            "key": record.parsed.key,
            "revision": record.parsed.revision,
            "source": record.source,
            "scenario_hint": record.scenario_hint,
            "payload": record.payload,
        }
        for record in new
    ]
    await db.execute(insert(records), rows)


async def records_of(db: Connection, keys: Sequence[str]) -> AsyncIterator[StoredRecord]:
    """Yield the records of these trajectories. Each one's come in their order of arrival."""
    for page in pages(keys, _RECORDS_AT_ONCE):
        query = select(records).where(records.c.key.in_(page)).order_by(records.c.id)
        for row in await db.execute(query):
            yield await _as_record(db, row)


def stream_records(db: Connection, wanted: TrajectoryFilter) -> AsyncIterator[StoredRecord]:
    """Yield the records of the trajectories that pass a filter, in order of arrival."""
    query = select(records).order_by(records.c.id).limit(wanted.limit)
    if conditions := matching(wanted):
        query = query.where(records.c.key.in_(select(trajectories.c.key).where(*conditions)))
    return _stream(db, query)


def stream_records_without_actions(db: Connection) -> AsyncIterator[StoredRecord]:
    """Yield the records of the trajectories that have no action, which no chat row has."""
    return _stream(db, select(records).join(trajectories).where(trajectories.c.actions == 0))


async def revisions_of(db: Connection, keys: Sequence[str]) -> dict[str, list[Revision]]:
    """Return the revisions of those of the trajectories that are stored, in order of arrival."""
    query = select(*records.c["key", "source", "revision"]).order_by(records.c.id)
    revisions = defaultdict[str, list[Revision]](list)
    for page in pages(keys):
        for key, source, digest in await db.execute(query.where(records.c.key.in_(page))):
            revisions[key].append(Revision(source, digest))
    return dict(revisions)


async def newest_record_id(db: Connection) -> int:
    """Return the id of the record that arrived last, or 0 if there is none."""
    return await db.scalar(select(func.max(records.c.id))) or 0


async def keys_after(db: Connection, record_id: int, limit: int) -> dict[int, str]:
    """Return the key of each of the next records after this one, by the record's id."""
    query = select(*records.c["id", "key"]).where(records.c.id > record_id)
    return dict((await db.execute(query.order_by(records.c.id).limit(limit))).all())


async def _stream(db: Connection, query: Select[*tuple[Any, ...]]) -> AsyncIterator[StoredRecord]:
    rows = await db.stream(query.execution_options(yield_per=_RECORDS_AT_ONCE))
    async for page in rows.partitions():
        for row in page:
            yield await _as_record(db, row)


async def _as_record(db: Connection, row: Any) -> StoredRecord:
    return StoredRecord(
        key=row.key,
        source=row.source,
        original=await read_original(db, row.payload),
        scenario_hint=row.scenario_hint,
    )
