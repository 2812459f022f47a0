"""The stages that decide, on the CPU pool, whether to start a training."""

from datetime import UTC, datetime, timedelta
from typing import Any
from uuid import UUID

from prefect import get_client
from prefect.client.schemas import FlowRun
from prefect.client.schemas.filters import DeploymentFilter, FlowRunFilter
from prefect.deployments import arun_deployment
from prefect.exceptions import ObjectNotFound
from prefect.runtime import task_run

from babylon_rl.errors import RegistryError, SettingsError, TrainingError
from babylon_rl.operations.plan import training_deployment
from babylon_rl.pipeline.outstanding import outstanding_work
from babylon_rl.release.deployments import unfinished_version
from babylon_rl.settings import Settings
from babylon_rl.store.database import open_store
from babylon_rl.store.leases import TRAINING, lease_holder
from babylon_rl.tasks.policy import HOUR, MINUTE, publish, stage

_STARTING = timedelta(minutes=30)
"""A run that has been pending for longer is taken for dead."""
_LONGEST_WAIT = timedelta(minutes=90)


@stage(10 * MINUTE)
async def check_readiness(settings: Settings, *, may_wait: bool = True) -> bool:
    """Without `may_wait`, work that is held up by a canary is an error."""
    async with open_store(settings) as store:
        ready, reason = await outstanding_work(store, settings)
        if not (ready or may_wait) and await unfinished_version(store, settings.training.archetype):
            raise RegistryError(f"{reason} Start the backfill again after that.")
    await publish("readiness", reason, [{"ready": ready}])
    return ready


@stage(5 * MINUTE)
async def start_training(
    settings: Settings, sources: list[str] | None, overrides: dict[str, Any] | None
) -> None:
    """Not while a run is at work or waiting: the next hour finds whatever that one leaves."""
    async with open_store(settings) as store:
        busy = await lease_holder(store, TRAINING) or await _waiting_run(settings)
    run = None if busy else await _trigger(settings, sources, overrides, wait=False)
    news = f"Started the run {run.name}." if run else f"Started nothing, as {busy} is not done."
    await publish("start-training", news, [{"started": bool(run)}])


@stage(48 * HOUR)
async def run_training(
    settings: Settings, sources: list[str] | None, overrides: dict[str, Any] | None
) -> None:
    async with open_store(settings) as store:
        before = await outstanding_work(store, settings)
        run = await _trigger(settings, sources, overrides, wait=True)
        if not (run.state and run.state.is_completed()):
            raise TrainingError(
                f"The run {run.name} did not complete: {run.state and run.state.message} "
                "Mend that and start the backfill again. It goes on from here."
            )
        if await outstanding_work(store, settings) == before:
            raise SettingsError(
                f"The run {run.name} left all the work undone. Check that the workers of both "
                "pools have the same store, home and settings."
            )


async def _waiting_run(settings: Settings) -> str | None:
    now = datetime.now(UTC)
    async with get_client() as client:
        found = await client.read_flow_runs(
            deployment_filter=DeploymentFilter.model_validate(
                {"id": {"any_": [await _deployment_id(settings)]}}
            ),
            flow_run_filter=FlowRunFilter.model_validate(
                {
                    "state": {"type": {"any_": ["SCHEDULED", "PENDING"]}},
                    "expected_start_time": {"before_": now},
                }
            ),
        )
    for run in found:
        assert run.state
        assert run.expected_start_time
        if run.state.is_scheduled() and run.expected_start_time < now - _LONGEST_WAIT:
            raise SettingsError(
                f"The run {run.name} has long been waiting for a worker. Start one for the pool "
                f"{run.work_pool_name}."
            )
        if run.state.is_scheduled() or run.state.timestamp > now - _STARTING:
            return f"the run {run.name}"
    return None


async def _trigger(
    settings: Settings, sources: list[str] | None, overrides: dict[str, Any] | None, *, wait: bool
) -> FlowRun:
    return await arun_deployment(
        await _deployment_id(settings),
        parameters={"sources": sources, "overrides": overrides},
        timeout=None if wait else 0,
        idempotency_key=str(task_run.id),  # A retry finds the run that it has started.
        as_subflow=wait,
    )


async def _deployment_id(settings: Settings) -> UUID:
    name = training_deployment(settings.profile)
    try:
        async with get_client() as client:
            return (await client.read_deployment_by_name(name)).id
    except ObjectNotFound:
        raise SettingsError(
            f"Prefect has no deployment {name}. `babylon-rl up --profile` makes it."
        ) from None
