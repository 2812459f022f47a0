"""A run's record in our own store."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime

from prefect.runtime import flow_run

from babylon_rl.errors import BabylonError
from babylon_rl.evaluation.report import write_run_report
from babylon_rl.pipeline.results import result_for
from babylon_rl.pipeline.trial import version_with_new_evidence
from babylon_rl.release.deployments import sync_game_tables, unfinished_version
from babylon_rl.settings import Settings
from babylon_rl.store import runs
from babylon_rl.store.database import Store, open_store
from babylon_rl.store.deployments import live_version
from babylon_rl.store.leases import TRAINING, lease
from babylon_rl.store.runs import RunResult
from babylon_rl.tasks.policy import publish


@dataclass(frozen=True)
class Run:
    store: Store
    settings: Settings
    id: str

    async def unfinished_version(self) -> str | None:
        return await unfinished_version(self.store, self.settings.training.archetype)

    async def version_with_new_evidence(self) -> str | None:
        return await version_with_new_evidence(self.store, self.settings)

    async def not_ready(self, reason: str) -> RunResult:
        result = RunResult(
            outcome=runs.NOT_READY,
            reason=reason,
            base_model=self.settings.training.base_model,
            live_version=await live_version(self.store, self.settings.training.archetype),
        )
        return await self._end(result)

    async def judged(self, version: str) -> RunResult:
        return await self._end(await result_for(self.store, version))

    async def _end(self, result: RunResult) -> RunResult:
        await sync_game_tables(self.store, self.settings)
        name = f"{datetime.now(UTC):%Y-%m-%dT%H%M}-{self.id[:8]}"
        counts = await write_run_report(self.store, result, name)
        rows = [{"stage": stage, "count": count} for stage, count in counts.items()]
        await publish("report", f"{result.reason} The report is at {result.report_path}.", rows)
        await runs.end_run(self.store, self.id, result.outcome, result.reason)
        return result


@asynccontextmanager
async def recorded_run(settings: Settings) -> AsyncIterator[Run]:
    """Runs that share a store take turns, so the second of two at once finds nothing left to do."""
    async with open_store(settings) as store, lease(store, TRAINING):
        run = Run(store, settings, str(flow_run.id))
        await runs.start_run(store, settings.public(), run.id)
        try:
            yield run
        except BaseException as error:
            with suppress(BabylonError):  # The store itself may be what failed.
                await runs.end_run(store, run.id, "failed", str(error) or "It was interrupted.")
            raise
