"""Batches: the trajectories chosen for one training, with their scores as they were then."""

from collections.abc import Sequence
from datetime import datetime

from pydantic import BaseModel
from sqlalchemy import delete, func, insert, literal, select

from babylon_rl.store.database import Connection, Store, pages
from babylon_rl.store.hour_totals import SCORED
from babylon_rl.store.scores import DecisionScore, Opinions
from babylon_rl.store.tables import batch_members, batches, scores, trajectories, versions
from babylon_rl.store.training_pool import Signal, has_signal


class Batch(BaseModel):
    """The start and the result of one training."""

    id: int
    parent: str | None
    """The version that training starts from. None is the base model."""
    version: str | None
    """The version that was trained on it, once there is one."""


class BatchMember(BaseModel):
    """A trajectory in a batch."""

    key: str
    trajectory_id: str
    hour: datetime | None
    scenario_id: str | None
    group_id: str
    reward: float
    decisions: list[DecisionScore]
    opinions: Opinions | None
    """What the judge and the user's function now make of it."""


class BatchData(BaseModel):
    """Where the trajectories that a batch still holds came from."""

    agents: int
    first_hour: datetime | None
    last_hour: datetime | None


_BATCHES = select(batches.c.id, batches.c.parent, versions.c.version).outerjoin(versions)


async def create_batch(
    store: Store, parent: str | None, keys: Sequence[str], signal: Signal
) -> int:
    """Copy the scores of those of these trajectories that have the signal, and return the id."""
    copied = ("batch_id", "key", "group_id", "reward", "advantage", "decisions")
    async with store.write() as db:
        created = insert(batches).values(parent=parent).returning(batches.c.id)
        batch_id: int = (await db.execute(created)).scalar_one()
        scored = SCORED.c
        numbers = (func.coalesce(column, 0) for column in scored["reward", "advantage"])
        rows = select(literal(batch_id), scored.key, scored.group_id, *numbers, scored.decisions)
        for page in pages(keys):
            chosen = rows.where(scored.key.in_(page), has_signal(scored, signal))
            await db.execute(insert(batch_members).from_select(copied, chosen))
    return batch_id


async def get_batch(store: Store, batch_id: int) -> Batch:
    """Return a batch that exists."""
    async with store.read() as db:
        row = (await db.execute(_BATCHES.where(batches.c.id == batch_id))).one()
    return Batch(**row._asdict())


async def delete_batch(store: Store, batch_id: int) -> None:
    """Delete a batch that no version was trained on."""
    async with store.write() as db:
        await db.execute(delete(batch_members).where(batch_members.c.batch_id == batch_id))
        await db.execute(delete(batches).where(batches.c.id == batch_id))


async def describe_batch(store: Store, batch_id: int) -> BatchData:
    """Count a batch's agents, and find the hours that it spans."""
    query = select(
        func.count(trajectories.c.agent_id.distinct()).label("agents"),
        func.min(trajectories.c.hour).label("first_hour"),
        func.max(trajectories.c.hour).label("last_hour"),
    ).join_from(batch_members, trajectories)
    async with store.read() as db:
        row = (await db.execute(query.where(batch_members.c.batch_id == batch_id))).one()
    return BatchData(**row._asdict())


async def untrained_batches(store: Store, archetype: str) -> list[Batch]:
    """Return the batches with no version that are newer than the archetype's last, newest first."""
    last = select(func.coalesce(func.max(versions.c.batch_id), 0))
    async with store.read() as db:
        last_id = await db.scalar(last.where(versions.c.archetype == archetype))
        query = _BATCHES.where(versions.c.version.is_(None), batches.c.id > last_id)
        rows = await db.execute(query.order_by(batches.c.id.desc()))
    return [Batch(**row._asdict()) for row in rows]


async def read_members(db: Connection, batch_id: int) -> list[BatchMember]:
    """Return a batch's members in the order in which they were played."""
    query = (
        select(
            *batch_members.c["key", "group_id", "reward", "decisions"],
            *trajectories.c["trajectory_id", "hour", "scenario_id"],
            scores.c.opinions,
        )
        .select_from(batch_members.join(trajectories).outerjoin(scores))
        .where(batch_members.c.batch_id == batch_id)
        .order_by(trajectories.c.hour, trajectories.c.start_time, batch_members.c.key)
    )
    return [BatchMember(**row._asdict()) for row in await db.execute(query)]
