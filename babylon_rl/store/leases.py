"""Taking turns: expiring leases between machines that share the store, and locks on one machine.

A holder that dies stops renewing, and its lease passes on. One that was only slow may still be
running then, so each of its writes checks, in the same transaction, that the lease is its own.
"""

import asyncio
import logging
import os
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from threading import Event, Thread
from uuid import uuid4

from sqlalchemy import delete, func, insert, select, update
from sqlalchemy.ext.asyncio import AsyncConnection

from babylon_rl.errors import BabylonError, LeaseError
from babylon_rl.processes import reporting_to
from babylon_rl.store.database import Store, guarded_by
from babylon_rl.store.tables import leases

logger = logging.getLogger(__name__)

TRAINING = "training"
DEPLOYING = "deploying"
COMPACTING = "compacting"


@asynccontextmanager
async def lease(store: Store, name: str) -> AsyncIterator[None]:
    """Wait for the lease of this name, and hold it until the block ends."""
    held = _Lease(name, store)
    if holder := await held.take():
        logger.warning("Waiting for the %s lease, which %s holds.", name, holder)
        # Reading first, since a write would hold up the holder's own.
        while await lease_holder(store, name) or await held.take():
            await asyncio.sleep(0.5)
    # In a thread, with its own connection: the work may block this loop for longer than the term.
    (keeper := Thread(target=asyncio.run, args=[held.keep()], daemon=True)).start()
    try:
        with guarded_by(held.check), reporting_to(held.stop_if_lost):
            yield
    finally:
        held.ended.set()
        await asyncio.to_thread(keeper.join)
        with suppress(BabylonError):  # With the store away, it expires.
            await store.change(delete(leases).where(held.row))


async def lease_holder(store: Store, name: str) -> str | None:
    """Return who holds a lease, or None if nobody does."""
    async with store.read() as db:
        return await _holder(db, name)


class _Lease:
    def __init__(self, name: str, store: Store) -> None:
        self.name, self.store = name, store
        self.term = timedelta(seconds=store.lease_seconds)
        self.holder = f"process {os.getpid()} on {socket.gethostname()} ({uuid4().hex[:8]})"
        self.row = (leases.c.name == name) & (leases.c.holder == self.holder)
        self.ended, self.lost = Event(), False

    async def take(self) -> str | None:
        """Take the lease and return None, or return whoever holds it."""
        async with self.store.write() as db:
            if holder := await _holder(db, self.name):
                return holder
            await db.execute(delete(leases).where(leases.c.name == self.name))
            row = {"name": self.name, "holder": self.holder}
            await db.execute(insert(leases).values(**row, expires_at=await _now(db) + self.term))
        return None

    async def keep(self) -> None:
        """Renew the lease until the work ends. One that ran out is still ours if nobody took it."""
        store = self.store.reconnect()
        while not self.lost and not self.ended.wait(self.term.total_seconds() / 4):
            with suppress(BabylonError):
                async with store.write() as db:
                    renewal = update(leases).values(expires_at=await _now(db) + self.term)
                    self.lost = not (await db.execute(renewal.where(self.row))).rowcount
        await store.close()

    async def check(self, db: AsyncConnection) -> None:
        self.lost |= not await db.scalar(select(leases.c.name).where(self.row))
        self.stop_if_lost()

    def stop_if_lost(self, *_: object) -> None:
        if self.lost:
            raise LeaseError(
                f"This run's {self.name} lease expired, and another run has taken its work over. "
                "If the machine or the store often stalls for so long, raise lease_seconds."
            )


async def _holder(db: AsyncConnection, name: str) -> str | None:
    running = (leases.c.name == name) & (leases.c.expires_at > await _now(db))
    holder: str | None = await db.scalar(select(leases.c.holder).where(running))
    return holder


async def _now(db: AsyncConnection) -> datetime:
    """Return the time by the database's clock, since the machines' own may differ."""
    if db.dialect.name == "sqlite":
        return datetime.now(UTC)
    now: datetime = (await db.execute(select(func.clock_timestamp()))).scalar_one()
    return now


@asynccontextmanager
async def turn(path: Path) -> AsyncIterator[None]:
    """Hold a file lock for the block, waiting if need be. It is freed even if its holder dies."""
    from filelock import AsyncFileLock, Timeout

    lock = AsyncFileLock(path, run_in_executor=False)
    try:
        await lock.acquire(timeout=0)
    except Timeout:
        logger.warning("Waiting for another command in this home to let go of %s.", path.name)
        await lock.acquire()
    try:
        yield
    finally:
        await lock.release()
