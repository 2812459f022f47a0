"""The calls that the gateway served, joined to trajectories by their prompt and reply."""

from collections.abc import Sequence
from hashlib import sha256
from typing import Any

from sqlalchemy import bindparam, func, select, update
from sqlalchemy.ext.asyncio import AsyncConnection

from babylon_rl.ingestion.catalogue import load_trajectories
from babylon_rl.ingestion.schema import LLMCall
from babylon_rl.ingestion.values import storable
from babylon_rl.store.cursors import move_cursor, read_cursor
from babylon_rl.store.database import Store, pages
from babylon_rl.store.tables import calls, records

_JOINED = "calls joined"


def call_digest(system: str, user: str, reply: str) -> str:
    texts = [storable(text).strip() for text in (system, user, reply)]
    return sha256(ascii(texts).encode()).hexdigest()[:32]


def digest_of(call: LLMCall) -> str:
    return call_digest(call.system_prompt, call.user_prompt, call.response)


async def join_calls(store: Store) -> None:
    """Note, for each call in the trajectories that are new, which trajectory it belongs to."""
    async with store.read() as db:
        if not await db.scalar(select(calls.c.id).limit(1)):
            return
        seen = (await read_cursor(db, _JOINED)).get("id", 0)
        new = select(records.c.key, func.max(records.c.id)).where(records.c.id > seen)
        rows = (
            await db.execute(new.group_by(records.c.key).order_by(func.max(records.c.id)))
        ).all()
    # Two agents can make the very same call. Each trajectory takes one that is still free.
    free = select(func.min(calls.c.id)).where(
        calls.c.digest == bindparam("wanted"), calls.c.key.is_(None)
    )
    for page in pages(rows, 200):
        async with store.write() as db:
            loaded = await load_trajectories(db, [key for key, _ in page])
            done = set(await db.scalars(select(calls.c.key).where(calls.c.key.in_(loaded))))
            links = [
                {"wanted": digest_of(call), "key": key}
                for key in loaded.keys() - done
                for step in loaded[key].steps
                for call in step.llm_calls
            ]
            if links:
                await db.execute(update(calls).where(calls.c.id == free.scalar_subquery()), links)
            await move_cursor(db, _JOINED, {"id": page[-1][1]})


async def served_tokens(db: AsyncConnection, keys: Sequence[str]) -> dict[tuple[str, str], Any]:
    """What the gateway noted, by trajectory and call digest, under `LLMCall`'s field names."""
    query = select(*calls.c["key", "digest", "tokens"]).where(calls.c.tokens.is_not(None))
    return {
        (key, digest): tokens
        for page in pages(keys)
        for key, digest, tokens in await db.execute(query.where(calls.c.key.in_(page)))
    }
