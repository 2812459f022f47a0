"""Reading scores for people: the groups with signal, one trajectory's score, and the totals."""

from collections.abc import AsyncGenerator, Callable, Sequence
from datetime import datetime
from typing import Any

from pydantic import BaseModel
from sqlalchemy import ColumnElement, func, select

from babylon_rl.store.database import Connection
from babylon_rl.store.hour_totals import SCORED, Columns, current_totals, total
from babylon_rl.store.scores import Basis, DecisionScore, DropReason, Opinions, read_decisions
from babylon_rl.store.tables import scores, trajectories

_ROWS_AT_ONCE = 1000
_NAMES = trajectories.c["trajectory_id", "agent_id", "scenario_id", "archetype"]


class ListedMember(BaseModel):
    """A trajectory that has an advantage."""

    trajectory_id: str
    reward: float
    advantage: float


class ListedGroup(BaseModel):
    """A group whose rewards differ."""

    window_id: str | None
    scenario_id: str | None
    basis: Basis
    members: list[ListedMember]


class NamedScore(BaseModel):
    """A trajectory's score, under the names that its log gave it."""

    trajectory_id: str
    agent_id: str
    scenario_id: str | None
    archetype: str
    window_id: str | None
    basis: Basis
    reward: float | None
    advantage: float | None
    dropped: DropReason | None
    unjudged: str | None
    opinions: Opinions
    decisions: list[DecisionScore]


class ScoreTotals(BaseModel):
    """Counts over all the stored scores: of trajectories first, and then of trades by state."""

    rewarded: int
    unjudged: int
    single_ticks: int
    unscorable: int
    settled: int
    waiting: int
    unsettled: int


async def stream_groups(
    db: Connection, window_id: str | None = None
) -> AsyncGenerator[ListedGroup, None]:
    """Yield the groups that have advantages, of one window or of all, oldest first."""
    query = (
        select(*scores.c["window_id", "group_id", "basis", "reward", "advantage"], *_NAMES)
        .join_from(scores, trajectories)
        .where(scores.c.advantage.is_not(None), trajectories.c.trainable)
        .order_by(scores.c.window_id.nulls_last(), scores.c.group_id, trajectories.c.trajectory_id)
    )
    if window_id:
        query = query.where(scores.c.window_id == window_id)
    group, group_id = None, None
    result = await db.stream(query)
    try:
        async for page in result.partitions(_ROWS_AT_ONCE):
            for row in page:
                if group is None or row.group_id != group_id:
                    if group:
                        yield group
                    group_id = row.group_id
                    group = ListedGroup(
                        window_id=row.window_id,
                        scenario_id=row.scenario_id,
                        basis=row.basis,
                        members=[],
                    )
                group.members.append(ListedMember.model_validate(row, from_attributes=True))
    finally:
        await result.close()
    if group:
        yield group


async def scores_named(db: Connection, trajectory_id: str) -> list[NamedScore]:
    """Return the score of each trajectory with this id. Logs may use an id more than once."""
    query = select(scores, *_NAMES).join_from(scores, trajectories)
    rows = await db.execute(query.where(trajectories.c.trajectory_id == trajectory_id))
    return [NamedScore.model_validate(row, from_attributes=True) for row in rows]


async def named_scores(db: Connection, keys: Sequence[str]) -> dict[str, NamedScore]:
    """Return by key the scores of a page of trajectories, leaving out those that have none."""
    query = select(scores, *_NAMES).join_from(scores, trajectories).where(scores.c.key.in_(keys))
    rows = await db.execute(query)
    return {row.key: NamedScore.model_validate(row, from_attributes=True) for row in rows}


async def total_scores(db: Connection) -> ScoreTotals:
    """Add up all the stored scores."""
    totals = (await current_totals(db)).c
    is_unscorable = totals.dropped.in_([DropReason.ERROR, DropReason.OUT_OF_RANGE])
    counts = totals["unjudged", "single_ticks", "settled", "waiting", "unsettled"]
    query = select(
        total(totals.trajectories, totals.has_reward).label("rewarded"),
        total(totals.trajectories, is_unscorable).label("unscorable"),
        *(total(count).label(count.name) for count in counts),
    )
    return ScoreTotals.model_validate((await db.execute(query)).one(), from_attributes=True)


async def recent_decisions(
    db: Connection,
    trajectory_count: int,
    conditions: Callable[[Columns], list[ColumnElement[bool]]] = lambda _: [],
) -> list[DecisionScore]:
    """Return the decisions of this many scored trajectories that match, newest hours first."""
    totals, scored = (await current_totals(db)).c, SCORED.c
    hours = select(totals.hour).where(totals.rules.is_not(None), *conditions(totals))
    hours = hours.group_by(totals.hour).order_by(totals.hour.desc().nulls_last())
    matching = select(scored.decisions).where(*conditions(scored))
    stored: list[Any] = []
    for hour in await db.scalars(hours):
        if len(stored) == trajectory_count:
            break
        of_hour = matching.where(scored.hour == hour)
        stored += await db.scalars(of_hour.limit(trajectory_count - len(stored)))
    return [decision for decisions in stored for decision in read_decisions(decisions)]


async def newest_scored(db: Connection, limit: int) -> tuple[datetime | None, list[str]]:
    """Return the newest hour that has a score, and the keys of some of its scored trajectories."""
    totals = (await current_totals(db)).c
    hour = await db.scalar(select(func.max(totals.hour)).where(totals.rules.is_not(None)))
    query = select(scores.c.key).join(trajectories).where(trajectories.c.hour == hour)
    return hour, list(await db.scalars(query.order_by(scores.c.key).limit(limit)))
