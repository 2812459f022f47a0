"""The staging area: records that have been read, and are waiting for dedupe and validation.

It is a queue in order of arrival. Reading adds a record with the facts that the later stages need,
dedupe gives it a role, and it leaves when it is merged, accepted or rejected.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from enum import StrEnum
from itertools import takewhile
from typing import Any, NamedTuple

from pydantic import BaseModel
from sqlalchemy import Select, bindparam, delete, func, insert, select, update

from babylon_rl.store.database import Connection, among, pages
from babylon_rl.store.records import NewRecord, Revision
from babylon_rl.store.tables import records, staged_originals, staged_records
from babylon_rl.store.trajectories import TrajectorySummary

_staged = staged_records.c


class Role(StrEnum):
    """What a record is to the earlier records of the same trajectory."""

    FIRST = "first"
    REVISION = "revision"
    """It brings other scores."""
    SIGHTING = "sighting"
    """It adds nothing, but it lies in another folder, whose market rows then apply too."""
    REPEAT = "repeat"


class CallFacts(NamedTuple):
    """What validation needs to know of one answered LLM call."""

    step: int
    is_filler: bool
    shortest_text: int
    """The length of the shortest of its prompts and reply. A short decision does not count."""


class TrajectoryFacts(BaseModel):
    """All that validation needs to know of a trajectory, so that it is not parsed again."""

    summary: TrajectorySummary
    calls: list[CallFacts]
    short_reply_chars: int
    """Only replies shorter than this were tested for being a decision, since that is slow."""
    steps: int
    is_benchmark_run: bool
    is_excluded: bool
    """Whether the game marked it as not for training, without marking it for evaluation."""
    is_from_npc_engine: bool
    call_digests: list[str] | None = None
    """The digest of each LLM call. They are made only if the gateway has served any call."""


class StagedRecord(NamedTuple):
    """A record in the staging area, without its original."""

    id: int
    source: str
    position: str
    scenario_hint: str | None
    key: str
    earlier_key: str | None
    revision: str
    facts_json: str
    role: str | None
    """A `Role`, once it has been through dedupe."""
    superseded: bool
    """Whether its source has been read again since."""


async def stage_records(db: Connection, new: Sequence[NewRecord]) -> None:
    """Add records at the end of the queue."""
    if not new:
        return
    first_id = (await db.scalar(select(func.max(_staged.id))) or 0) + 1
    rows, originals = [], []
    for record_id, record in enumerate(new, first_id):
        row = record.parsed._asdict()
        row["id"] = record_id
        row["source"] = record.source
        row["position"] = record.position
        row["scenario_hint"] = record.scenario_hint
        rows.append(row)
        originals.append({"id": record_id, "payload": record.payload})
    await db.execute(insert(staged_records), rows)
    await db.execute(insert(staged_originals), originals)


async def supersede(db: Connection, sources: Sequence[str]) -> None:
    """Mark what is staged from these sources as belonging to an earlier reading of them."""
    marking = update(staged_records).values(superseded=True)
    await db.execute(marking.where(among(db, _staged.source, sources)))


async def has_staged(db: Connection) -> bool:
    """Tell whether any record is waiting."""
    return await db.scalar(select(_staged.id).limit(1)) is not None


async def staged_keys(db: Connection, keys: Sequence[str]) -> set[str]:
    """Return those of the keys that a waiting record has."""
    return set(await db.scalars(select(_staged.key).where(among(db, _staged.key, keys))))


async def count_staged(db: Connection, sources: Sequence[str]) -> int:
    """Count the records that are waiting from the last reading of these sources."""
    query = select(func.count()).where(~_staged.superseded)
    total = 0
    for page in pages(sources, 5000):
        total += await db.scalar(query.where(_staged.source.in_(page))) or 0
    return total


async def awaiting_dedupe(db: Connection, limit: int) -> list[StagedRecord]:
    """Return the oldest records that have no role yet."""
    return await _oldest(db, select(staged_records).where(_staged.role.is_(None)), limit)


async def awaiting_validation(db: Connection, limit: int) -> list[StagedRecord]:
    """Return the oldest records that have been through dedupe."""
    oldest = await _oldest(db, select(staged_records), limit)
    return list(takewhile(lambda record: record.role is not None, oldest))


async def waiting_revisions(db: Connection, keys: Sequence[str]) -> dict[str, list[Revision]]:
    """Return the revisions of these trajectories that have been through dedupe, oldest first."""
    query = select(*_staged["key", "source", "revision", "role"]).order_by(_staged.id)
    revisions = defaultdict[str, list[Revision]](list)
    for page in pages(keys):
        for key, source, digest, role in await db.execute(query.where(_staged.key.in_(page))):
            if role in (Role.FIRST, Role.REVISION):
                revisions[key].append(Revision(source, digest))
    return dict(revisions)


async def set_roles(db: Connection, ids_by_role: Mapping[Role, Sequence[int]]) -> None:
    """Give records their roles, which hands them on to validation."""
    for role, ids in ids_by_role.items():
        for page in pages(ids):
            await db.execute(update(staged_records).where(_staged.id.in_(page)).values(role=role))


async def set_keys(db: Connection, key_by_id: Mapping[int, str]) -> None:
    """Change the keys of staged records."""
    if key_by_id:
        rows = [{"target": record_id, "key": key} for record_id, key in key_by_id.items()]
        await db.execute(update(staged_records).where(_staged.id == bindparam("target")), rows)


async def staged_payloads(db: Connection, ids: Sequence[int]) -> dict[int, bytes]:
    """Return the compressed originals of staged records, by id."""
    payloads: dict[int, bytes] = {}
    for page in pages(ids):
        query = select(staged_originals).where(staged_originals.c.id.in_(page))
        payloads |= {row.id: row.payload for row in await db.execute(query)}
    return payloads


async def copy_to_records(db: Connection, ids: Sequence[int]) -> None:
    """Add staged records to their trajectories' records. The originals stay in the database."""
    columns = ("key", "revision", "source", "scenario_hint")
    staged = select(*_staged[columns], staged_originals.c.payload).join_from(
        staged_records, staged_originals, _staged.id == staged_originals.c.id
    )
    for page in pages(sorted(ids)):
        chosen = staged.where(_staged.id.in_(page)).order_by(_staged.id)
        await db.execute(insert(records).from_select([*columns, "payload"], chosen))


async def unstage(db: Connection, ids: Sequence[int]) -> None:
    """Take records out of the staging area."""
    for page in pages(ids):
        for table in (staged_records, staged_originals):
            await db.execute(delete(table).where(table.c.id.in_(page)))


async def _oldest(
    db: Connection, query: Select[*tuple[Any, ...]], limit: int
) -> list[StagedRecord]:
    rows = await db.execute(query.order_by(_staged.id).limit(limit))
    return list(map(StagedRecord._make, rows))
