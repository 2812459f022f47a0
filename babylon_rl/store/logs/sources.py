"""What ingest has read: each input (a file, object or row), its folder, and counts of records."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence, Set
from enum import StrEnum
from typing import NamedTuple

from pydantic import BaseModel, Field
from sqlalchemy import delete, func, insert, select

from babylon_rl.store.database import (
    Connection,
    Store,
    among,
    has_any,
    move_cursor,
    read_cursor,
    upsert,
)
from babylon_rl.store.logs.hour_totals import current_totals, total
from babylon_rl.store.tables import folders, inputs, records, sightings, trajectories

_TOTAL = "records found"
"""The name under which the sum of all inputs' records is kept, since inputs can be many."""


class InputStamp(NamedTuple):
    """An input as it was when it was last read."""

    name: str
    stamp: str
    """A mark that changes when the input does. Empty if it is to be read again in any case."""
    records: int


async def get_stamps(db: Connection, names: Sequence[str]) -> list[InputStamp]:
    """Return the stamps of those of the inputs that have been read."""
    rows = await db.execute(select(inputs).where(among(db, inputs.c.name, names)))
    return list(map(InputStamp._make, rows))


async def add_stamps(db: Connection, stamps: Sequence[InputStamp]) -> None:
    """Note that these inputs have been read to their end."""
    if stamps:
        await _add_to_total(db, sum(stamp.records for stamp in stamps))
        await db.execute(insert(inputs), [stamp._asdict() for stamp in stamps])


async def delete_stamps(db: Connection, names: Sequence[str]) -> None:
    """Forget that these inputs were read."""
    if stamps := await get_stamps(db, names):
        await _add_to_total(db, -sum(stamp.records for stamp in stamps))
        await db.execute(delete(inputs).where(among(db, inputs.c.name, names)))


async def records_found(db: Connection) -> int:
    """Return how many records all the inputs held when they were last read."""
    total: int | None = (await read_cursor(db, _TOTAL)).get("records")
    if total is None:
        total = await db.scalar(select(func.sum(inputs.c.records)))
    return total or 0


async def outdate_total(db: Connection) -> None:
    """Drop the stored total of records, after `inputs` was changed outside this module."""
    await move_cursor(db, _TOTAL, {})


async def _add_to_total(db: Connection, records: int) -> None:
    """Add to the stored total. Call it before `inputs` changes, as it may be summed from that."""
    await move_cursor(db, _TOTAL, {"records": await records_found(db) + records})


async def has_inputs_outside(db: Connection, folder: str) -> bool:
    """Tell whether anything was read that is not in a folder."""
    elsewhere = ~inputs.c.name.startswith(f"{folder}/", autoescape=True)
    return await has_any(db, select(inputs).where(elsewhere))


class Content(StrEnum):
    """What a folder may hold."""

    LOGS = "logs"
    MARKETS = "markets"


class Origins(BaseModel):
    """The inputs and folders in which a trajectory has been found, in order of arrival."""

    is_simulated: bool = False
    sources: list[str] = Field(default_factory=list)
    """The source of each of its records."""
    other_folders: list[str] = Field(default_factory=list)
    """The folders in which it has turned up with nothing to add, as after a rename."""


async def note_folders(db: Connection, names: Set[str], content: Content) -> None:
    """Note that these folders hold logs, or market rows."""
    await upsert(db, folders, ({"name": name, "holds": content.value} for name in names))


async def folders_holding(db: Connection, content: Content) -> set[str]:
    """Return the folders that hold logs, or market rows."""
    return set(await db.scalars(select(folders.c.name).where(folders.c.holds == content.value)))


async def add_sightings(db: Connection, seen: Iterable[tuple[str, str]]) -> list[str]:
    """Note (trajectory key, folder) sightings, and return the keys whose folder is new to them."""
    rows = ({"key": key, "folder": folder} for key, folder in seen)
    return [row.key for row in await upsert(db, sightings, rows, key=("key", "folder"))]


async def origins_of(db: Connection, keys: Sequence[str]) -> dict[str, Origins]:
    """Return where each of these trajectories has been found."""
    stored = select(records.c.key, records.c.source, trajectories.c.simulated).join(trajectories)
    stored = stored.order_by(records.c.id)
    sighted = select(*sightings.c["key", "folder"]).where(among(db, sightings.c.key, keys))
    origins = defaultdict[str, Origins](Origins)
    for row in await db.execute(stored.where(among(db, records.c.key, keys))):
        origins[row.key].sources.append(row.source)
        origins[row.key].is_simulated = row.simulated
    for key, folder in await db.execute(sighted.order_by(sightings.c.id)):
        origins[key].other_folders.append(folder)
    return dict(origins)


NOT_REACHED = "kept for validation, not reached in time, or with no usable sample or new result"


class Stage(NamedTuple):
    """How many records reached one stage on the way to training, and why others did not."""

    name: str
    reached: int
    lost: Mapping[str, int] = {}
    """How many were lost since the stage before, by the cause in words."""


class FunnelCounts(BaseModel):
    """How many records were found, accepted, rewarded, and given an advantage (`with_signal`)."""

    records: int
    accepted: int
    rewarded: int
    with_signal: int


async def funnel_counts(store: Store) -> FunnelCounts:
    """Count the records, the accepted trajectories, and those with a reward and an advantage."""
    async with store.read() as db:
        totals = await current_totals(db)
        query = select(
            total(totals.trajectories).label("accepted"),
            total(totals.trajectories, totals.has_reward).label("rewarded"),
            total(totals.trajectories, totals.has_advantage).label("with_signal"),
        )
        counts = (await db.execute(query)).mappings().one()
        return FunnelCounts(records=await records_found(db), **counts)
