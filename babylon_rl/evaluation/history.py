"""Every benchmark, A/B test and decision of the gate, and the error budget that each one spent."""

from datetime import UTC, datetime
from typing import Any

from sqlalchemy import func, insert, select, update

from babylon_rl.settings import GateSettings
from babylon_rl.store.database import Store
from babylon_rl.store.tables import evaluations


async def open_evaluation(
    store: Store, kind: str, models: list[str], gate: GateSettings | None = None
) -> tuple[int, float]:
    """Its id, and the level that it may test at. That comes off the UTC day's budget now."""
    midnight = datetime.now(UTC).replace(hour=0, minute=0, second=0, microsecond=0)
    today = select(func.sum(evaluations.c.level)).where(evaluations.c.created_at >= midnight)
    today = today.where(evaluations.c.kind == kind)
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
