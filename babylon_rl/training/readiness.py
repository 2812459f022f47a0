"""Whether there is enough to train on, from which model, and on which trajectories."""

from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from sqlalchemy import Row, exists, insert, select

from babylon_rl.release.deployments import live_version
from babylon_rl.release.registry import ancestry, get_version
from babylon_rl.settings import Settings
from babylon_rl.storage.store import Store
from babylon_rl.storage.tables import batch_members, batches, scores, trajectories, versions


@dataclass(frozen=True)
class Plan:
    ready: bool
    reason: str
    parent: str | None
    members: list[Row[*tuple[Any, ...]]] = field(default_factory=list, repr=False)


async def plan_training(store: Store, settings: Settings) -> Plan:
    """Take whole groups, newest first, that the starting model's ancestry has not trained on.

    A failed candidate's data stays available, but does not count as new: otherwise the same data
    would be tried every hour, until it passed the gate by luck.
    """
    parent = await _starting_point(store, settings)
    in_a_batch = batch_members.c.key == scores.c.key
    tried = exists().where(in_a_batch, batch_members.c.batch_id == versions.c.batch_id)
    async with store.read() as db:
        inherited = batch_members.c.batch_id.in_(await ancestry(db, parent))
        rows = await db.execute(
            select(*scores.c["key", "group_id", "reward", "advantage"], tried.label("tried"))
            .join_from(scores, trajectories)
            .where(scores.c.advantage.is_not(None), trajectories.c.trainable)
            .where(~exists().where(in_a_batch, inherited))
            .order_by(scores.c.window_id.desc().nulls_last(), scores.c.group_id, scores.c.key)
        )
    groups = [list(group) for _, group in groupby(rows, lambda row: row.group_id)]
    new = [group for group in groups if not all(row.tried for row in group)]
    needed = settings.readiness.min_groups
    if len(new) < needed:
        return Plan(
            False,
            f"{len(new)} new groups carry signal, and readiness.min_groups asks for {needed}. "
            "A group is two or more trajectories of one closed window and scenario whose "
            "rewards differ.",
            parent,
        )
    members: list[Row[*tuple[Any, ...]]] = []
    for group in [*new, *(group for group in groups if all(row.tried for row in group))]:
        if members and len(members) + len(group) > settings.readiness.max_trajectories:
            break
        members += group
    start = parent or "the base model"
    reason = f"{len(new)} new groups carry signal. {len(members)} trajectories will train {start}."
    return Plan(True, reason, parent, members)


async def save_batch(store: Store, plan: Plan) -> int:
    """Fix the plan's data, so that a retry trains on the same and a version can name it."""
    async with store.write() as db:
        batch_id: int = (
            await db.execute(insert(batches).values(parent=plan.parent).returning(batches.c.id))
        ).scalar_one()
        kept = ("key", "group_id", "reward", "advantage")
        rows = [
            {"batch_id": batch_id, **{name: getattr(row, name) for name in kept}}
            for row in plan.members
        ]
        await db.execute(insert(batch_members), rows)
    return batch_id


async def _starting_point(store: Store, settings: Settings) -> str | None:
    """The live version, unless the settings now ask for another model or shape of adapter."""
    if (live := await live_version(store)) is None:
        return None
    then = (await get_version(store, live)).settings["training"]
    shape = ("base_model", "lora_rank", "lora_alpha")
    return live if all(then[name] == getattr(settings.training, name) for name in shape) else None
