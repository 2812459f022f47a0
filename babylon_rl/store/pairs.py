"""Pairs: a version's reply to a live call, beside the upstream's reply to the same prompt.

The logs cannot stand in for them, since the game never saves the wait that ends a tick. The watch
files a pair under the markets of its two replies, and deletes it once both have been counted.
"""

import zlib
from collections.abc import Collection, Mapping, Sequence
from datetime import datetime

from pydantic import BaseModel
from sqlalchemy import Select, bindparam, delete, insert, select, union, update

from babylon_rl.store.database import Connection
from babylon_rl.store.states import SERVING
from babylon_rl.store.tables import pairs, versions

_MARKETS = (pairs.c.market, pairs.c.upstream_market)
_HAS_NO_MARKET = pairs.c.market.is_(None) & pairs.c.upstream_market.is_(None)


class Pair(BaseModel):
    """Two replies to one prompt, of which at least one is a trade."""

    agent: str
    version: str
    prompt: str
    """The user's text, as the game sent it."""
    reply: str
    """The version's, which the agent got."""
    upstream_reply: str | None
    """None if the version answers whole decisions."""
    created_at: datetime


async def add_pairs(db: Connection, new: Sequence[Pair]) -> None:
    """Store pairs, with their prompts compressed."""
    rows = [
        pair.model_dump() | {"prompt": zlib.compress(pair.prompt.encode(errors="replace"))}
        for pair in new
    ]
    if rows:
        await db.execute(insert(pairs), rows)


async def delete_pairs_before(db: Connection, time: datetime) -> None:
    """Delete the pairs from before a time, but for those that the watch still waits on."""
    states = [state.value for state in SERVING]
    is_watched = pairs.c.version.in_(select(versions.c.version).where(versions.c.state.in_(states)))
    await db.execute(delete(pairs).where(pairs.c.created_at < time, ~(pairs.c.filed & is_watched)))
