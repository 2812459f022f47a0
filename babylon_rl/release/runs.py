"""Each run of the loop: the settings that it resolved, and how it ended."""

from typing import Any

from pydantic import BaseModel
from sqlalchemy import delete, insert, select, update

from babylon_rl.release.deployments import live_version
from babylon_rl.release.registry import get_version
from babylon_rl.settings import Settings
from babylon_rl.store.database import Store
from babylon_rl.store.tables import runs

NOT_READY = "not_ready"
PLAYERS = ("candidate", "incumbent", "scripted", "oracle")


class RunResult(BaseModel):
    outcome: str
    """A verdict, or `not_ready`."""
    reason: str
    base_model: str
    version: str | None = None
    adapter_path: str | None = None
    incumbent_version: str | None = None
    live_version: str | None = None
    pnl: dict[str, float | None] = dict.fromkeys(PLAYERS)
    """Mean P&L per episode, or in replay per market."""
    evidence: str | None = None
    benchmark: dict[str, Any] | None = None
    report_path: str | None = None


async def start_run(store: Store, settings: Settings, run_id: str) -> None:
    """Call it under the training lease: any other run that has not ended is then dead."""
    dead = update(runs).values(outcome="failed", reason="It died, or lost its lease.")
    async with store.write() as db:
        await db.execute(dead.where(runs.c.outcome.is_(None)))
        await db.execute(delete(runs).where(runs.c.id == run_id))
        await db.execute(insert(runs).values(id=run_id, settings=settings.public()))


async def end_run(store: Store, run_id: str, outcome: str, reason: str) -> None:
    async with store.write() as db:
        await db.execute(
            update(runs).where(runs.c.id == run_id).values(outcome=outcome, reason=reason)
        )


async def last_run(store: Store) -> dict[str, Any] | None:
    query = select(*runs.c["outcome", "reason", "created_at"]).order_by(runs.c.created_at.desc())
    async with store.read() as db:
        row = (await db.execute(query.limit(1))).first()
    return row._asdict() if row else None


async def result_for(store: Store, version: str) -> RunResult:
    model = await get_version(store, version)
    assert model.verdict and model.reason and model.benchmark  # noqa: PT018
    summary = model.benchmark["summary"]
    return RunResult(
        outcome=model.verdict,
        reason=model.reason,
        base_model=model.base_model,
        version=version,
        adapter_path=str(model.adapter_path),
        incumbent_version=model.benchmark["incumbent_version"],
        live_version=await live_version(store, model.archetype),
        pnl={player: summary.get(player, {}).get("pnl") for player in PLAYERS},
        evidence=model.benchmark["evidence"],
        benchmark=summary,
    )
