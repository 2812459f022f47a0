"""The stages that turn logs into a batch."""

from prefect import task
from prefect.cache_policies import NO_CACHE

from babylon_rl.rewards import scoring
from babylon_rl.settings import Settings
from babylon_rl.storage.store import open_store
from babylon_rl.tasks.policy import HOUR, MINUTE, may_pass, publish
from babylon_rl.training.readiness import plan_training, save_batch
from babylon_rl.trajectories import ingest as intake


@task(
    retries=3,
    retry_delay_seconds=[2, 10, 30],
    retry_condition_fn=may_pass,
    timeout_seconds=2 * HOUR,
    cache_policy=NO_CACHE,
)
async def ingest(settings: Settings, sources: list[str]) -> None:
    """Read, dedupe and validate. They are one pass, so that each record is parsed once."""
    async with open_store(settings) as store:
        report = await intake.ingest(store, settings, sources)
    counts = {"accepted": report.accepted, "duplicates": report.duplicates, **report.reasons}
    rows = [{"fate": fate, "records": count} for fate, count in counts.items()]
    await publish("ingest", f"Found {report.found} records and accepted {report.accepted}.", rows)


@task(
    retries=2,
    retry_delay_seconds=[2, 10],
    retry_condition_fn=may_pass,
    timeout_seconds=HOUR,
    cache_policy=NO_CACHE,
)
async def score(settings: Settings) -> None:
    """Group the closed windows, and centre the rewards within each group."""
    async with open_store(settings) as store:
        windows = await scoring.score(store, settings)
    rows = [
        {
            "window": one.window_id,
            "groups": one.groups,
            "trajectories": one.trajectories,
            "dropped": dict(one.dropped),
        }
        for one in windows
    ]
    await publish("score", f"Scored {len(windows)} windows.", rows)


@task(
    retries=2,
    retry_delay_seconds=[2, 10],
    retry_condition_fn=may_pass,
    timeout_seconds=10 * MINUTE,
    cache_policy=NO_CACHE,
)
async def select_batch(settings: Settings) -> tuple[int | None, str]:
    """The batch to train on, if there is enough that is new, and why."""
    async with open_store(settings) as store:
        plan = await plan_training(store, settings)
        batch_id = await save_batch(store, plan) if plan.ready else None
    row = {"ready": plan.ready, "parent": plan.parent, "trajectories": len(plan.members)}
    await publish("select-batch", plan.reason, [row])
    return batch_id, plan.reason
