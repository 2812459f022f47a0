"""Browsing the scored decisions, a page at a time.

A page takes a bounded amount of work. The windows' stats say which windows can hold a match, and a
search that finds too few matches stops, and says where the next page goes on.
"""

from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple

from pydantic import BaseModel
from sqlalchemy import ColumnElement, func, select

from babylon_rl.store.database import Connection, pages
from babylon_rl.store.scores import DecisionScore, read_decisions
from babylon_rl.store.tables import batch_members, scores, trajectories, versions
from babylon_rl.store.trajectories import in_span
from babylon_rl.store.window_stats import NOT_SERVED, CountedWindow, WindowStats

PAGE_SIZE = 25
_MOST_WINDOWS = 16
_MOST_TRAJECTORIES = 1500
_READ_AT_ONCE = 100


class DecisionFilter(BaseModel):
    """Which decisions a page shows. An empty field leaves none out."""

    action: str = ""
    trade: str = ""
    """The state of its trade."""
    served_by: str = ""
    archetype: str = ""
    agent_id: str = ""
    trajectory_id: str = ""

    def may_match(self, stats: WindowStats) -> bool:
        """Tell whether a window with these stats can hold a decision that passes."""
        counts = [
            (self.action, stats.actions),
            (self.trade, stats.trades),
            (self.served_by, stats.served_by),
            (self.archetype, stats.archetypes),
        ]
        return stats.decisions > 0 and all(counted[value] for value, counted in counts if value)

    def passes(self, decision: DecisionScore) -> bool:
        """Tell whether a decision passes the filters that its trajectory does not settle."""
        return self.action in ("", decision.action) and self.trade in ("", decision.state)


class DecisionOrigin(BaseModel):
    """The trajectory that a decision belongs to."""

    key: str
    trajectory_id: str
    agent_id: str
    archetype: str
    start_time: datetime | None
    hour: datetime | None
    served_by: str


class ListedDecision(NamedTuple):
    """A decision on a page."""

    origin: DecisionOrigin
    number: int
    """Its place among its trajectory's decisions, from 1."""
    score: DecisionScore


class PageStart(NamedTuple):
    """Where a page begins."""

    window: int
    """The start of a window in seconds since 1970, or 0 for the window with no time."""
    skip: int
    """How many of that window's trajectories the pages before have covered."""


class DecisionPage(NamedTuple):
    """Some decisions, newest first, and where the next page begins if there is one."""

    decisions: list[ListedDecision]
    next: PageStart | None


_SERVED_BY = func.coalesce(trajectories.c.served_by, NOT_SERVED)
_ORIGINS = select(
    *trajectories.c["key", "trajectory_id", "agent_id", "archetype", "start_time", "hour"],
    _SERVED_BY.label("served_by"),
)


async def decision_page(
    db: Connection,
    windows: Sequence[CountedWindow],
    wanted: DecisionFilter,
    start: PageStart | None = None,
) -> DecisionPage:
    """Return a page of the decisions that pass a filter, from windows given newest first.

    A page ends with a whole trajectory, so it may hold a few more than `PAGE_SIZE`.
    """
    candidates = [
        window
        for window in await _holding_the_ids(db, windows, wanted)
        if window.stats and wanted.may_match(window.stats)
        if start is None or _number(window) <= start.window
    ]
    found: list[ListedDecision] = []
    budget = _MOST_TRAJECTORIES
    for searched, window in enumerate(candidates):
        skip = start.skip if start and start.window == _number(window) else 0
        if searched == _MOST_WINDOWS:
            return DecisionPage(found, PageStart(_number(window), skip))
        query = (
            select(trajectories.c.key)
            .where(in_span(window.span), *_conditions(wanted))
            .order_by(trajectories.c.start_time.desc(), trajectories.c.key)
        )
        keys = list(await db.scalars(query.offset(skip).limit(budget + 1)))
        for some_keys in pages(keys, _READ_AT_ONCE):
            decisions = await _decisions_of(db, some_keys)
            for key in some_keys:
                if len(found) >= PAGE_SIZE or not budget:
                    return DecisionPage(found, PageStart(_number(window), skip))
                found += (made for made in decisions.get(key, ()) if wanted.passes(made.score))
                skip, budget = skip + 1, budget - 1
    return DecisionPage(found, None)


async def decision_origin(db: Connection, key: str) -> DecisionOrigin | None:
    """Return the trajectory with this key, if there is one."""
    row = (await db.execute(_ORIGINS.where(trajectories.c.key == key))).mappings().first()
    return DecisionOrigin(**row) if row else None


async def versions_given(db: Connection, key: str) -> list[str]:
    """Return the versions whose own batches held a trajectory, oldest first."""
    query = (
        select(versions.c.version)
        .join(batch_members, batch_members.c.batch_id == versions.c.batch_id)
        .where(batch_members.c.key == key)
    )
    return list(await db.scalars(query.order_by(versions.c.batch_id)))


def _number(window: CountedWindow) -> int:
    return int(window.start.timestamp()) if window.start else 0


def _id_conditions(wanted: DecisionFilter) -> list[ColumnElement[bool]]:
    ids = {"agent_id": wanted.agent_id, "trajectory_id": wanted.trajectory_id}
    return [trajectories.c[name] == value for name, value in ids.items() if value]


def _conditions(wanted: DecisionFilter) -> list[ColumnElement[bool]]:
    kinds = [(_SERVED_BY, wanted.served_by), (trajectories.c.archetype, wanted.archetype)]
    return [*_id_conditions(wanted), *(column == value for column, value in kinds if value)]


async def _holding_the_ids(
    db: Connection, windows: Sequence[CountedWindow], wanted: DecisionFilter
) -> Sequence[CountedWindow]:
    """Keep the windows that hold the agent or the trajectory. Stats name neither."""
    conditions = _id_conditions(wanted)
    if not conditions:
        return windows
    hours = set(await db.scalars(select(trajectories.c.hour).where(*conditions).distinct()))
    return [window for window in windows if not hours.isdisjoint(window.hour_starts)]


async def _decisions_of(db: Connection, keys: Sequence[str]) -> dict[str, list[ListedDecision]]:
    query = _ORIGINS.add_columns(scores.c.decisions).join_from(trajectories, scores)
    listed = {}
    for row in (await db.execute(query.where(trajectories.c.key.in_(keys)))).mappings():
        origin = DecisionOrigin(**row)
        numbered = enumerate(read_decisions(row["decisions"]), 1)
        listed[origin.key] = [ListedDecision(origin, number, score) for number, score in numbered]
    return listed
