"""The scored trajectories that a batch can be drawn from."""

from collections import Counter
from collections.abc import Set
from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum

from sqlalchemy import ColumnElement, and_, case, exists, false, func, select, true

from babylon_rl.settings import DEFAULT_ARCHETYPE
from babylon_rl.store.database import Connection
from babylon_rl.store.hour_totals import Columns, current_totals, total
from babylon_rl.store.score_listings import recent_decisions
from babylon_rl.store.scores import Basis, DecisionScore, DropReason
from babylon_rl.store.tables import markets, trajectories, versions
from babylon_rl.store.versions import ancestry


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
    pruned_before: datetime | None = None
    """Earlier hours have lost their market rows, so their trades cannot be replayed."""


class Novelty(StrEnum):
    """What a trajectory is to the model that training would start from."""

    NEW = "new"
    TRIED = "tried"
    """Another of the archetype's versions was trained on it."""
    INHERITED = "inherited"
    """That model, or one of its ancestors, was trained on it."""


@dataclass(frozen=True)
class PastBatches:
    """The batches that an archetype's versions were trained on."""

    tried: Set[int]
    inherited: Set[int]

    def novelty_of(self, batches: str | None) -> Novelty:
        """Tell how new a trajectory is, from its column `batches`."""
        own = self.tried & set(map(int, batches.split(","))) if batches else set()
        if not own:
            return Novelty.NEW
        return Novelty.INHERITED if own & self.inherited else Novelty.TRIED


async def past_batches(db: Connection, archetype: str, parent: str | None) -> PastBatches:
    """Return an archetype's batches, for a training that would start from `parent`."""
    tried = await db.scalars(select(versions.c.batch_id).where(versions.c.archetype == archetype))
    return PastBatches(set(tried), set(await ancestry(db, parent)))


def has_signal(kind: Columns, signal: Signal) -> ColumnElement[bool]:
    """Return the condition for having a signal. It is for the store's queries."""
    if signal is Signal.ADVANTAGE:
        return kind.has_advantage
    if signal is Signal.OUTCOME:
        return (kind.basis == Basis.HINDSIGHT) & kind.has_reward
    return kind.rules.is_not(None) & kind.dropped.is_distinct_from(DropReason.ERROR)


def in_pool(kind: Columns, pool: TrainingPool) -> list[ColumnElement[bool]]:
    """Return the conditions for being in a pool. They are for the store's queries."""
    conditions = [kind.trainable, *_in_windows(kind, pool)]
    if pool.archetype != DEFAULT_ARCHETYPE:
        conditions.append(kind.archetype == pool.archetype)
    if pool.held_out_from:
        conditions.append(kind.hour.is_(None) | (kind.hour < pool.held_out_from))
    if pool.pruned_before:
        conditions.append(kind.hour.is_(None) | (kind.hour >= pool.pruned_before))
    return conditions


async def count_scored(db: Connection, archetype: str, signal: Signal) -> int:
    """Count an archetype's trajectories with a reward or, if replies are enough, with a score."""
    totals = (await current_totals(db)).c
    counts = totals.rules.is_not(None) if signal is Signal.REPLY else totals.has_reward
    query = select(total(totals.trajectories)).where(counts)
    return await db.scalar(query.where(*in_pool(totals, TrainingPool(archetype)))) or 0


async def newest_decisions(db: Connection, pool: TrainingPool, limit: int) -> list[DecisionScore]:
    """Return the decisions of the newest trajectories with a reward or, if none has, the newest."""
    rewarded = await recent_decisions(
        db, limit, lambda kind: [*in_pool(kind, pool), kind.has_reward]
    )
    return rewarded or await recent_decisions(db, limit, lambda kind: in_pool(kind, pool))


async def count_not_new(
    db: Connection, pool: TrainingPool, signal: Signal, past: PastBatches
) -> dict[str, int]:
    """Count the trajectories that bring training nothing new, each under the first cause of that.

    One that has no signal is counted under its score's `DropReason`, or else as `no_hindsight`.
    """
    kind = (await current_totals(db)).c
    is_other = false() if pool.archetype == DEFAULT_ARCHETYPE else kind.archetype != pool.archetype
    why_left_out = case(
        (~kind.trainable, "not_for_training"),
        (is_other, "other_archetype"),
        (~func.coalesce(and_(true(), *_in_windows(kind, pool)), false()), "other_window"),
        (kind.hour >= pool.held_out_from if pool.held_out_from else false(), "held_out"),
        (kind.hour < pool.pruned_before if pool.pruned_before else false(), "pruned"),
        (kind.rules.is_(None), "unscored"),
    )
    why_no_signal = case(
        (kind.basis != Basis.HINDSIGHT if signal is Signal.OUTCOME else false(), "no_hindsight"),
        (~has_signal(kind, signal), func.coalesce(kind.dropped, DropReason.NO_REWARD.value)),
    )
    labelled = select(
        why_left_out.label("left_out"),
        why_no_signal.label("no_signal"),
        *kind["batches", "trajectories"],
    ).subquery()
    sorts = labelled.c["left_out", "batches", "no_signal"]
    query = select(*sorts, total(labelled.c.trajectories).label("trajectories")).group_by(*sorts)
    causes = Counter[str]()
    for row in await db.execute(query):
        novelty = past.novelty_of(row.batches)
        if cause := row.left_out or (row.no_signal if novelty is Novelty.NEW else novelty.value):
            causes[cause] += row.trajectories
    return dict(sorted(causes.items()))


async def settled_hours(db: Connection) -> list[datetime]:
    """Return the hours that hold a settled trade, newest first."""
    totals = (await current_totals(db)).c
    query = select(totals.hour).distinct().where(totals.settled > 0)
    return list(await db.scalars(query.order_by(totals.hour.desc())))


async def newest_start(db: Connection) -> datetime | None:
    """Return when the newest trajectory began, or None if none has a time."""
    newest_hour = select(func.max(trajectories.c.hour)).correlate(None).scalar_subquery()
    query = select(func.max(trajectories.c.start_time)).where(trajectories.c.hour == newest_hour)
    newest: datetime | None = await db.scalar(query)
    return newest


async def has_logs_to_replay(db: Connection) -> bool:
    """Tell whether the store holds more than the simulator's episodes, which come with no pools."""
    real_logs = (await current_totals(db)).c.real_logs
    return bool(
        await db.scalar(select(exists().where(real_logs > 0) | exists().select_from(markets)))
    )


def _in_windows(kind: Columns, pool: TrainingPool) -> list[ColumnElement[bool]]:
    not_before = [kind.hour >= pool.start] if pool.start else []
    return [*not_before, kind.hour < pool.end] if pool.end else not_before
