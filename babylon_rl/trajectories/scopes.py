"""Which market outcomes apply to a trajectory: its database's, or the nearest folder's.

Workers simulate different worlds under the same window and market ids, so no others will do.
"""

import os
from collections.abc import Sequence

from sqlalchemy import select
from sqlalchemy.ext.asyncio import AsyncConnection

from babylon_rl.storage.store import pages
from babylon_rl.storage.tables import market_outcomes, records


def scope_of_outcome(source: str) -> str:
    """What the sources of the trajectories that it applies to begin with."""
    if source.startswith("postgres://"):
        return "/".join(source.split("/")[:4]) + "/"
    return source.removesuffix(os.path.basename(source))


async def scopes_of(db: AsyncConnection, keys: Sequence[str]) -> dict[str, str]:
    """For those of the trajectories that have outcomes."""
    known = await db.scalars(select(market_outcomes.c.scope).distinct())
    nearest_first = sorted(known, key=len, reverse=True)
    sources = select(records.c.key, records.c.source).order_by(records.c.id)
    found: dict[str, str] = {}
    for page in pages(keys if nearest_first else []):
        for key, source in await db.execute(sources.where(records.c.key.in_(page))):
            if scope := next(filter(source.startswith, nearest_first), None):
                found.setdefault(key, scope)
    return found
