"""How many of the records that were found got through each stage before training."""

from pydantic import BaseModel
from sqlalchemy import func, select

from babylon_rl.store.database import Store
from babylon_rl.store.tables import inputs, scores, trajectories


class FunnelCounts(BaseModel):
    """Counts over the whole store."""

    records: int
    accepted: int
    rewarded: int
    with_signal: int


async def funnel_counts(store: Store) -> FunnelCounts:
    """Count the records, the accepted trajectories, and those with a reward and an advantage."""
    queries = {
        "records": select(func.sum(inputs.c.records)),
        "accepted": select(func.count()).select_from(trajectories),
        "rewarded": select(func.count(scores.c.reward)),
        "with_signal": select(func.count(scores.c.advantage)),
    }
    async with store.read() as db:
        counts = {name: await db.scalar(query) or 0 for name, query in queries.items()}
    return FunnelCounts(**counts)
