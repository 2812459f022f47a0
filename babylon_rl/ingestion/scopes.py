"""Which market rows apply to a trajectory.

Market rows are stored under a scope: the folder or the database that they came from. Workers
simulate different worlds under the same windows and ids, so a scope serves only the logs near it.
"""

import os
from collections import defaultdict
from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass
from functools import cache

from sqlalchemy import select, update
from sqlalchemy.ext.asyncio import AsyncConnection

from babylon_rl.store.database import pages
from babylon_rl.store.tables import folders, records, scores, sightings, trajectories
from babylon_rl.store.upsert import upsert

LOGS, MARKETS = "logs", "markets"
"""What a folder may hold."""


@dataclass(frozen=True)
class World:
    """The scopes that describe one trajectory's markets, with the most trusted last."""

    scopes: tuple[str, ...]
    rivals: frozenset[str] = frozenset()
    """Those that are equally near, and may yet be of different worlds."""


def folder_of(source: str) -> str:
    """Return a file's folder or a row's database, with a slash at the end."""
    if _is_database(source):
        return "/".join(source.split("/")[:4]) + "/"
    return source.removesuffix(os.path.basename(source))


async def note_folders(db: AsyncConnection, names: Set[str], holds: str) -> None:
    await upsert(db, folders, ({"name": name, "holds": holds} for name in names))


async def note_sightings(db: AsyncConnection, seen: Iterable[tuple[str, str]]) -> None:
    """Note other folders that stored trajectories turned up in, whose market rows now apply."""
    rows = ({"key": key, "folder": folder} for key, folder in seen)
    new = await upsert(db, sightings, rows, key=("key", "folder"))
    for page in pages([row.key for row in new]):
        await db.execute(update(scores).where(scores.c.key.in_(page)).values(rules=""))


async def worlds_of(db: AsyncConnection, keys: Sequence[str]) -> dict[str, World]:
    """Return the world of each of these trajectories that has one."""
    holding = defaultdict[str, set[str]](set)
    for name, holds in await db.execute(select(folders)):
        holding[holds].add(name)
    if not holding[MARKETS]:
        return {}
    places = defaultdict[str, list[str]](list)
    simulated = set()
    stored = select(records.c.key, records.c.source, trajectories.c.simulated).join(trajectories)
    sighted = select(*sightings.c["key", "folder"]).order_by(sightings.c.id)
    for page in pages(keys):
        for row in await db.execute(stored.where(records.c.key.in_(page)).order_by(records.c.id)):
            places[row.key].append(folder_of(row.source))
            if row.simulated:
                simulated.add(row.key)
        for key, folder in await db.execute(sighted.where(sightings.c.key.in_(page))):
            places[key].append(folder)
    world_at = cache(_Layout(holding[LOGS], holding[MARKETS]).world_at)
    worlds = {key: world_at(tuple(found), key in simulated) for key, found in places.items()}
    return {key: world for key, world in worlds.items() if world.scopes}


class _Layout:
    """Where the logs and the market rows lie."""

    def __init__(self, logs: Set[str], scopes: Set[str]) -> None:
        self.logs = logs
        self.databases = sorted(filter(_is_database, scopes))
        above_logs = {parent for folder in logs for parent in _upwards(folder)}
        self.serving = defaultdict[str, list[str]](list)
        """The scopes that serve the logs under each folder. One with no logs serves its parent."""
        for scope in sorted(scopes):
            reach = next((parent for parent in _upwards(scope) if parent in above_logs), "")
            self.serving[scope if _is_database(scope) else reach].append(scope)

    def world_at(self, places: tuple[str, ...], is_simulated: bool) -> World:
        nearest = [self._nearest(place) for place in places]
        scopes = sorted(dict.fromkeys(it for found in nearest for it in found), key=_is_database)
        if not scopes and len(self.databases) == 1 and not any(map(_is_database, places)):
            is_another_world = is_simulated and self.databases[0] in self.logs
            scopes = [] if is_another_world else self.databases
        rivals = (scope for found in nearest if len(found) > 1 for scope in found)
        return World(tuple(scopes), frozenset(rivals))

    def _nearest(self, place: str) -> list[str]:
        for reach in [*_upwards(place), ""]:
            if serving := self.serving.get(reach):
                return [scope for scope in serving if self._is_for(scope, place, reach)]
        return []

    def _is_for(self, scope: str, place: str, reach: str) -> bool:
        """Where there are `outcomes/a` and `logs/a`, those outcomes are not for `logs/b`."""
        names = _names(scope, reach)
        if len(names) < 2 or names[-1] in _names(place, reach):
            return True
        return not any(names[-1] in _names(it, reach) for it in self.logs if it.startswith(reach))


def _upwards(folder: str) -> list[str]:
    """List a folder and those above it, short of the root."""
    if _is_database(folder):
        return [folder]
    return [folder[: end + 1] for end in range(len(folder) - 1, 0, -1) if folder[end] == "/"]


def _names(folder: str, below: str) -> list[str]:
    return folder.removeprefix(below).strip("/").split("/")


def _is_database(source: str) -> bool:
    return source.startswith("postgres://")
