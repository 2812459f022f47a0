"""Writing findings to the store. An input's records and its stamp commit together."""

import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Any

from pydantic import BaseModel, Field, computed_field
from sqlalchemy import Table, bindparam, delete, func, insert, select, update
from sqlalchemy.ext.asyncio import AsyncConnection

from babylon_rl.ingestion.catalogue import load_trajectories
from babylon_rl.ingestion.earlier_reading import keep_stored_keys
from babylon_rl.ingestion.examine import ExaminedRecord, summarise
from babylon_rl.ingestion.inputs import Input
from babylon_rl.ingestion.markets.results import Row, withdraw
from babylon_rl.ingestion.markets.writer import write_market_rows
from babylon_rl.ingestion.refusals import SETTING_BEHIND, Code
from babylon_rl.ingestion.scopes import LOGS, folder_of, note_folders, note_sightings
from babylon_rl.ingestion.validation import check_calls
from babylon_rl.ingestion.values import storable
from babylon_rl.settings import IngestSettings
from babylon_rl.store import tables
from babylon_rl.store.database import Store, pages

_STAMPS = select(tables.inputs).where(tables.inputs.c.name.in_(bindparam("names", expanding=True)))


class IngestReport(BaseModel):
    accepted: int = 0
    duplicates: int = 0
    reasons: Counter[str] = Field(default_factory=Counter)
    rescored: int = 0
    """Duplicates that brought later scores."""
    unchanged_inputs: int = 0
    market_outcomes: int = 0
    market_rows: Counter[str] = Field(default_factory=Counter)
    """New or changed rows from the game's market tables, by the store's table."""
    skipped_rows: Counter[str] = Field(default_factory=Counter)
    """Rows that settle nothing and are not stored, by the game's table."""
    conflicts: list[str] = Field(default_factory=list)
    """Each result on which the stored rows disagree."""
    reused_ids: set[str] = Field(default_factory=set)
    """Ids that name more than one episode. Every such episode is kept."""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def rejected(self) -> int:
        return self.reasons.total()

    @computed_field  # type: ignore[prop-decorator]
    @property
    def found(self) -> int:
        return self.accepted + self.duplicates + self.rejected

    @computed_field  # type: ignore[prop-decorator]
    @property
    def settings(self) -> dict[str, int]:
        """How many records each setting kept out."""
        return {
            SETTING_BEHIND[code]: n for code, n in self.reasons.items() if code in SETTING_BEHIND
        }


@dataclass
class Reading:
    """An input as it is being read. A large one is written in parts, and stamped with the last."""

    input: Input
    findings: Sequence[ExaminedRecord]
    first: bool = True
    last: bool = True
    records: int = 0
    refused: Counter[str] = field(default_factory=Counter)


class IngestWriter:
    def __init__(self, store: Store, settings: IngestSettings) -> None:
        self.store = store
        self.settings = settings
        self.rules = sha256(settings.model_dump_json().encode()).hexdigest()[:16]
        self.report = IngestReport()

    async def changed(self, inputs: Sequence[Input], *, recount: bool = True) -> list[Input]:
        """The inputs that need reading. With `recount`, the others count as they did before."""
        named = {one.name: one for one in inputs}
        known: list[Any] = []
        async with self.store.read() as db:
            for names in pages(list(named), 5000):
                known += await db.execute(_STAMPS, {"names": names})
        unchanged = duplicates = 0
        for name, stamp, records, refused, rules in known:
            if stamp == named[name].stamp and rules in (None, self.rules):
                del named[name]
                unchanged += 1
                duplicates += records
                if refused and recount:
                    duplicates -= sum(refused.values())
                    self.report.reasons.update(refused)
        self.report.unchanged_inputs += unchanged
        self.report.duplicates += duplicates if recount else 0
        return list(named.values())

    async def record(self, readings: Sequence[Reading]) -> None:
        async with self.store.write() as db:
            for names in pages([reading.input.name for reading in readings if reading.first]):
                await db.execute(delete(tables.inputs).where(tables.inputs.c.name.in_(names)))
                await db.execute(delete(tables.rejects).where(tables.rejects.c.source.in_(names)))
                await withdraw(db, names)
            await self._write(db, readings)
            await _insert(db, tables.inputs, [self._stamp(one) for one in readings if one.last])

    async def record_retried(
        self, db: AsyncConnection, source: str, finding: ExaminedRecord
    ) -> None:
        """Replace one old reject with what it is under today's settings."""
        rejects = tables.rejects.c
        place = (rejects.source == source) & (rejects.position == finding.position)
        await db.execute(delete(tables.rejects).where(place))
        await db.execute(
            update(tables.inputs).where(tables.inputs.c.name == source).values(stamp="")
        )
        await self._write(db, [Reading(Input(source, ""), [finding])])

    async def _write(self, db: AsyncConnection, readings: Sequence[Reading]) -> None:
        found = [(reading, finding) for reading in readings for finding in reading.findings]
        await self._write_markets(db, found)
        found = [(reading, finding) for reading, finding in found if finding.market_rows is None]
        with_logs = {folder_of(reading.input.name) for reading, it in found if it.summary}
        await note_folders(db, with_logs, LOGS)
        read_anew = await keep_stored_keys(db, [finding for _, finding in found])
        stored = await _stored(db, [one.summary["key"] for _, one in found if one.summary])
        summaries, records, rejects, sightings = [], [], [], []
        rescored: set[str] = set()
        for reading, finding in found:
            source, refusal = reading.input.name, finding.refusal
            kept = {"source": source, "payload": finding.payload}
            if refusal and not (finding.summary or finding.table) and _is_worker_log(source):
                continue
            reading.records += 1
            # An unfinished record may share its calls with the finished one, but not its scores.
            is_copy = finding.summary and not (refusal and refusal.code is Code.UNFINISHED)
            key = finding.summary["key"] if finding.summary and is_copy else None
            kept |= {
                "key": key,
                "revision": finding.revision,
                "scenario_hint": finding.scenario_hint,
            }
            # Once accepted, a trajectory stays so, and even a refused copy may bring it news.
            if key in stored:
                self.report.duplicates += 1
                if not _is_news(finding, source, stored[key]):
                    if all(folder_of(origin) != folder_of(source) for origin, _ in stored[key]):
                        sightings.append((key, folder_of(source)))
                    continue
                rescored.add(key)
            elif refusal:
                reading.refused[refusal.code] += 1
                self.report.reasons[refusal.code] += 1
                rejects.append(kept | self._reject(finding))
                continue
            else:
                self.report.accepted += 1
                summaries.append(finding.summary or {})
            stored.setdefault(str(key), []).append((source, finding.revision))
            records.append(kept)

        await _insert(db, tables.trajectories, summaries)
        await _replace_rejects(db, rejects)
        refused_copies = await _refused_copies(db, [row["key"] for row in summaries])
        await _insert(db, tables.records, refused_copies + records)
        changed = rescored | read_anew | {row["key"] for row in refused_copies}
        await self._resummarise(db, sorted(changed))
        self.report.rescored += len(rescored)
        await note_sightings(db, sightings)
        self.report.reused_ids |= await _reused(db, [row["trajectory_id"] for row in summaries])

    async def _write_markets(
        self, db: AsyncConnection, found: list[tuple[Reading, ExaminedRecord]]
    ) -> None:
        rows = defaultdict[str, list[Row]](list)
        for reading, finding in found:
            if finding.market_rows == []:
                self.report.skipped_rows[str(finding.table)] += 1
            for table, values in finding.market_rows or ():
                rows[table].append(values | {"source": reading.input.name})
        if rows:
            news = await write_market_rows(db, rows)
            self.report.market_outcomes += news.pop("market_outcomes", 0)
            self.report.market_rows += news

    async def _resummarise(self, db: AsyncConnection, keys: list[str]) -> None:
        table = tables.trajectories
        for page in pages(keys, 200):
            rows = [
                summarise(trajectory, check_calls(trajectory, self.settings.min_call_chars))
                | {"key": key, "target": key}
                for key, trajectory in (await load_trajectories(db, page)).items()
            ]
            await db.execute(update(table).where(table.c.key == bindparam("target")), rows)
            await db.execute(
                update(tables.scores).where(tables.scores.c.key.in_(page)).values(rules="")
            )

    def _reject(self, finding: ExaminedRecord) -> dict[str, Any]:
        assert finding.refusal
        setting = SETTING_BEHIND.get(finding.refusal.code)
        return {
            "position": finding.position,
            "trajectory_id": finding.summary and finding.summary["trajectory_id"],
            "code": finding.refusal.code.value,
            "reason": storable(finding.refusal.reason[:1000]),
            "setting": setting,
            "rules": setting and self.rules,
        }

    def _stamp(self, reading: Reading) -> dict[str, Any]:
        try_again = Code.UNREADABLE_FILE in reading.refused
        return {
            "name": reading.input.name,
            "stamp": "" if try_again else reading.input.stamp,
            "records": reading.records,
            "refused": reading.refused or None,
            "rules": self.rules if reading.refused.keys() & SETTING_BEHIND else None,
        }


def _is_worker_log(name: str) -> bool:
    """The game keeps a `logs` folder beside each `trajectories` folder."""
    parent, found, below = name.rpartition("/logs/")
    return bool(found) and "trajectories" not in below and os.path.isdir(f"{parent}/trajectories")


def _is_news(finding: ExaminedRecord, source: str, stored: list[tuple[str, str]]) -> bool:
    """Scores not seen before, or a row or file of one record that has gone back to earlier ones."""
    own = [revision for origin, revision in stored if origin == source]
    if own and not finding.position:
        return finding.revision != own[-1]
    return all(finding.revision != revision for _, revision in stored)


async def _stored(db: AsyncConnection, keys: list[str]) -> dict[str, list[tuple[str, str]]]:
    """The source and revision of each trajectory's records, in order of arrival."""
    records = tables.records.c
    query = select(records.key, records.source, records.revision).order_by(records.id)
    stored: dict[str, list[tuple[str, str]]] = {}
    for page in pages(keys):
        for key, source, revision in await db.execute(query.where(records.key.in_(page))):
            stored.setdefault(key, []).append((source, revision))
    return stored


async def _refused_copies(db: AsyncConnection, keys: list[str]) -> list[dict[str, Any]]:
    """A copy that was refused first may be the one that says never to train on this."""
    rejects = tables.rejects.c
    query = select(*rejects["source", "payload", "key", "revision", "scenario_hint"])
    copies: list[dict[str, Any]] = []
    for page in pages(keys):
        copies += map(dict, (await db.execute(query.where(rejects.key.in_(page)))).mappings())
    return copies


async def _reused(db: AsyncConnection, ids: list[str]) -> set[str]:
    name = tables.trajectories.c.trajectory_id
    reused: set[str] = set()
    for page in pages(ids):
        query = select(name).where(name.in_(page)).group_by(name).having(func.count() > 1)
        reused.update(await db.scalars(query))
    return reused


async def _insert(db: AsyncConnection, table: Table, rows: list[dict[str, Any]]) -> None:
    if rows:
        await db.execute(insert(table), rows)


async def _replace_rejects(db: AsyncConnection, rows: list[dict[str, Any]]) -> None:
    if rows:
        table = tables.rejects
        place = (table.c.source == bindparam("s")) & (table.c.position == bindparam("p"))
        await db.execute(
            delete(table).where(place), [{"s": row["source"], "p": row["position"]} for row in rows]
        )
        await db.execute(insert(table), rows)
