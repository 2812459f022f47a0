"""The stages that keep what was trained, and watch what was deployed."""

from prefect import task
from prefect.cache_policies import NO_CACHE

from babylon_rl.evaluation.canary import watch
from babylon_rl.release.registry import get_version
from babylon_rl.release.stored_models import upload_model
from babylon_rl.settings import Settings
from babylon_rl.storage.store import open_store
from babylon_rl.tasks.policy import HOUR, MINUTE, may_pass, publish
from babylon_rl.trajectories.archive import archive_batch


@task(
    retries=3,
    retry_delay_seconds=[2, 10, 30],
    retry_condition_fn=may_pass,
    timeout_seconds=HOUR,
    cache_policy=NO_CACHE,
)
async def archive(settings: Settings, version: str) -> None:
    """Store the windows that a version was trained on and, given a `storage.url`, its adapter."""
    async with open_store(settings) as store:
        windows = await archive_batch(store, (await get_version(store, version)).batch_id)
        if settings.storage.url:
            await upload_model(store, version)
    row = {"windows": len(windows), "adapter_uploaded": bool(settings.storage.url)}
    await publish("archive", f"Archived the data of {version}.", [row])


@task(
    retries=2,
    retry_delay_seconds=[2, 10],
    retry_condition_fn=may_pass,
    timeout_seconds=10 * MINUTE,
    cache_policy=NO_CACHE,
)
async def look_at_canaries(settings: Settings) -> list[dict[str, object]]:
    async with open_store(settings) as store:
        news = await watch(store)
    await publish("canaries", f"{len(news)} canaries were looked at.", news)
    return news
