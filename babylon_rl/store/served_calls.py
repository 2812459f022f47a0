"""Writing and expiring the gateway's record of each call that it served."""

from collections.abc import Sequence
from datetime import datetime
from typing import Literal

from pydantic import BaseModel, Field
from sqlalchemy import delete, insert

from babylon_rl.store.database import Store
from babylon_rl.store.forgotten import read_forgotten
from babylon_rl.store.pairs import Pair, add_pairs, delete_pairs_before
from babylon_rl.store.tables import calls

UPSTREAM, FALLBACK, BASE = "upstream", "fallback", "base"
"""Who may answer a call, other than a version."""

Fate = Literal["answered", "declined", "unreadable", "error", "dropped"]
"""How a call ended. It is `declined` if a version of trades left the upstream's trade standing, and
`dropped` if its request was refused or its caller hung up."""


class ServedCall(BaseModel):
    """One call to the gateway."""

    digest: str
    """Of its prompt and reply. Ingest finds the call's trajectory by it."""
    agent: str
    archetype: str
    version: str
    """The version that answered, or `upstream`, `fallback` or `base`."""
    asked: str | None = None
    """The version that was asked, whoever answered in the end."""
    fate: Fate
    """That of the version that was asked, if one was."""
    tokens: str | None
    """From `pack_tokens`."""
    upstream_reply: str | None = None
    """The upstream's trade, if the version answered in its place."""
    forecasts: dict[str, float] | None = None
    """By market, the chances that the version chose from."""
    created_at: datetime
    pairs: list[Pair] = Field([], exclude=True)


async def add_calls(store: Store, served: Sequence[ServedCall]) -> None:
    """Store calls, in one transaction, but for those of forgotten agents."""
    async with store.write() as db:
        forgotten = await read_forgotten(db)
        if kept := [call for call in served if not forgotten.has_caller(call.agent)]:
            await db.execute(insert(calls), [call.model_dump() for call in kept])
            await add_pairs(db, [pair for call in kept for pair in call.pairs])


async def delete_calls_before(store: Store, time: datetime) -> None:
    """Delete the calls and pairs that were made before a time."""
    async with store.write() as db:
        await db.execute(delete(calls).where(calls.c.created_at < time))
        await delete_pairs_before(db, time)
