"""Ingest: read what has changed in the sources, dedupe it, validate it and store it."""

import asyncio
import gc
import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor
from functools import partial
from itertools import islice
from pathlib import Path

from sqlalchemy import select

from babylon_rl.errors import SourceError
from babylon_rl.ingestion.calls import join_calls
from babylon_rl.ingestion.earlier_reading import reopen_chat_rows
from babylon_rl.ingestion.examine import ExaminedRecord, Examiner, original
from babylon_rl.ingestion.files import RawRecord, split_json
from babylon_rl.ingestion.inputs import Input, read_large, read_small
from babylon_rl.ingestion.listing import GAME_DATABASE, is_database, list_inputs, resolve_source
from babylon_rl.ingestion.markets.results import describe_conflicts, review_conflicts
from babylon_rl.ingestion.writer import IngestReport, IngestWriter, Reading
from babylon_rl.settings import Settings, comma_separated
from babylon_rl.store import tables
from babylon_rl.store.database import Store

_LISTED_AT_ONCE = 5000
_BATCH_RECORDS = 500
_BATCH_BYTES = 24 << 20
_WORKERS = min(os.cpu_count() or 1, 4)
"""More would only wait for the one writer."""


async def ingest(
    store: Store,
    settings: Settings,
    sources: Sequence[str | Path] = (),
    *,
    validate: bool = True,
    skip: Iterable[Path] = (),
    sample: int | None = None,
) -> IngestReport:
    """Take in files, folders, `s3://` and `postgres://` URLs.

    With no source it reads the setting `sources`, else DATABASE_URL if that is set. A record that
    cannot be used is set aside with its reason. Only a whole source raises. With `sample`, a
    database gives only that many trajectories, for a store that will be thrown away.
    """
    sources = sources or comma_separated(settings.sources)
    resolved = [resolve_source(str(source)) for source in sources]
    if not sources and settings.database_url:
        resolved = [GAME_DATABASE]
    await reopen_chat_rows(store)
    ledger = IngestWriter(store, settings.ingest)
    examine = Examiner(settings.ingest, validate=validate)
    for source in dict.fromkeys(resolved):
        if is_database(source):
            from babylon_rl.ingestion import game  # asyncpg is slow to import.

            read = partial(game.sample_database, count=sample) if sample else game.ingest_database
            await read(_database_url(source, settings), ledger, examine)
        else:
            inputs = list_inputs(source, frozenset({store.home, *skip}))
            await _ingest_files(inputs, ledger, examine)
    await _retry_rejects(ledger, examine)
    await join_calls(store)
    async with store.write() as db:
        await review_conflicts(db)
        ledger.report.conflicts = await describe_conflicts(db)
    return ledger.report


def _database_url(source: str, settings: Settings) -> str:
    if source != GAME_DATABASE:
        return source
    if settings.database_url is None:
        raise SourceError("DATABASE_URL is not set. Set it to the game's PostgreSQL URL.")
    return settings.database_url.get_secret_value()


async def _ingest_files(inputs: Iterator[Input], ledger: IngestWriter, examine: Examiner) -> None:
    """Workers parse the next batches while this process writes the last, in the order listed."""
    reading: deque[tuple[list[Input], asyncio.Future[list[list[ExaminedRecord]]]]] = deque()
    pool: Executor | None = None

    async def write_until(left: int) -> None:
        while len(reading) > left:
            batch, findings = reading.popleft()
            await ledger.record(list(map(Reading, batch, await findings)))

    try:
        while listed := list(islice(inputs, _LISTED_AT_ONCE)):
            changed = await ledger.changed(listed)
            if pool is None and len(changed) > _BATCH_RECORDS:
                pool = ProcessPoolExecutor(_WORKERS, initializer=_start_worker)
            for batch in _batches(changed):
                if not batch[0].is_small:
                    await write_until(0)
                    await _stream(batch[0], ledger, examine)
                    continue
                job = partial(read_small, batch, examine.settings, examine.validate)
                reading.append((batch, asyncio.get_running_loop().run_in_executor(pool, job)))
                await write_until(_WORKERS + 1)
        await write_until(0)
    finally:
        for _, unwanted in reading:
            unwanted.cancel()
        if pool:
            pool.shutdown(cancel_futures=True)


def _batches(inputs: list[Input]) -> Iterator[list[Input]]:
    """Runs of small inputs, and each large one alone."""
    batch: list[Input] = []
    size = 0
    for one in inputs:
        weight = one.size if one.is_small else _BATCH_BYTES + 1
        if batch and (len(batch) == _BATCH_RECORDS or size + weight > _BATCH_BYTES):
            yield batch
            batch, size = [], 0
        batch.append(one)
        size += weight
    if batch:
        yield batch


async def _stream(one: Input, ledger: IngestWriter, examine: Examiner) -> None:
    pieces = read_large(one)
    reading = Reading(one, [], last=False)
    findings = await asyncio.to_thread(_next_findings, pieces, examine)
    while not reading.last:
        reading.findings, reading.last = findings, not findings
        findings, _ = await asyncio.gather(
            asyncio.to_thread(_next_findings, pieces, examine), ledger.record([reading])
        )
        reading.first = False


def _next_findings(pieces: Iterator[RawRecord], examine: Examiner) -> list[ExaminedRecord]:
    findings, size = [], 0
    for piece in islice(pieces, _BATCH_RECORDS):
        findings.append(examine(piece))
        if (size := size + len(piece.payload or b"")) > _BATCH_BYTES:
            break
    return findings


async def _retry_rejects(ledger: IngestWriter, examine: Examiner) -> None:
    """Judge again what other settings kept out, from our own copy: its source may be gone."""
    rejects = tables.rejects.c
    stale = select(tables.rejects).where(
        rejects.rules != ledger.rules, rejects.payload.is_not(None)
    )
    while True:
        async with ledger.store.write() as db:
            if not (rows := (await db.execute(stale.limit(_BATCH_RECORDS))).all()):
                return
            for row in rows:
                (piece,) = split_json(row.position, original(row.payload), row.scenario_hint)
                await ledger.record_retried(db, row.source, examine(piece))


def _start_worker() -> None:
    def die_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    gc.freeze()  # What came from the parent is never garbage, so do not search it for any.
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent takes Ctrl-C, and ends the pool.
    threading.Thread(target=die_with_parent, daemon=True).start()
