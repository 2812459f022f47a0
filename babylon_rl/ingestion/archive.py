"""Windows in blob storage, under `training-data/<window>/` as `@elizaos/training` laid them out."""

import asyncio
import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime, timedelta
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from sqlalchemy import Row, select
from sqlalchemy.ext.asyncio import AsyncConnection

from babylon_rl.errors import SettingsError, StoreError
from babylon_rl.ingestion.examine import as_filed, original, restore
from babylon_rl.ingestion.markets.dump import as_dumps, markets_named
from babylon_rl.ingestion.markets.lookup import window_rows
from babylon_rl.ingestion.scopes import World, worlds_of
from babylon_rl.ingestion.windows import Window, window_id_of
from babylon_rl.settings import Settings
from babylon_rl.store.artifacts import ArtifactStore
from babylon_rl.store.blobs import open_blobs
from babylon_rl.store.database import Store
from babylon_rl.store.tables import batch_members, records, scores, trajectories

UNDATED = "undated"
_Record = Row[*tuple[Any, ...]]


def window_shelf(settings: Settings) -> ArtifactStore:
    return ArtifactStore(open_blobs(settings), "training-data")


async def archive_batch(store: Store, settings: Settings, batch_id: int) -> list[str]:
    hours = (
        select(trajectories.c.hour).join(batch_members).where(batch_members.c.batch_id == batch_id)
    )
    async with store.read() as db:
        found = await db.scalars(hours.distinct())
    names = sorted({window_id_of(hour, settings.windows.hours) or UNDATED for hour in found})
    for name in names:
        await archive_window(store, settings, name)
    return names


async def archive_window(store: Store, settings: Settings, window_id: str) -> None:
    """The original records, their groups, and the market rows that settle them."""
    window = None if window_id == UNDATED else Window.from_id(window_id, settings.windows.hours)
    hour = trajectories.c.hour
    query = (
        select(*records.c["key", "payload", "scenario_hint"])
        .add_columns(*trajectories.c["trajectory_id", "scenario_id"])
        .add_columns(*scores.c["group_id", "reward", "advantage", "opinions"])
        .select_from(records.join(trajectories).outerjoin(scores))
        .where((hour >= window.start) & (hour < window.end) if window else hour.is_(None))
        .order_by(records.c.id)
    )
    with TemporaryDirectory() as scratch:
        async with store.read() as db:
            if not (rows := (await db.execute(query)).all()):
                raise SettingsError(
                    f"No trajectory is in {window_id}. `babylon-rl windows` lists them."
                )
            # Market rows apply to the logs beside them, so each world's get a folder of their own.
            parts = await _by_world(db, rows)
            for number, (world, members) in enumerate(parts.items()):
                folder = Path(scratch, f"source-{number}" if len(parts) > 1 else "")
                folder.mkdir(exist_ok=True)
                _write_records(folder, members)
                if world and window:
                    horizon = timedelta(hours=settings.rewards.horizon_hours)
                    found = await window_rows(db, world, _markets_in(members), window, horizon)
                    for table, dumped in as_dumps(found).items():
                        _write_lines(folder / f"{table}.jsonl", dumped)
        name = window.id if window else UNDATED
        keys = {row.key for row in rows}
        await asyncio.to_thread(_upload, window_shelf(settings), name, Path(scratch), keys)


def _upload(shelf: ArtifactStore, name: str, folder: Path, keys: set[str]) -> None:
    """An archive is replaced as late records come, but never by one that holds less."""
    if shelf.holds(name) and not keys.issuperset(shelf.metadata(name).get("fingerprints", [])):
        raise StoreError(
            f"The archive of {name} holds trajectories that this store does not. Fetch and ingest "
            "it, or give each home a storage.url of its own."
        )
    counts = {"windowId": name, "trajectoryCount": len(keys), "archivedAt": datetime.now(UTC)}
    shelf.upload(name, folder, counts | {"fingerprints": sorted(keys)})


async def _by_world(
    db: AsyncConnection, rows: Sequence[_Record]
) -> dict[World | None, list[_Record]]:
    world_of = await worlds_of(db, [row.key for row in rows])
    parts = defaultdict[World | None, list[_Record]](list)
    for row in rows:
        parts[world_of.get(row.key)].append(row)
    return parts


def _markets_in(rows: Sequence[_Record]) -> set[tuple[str, bool]]:
    restored = (restore(row.payload, row.scenario_hint) for row in rows)
    return {market for trajectory in restored for market in markets_named(trajectory)}


def _write_records(folder: Path, rows: Sequence[_Record]) -> None:
    groups = defaultdict[str, list[_Record]](list)
    latest = {row.key: row for row in rows}
    for row in filter(lambda row: row.group_id, rows):
        groups[row.group_id].append(row)
    originals = (json.loads(as_filed(row.payload, row.scenario_hint)) for row in rows)
    _write_lines(folder / "trajectories.jsonl", originals)
    _write_lines(
        folder / "groups.jsonl",
        (
            {
                "groupId": group_id,
                "scenarioId": members[0].scenario_id,
                "trajectories": [json.loads(original(one.payload)) for one in members],
            }
            for group_id, members in groups.items()
        ),
    )
    marks = [
        {"trajectoryId": row.trajectory_id, "reward": row.reward, "advantage": row.advantage}
        | row.opinions
        for row in latest.values()
        if row.group_id
    ]
    (folder / "ruler_scores.json").write_text(json.dumps(marks))


def _write_lines(path: Path, values: Iterable[Any]) -> None:
    if text := "".join(json.dumps(value, default=datetime.isoformat) + "\n" for value in values):
        path.write_text(text)
