"""Looking up stored scores."""

from collections import Counter
from itertools import groupby
from typing import Any

from sqlalchemy import func, select

from babylon_rl.errors import SettingsError
from babylon_rl.game.causes import loss_warning
from babylon_rl.ingestion.markets.results import conflict_warning, describe_conflicts
from babylon_rl.ingestion.values import storable
from babylon_rl.rewards.archetypes import load_archetype
from babylon_rl.rewards.scoring import SINGLE_TICK_WARNING
from babylon_rl.rewards.settings import ScoringSettings
from babylon_rl.store.database import Store
from babylon_rl.store.tables import scores, trajectories

_RECENT_TRAJECTORIES = 2000
_NAMES = trajectories.c["trajectory_id", "agent_id", "scenario_id", "archetype"]


async def list_groups(store: Store) -> list[dict[str, Any]]:
    """The groups that carry signal."""
    query = (
        select(*scores.c["window_id", "group_id", "basis", "reward", "advantage"], *_NAMES)
        .join_from(scores, trajectories)
        .where(scores.c.advantage.is_not(None), trajectories.c.trainable)
        .order_by(scores.c.window_id.nulls_last(), scores.c.group_id, trajectories.c.trajectory_id)
    )
    async with store.read() as db:
        rows = (await db.execute(query)).mappings()
    groups = [list(members) for _, members in groupby(rows, lambda row: row["group_id"])]
    return [
        {name: group[0][name] for name in ("window_id", "scenario_id", "basis")}
        | {
            "members": [
                {name: row[name] for name in ("trajectory_id", "reward", "advantage")}
                for row in group
            ]
        }
        for group in groups
    ]


async def explain(
    store: Store, settings: ScoringSettings, trajectory_id: str
) -> list[dict[str, Any]]:
    """Every part of the reward of each trajectory with this id."""
    shown = scores.c[
        "window_id", "basis", "reward", "advantage", "dropped", "unjudged", "opinions", "decisions"
    ]
    query = select(*_NAMES, *shown).join_from(scores, trajectories)
    async with store.read() as db:
        named = trajectories.c.trajectory_id == storable(trajectory_id)
        rows = (await db.execute(query.where(named))).mappings().all()
    if not rows:
        raise SettingsError(
            f"No trajectory {trajectory_id!r} is scored. `babylon-rl trajectories` lists the ids; "
            "one in an open window, or kept for evaluation, has no score."
        )
    own_file = settings.rewards.archetypes_file
    return [
        {**row, "weights": load_archetype(row["archetype"], own_file).weights.model_dump()}
        for row in rows
    ]


async def reward_totals(store: Store) -> dict[str, Any]:
    states = ("settled", "waiting", "unsettled")
    query = select(
        func.count(scores.c.reward),
        func.count(scores.c.unjudged),
        func.count().filter(scores.c.single_tick),
        *(func.coalesce(func.sum(scores.c[state]), 0) for state in states),
    )
    newest = select(scores.c.decisions).order_by(scores.c.window_id.desc().nulls_last())
    newest = newest.limit(_RECENT_TRAJECTORIES)
    async with store.read() as db:
        scored, unjudged, single_ticks, *trades = (await db.execute(query)).one()
        recent = [decision for made in await db.scalars(newest) for decision in made]
        conflicts = await describe_conflicts(db)
    lost = Counter(
        it["unknown"] for it in recent if it.get("unknown") and it["state"] == "unsettled"
    )
    refused = Counter(it["refusal"] for it in recent if it.get("refusal"))
    warnings = [
        SINGLE_TICK_WARNING if 2 * single_ticks > scored else None,
        loss_warning(
            lost, sum(it["state"] in states for it in recent), "recent trades are unsettled"
        ),
        loss_warning(refused, len(recent), "recent replies would not be carried out"),
        conflict_warning(conflicts),
    ]
    shares = {
        state: count / (sum(trades) or 1) for state, count in zip(states, trades, strict=True)
    }
    return {
        "scored": scored,
        "unjudged": unjudged,
        "trades": {"count": sum(trades), **shares},
        "unsettled_by_cause": lost,
        "refused_by_cause": refused,
        "warnings": list(filter(None, warnings)),
    }
