"""Compaction: storing the records that ingest compressed quickly in far less room.

It is slower than all of ingest, so it is a step of its own. It goes through the records once, in
order of arrival, and can be stopped at any moment.
"""

import asyncio
import time
from collections.abc import Sequence
from typing import Any

from pydantic import BaseModel
from sqlalchemy import Select, delete, func, insert, select

from babylon_rl.store.cursors import move_cursor, read_cursor
from babylon_rl.store.database import Connection, Store
from babylon_rl.store.leases import COMPACTING, lease
from babylon_rl.store.originals import (
    Compactor,
    Compressor,
    add_dictionary,
    is_compact,
    read_dictionary,
    read_original,
)
from babylon_rl.store.tables import dictionaries, records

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
    async with lease(store, COMPACTING):
        return await _compact(store, seconds)


async def replace_dictionaries(store: Store) -> None:
    """Compact every record again with a new dictionary, and delete the old ones.

    A dictionary holds pieces of the records that it was trained on, even once those are deleted.
    """
    async with lease(store, COMPACTING):
        async with store.read() as db:
            if not await db.scalar(select(func.count()).select_from(dictionaries)):
                return
            last_id = (await read_cursor(db, CURSOR)).get("id", 0)
            _, newest = await _read_page(db, select(records).order_by(records.c.id.desc()))
        compactor = await asyncio.to_thread(_choose_compactor, None, newest)
        compress = compactor.compact if compactor else Compressor().compress
        done = 0
        while True:
            async with store.read() as db:
                rows, originals = await _read_page(db, _records_after(done))
            if not rows:
                break
            for row, original in zip(rows, originals, strict=True):
                if is_compact(row["payload"]):
                    row["payload"] = compress(original)
            async with store.write() as db:
                await _replace(db, rows, compactor)
            done = rows[-1]["id"]
        digest = compactor.digest.hex() if compactor else ""
        async with store.write() as db:
            await db.execute(delete(dictionaries).where(dictionaries.c.digest != digest))
            if compactor:
                await add_dictionary(db, compactor)
            await move_cursor(db, CURSOR, {"id": last_id, "dictionary": digest} if digest else {})


async def _compact(store: Store, seconds: float | None) -> CompactionReport:
    started = time.monotonic()
    report = CompactionReport()
    compactor = None
    while seconds is None or time.monotonic() - started < seconds:
        async with store.read() as db:
            cursor = await read_cursor(db, CURSOR)
            rows, originals = await _read_page(db, _records_after(cursor.get("id", 0)))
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
        async with store.write() as db:
            await _replace(db, rows, compactor)
            position = {"id": rows[-1]["id"], "dictionary": compactor.digest.hex()}
            await move_cursor(db, CURSOR, position)
    return report


def _records_after(record_id: int) -> Select[*tuple[Any, ...]]:
    return select(records).where(records.c.id > record_id).order_by(records.c.id)


async def _read_page(
    db: Connection, query: Select[*tuple[Any, ...]]
) -> tuple[list[dict[str, Any]], list[bytes]]:
    """Return the first records that a query selects, and the original of each."""
    rows = [dict(row) for row in (await db.execute(query.limit(_RECORDS_AT_ONCE))).mappings()]
    return rows, [await read_original(db, row["payload"]) for row in rows]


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


async def _replace(
    db: Connection, rows: Sequence[dict[str, Any]], compactor: Compactor | None
) -> None:
    """Delete the rows and insert them anew, which packs SQLite's pages as an update would not."""
    if compactor:
        await add_dictionary(db, compactor)
    # A record that has been pruned meanwhile stays away, and one that took its id stays put.
    ids = [row["id"] for row in rows]
    present = select(*records.c["id", "key", "revision"]).where(records.c.id.in_(ids))
    identities = set(map(tuple, await db.execute(present)))
    kept = [row for row in rows if (row["id"], row["key"], row["revision"]) in identities]
    if kept:
        await db.execute(delete(records).where(records.c.id.in_([row["id"] for row in kept])))
        await db.execute(insert(records), kept)
