"""The records that were set aside, each with its reason, under its place in its source."""

from collections.abc import AsyncIterator, Sequence
from typing import Any

from pydantic import BaseModel
from sqlalchemy import bindparam, delete, func, insert, select, update

from babylon_rl.store.database import Connection, among, pages
from babylon_rl.store.originals import decompress
from babylon_rl.store.tables import records, rejects

_AT_PLACE = (rejects.c.source == bindparam("in_source")) & (
    rejects.c.position == bindparam("at_position")
)
_WITH_ORIGINAL = select(rejects).where(rejects.c.payload.is_not(None))
_ORIGINALS_AT_ONCE = 100


class Place(BaseModel):
    """Where a record was found."""

    source: str
    position: str


class Reject(Place):
    """A record that was set aside, as `babylon-rl rejects` lists it."""

    trajectory_id: str | None = None
    code: str
    reason: str
    setting: str | None = None
    """The setting that kept it out, if one did."""


class NewReject(Reject):
    """A reject with all that is stored of it."""

    rules: str | None = None
    """A digest of the ingest settings, if one of them kept it out."""
    key: str | None = None
    revision: str = ""
    scenario_hint: str | None = None
    payload: bytes | None = None
    """The compressed original. It is missing if the record was too large, or was never fetched."""


class RejectedOriginal(Place):
    """The original of a reject."""

    original: bytes
    scenario_hint: str | None


class RejectCount(BaseModel):
    """How many of one source's records were set aside for one cause under the same settings."""

    source: str
    code: str
    rules: str | None
    records: int


async def add_rejects(db: Connection, new: Sequence[NewReject]) -> None:
    """Store rejects. Each replaces any earlier one from its place."""
    latest = list({(reject.source, reject.position): reject for reject in new}.values())
    if latest:
        await delete_rejects(db, latest)
        await db.execute(insert(rejects), [vars(reject) for reject in latest])


async def delete_rejects(db: Connection, places: Sequence[Place]) -> None:
    """Delete the rejects from these places."""
    if places:
        await db.execute(delete(rejects).where(_AT_PLACE), _parameters(places))


async def delete_rejects_from(db: Connection, sources: Sequence[str]) -> None:
    """Delete every reject of these sources."""
    await db.execute(delete(rejects).where(among(db, rejects.c.source, sources)))


async def mark_for_retry(db: Connection, places: Sequence[Place]) -> None:
    """Have the next ingest judge these rejects again, whatever its settings are."""
    if places:
        await db.execute(update(rejects).where(_AT_PLACE).values(rules=""), _parameters(places))


async def rejected_under_other_rules(db: Connection, rules: str) -> list[RejectedOriginal]:
    """Return a page of the originals that were kept out by other settings than these."""
    differs = (rejects.c.rules < rules) | (rejects.c.rules > rules)  # No index serves `!=`.
    query = _WITH_ORIGINAL.where(differs).limit(_ORIGINALS_AT_ONCE)
    return [_as_original(row) for row in await db.execute(query)]


async def stream_rejected_originals(
    db: Connection, codes: Sequence[str] | None = None, limit: int | None = None
) -> AsyncIterator[RejectedOriginal]:
    """Yield the originals of all rejects, or of those with one of these codes."""
    query = _WITH_ORIGINAL.order_by(*rejects.primary_key).limit(limit)
    if codes is not None:
        query = query.where(rejects.c.code.in_(codes))
    rows = await db.stream(query.execution_options(yield_per=_ORIGINALS_AT_ONCE))
    async for page in rows.partitions():
        for row in page:
            yield _as_original(row)


async def copy_rejects_to_records(db: Connection, keys: Sequence[str]) -> set[str]:
    """Add the rejected copies of these trajectories to their records, and return whose they are."""
    columns = ("source", "payload", "key", "revision", "scenario_hint")
    copied: set[str] = set()
    for page in pages(keys):
        copies = select(*rejects.c[columns]).where(rejects.c.key.in_(page))
        copying = insert(records).from_select(columns, copies).returning(records.c.key)
        copied.update(await db.scalars(copying))
    return copied


async def has_rejects(db: Connection) -> bool:
    """Tell whether any record is set aside."""
    return await db.scalar(select(rejects.c.source).limit(1)) is not None


async def count_rejects(db: Connection, sources: Sequence[str]) -> list[RejectCount]:
    """Count the rejects of these sources."""
    cause = rejects.c["source", "code", "rules"]
    query = select(*cause, func.count().label("records")).group_by(*cause)
    counts: list[RejectCount] = []
    for page in pages(sources, 5000):
        rows = await db.execute(query.where(rejects.c.source.in_(page)))
        counts += (RejectCount(**row) for row in rows.mappings())
    return counts


async def rejects_by_code(db: Connection) -> dict[str, int]:
    """Count the rejects of each cause."""
    query = select(rejects.c.code, func.count()).group_by(rejects.c.code)
    return dict((await db.execute(query)).all())


async def all_rejects(db: Connection) -> AsyncIterator[Reject]:
    """Yield every reject, by source and then by position."""
    source, position = rejects.c.source, rejects.c.position
    query = select(*rejects.c[tuple(Reject.model_fields)])
    rows = await db.stream(query.order_by(source, func.length(position), position))
    async for page in rows.mappings().partitions(1000):
        for row in page:
            yield Reject(**row)


async def example_reasons(db: Connection) -> dict[str, str]:
    """Return, for each code, the reason that one of its records was given."""
    query = select(rejects.c.code, func.min(rejects.c.reason)).group_by(rejects.c.code)
    return dict((await db.execute(query)).all())


def _parameters(places: Sequence[Place]) -> list[dict[str, str]]:
    return [{"in_source": place.source, "at_position": place.position} for place in places]


def _as_original(row: Any) -> RejectedOriginal:
    return RejectedOriginal(
        source=row.source,
        position=row.position,
        original=decompress(row.payload),
        scenario_hint=row.scenario_hint,
    )
