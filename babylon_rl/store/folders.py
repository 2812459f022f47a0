"""The folders and databases that were read, and where each trajectory has turned up."""

from collections import defaultdict
from collections.abc import Iterable, Sequence, Set
from enum import StrEnum

from pydantic import BaseModel, Field
from sqlalchemy import select

from babylon_rl.store.database import Connection, pages
from babylon_rl.store.tables import folders, records, sightings, trajectories
from babylon_rl.store.upsert import upsert


class Content(StrEnum):
    """What a folder may hold."""

    LOGS = "logs"
    MARKETS = "markets"


class Origins(BaseModel):
    """Where a trajectory has been found, in order of arrival."""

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
    """Store pairs of a key and a folder, and return the keys for which the folder is new."""
    rows = ({"key": key, "folder": folder} for key, folder in seen)
    return [row.key for row in await upsert(db, sightings, rows, key=("key", "folder"))]


async def origins_of(db: Connection, keys: Sequence[str]) -> dict[str, Origins]:
    """Return where each of these trajectories has been found."""
    stored = select(records.c.key, records.c.source, trajectories.c.simulated).join(trajectories)
    sighted = select(*sightings.c["key", "folder"]).order_by(sightings.c.id)
    origins = defaultdict[str, Origins](Origins)
    for page in pages(keys):
        for row in await db.execute(stored.where(records.c.key.in_(page)).order_by(records.c.id)):
            origins[row.key].sources.append(row.source)
            origins[row.key].is_simulated = row.simulated
        for key, folder in await db.execute(sighted.where(sightings.c.key.in_(page))):
            origins[key].other_folders.append(folder)
    return dict(origins)
