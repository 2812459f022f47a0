"""Models' replies to recorded prompts, kept so that no model is asked the same thing twice."""

from collections.abc import Iterable
from datetime import UTC, datetime

from pydantic import BaseModel
from sqlalchemy import delete, func, select

from babylon_rl.game.scope import TEMPERATURE
from babylon_rl.settings import BenchmarkSettings
from babylon_rl.settings.serve import Scope
from babylon_rl.store.database import Store
from babylon_rl.store.tables import calls, replies
from babylon_rl.store.upsert import upsert


class StoredReply(BaseModel):
    """One model's reply to one prompt."""

    model: str
    """The model's weights, its limit on a reply's length, and its temperature."""
    prompt: str
    """A digest of the prompt."""
    text: str
    truncated: bool
    key: str | None = None
    """The trajectory that holds the prompt."""
    call: str | None = None
    """For a shadow's reply, the digest of the real call, which leads to the trajectory."""


def reply_key(weights: str, settings: BenchmarkSettings, scope: Scope) -> str:
    """Return the `model` of the replies that these weights give under these settings."""
    key = f"{weights}/{settings.reply_tokens}"
    return f"{key}/{TEMPERATURE[scope]}" if TEMPERATURE[scope] else key


async def save_replies(store: Store, new: Iterable[StoredReply]) -> None:
    """Store replies. A lone surrogate or a NUL, which PostgreSQL refuses, is replaced."""
    now = datetime.now(UTC)
    rows = []
    for reply in new:
        text = reply.text.replace("\0", "\ufffd").encode(errors="replace").decode()
        rows.append(reply.model_dump() | {"text": text, "created_at": now})
    async with store.write() as db:
        await upsert(db, replies, rows)


async def load_replies(store: Store, model: str) -> dict[str, StoredReply]:
    """Return a model's stored replies, by the digests of their prompts."""
    linked = select(func.min(calls.c.key)).where(calls.c.digest == replies.c.call)
    key = func.coalesce(replies.c.key, linked.scalar_subquery()).label("key")
    query = select(*replies.c["model", "prompt", "text", "truncated", "call"], key)
    async with store.read() as db:
        rows = await db.execute(query.where(replies.c.model == model))
    return {row.prompt: StoredReply(**row._asdict()) for row in rows}


async def forget_replies(store: Store, before: datetime) -> None:
    """Delete the replies that were given before a time."""
    async with store.write() as db:
        await db.execute(delete(replies).where(replies.c.created_at < before))
