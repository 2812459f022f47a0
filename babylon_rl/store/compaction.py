"""Compaction: storing the records that ingest compressed quickly in far less room.

It is slower than all of ingest, so it is a step of its own. It goes through the records once, in
order of arrival, and can be stopped at any moment.
"""

import asyncio
import time
from collections.abc import Sequence
from typing import Any

from pydantic import BaseModel
from sqlalchemy import delete, insert, select

from babylon_rl.store.cursors import move_cursor, read_cursor
from babylon_rl.store.database import Store
from babylon_rl.store.originals import Compactor, add_dictionary, read_dictionary, read_original
from babylon_rl.store.tables import records

CURSOR = "records compacted"
"""It holds the id of the last record that was compacted, and the digest of the dictionary."""

_RECORDS_AT_ONCE = 100
_TRAINING_RECORDS = 24
_TRIAL_RECORDS = 8
_WORTH_REPLACING = 0.9
"""A new dictionary takes over if it leaves at most this share of what the last one does."""


class CompactionReport(BaseModel):
    """What one compaction did."""

    records: int = 0
    raw_bytes: int = 0
    bytes_before: int = 0
    bytes_after: int = 0


async def compact_records(store: Store, seconds: float | None = None) -> CompactionReport:
    """Compact the records that have arrived since the last time, for at most about so long.

    Nothing is done until the store has enough records to train its first dictionary on.
    """
    started = time.monotonic()
    report = CompactionReport()
    compactor = None
    while seconds is None or time.monotonic() - started < seconds:
        async with store.read() as db:
            cursor = await read_cursor(db, CURSOR)
            waiting = select(records).where(records.c.id > cursor.get("id", 0))
            page = await db.execute(waiting.order_by(records.c.id).limit(_RECORDS_AT_ONCE))
            rows = [dict(row) for row in page.mappings()]
            originals = [await read_original(db, row["payload"]) for row in rows]
            last_used = await read_dictionary(db, cursor["dictionary"]) if cursor else None
        if rows and compactor is None:
            compactor = await asyncio.to_thread(_choose_compactor, last_used, originals)
        if not rows or compactor is None:
            break
        report.records += len(rows)
        report.raw_bytes += sum(map(len, originals))
        report.bytes_before += sum(len(row["payload"]) for row in rows)
        payloads = await asyncio.to_thread(list[bytes], map(compactor.compact, originals))
        for row, payload in zip(rows, payloads, strict=True):
            row["payload"] = min(row["payload"], payload, key=len)
        report.bytes_after += sum(len(row["payload"]) for row in rows)
        await _replace(store, rows, compactor)
    return report


def _choose_compactor(last_used: bytes | None, originals: Sequence[bytes]) -> Compactor | None:
    """Keep the last dictionary, unless one trained on these records does clearly better."""
    current = Compactor(last_used) if last_used else None
    if len(originals) < _TRAINING_RECORDS + _TRIAL_RECORDS:
        return current
    candidate = Compactor.trained_on(originals[:_TRAINING_RECORDS])
    if current is None or candidate is None:
        return current or candidate

    def trial_size(compactor: Compactor) -> int:
        return sum(len(compactor.compact(original)) for original in originals[-_TRIAL_RECORDS:])

    is_better = trial_size(candidate) <= _WORTH_REPLACING * trial_size(current)
    return candidate if is_better else current


async def _replace(store: Store, rows: Sequence[dict[str, Any]], compactor: Compactor) -> None:
    """Delete the rows and insert them anew, which packs SQLite's pages as an update would not."""
    async with store.write() as db:
        await add_dictionary(db, compactor)
        # A record that has been pruned meanwhile stays away, and one that took its id stays put.
        ids = [row["id"] for row in rows]
        present = select(*records.c["id", "key", "revision"]).where(records.c.id.in_(ids))
        identities = set(map(tuple, await db.execute(present)))
        kept = [row for row in rows if (row["id"], row["key"], row["revision"]) in identities]
        if kept:
            await db.execute(delete(records).where(records.c.id.in_([row["id"] for row in kept])))
            await db.execute(insert(records), kept)
        await move_cursor(db, CURSOR, {"id": ids[-1], "dictionary": compactor.digest.hex()})
