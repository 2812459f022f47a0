"""Every benchmark, A/B test and trial, and the share of the error budget that each one holds."""

from datetime import UTC, datetime, timedelta

from pydantic import BaseModel
from sqlalchemy import func, insert, select, update

from babylon_rl.settings import DEFAULT_ARCHETYPE, GateSettings
from babylon_rl.store.database import Store
from babylon_rl.store.eval_results import EvalResult
from babylon_rl.store.tables import evaluations, versions

_ROUNDING = 1e-9


class Evaluation(BaseModel):
    """One line of the history of evaluations."""

    id: int
    created_at: datetime
    kind: str
    models: list[str]
    level: float
    """The alpha that it may test at."""
    outcome: str | None


_LINE = evaluations.c[tuple(Evaluation.model_fields)]


async def open_evaluation(
    store: Store,
    kind: str,
    models: list[str],
    gate: GateSettings | None = None,
    archetype: str = DEFAULT_ARCHETYPE,
) -> Evaluation:
    """Record the start of an evaluation.

    With `gate` it is a trial, and takes its alpha from the UTC day's one budget. So that none runs
    dry, it is split among the archetypes that have had trials since yesterday. A trial of the same
    models that was killed today before it had a result is taken up instead, so that a crash costs
    no budget and does not change the evidence.
    """
    midnight = datetime.now(UTC).replace(hour=0, minute=0, second=0, microsecond=0)
    is_candidate = versions.c.version == evaluations.c.models[0].as_string()
    lately_tried = (
        select(versions.c.archetype)
        .join_from(evaluations, versions, is_candidate)
        .where(evaluations.c.created_at >= midnight - timedelta(days=1), evaluations.c.kind == kind)
    )
    spent_today = select(func.sum(evaluations.c.level)).where(
        evaluations.c.created_at >= midnight, evaluations.c.kind == kind
    )
    unfinished = select(*_LINE).where(
        evaluations.c.created_at >= midnight,
        evaluations.c.kind == kind,
        evaluations.c.result.is_(None),
        evaluations.c.outcome.is_(None),
    )
    async with store.write() as db:
        for killed in await db.execute(unfinished) if gate else ():
            if killed.models == models:
                return Evaluation(**killed._asdict())
        alpha = 0.0
        if gate:
            left = gate.daily_error_rate - (await db.scalar(spent_today) or 0)
            if left > _ROUNDING:
                archetypes = len({archetype, *await db.scalars(lately_tried)})
                alpha = min(gate.daily_error_rate / gate.tests_per_day / archetypes, left)
        statement = insert(evaluations).values(kind=kind, models=models, level=alpha)
        row = (await db.execute(statement.returning(*_LINE))).one()
    return Evaluation(**row._asdict())


async def save_result(
    store: Store, evaluation_id: int, result: EvalResult, outcome: str | None = None
) -> None:
    """Store an evaluation's result and outcome, in place of any earlier ones."""
    values = {"result": result.model_dump(mode="json"), "outcome": outcome}
    async with store.write() as db:
        await db.execute(update(evaluations).where(evaluations.c.id == evaluation_id), values)


async def abandon_evaluation(store: Store, evaluation_id: int) -> None:
    """Mark an evaluation as failed and give its alpha back, unless it already has a result."""
    unseen = (evaluations.c.id == evaluation_id) & evaluations.c.result.is_(None)
    async with store.write() as db:
        await db.execute(update(evaluations).where(unseen).values(level=0, outcome="failed"))


async def evaluation_result(store: Store, evaluation_id: int) -> EvalResult:
    """Return the stored result of an evaluation."""
    query = select(evaluations.c.result).where(evaluations.c.id == evaluation_id)
    async with store.read() as db:
        return EvalResult.model_validate(await db.scalar(query))


async def list_evaluations(store: Store) -> list[Evaluation]:
    """Return every evaluation, oldest first."""
    async with store.read() as db:
        rows = await db.execute(select(*_LINE).order_by(evaluations.c.id))
    return [Evaluation(**row._asdict()) for row in rows]
