"""Scoring closed windows. Only a window and scenario that has changed is scored again."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from hashlib import sha256
from itertools import groupby
from typing import Any

from sqlalchemy import Row, delete, insert, select

from babylon_rl.rewards.groups import Dropped, Member, centre, split
from babylon_rl.settings import Settings
from babylon_rl.storage.store import Store
from babylon_rl.storage.tables import scores, trajectories
from babylon_rl.trajectories.windows import Window


@dataclass
class WindowScore:
    window_id: str | None
    groups: int = 0
    trajectories: int = 0
    dropped: Counter[str] = field(default_factory=Counter)
    """Trajectories with no advantage, by reason."""


async def score(store: Store, settings: Settings) -> list[WindowScore]:
    """Give every trajectory in a closed window its group, reward and advantage."""
    rules = _digest(settings.windows.hours, settings.rewards.model_dump_json())
    unscored = (
        select(trajectories.c.hour)
        .select_from(trajectories.outerjoin(scores))
        .where(scores.c.rules.is_distinct_from(rules))
        .where(trajectories.c.trainable | scores.c.key.is_not(None))
        .distinct()
    )
    async with store.read() as db:
        hours: Sequence[datetime | None] = (await db.scalars(unscored)).all()
    windows = sorted({Window.containing(hour, settings.windows.hours) for hour in hours if hour})
    closed: list[Window | None] = [
        w for w in windows if w.is_complete(settings.windows.grace_minutes)
    ]
    if None in hours:
        closed.append(None)
    return [await _score_window(store, settings, window, rules) for window in closed]


async def list_groups(store: Store) -> list[dict[str, Any]]:
    """The groups that carry signal."""
    query = (
        select(scores, *trajectories.c["trajectory_id", "scenario_id"])
        .join_from(scores, trajectories)
        .where(scores.c.advantage.is_not(None), trajectories.c.trainable)
        .order_by(scores.c.window_id.nulls_last(), scores.c.group_id, trajectories.c.trajectory_id)
    )
    async with store.read() as db:
        rows = await db.execute(query)
    return [
        {
            "window_id": window_id,
            "scenario_id": scenario_id,
            "members": [
                {
                    "trajectory_id": row.trajectory_id,
                    "reward": row.reward,
                    "advantage": row.advantage,
                }
                for row in members
            ],
        }
        for (window_id, scenario_id, _), members in groupby(
            rows, lambda row: (row.window_id, row.scenario_id, row.group_id)
        )
    ]


async def _score_window(
    store: Store, settings: Settings, window: Window | None, rules: str
) -> WindowScore:
    """A late trajectory regroups its window, so it has peers even if they are already trained."""
    hour = trajectories.c.hour
    inside = (hour >= window.start) & (hour < window.end) if window else hour.is_(None)
    report = WindowScore(window.id if window else None)
    async with store.write() as db:
        scenarios = defaultdict[str | None, list[Row[Any]]](list)
        for row in await db.execute(select(trajectories).where(inside, trajectories.c.trainable)):
            scenarios[row.scenario_id].append(row)
        rows = [
            {"rules": rules, "window_id": report.window_id, **placed}
            for members in scenarios.values()
            for placed in _place(members, settings.rewards.max_group_size)
        ]
        await db.execute(
            delete(scores).where(scores.c.key.in_(select(trajectories.c.key).where(inside)))
        )
        if rows:
            await db.execute(insert(scores), rows)
    report.dropped.update(row["dropped"] for row in rows if row["dropped"])
    report.trajectories = len(rows) - report.dropped.total()
    report.groups = len({row["group_id"] for row in rows if not row["dropped"]})
    return report


def _place(rows: Sequence[Row[Any]], max_size: int) -> Iterator[dict[str, Any]]:
    rewards = {row.key: row.pnl for row in rows if row.pnl is not None}
    for row in rows:
        if row.key not in rewards:  # Unknown is not zero.
            yield _score_row(row.key, "", None, Dropped.NO_REWARD)
    members = [Member(row.key, row.market, row.start_time) for row in rows if row.key in rewards]
    for group in split(members, max_size):
        keys = [member.key for member in group]
        advantages = centre({key: rewards[key] for key in keys})
        for key in keys:
            result = advantages if isinstance(advantages, Dropped) else advantages[key]
            yield _score_row(key, _digest(*keys), rewards[key], result)


def _score_row(
    key: str, group: str, reward: float | None, result: float | Dropped
) -> dict[str, Any]:
    advantage, dropped = (None, result.value) if isinstance(result, Dropped) else (result, None)
    return {
        "key": key,
        "group_id": group,
        "reward": reward,
        "advantage": advantage,
        "dropped": dropped,
    }


def _digest(*parts: object) -> str:
    return sha256(repr(parts).encode()).hexdigest()[:16]
