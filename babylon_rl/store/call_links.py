"""The links from the calls that the gateway served to the trajectories that they turned up in."""

from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import BaseModel
from sqlalchemy import bindparam, case, func, select, update

from babylon_rl.store.database import Connection, pages
from babylon_rl.store.served_calls import UPSTREAM
from babylon_rl.store.tables import calls, trajectories

SEVERAL = "several"
"""A trajectory's `served_by`, if more than one version answered its calls."""

CURSOR = "calls joined"
"""It holds the id of the last record whose calls have been linked."""


class CallTokens(BaseModel):
    """What the gateway noted of a call, under the names that `LLMCall` has for it."""

    prompt_token_ids: Any
    token_ids: Any
    logprobs: Any


async def has_served_calls(db: Connection) -> bool:
    """Tell whether the gateway has recorded any call."""
    return await db.scalar(select(calls.c.id).limit(1)) is not None


async def daily_keys(db: Connection, agent_id: str) -> list[str]:
    """Return the key of an agent's last trajectory with a call in it, on each day."""
    query = select(*trajectories.c["hour", "key"]).where(
        trajectories.c.agent_id == agent_id, trajectories.c.llm_calls > 0
    )
    rows = await db.execute(query.order_by(trajectories.c.start_time))
    return list({hour and hour.date(): key for hour, key in rows}.values())


async def linked_keys(db: Connection, keys: Sequence[str]) -> set[str]:
    """Return those of the trajectories that already have a call linked to them."""
    linked: set[str] = set()
    for page in pages(keys):
        linked.update(await db.scalars(select(calls.c.key).where(calls.c.key.in_(page))))
    return linked


async def link_calls(db: Connection, digests_by_key: Mapping[str, Sequence[str]]) -> None:
    """Link served calls to trajectories by their digests, and note who served each trajectory.

    Two agents can make the very same call, so each trajectory takes one that is still free.
    """
    links = [
        {"wanted": digest, "key": key}
        for key, digests in digests_by_key.items()
        for digest in digests
    ]
    free = select(func.min(calls.c.id)).where(
        calls.c.digest == bindparam("wanted"), calls.c.key.is_(None)
    )
    if not links:
        return
    await db.execute(update(calls).where(calls.c.id == free.scalar_subquery()), links)
    ours = func.nullif(calls.c.version, UPSTREAM)  # It answers beside every version of trades.
    first, last = func.min(ours), func.max(ours)
    named = case((first < last, SEVERAL), else_=func.coalesce(first, func.min(calls.c.version)))
    server = select(named).where(calls.c.key == trajectories.c.key)
    served_by = func.coalesce(server.scalar_subquery(), trajectories.c.served_by)
    for page in pages(list(digests_by_key)):
        linked = update(trajectories).where(trajectories.c.key.in_(page))
        await db.execute(linked.values(served_by=served_by))


async def served_tokens(db: Connection, keys: Sequence[str]) -> dict[tuple[str, str], CallTokens]:
    """Return the tokens of these trajectories' served calls, by key and call digest."""
    query = select(*calls.c["key", "digest", "tokens"]).where(calls.c.tokens.is_not(None))
    served = {}
    for page in pages(keys):
        for key, digest, tokens in await db.execute(query.where(calls.c.key.in_(page))):
            served[key, digest] = CallTokens(**tokens)
    return served
