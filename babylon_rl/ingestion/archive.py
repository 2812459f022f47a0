"""Archiving windows in blob storage, in the layout of `@elizaos/training`."""

import asyncio
import json
import logging
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from babylon_rl.errors import SettingsError, StoreError
from babylon_rl.ingestion.archive_files import GROUP_INDEX, SCORES, TRAJECTORIES, open_compressed
from babylon_rl.ingestion.catalogue import as_filed, as_line
from babylon_rl.ingestion.formats import restore
from babylon_rl.ingestion.markets.changes import first_time_needed
from babylon_rl.ingestion.markets.dump import as_dumps, markets_named
from babylon_rl.ingestion.markets.lookup import trading_rows, window_rows
from babylon_rl.ingestion.scopes import MarketScopes, worlds_of
from babylon_rl.ingestion.windows import Window, window_id_of
from babylon_rl.settings import GameRules, Settings
from babylon_rl.store.artifacts import ArtifactStore
from babylon_rl.store.database import Connection, Store
from babylon_rl.store.disk import pruned_before
from babylon_rl.store.market_pruning import markets_pruned_before
from babylon_rl.store.records import records_of
from babylon_rl.store.scores import get_scores
from babylon_rl.store.trajectories import TrajectorySummary, hours_of_batch, summaries_in

logger = logging.getLogger(__name__)

UNDATED = "undated"
"""The name of the archive of the trajectories that have no time."""
_WINDOW_ID = re.compile(r"\d{4}-\d\d-\d\dT\d\d:00")


@dataclass(frozen=True)
class Archiver:
    """Copies windows from the store to blob storage."""

    store: Store
    storage: ArtifactStore
    settings: Settings

    async def archive_batch(self, batch_id: int) -> list[str]:
        """Archive every window that a batch draws on, and return their names."""
        async with self.store.read() as db:
            hours = await hours_of_batch(db, batch_id)
        names = sorted(
            {window_id_of(hour, self.settings.windows.hours) or UNDATED for hour in hours}
        )
        for name in names:
            await self.archive_window(name)
        return names

    async def archive_window(self, window_id: str) -> None:
        """Archive a window's original records, their groups, and the market rows they need."""
        window = (
            None if window_id == UNDATED else Window.from_id(window_id, self.settings.windows.hours)
        )
        with TemporaryDirectory() as scratch:
            async with self.store.read() as db:
                summaries = await summaries_in(db, window.span if window else None)
                if not summaries:
                    raise SettingsError(
                        f"No trajectory is in {window_id}. `babylon-rl windows` lists them."
                    )
                was_pruned = bool(window and await _was_pruned(db, window))
                # Market rows apply to the logs beside them, so each world gets its own folder.
                by_world = await _by_world(db, summaries)
                for number, (world, members) in enumerate(by_world.items()):
                    folder = Path(scratch, f"source-{number}" if len(by_world) > 1 else "")
                    folder.mkdir(exist_ok=True)
                    lines, markets = await _write_records(db, folder, members, self.settings.rules)
                    await _write_groups(db, folder, members, lines)
                    if world and window:
                        await self._write_markets(db, folder, world, markets, window)
            keys = {summary.key for summary in summaries}
            name = window.id if window else UNDATED
            await asyncio.to_thread(self._upload, name, Path(scratch), keys, was_pruned)

    async def _write_markets(
        self,
        db: Connection,
        folder: Path,
        world: MarketScopes,
        markets: set[tuple[str, bool]],
        window: Window,
    ) -> None:
        horizon = timedelta(hours=self.settings.rewards.horizon_hours)
        rows = await window_rows(db, world, markets, window, horizon)
        ids = {market for market, is_prediction in markets if is_prediction}
        traded = await trading_rows(db, world, ids, window)
        for table, dumped in as_dumps(rows, traded).items():
            _write_lines(folder / f"{table}.jsonl", dumped)

    def _upload(self, name: str, folder: Path, keys: set[str], was_pruned: bool) -> None:
        """Upload an archive. It is replaced as late records come, but never by one with less."""
        held = self.storage.metadata(name) if self.storage.holds(name) else {}
        if held and was_pruned:
            logger.warning("%s has been pruned, so its fuller archive is left as it is.", name)
            return
        if not keys.issuperset(held.get("fingerprints", [])):
            raise StoreError(
                f"The archive of {name} holds trajectories that this store does not. Fetch and "
                "ingest it, or give each home a storage.url of its own."
            )
        metadata = {
            "windowId": name,
            "trajectoryCount": len(keys),
            "archivedAt": datetime.now(UTC),
            "fingerprints": sorted(keys),
        }
        self.storage.upload(name, folder, metadata)


async def _was_pruned(db: Connection, window: Window) -> bool:
    """Tell whether pruning has reached a window's trajectories, or the market rows they need."""
    trajectories, markets = await pruned_before(db), await markets_pruned_before(db)
    lost_trajectories = trajectories is not None and window.start < trajectories
    return lost_trajectories or (markets is not None and first_time_needed(window) < markets)


def prune_archives(storage: ArtifactStore, before: datetime) -> int:
    """Delete the archives of the windows that began before this time, and return how many went."""
    first_kept = Window.containing(before).id
    old = [name for name in storage.names() if _WINDOW_ID.fullmatch(name) and name < first_kept]
    for name in old:
        storage.delete(name)
    return len(old)


async def _by_world(
    db: Connection, summaries: Sequence[TrajectorySummary]
) -> dict[MarketScopes | None, list[TrajectorySummary]]:
    world_of = await worlds_of(db, [summary.key for summary in summaries])
    by_world = defaultdict[MarketScopes | None, list[TrajectorySummary]](list)
    for summary in summaries:
        by_world[world_of.get(summary.key)].append(summary)
    return by_world


async def _write_records(
    db: Connection, folder: Path, members: Sequence[TrajectorySummary], rules: GameRules
) -> tuple[dict[str, list[int]], set[tuple[str, bool]]]:
    """Write the trajectories' records. Return each key's lines, and the markets that they name."""
    lines = defaultdict[str, list[int]](list)
    markets: set[tuple[str, bool]] = set()
    number = 0
    with open_compressed(folder / TRAJECTORIES) as file:
        async for record in records_of(db, [member.key for member in members]):
            file.write(as_line(as_filed(record.original, record.scenario_hint)))
            lines[record.key].append(number)
            number += 1
            markets.update(markets_named(restore(record.original, record.scenario_hint), rules))
    return lines, markets


async def _write_groups(
    db: Connection,
    folder: Path,
    members: Sequence[TrajectorySummary],
    lines: dict[str, list[int]],
) -> None:
    """Write the index of the groups that the trajectories were scored in, and their scores."""
    scores = await get_scores(db, [member.key for member in members])
    groups: dict[str, dict[str, Any]] = {}
    score_rows = []
    for member in members:
        if score := scores.get(member.key):
            names = {"groupId": score.group_id, "scenarioId": member.scenario_id}
            group = groups.setdefault(score.group_id, names)
            group.setdefault("lines", []).extend(lines[member.key])
            row = {"trajectoryId": member.trajectory_id}
            row |= score.model_dump(include={"reward", "advantage"})
            score_rows.append(row | score.opinions.model_dump())
    (folder / SCORES).write_text(json.dumps(score_rows))
    if groups:
        (folder / GROUP_INDEX).write_text(json.dumps(list(groups.values())))


def _write_lines(path: Path, values: Iterable[Any]) -> None:
    """Write a compressed file of JSON Lines, unless it would be empty."""
    text = "".join(json.dumps(value, default=datetime.isoformat) + "\n" for value in values)
    if text:
        with open_compressed(path) as file:
            file.write(text.encode())
