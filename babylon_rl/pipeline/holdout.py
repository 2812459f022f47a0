"""What is kept from training, so that the gate has something real to judge by."""

from datetime import datetime

from sqlalchemy import func, select

from babylon_rl.settings import Settings
from babylon_rl.store.database import Store
from babylon_rl.store.tables import scores, trajectories


async def evidence_kind(store: Store, settings: Settings) -> str:
    """By default the simulator speaks only for its own logs, and replay for any others."""
    if settings.benchmark.evidence != "auto":
        return settings.benchmark.evidence
    if settings.benchmark.snapshots:
        return "snapshots"
    if settings.benchmark.archetypes:
        return "scenarios"
    async with store.read() as db:
        real = await db.scalar(select(trajectories.c.key).where(~trajectories.c.simulated).limit(1))
    return "replay" if real else "scenarios"


async def held_out_from(store: Store, settings: Settings) -> datetime | None:
    """The first of the newest hours with settled trades. Those are freed as newer ones settle."""
    if await evidence_kind(store, settings) != "replay":
        return None
    settled = (
        select(trajectories.c.hour)
        .join_from(scores, trajectories)
        .group_by(trajectories.c.hour)
        .having(func.sum(scores.c.settled) > 0)
        .order_by(trajectories.c.hour.desc())
    )
    async with store.read() as db:
        hours: list[datetime] = list(await db.scalars(settled))
    count = min(
        settings.benchmark.holdout_hours, int(settings.benchmark.holdout_share * len(hours))
    )
    return hours[count - 1] if count else None
