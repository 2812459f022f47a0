"""How many of the records that were found got through each stage before training."""

from collections.abc import Mapping
from typing import NamedTuple

from pydantic import BaseModel
from sqlalchemy import select

from babylon_rl.store.database import Store
from babylon_rl.store.hour_totals import current_totals, total
from babylon_rl.store.inputs import records_found

NOT_REACHED = "kept for validation, not reached before training ended, or with no usable sample"


class Stage(NamedTuple):
    """How many reached one stage, and why the others of the stage before did not."""

    name: str
    reached: int
    lost: Mapping[str, int] = {}
    """By cause, in words."""


class FunnelCounts(BaseModel):
    """Counts over the whole store."""

    records: int
    accepted: int
    rewarded: int
    with_signal: int


async def funnel_counts(store: Store) -> FunnelCounts:
    """Count the records, the accepted trajectories, and those with a reward and an advantage."""
    async with store.read() as db:
        totals = (await current_totals(db)).c
        query = select(
            total(totals.trajectories).label("accepted"),
            total(totals.trajectories, totals.has_reward).label("rewarded"),
            total(totals.trajectories, totals.has_advantage).label("with_signal"),
        )
        counts = (await db.execute(query)).mappings().one()
        return FunnelCounts(records=await records_found(db), **counts)
