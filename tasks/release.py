"""The stages that keep what was trained, and change or watch what is deployed."""

from babylon_rl.ingestion.archive import Archiver
from babylon_rl.release import deployments
from babylon_rl.release.canary import watch
from babylon_rl.release.stored_models import upload_model
from babylon_rl.settings import Settings
from babylon_rl.store.archives import archive_storage
from babylon_rl.store.database import open_store
from babylon_rl.store.deployments import Deployment, current_routes
from babylon_rl.store.versions import get_version
from babylon_rl.tasks.policy import HOUR, MINUTE, publish, stage


@stage(HOUR)
async def archive(settings: Settings, version: str) -> None:
    """Store the windows that a version was trained on and, given a `storage.url`, its adapter."""
    async with open_store(settings) as store:
        archiver = Archiver(store, archive_storage(settings), settings.windows, settings.rewards)
        windows = await archiver.archive_batch((await get_version(store, version)).batch_id)
        if settings.storage.url:
            await upload_model(store, settings, version)
    row = {"windows": len(windows), "adapter_uploaded": bool(settings.storage.url)}
    await publish("archive", f"Archived the data of {version}.", [row])


@stage(30 * MINUTE)
async def deploy_version(
    settings: Settings,
    version: str,
    percent: int | None,
    agents: list[str],
    force: bool,
    reason: str | None,
) -> Deployment:
    """Make a version live, or a canary, as an operator has asked."""
    async with open_store(settings) as store:
        done = await deployments.deploy(
            store, settings, version, force=force, reason=reason, percent=percent, agents=agents
        )
    return await _published(
        "deploy", f"{version} is {'a canary' if done.canary else 'live'}.", done
    )


@stage(10 * MINUTE, retry_after=[])
async def roll_back(settings: Settings, version: str | None, reason: str | None) -> Deployment:
    """Withdraw the canary, or undo the last deploy.

    It is urgent, so it waits for no lease. It is not retried, since a second would go further.
    """
    async with open_store(settings) as store:
        done = await deployments.rollback(
            store, settings, reason, settings.training.archetype, version
        )
    return await _published("rollback", f"Rolled back to {done.version or 'the base model'}.", done)


@stage(30 * MINUTE)
async def mirror(settings: Settings) -> None:
    """Bring the game's tables up to date, in case they missed a deploy or a rollback."""
    async with open_store(settings) as store:
        await deployments.sync_game_tables(store, settings)


@stage(5 * MINUTE)
async def has_canaries(settings: Settings) -> bool:
    """Tell whether any archetype has a canary."""
    async with open_store(settings) as store:
        return any(route.canary for route in (await current_routes(store)).values())


@stage(10 * MINUTE)
async def look_at_canaries(settings: Settings) -> list[dict[str, object]]:
    """Widen, roll back or leave each canary, and publish what was decided."""
    async with open_store(settings) as store:
        news = await watch(store, settings)
    await publish("canaries", f"{len(news)} canaries were looked at.", news)
    return news


async def _published(key: str, description: str, done: Deployment) -> Deployment:
    shown = ("archetype", "action", "version", "canary", "percent", "reason")
    await publish(key, description, [{name: getattr(done, name) for name in shown}])
    return done
