"""Whether there is enough to train on, from which model, and on which trajectories."""

import math
from dataclasses import dataclass, field
from enum import StrEnum
from functools import partial
from itertools import chain, groupby
from typing import Any

from sqlalchemy import ColumnElement, Row, case, exists, func, insert, select, true

from babylon_rl.ingestion.windows import Window
from babylon_rl.pipeline.holdout import held_out_from
from babylon_rl.release.deployments import rolled_back
from babylon_rl.settings import DEFAULT_ARCHETYPE, Settings
from babylon_rl.store.database import Store, pages
from babylon_rl.store.deployments import live_version
from babylon_rl.store.scores import Basis
from babylon_rl.store.tables import batch_members, batches, scores, trajectories, versions
from babylon_rl.store.versions import Verdict, ancestry, list_versions
from babylon_rl.training.objectives import Objective, choose_objective

_Member = Row[*tuple[Any, ...]]
_RECENT_VERSIONS = 24
_RECENT_TRAJECTORIES = 2000
_USABLE = {
    Objective.TAPERED: scores.c.advantage.is_not(None),
    Objective.EXACT: (scores.c.basis == Basis.HINDSIGHT) & scores.c.reward.is_not(None),
    Objective.IMITATION: true(),
}
_WHAT_COUNTS = {
    Objective.TAPERED: "A group is two or more trajectories of one closed window, scenario and "
    "archetype whose rewards differ.",
    Objective.EXACT: "A group is one or more trajectories of one closed window whose markets "
    "have results.",
    Objective.IMITATION: "For imitation, each trajectory is a group.",
}


class Strategy(StrEnum):
    FORCE_FIRST = "force_first"
    BASE = "base"
    CONTINUE = "continue"


@dataclass(frozen=True)
class Start:
    strategy: Strategy
    parent: str | None
    reason: str


@dataclass(frozen=True)
class Plan:
    ready: bool
    reason: str
    start: Start
    missing: dict[str, int]
    """How many more `groups` and `trajectories` are needed, where any are."""
    keys: list[str] = field(default_factory=list, repr=False)
    objective: Objective = Objective.TAPERED


async def plan_training(store: Store, settings: Settings) -> Plan:
    """Take whole groups, newest first, that the starting model's ancestry has not trained on.

    A failed candidate's data stays available, but does not count as new: otherwise the same data
    would be tried every hour, until it passed the gate by luck.
    """
    needs = settings.readiness
    objective = await _objective(store, settings)
    counted = scores.c.key if objective is Objective.IMITATION else scores.c.reward
    count = select(func.count(counted)).join_from(scores, trajectories)
    async with store.read() as db:
        scored = (await db.execute(count.where(*_in_scope(settings)))).scalar_one()
    start = await _starting_point(store, settings, scored)
    if settings.training.mode == "online":
        return Plan(True, "Online training makes its own data.", start, {})
    new, groups = await _available_groups(store, settings, start.parent, objective)

    missing, lacks = {}, []
    if new < needs.min_groups and not (needs.force and groups):
        missing["groups"] = (1 if needs.force else needs.min_groups) - new
        lacks.append(
            f"{new} new groups carry signal, {missing['groups']} too few "
            f"(readiness.min_groups). {_WHAT_COUNTS[objective]}"
        )
    if start.strategy is not Strategy.FORCE_FIRST and scored < needs.min_scored and not needs.force:
        missing["trajectories"] = needs.min_scored - scored
        lacks.append(
            f"{scored} trajectories are scored, {missing['trajectories']} too few "
            "(readiness.min_scored)."
        )
    if missing:
        return Plan(False, " ".join(lacks), start, missing, objective=objective)

    keys: list[str] = []
    most = min(needs.max_trajectories, await _affordable(store, settings))
    for group in groups:
        if keys and len(keys) + len(group) > most:
            break
        keys += (member.key for member in group)
    reason = f"{new} new groups carry signal, and {len(keys)} trajectories will be trained on."
    return Plan(True, reason, start, {}, keys, objective)


async def save_batch(store: Store, plan: Plan) -> int:
    """Fix the plan's data, so that a retry trains on the same and a version can name it."""
    copied = ("key", "group_id", "reward", "advantage", "decisions")
    async with store.write() as db:
        created = insert(batches).values(parent=plan.start.parent).returning(batches.c.id)
        batch_id: int = (await db.execute(created)).scalar_one()
        numbers = (func.coalesce(column, 0) for column in scores.c["reward", "advantage"])
        rows = select(batches.c.id, scores.c.key, scores.c.group_id, *numbers, scores.c.decisions)
        rows = rows.join(scores, batches.c.id == batch_id)
        for keys in pages(plan.keys):
            chosen = rows.where(scores.c.key.in_(keys), _USABLE[plan.objective])
            await db.execute(insert(batch_members).from_select(("batch_id", *copied), chosen))
    return batch_id


async def _objective(store: Store, settings: Settings) -> Objective:
    """Choose by the newest trajectories that have a reward or, if none has, by the newest."""
    newest = (
        select(scores.c.decisions)
        .join_from(scores, trajectories)
        .where(*_in_scope(settings), *await _in_range(store, settings))
        .order_by(trajectories.c.hour.desc().nulls_last())
        .limit(_RECENT_TRAJECTORIES)
    )
    async with store.read() as db:
        rows = list(await db.scalars(newest.where(scores.c.reward.is_not(None))))
        rows = rows or list(await db.scalars(newest))
    return choose_objective(settings.training.objective, list(chain.from_iterable(rows)))


async def _affordable(store: Store, settings: Settings) -> float:
    """How many trajectories fit the time budget, at the pace of the last training like this one."""
    for model in reversed(await list_versions(store, last=_RECENT_VERSIONS)):
        alike = (model.base_model, model.settings["profile"], model.metrics.get("mode"))
        if alike == (settings.training.base_model, settings.profile, settings.training.mode):
            pace = model.trajectories / model.metrics["seconds"]
            return float(60 * settings.training.minutes * pace)
    return math.inf


def _in_scope(settings: Settings) -> list[ColumnElement[bool]]:
    archetype = settings.training.archetype
    own = [] if archetype == DEFAULT_ARCHETYPE else [trajectories.c.archetype == archetype]
    return [trajectories.c.trainable, *own]


async def _starting_point(store: Store, settings: Settings, scored: int) -> Start:
    training = settings.training
    threshold = settings.readiness.continue_from
    live = await live_version(store, training.archetype)
    promoted = partial(list_versions, store, archetype=training.archetype, verdict=Verdict.PROMOTED)
    passed = await promoted(names=[live] if live else []) + await promoted(last=_RECENT_VERSIONS)
    if not passed:
        return Start(Strategy.FORCE_FIRST, None, "No model has passed the gate yet.")
    if scored < threshold and training.mode != "online":
        reason = f"{scored} trajectories are scored, and readiness.continue_from is {threshold}."
        return Start(Strategy.BASE, None, reason)
    withdrawn = await rolled_back(store)
    shape = ("base_model", "lora_rank", "lora_alpha")
    fit = [
        model.version
        for model in passed
        if model.version not in withdrawn
        and model.has_adapter
        and all(model.settings["training"][name] == getattr(training, name) for name in shape)
    ]
    if not fit:
        reason = "Each model that passed was rolled back, is gone, or has another base or shape."
        return Start(Strategy.BASE, None, reason)
    # Each beat the one before it, so the newest is the best, unless an operator chose otherwise.
    parent = live if live in fit else fit[-1]
    return Start(Strategy.CONTINUE, parent, f"{parent} passed the gate and was not rolled back.")


async def _available_groups(
    store: Store, settings: Settings, parent: str | None, objective: Objective
) -> tuple[int, list[list[_Member]]]:
    """How many groups hold something new to every candidate, and enough groups to fill a batch.

    Those come first, and then the others, each from the newest.
    """
    in_a_batch = batch_members.c.key == scores.c.key
    tried = exists().where(
        in_a_batch,
        batch_members.c.batch_id == versions.c.batch_id,
        versions.c.archetype == settings.training.archetype,
    )
    group_id = scores.c.key if objective is Objective.IMITATION else scores.c.group_id
    is_new = func.max(case((tried, 0), else_=1)).over(partition_by=group_id)
    in_range = await _in_range(store, settings)
    async with store.read() as db:
        inherited = batch_members.c.batch_id.in_(await ancestry(db, parent))
        available = (
            select(
                *scores.c["key", "window_id"], group_id.label("group_id"), is_new.label("is_new")
            )
            .join_from(scores, trajectories)
            .where(_USABLE[objective], *_in_scope(settings), *in_range)
            .where(~exists().where(in_a_batch, inherited))
            .subquery()
            .c
        )
        new = await db.scalar(
            select(func.count(available.group_id.distinct())).where(available.is_new == 1)
        )
        newest = available.is_new.desc(), available.window_id.desc().nulls_last()
        rows = await db.execute(
            select(available.key, available.group_id)
            .order_by(*newest, available.group_id, available.key)
            .limit(settings.readiness.max_trajectories + settings.rewards.max_group_size)
        )
    return new or 0, [list(group) for _, group in groupby(rows, lambda row: row.group_id)]


async def _in_range(store: Store, settings: Settings) -> list[ColumnElement[bool]]:
    """The windows that were asked for, less those held out for the gate."""
    asked = settings.readiness
    hour = trajectories.c.hour
    length = settings.windows.hours
    conditions = []
    if asked.first_window:
        conditions.append(hour >= Window.from_id(asked.first_window, length).start)
    if asked.last_window:
        conditions.append(hour < Window.from_id(asked.last_window, length).end)
    if held_out := await held_out_from(store, settings):
        conditions.append(hour.is_(None) | (hour < held_out))
    return conditions
