"""Looking up what ingest has stored."""

from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Sequence
from itertools import groupby
from statistics import fmean
from typing import Any

from sqlalchemy import func, select
from sqlalchemy.ext.asyncio import AsyncConnection

from babylon_rl.ingestion.examine import as_filed, restore
from babylon_rl.ingestion.identity import combine
from babylon_rl.ingestion.markets.results import describe_conflicts
from babylon_rl.ingestion.schema import Trajectory, WindowStatistics
from babylon_rl.ingestion.windows import Window, window_id_of
from babylon_rl.settings import Settings
from babylon_rl.store import tables
from babylon_rl.store.database import Store, pages

_summary = tables.trajectories.c
_IN_ORDER = (_summary.hour.nulls_last(), _summary.start_time, _summary.trajectory_id, _summary.key)


async def load_trajectories(db: AsyncConnection, keys: Sequence[str]) -> dict[str, Trajectory]:
    records = tables.records.c
    copies = defaultdict[str, list[Trajectory]](list)
    for page in pages(keys):
        query = select(tables.records).where(records.key.in_(page)).order_by(records.id)
        for row in await db.execute(query):
            copies[row.key].append(restore(row.payload, row.scenario_hint))
    return {key: combine(copies[key]) for key in keys}


async def read_trajectories(store: Store) -> AsyncIterator[Trajectory]:
    """Every accepted trajectory, oldest first, with its latest scores."""
    async with store.read() as db:
        keys = (await db.scalars(select(_summary.key).order_by(*_IN_ORDER))).all()
    for page in pages(keys, 200):
        async with store.read() as db:
            loaded = await load_trajectories(db, page)
        for trajectory in loaded.values():
            yield trajectory


async def read_originals(store: Store, *, rejected: bool = False) -> AsyncIterator[bytes]:
    """Each stored record as it came, in UTF-8: every scoring of the accepted, or the rejected."""
    table = tables.rejects if rejected else tables.records
    query = select(*table.c["payload", "scenario_hint"]).where(table.c.payload.is_not(None))
    async with store.read() as db:
        async for row in await db.stream(query.order_by(*table.primary_key)):
            yield as_filed(*row)


async def list_trajectories(store: Store, settings: Settings) -> list[dict[str, Any]]:
    async with store.read() as db:
        rows = await db.execute(select(tables.trajectories).order_by(*_IN_ORDER))
    return [
        {
            "trajectory_id": row.trajectory_id,
            "agent_id": row.agent_id,
            "window_id": window_id_of(row.hour, settings.windows.hours),
            "scenario_id": row.scenario_id,
            "archetype": row.archetype,
            "pnl": row.pnl,
            "llm_calls": row.llm_calls,
            "judge_score": row.judge_score,
            "is_evaluation": row.is_evaluation,
        }
        for row in rows
    ]


async def list_rejects(store: Store) -> list[dict[str, Any]]:
    shown = tables.rejects.c["source", "position", "trajectory_id", "code", "reason", "setting"]
    query = select(*shown).order_by(shown.source, func.length(shown.position), shown.position)
    async with store.read() as db:
        return [dict(row) for row in (await db.execute(query)).mappings()]


async def window_statistics(store: Store, settings: Settings) -> list[WindowStatistics]:
    hours = settings.windows.hours
    grace = settings.windows.grace_minutes
    query = select(*_summary["hour", "agent_id", "actions", "pnl"]).order_by(_IN_ORDER[0])
    async with store.read() as db:
        rows = await db.execute(query)
    windows = []
    for window, members in groupby(
        rows, lambda row: row.hour and Window.containing(row.hour, hours)
    ):
        _, agents, actions, pnls = zip(*members, strict=True)
        known = [pnl for pnl in pnls if pnl is not None]
        statistics = WindowStatistics(
            window_id=window and window.id,
            complete=window is None or window.is_complete(grace),
            agents=len(set(agents)),
            trajectories=len(agents),
            actions=sum(actions),
            min_pnl=min(known, default=None),
            mean_pnl=fmean(known) if known else None,
            max_pnl=max(known, default=None),
        )
        windows.append(statistics)
    return windows


async def archetype_counts(store: Store) -> Counter[str]:
    query = select(_summary.archetype, func.count()).group_by(_summary.archetype)
    async with store.read() as db:
        return Counter(dict((await db.execute(query)).all()))


async def totals(store: Store) -> dict[str, Any]:
    score = _summary.judge_score
    counts = select(
        func.count().label("trajectories"),
        func.count(_summary.agent_id.distinct()).label("agents"),
        func.coalesce(func.sum(_summary.llm_calls), 0).label("llm_calls"),
        func.count().filter(_summary.is_evaluation).label("for_evaluation"),
        select(func.count()).select_from(tables.rejects).label("rejected"),
        select(func.count(tables.market_outcomes.c.digest.distinct())).label("market_outcomes"),
        select(func.count(tables.markets.c.market.distinct())).label("markets"),
    )
    judge = select(
        func.count(score).label("scored"),
        func.min(score).label("min"),
        func.avg(score).label("mean"),
        func.max(score).label("max"),
    )
    async with store.read() as db:
        return {
            **(await db.execute(counts)).mappings().one(),
            "judge_scores": dict((await db.execute(judge)).mappings().one()),
            "conflicts": await describe_conflicts(db),
        }
