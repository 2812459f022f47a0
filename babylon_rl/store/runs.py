"""Each run of the loop: the settings that it resolved, and how it ended."""

from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

from pydantic import BaseModel
from sqlalchemy import delete, insert, select, update

from babylon_rl.settings import DEFAULT_ARCHETYPE
from babylon_rl.store.database import Store
from babylon_rl.store.states import VersionState
from babylon_rl.store.tables import run_results, runs

NOT_READY = "not_ready"
PLAYERS = ("candidate", "incumbent", "scripted", "oracle")


class RunResult(BaseModel):
    """What a run of the loop did. The flow `train` returns it, and `run --json` prints it."""

    outcome: str
    """A verdict, or `not_ready`."""
    reason: str
    base_model: str
    archetype: str = DEFAULT_ARCHETYPE
    version: str | None = None
    state: VersionState | None = None
    state_reason: str | None = None
    adapter_path: str | None = None
    incumbent_version: str | None = None
    live_version: str | None = None
    pnl: dict[str, float | None] = dict.fromkeys(PLAYERS)
    """Mean P&L per episode, or in replay per market."""
    evidence: str | None = None
    evidence_reason: str | None = None
    benchmark: dict[str, Any] | None = None
    report_path: str | None = None
    console_url: str | None = None
    """The run's page in the console, if the setting `console_url` says where that is."""
    others: list["RunResult"] = []
    """The run's results for other versions and archetypes."""


class RunRecord(BaseModel):
    """When a run began, and how it ended. It has no outcome while it runs."""

    outcome: str | None
    reason: str | None
    created_at: datetime


async def start_run(store: Store, settings: Mapping[str, Any], run_id: str) -> None:
    """Record the start of a run, and mark every other run that has not ended as failed.

    Call it under the training lease, since only then is it certain that those runs are dead.
    """
    dead = update(runs).values(outcome="failed", reason="It died, or lost its lease.")
    async with store.write() as db:
        await db.execute(dead.where(runs.c.outcome.is_(None)))
        await db.execute(delete(runs).where(runs.c.id == run_id))
        await db.execute(insert(runs).values(id=run_id, settings=settings))


async def end_run(store: Store, run_id: str, outcome: str, reason: str) -> None:
    """Record how a run ended."""
    ending = {"outcome": outcome, "reason": reason, "ended_at": datetime.now(UTC)}
    async with store.write() as db:
        await db.execute(update(runs).where(runs.c.id == run_id).values(ending))


async def last_run(store: Store) -> RunRecord | None:
    """Return the run that began most recently."""
    query = select(*runs.c["outcome", "reason", "created_at"]).order_by(runs.c.created_at.desc())
    async with store.read() as db:
        row = (await db.execute(query.limit(1))).first()
    return RunRecord(**row._asdict()) if row else None


async def delete_ended_runs(store: Store, before: datetime) -> None:
    """Delete the records of the runs that began before a time and have ended."""
    async with store.write() as db:
        await db.execute(
            delete(runs).where(runs.c.created_at < before, runs.c.outcome.is_not(None))
        )
        await db.execute(delete(run_results).where(run_results.c.created_at < before))
