"""The scored trajectories that a batch can be drawn from."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum
from itertools import groupby
from typing import Any

from pydantic import BaseModel
from sqlalchemy import ColumnElement, Select, Subquery, and_, case, false, func, select, true

from babylon_rl.settings import DEFAULT_ARCHETYPE
from babylon_rl.store.database import Connection, pages
from babylon_rl.store.scores import Basis, DecisionScore, DropReason, read_decisions
from babylon_rl.store.tables import batch_members, scores, trajectories, versions
from babylon_rl.store.trajectories import TrajectoryFilter, matching

_WINDOWS_SAMPLED_TOGETHER = 24


class Signal(StrEnum):
    """What a trajectory needs in order to be of use to an objective."""

    ADVANTAGE = "advantage"
    """A reward that differs from those of its group."""
    OUTCOME = "outcome"
    """A reward from its markets' results."""
    REPLY = "reply"
    """Only its replies. Each trajectory is then a group of its own."""


@dataclass(frozen=True)
class TrainingPool:
    """Which trajectories a training may draw on."""

    archetype: str
    """The pool of `default` holds every archetype."""
    start: datetime | None = None
    end: datetime | None = None
    held_out_from: datetime | None = None
    """Unlike `end`, this leaves trajectories with no time in the pool."""


class PoolGroup(BaseModel):
    """A group of trajectories that a batch could take."""

    keys: list[str]
    decisions: int
    is_new: bool
    """Whether it holds a trajectory that none of the archetype's versions was trained on."""


def has_signal(signal: Signal) -> ColumnElement[bool]:
    """Return the condition on a score for having a signal. It is for the store's queries."""
    if signal is Signal.ADVANTAGE:
        return scores.c.advantage.is_not(None)
    if signal is Signal.OUTCOME:
        return (scores.c.basis == Basis.HINDSIGHT) & scores.c.reward.is_not(None)
    return scores.c.dropped.is_distinct_from(DropReason.ERROR)


async def count_scored(db: Connection, archetype: str, signal: Signal) -> int:
    """Count an archetype's trajectories with a reward or, if replies are enough, with a score."""
    counted = scores.c.key if signal is Signal.REPLY else scores.c.reward
    return await db.scalar(_in_pool(select(func.count(counted)), TrainingPool(archetype))) or 0


async def newest_decisions(db: Connection, pool: TrainingPool, limit: int) -> list[DecisionScore]:
    """Return the decisions of the newest trajectories with a reward or, if none has, the newest."""
    newest = _in_pool(select(scores.c.decisions), pool)
    newest = newest.order_by(trajectories.c.hour.desc().nulls_last()).limit(limit)
    rows = list(await db.scalars(newest.where(scores.c.reward.is_not(None))))
    rows = rows or list(await db.scalars(newest))
    return [decision for row in rows for decision in read_decisions(row)]


async def sample_groups(
    db: Connection, pool: TrainingPool, signal: Signal, inherited: Sequence[int], limit: int
) -> tuple[int, list[PoolGroup]]:
    """Return the count of new groups, and the groups of the first `limit` trajectories to take.

    Trajectories in the `inherited` batches are left out. New groups come first. The newest 24
    windows then give one group each in turn, and so on backwards. A group's id is a digest, so
    within a window the order is random across markets and agents, and the same every time.
    """
    members = _available(pool, signal, inherited).c
    new_groups = select(func.count(members.group_id.distinct())).where(members.is_new == 1)
    newest_first = members.window_id.desc().nulls_last()
    age = func.dense_rank().over(partition_by=members.is_new, order_by=newest_first)
    turn = func.dense_rank().over(
        partition_by=(members.is_new, members.window_id), order_by=members.group_id
    )
    period = (age - 1) // _WINDOWS_SAMPLED_TOGETHER
    query = (
        select(members.key, members.group_id, members.is_new)
        .order_by(members.is_new.desc(), period, turn, newest_first, members.key)
        .limit(limit)
    )
    chosen = (await db.execute(query)).all()
    counts = await _decision_counts(db, [row.key for row in chosen])
    groups = []
    for _, grouped in groupby(chosen, lambda row: row.group_id):
        rows = list(grouped)
        decisions = sum(counts[row.key] for row in rows)
        keys = [row.key for row in rows]
        groups.append(PoolGroup(keys=keys, decisions=decisions, is_new=rows[0].is_new))
    return await db.scalar(new_groups) or 0, groups


async def count_not_new(
    db: Connection, pool: TrainingPool, signal: Signal, inherited: Sequence[int]
) -> dict[str, int]:
    """Count the trajectories that bring training nothing new, each under the first cause of that.

    One that has no signal is counted under its score's `DropReason`, or else as `no_hindsight`.
    """
    column, tried = trajectories.c, _tried(pool, inherited)
    is_other = (
        false() if pool.archetype == DEFAULT_ARCHETYPE else column.archetype != pool.archetype
    )
    lacks_signal = ~func.coalesce(has_signal(signal), false())
    lacks_hindsight = scores.c.basis != Basis.HINDSIGHT if signal is Signal.OUTCOME else false()
    cause = case(
        (~column.trainable, "not_for_training"),
        (is_other, "other_archetype"),
        (~func.coalesce(and_(true(), *_in_windows(pool)), false()), "other_window"),
        (column.hour >= pool.held_out_from if pool.held_out_from else false(), "held_out"),
        (scores.c.key.is_(None), "unscored"),
        (tried.c.is_inherited == 1, "inherited"),
        (tried.c.key.is_not(None), "tried"),
        (lacks_hindsight, "no_hindsight"),
        (lacks_signal, func.coalesce(scores.c.dropped, DropReason.NO_REWARD.value)),
    )
    joined = trajectories.outerjoin(scores).outerjoin(tried, tried.c.key == column.key)
    causes = select(cause.label("cause")).select_from(joined).subquery().c.cause
    query = select(causes, func.count()).where(causes.is_not(None)).group_by(causes)
    return dict((await db.execute(query)).all())


async def settled_hours(db: Connection) -> list[datetime]:
    """Return the hours that hold a settled trade, newest first."""
    query = (
        select(trajectories.c.hour)
        .join_from(scores, trajectories)
        .group_by(trajectories.c.hour)
        .having(func.sum(scores.c.settled) > 0)
        .order_by(trajectories.c.hour.desc())
    )
    return list(await db.scalars(query))


async def newest_start(db: Connection) -> datetime | None:
    """Return when the newest trajectory began, or None if none has a time."""
    newest_hour = select(func.max(trajectories.c.hour)).correlate(None).scalar_subquery()
    query = select(func.max(trajectories.c.start_time)).where(trajectories.c.hour == newest_hour)
    newest: datetime | None = await db.scalar(query)
    return newest


async def has_real_logs(db: Connection) -> bool:
    """Tell whether any trajectory came from elsewhere than this package's simulator.

    The game's own logs may say `scripted` too, so the id must also be the simulator's.
    """
    is_ours = trajectories.c.simulated & trajectories.c.trajectory_id.startswith("sim-")
    return bool(await db.scalar(select(trajectories.c.key).where(~is_ours).limit(1)))


def _tried(pool: TrainingPool, inherited: Sequence[int]) -> Subquery:
    """Past batches are summed up once by trajectory, so the cost is not multiplied by ancestors."""
    is_inherited = case((batch_members.c.batch_id.in_(inherited), 1), else_=0)
    return (
        select(batch_members.c.key, func.max(is_inherited).label("is_inherited"))
        .join(versions, versions.c.batch_id == batch_members.c.batch_id)
        .where(versions.c.archetype == pool.archetype)
        .group_by(batch_members.c.key)
        .subquery()
    )


def _available(pool: TrainingPool, signal: Signal, inherited: Sequence[int]) -> Subquery:
    tried = _tried(pool, inherited)
    group_id = scores.c.key if signal is Signal.REPLY else scores.c.group_id
    is_new = func.max(case((tried.c.key.is_(None), 1), else_=0)).over(partition_by=group_id)
    columns = select(
        *scores.c["key", "window_id"],
        group_id.label("group_id"),
        is_new.label("is_new"),
    )
    return (
        _in_pool(columns, pool)
        .outerjoin(tried, tried.c.key == scores.c.key)
        .where(has_signal(signal), func.coalesce(tried.c.is_inherited, 0) == 0)
        .subquery()
    )


async def _decision_counts(db: Connection, keys: Sequence[str]) -> dict[str, int]:
    query = select(scores.c.key, func.json_array_length(scores.c.decisions))
    counts: dict[str, int] = {}
    for page in pages(keys):
        counts |= {row[0]: row[1] for row in await db.execute(query.where(scores.c.key.in_(page)))}
    return counts


def _in_pool(query: Select[*tuple[Any, ...]], pool: TrainingPool) -> Select[*tuple[Any, ...]]:
    hour = trajectories.c.hour
    query = query.join_from(scores, trajectories).where(trajectories.c.trainable)
    if pool.archetype != DEFAULT_ARCHETYPE:
        query = query.where(trajectories.c.archetype == pool.archetype)
    query = query.where(*_in_windows(pool))
    if pool.held_out_from:
        query = query.where(hour.is_(None) | (hour < pool.held_out_from))
    return query


def _in_windows(pool: TrainingPool) -> list[ColumnElement[bool]]:
    return matching(TrajectoryFilter(start=pool.start, end=pool.end))
