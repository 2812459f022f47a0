"""What a model has been trained on, and the trajectories that are left to judge it by."""

from collections.abc import Iterable, Sequence
from datetime import datetime
from itertools import groupby
from typing import Any

from pydantic import BaseModel
from sqlalchemy import func, select

from babylon_rl.store.database import Connection
from babylon_rl.store.scores import DropReason
from babylon_rl.store.tables import batch_members, forgotten_members, scores, trajectories
from babylon_rl.store.versions import ancestry


class SeenInTraining(BaseModel):
    """What the training of some versions, and of their ancestors, has seen."""

    clusters: set[str]
    """The markets whose results it was shown."""
    last_hour: datetime | None


class UnseenHour(BaseModel):
    """An hour's trajectories that may be replayed."""

    hour: datetime
    archetypes: dict[str, str]
    """Each trajectory's archetype by its key. The order of the keys is as good as random."""


async def seen_in_training(db: Connection, versions: Sequence[str]) -> SeenInTraining:
    """Return the markets and the last hour that these versions or their ancestors trained on."""
    batch_ids = [batch for version in versions for batch in await ancestry(db, version)]
    return await seen_in_batches(db, batch_ids)


async def seen_in_batches(db: Connection, batch_ids: Sequence[int]) -> SeenInTraining:
    """Return the markets and the last hour of these batches, with those of forgotten agents."""
    in_batches = batch_members.c.batch_id.in_(batch_ids)
    clusters = clusters_shown(await db.scalars(select(batch_members.c.decisions).where(in_batches)))
    last_hour = select(func.max(trajectories.c.hour)).join_from(batch_members, trajectories)
    hours = [await db.scalar(last_hour.where(in_batches))]
    forgotten = select(forgotten_members).where(forgotten_members.c.batch_id.in_(batch_ids))
    for part in await db.execute(forgotten):
        clusters.update(part.clusters)
        hours.append(part.last_hour)
    return SeenInTraining(clusters=clusters, last_hour=max(filter(None, hours), default=None))


def clusters_shown(stored_decisions: Iterable[Any]) -> set[str]:
    """Return the markets whose results were shown, given batch members' stored `decisions`."""
    return {
        cluster
        for decisions in stored_decisions
        for decision in decisions
        for cluster in (decision["market"], *(decision.get("listed_markets") or ()))
        if cluster
    }


async def unseen_hours(
    db: Connection, after: datetime | None, archetype: str | None
) -> list[UnseenHour]:
    """List the evaluation rows and all trajectories after an hour, by hour and oldest first."""
    hour = trajectories.c.hour
    is_later = trajectories.c.trainable & (hour > after) if after else trajectories.c.trainable
    query = (
        select(*trajectories.c["key", "hour", "archetype"])
        .outerjoin_from(trajectories, scores)
        .where(hour.is_not(None), trajectories.c.is_evaluation | is_later)
        .where(scores.c.dropped.is_distinct_from(DropReason.ERROR))  # It cannot be replayed.
        .order_by(hour, trajectories.c.key)
    )
    if archetype:
        query = query.where(trajectories.c.archetype == archetype)
    return [
        UnseenHour(hour=start, archetypes={row.key: row.archetype for row in rows})
        for start, rows in groupby(await db.execute(query), lambda row: row.hour)
    ]
