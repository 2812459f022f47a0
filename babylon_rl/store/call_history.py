"""Which version answered each of the gateway's calls, for checking that against the deployments."""

from collections.abc import AsyncIterator, Sequence
from datetime import datetime
from typing import NamedTuple

from sqlalchemy import select

from babylon_rl.store.database import Connection, pages
from babylon_rl.store.tables import calls


class AnsweredCall(NamedTuple):
    """A call and the version that answered it. A day holds hundreds of thousands of them."""

    agent: str
    archetype: str
    version: str
    asked: str | None
    fate: str
    created_at: datetime


async def calls_since(db: Connection, since: datetime) -> AsyncIterator[AnsweredCall]:
    """Yield the calls that were made since a time."""
    query = select(*calls.c[AnsweredCall._fields]).where(calls.c.created_at >= since)
    async for row in await db.stream(query):
        yield AnsweredCall(*row)


async def answered_digests(db: Connection, digests: Sequence[str]) -> set[str]:
    """Return those of the digests that belong to a call that the gateway answered."""
    answered: set[str] = set()
    for page in pages(digests):
        answered.update(await db.scalars(select(calls.c.digest).where(calls.c.digest.in_(page))))
    return answered
