"""Chat rows in a store that was filled when only part of a row was read.

That reading kept the last system turn and the last user turn before each reply. A stored row is
read from its original whenever it is used, so it is whole today. It keeps the key that it was
stored under, to which its scores, batches and archives refer.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from sqlalchemy import select, update
from sqlalchemy.ext.asyncio import AsyncConnection

from babylon_rl.ingestion.catalogue import load_trajectories
from babylon_rl.ingestion.chat_rows import is_chat_row
from babylon_rl.ingestion.examine import ExaminedRecord, original, restore
from babylon_rl.ingestion.identity import earlier_fingerprint, fingerprint
from babylon_rl.ingestion.refusals import Code, RecordError
from babylon_rl.ingestion.values import parse_json
from babylon_rl.store import tables
from babylon_rl.store.cursors import move_cursor, read_cursor
from babylon_rl.store.database import Store, pages

_DONE = "chat rows read whole"
_REFUSED_FOR_LOST_TURNS = (
    Code.NOT_A_TRAJECTORY,
    Code.MISSING_FIELD,
    Code.INVALID_FIELD,
    Code.NO_STEPS,
    Code.NO_LLM_CALLS,
    Code.CALLS_TOO_SHORT,
    Code.TOO_FEW_LLM_STEPS,
)


async def keep_stored_keys(db: AsyncConnection, findings: Sequence[ExaminedRecord]) -> set[str]:
    """Give a row that is stored under its earlier key that key again, and return those keys.

    Rows that differ only in turns that were left out shared a key. The first of them keeps it.
    """
    keys = tables.trajectories.c.key
    moved: dict[str, str] = {}
    for page in pages([finding.earlier_key for finding in findings if finding.earlier_key]):
        stored = (await db.scalars(select(keys).where(keys.in_(page)))).all()
        for key, trajectory in (await load_trajectories(db, stored)).items():
            moved[fingerprint(trajectory)] = key
    for finding in findings:
        if finding.summary:
            finding.summary["key"] = moved.get(finding.summary["key"], finding.summary["key"])
    return set(moved.values())


async def reopen_chat_rows(store: Store) -> None:
    """Once for each store, have ingest look again at the chat rows that it refused or cut."""
    async with store.read() as db:
        if await read_cursor(db, _DONE):
            return
        refused = await _refused_rows(db)
        sources = {source for source, _ in refused} | await _sources_of_cut_rows(db)
    rejects, inputs = tables.rejects, tables.inputs
    async with store.write() as db:
        for source, position in refused:
            place = (rejects.c.source == source) & (rejects.c.position == position)
            await db.execute(update(rejects).where(place).values(rules=""))
        for page in pages(sorted(sources)):
            await db.execute(update(inputs).where(inputs.c.name.in_(page)).values(stamp=""))
        await move_cursor(db, _DONE, {"done": True})


async def _refused_rows(db: AsyncConnection) -> list[tuple[str, str]]:
    rejects = tables.rejects.c
    query = select(*rejects["source", "position", "payload"]).where(
        rejects.code.in_(_REFUSED_FOR_LOST_TURNS), rejects.payload.is_not(None)
    )
    rows = await db.stream(query)
    return [(row.source, row.position) async for row in rows if is_chat_row(_decoded(row.payload))]


async def _sources_of_cut_rows(db: AsyncConnection) -> set[str]:
    query = select(tables.records).join(tables.trajectories)
    rows = await db.stream(query.where(tables.trajectories.c.actions == 0))  # As in any chat row.
    return {
        row.source
        async for row in rows
        if earlier_fingerprint(restore(row.payload, row.scenario_hint))
    }


def _decoded(payload: bytes) -> Any:
    with suppress(RecordError):
        return parse_json(original(payload))
