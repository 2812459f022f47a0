"""Every benchmark, A/B test and decision of the gate, and the error budget that each one spent."""

from datetime import UTC, datetime
from typing import Any

from sqlalchemy import func, insert, select, update

from babylon_rl.settings import DEFAULT_ARCHETYPE, GateSettings
from babylon_rl.store.database import Store
from babylon_rl.store.tables import evaluations, versions


async def open_evaluation(
    store: Store,
    kind: str,
    models: list[str],
    gate: GateSettings | None = None,
    archetype: str = DEFAULT_ARCHETYPE,
) -> tuple[int, float]:
    """Its id, and the level that it may test at. That comes off its archetype's budget now."""
    midnight = datetime.now(UTC).replace(hour=0, minute=0, second=0, microsecond=0)
    today = select(func.sum(evaluations.c.level)).where(evaluations.c.created_at >= midnight)
    is_candidate = versions.c.version == evaluations.c.models[0].as_string()
    spender = select(versions.c.archetype).where(is_candidate).scalar_subquery()
    spender_is_ours = func.coalesce(spender, DEFAULT_ARCHETYPE) == archetype
    today = today.where(evaluations.c.kind == kind, spender_is_ours)
    async with store.write() as db:
        level = 0.0
        if gate:
            left = gate.daily_error_rate - (await db.scalar(today) or 0)
            level = min(gate.daily_error_rate / gate.tests_per_day, left if left > 1e-9 else 0)
        row = insert(evaluations).values(kind=kind, models=models, level=level)
        return (await db.execute(row.returning(evaluations.c.id))).scalar_one(), level


async def close_evaluation(store: Store, number: int, **fields: Any) -> None:
    async with store.write() as db:
        await db.execute(update(evaluations).where(evaluations.c.id == number).values(fields))


async def evaluation_result(store: Store, number: int) -> dict[str, Any]:
    async with store.read() as db:
        result = await db.execute(select(evaluations.c.result).where(evaluations.c.id == number))
    return dict(result.scalar_one())


async def list_evaluations(store: Store) -> list[dict[str, Any]]:
    shown = evaluations.c["id", "created_at", "kind", "models", "level", "outcome"]
    async with store.read() as db:
        return [row._asdict() for row in await db.execute(select(*shown).order_by(shown.id))]
