"""The stages that keep what was trained, and change or watch what is deployed."""

from babylon_rl.ingestion.archive import Archiver
from babylon_rl.release import deployments
from babylon_rl.release.stored_models import upload_model
from babylon_rl.release.watch import look_at_versions
from babylon_rl.settings import Settings
from babylon_rl.store.archives import archive_storage
from babylon_rl.store.database import open_store
from babylon_rl.store.deployments import Deployment
from babylon_rl.store.pairs import has_pairs
from babylon_rl.store.versions import get_version
from babylon_rl.tasks.policy import HOUR, MINUTE, publish, stage


@stage(HOUR)
async def archive(settings: Settings, version: str) -> None:
    """Store the windows that a version was trained on and, given a `storage.url`, its adapter."""
    async with open_store(settings) as store:
        archiver = Archiver(store, archive_storage(settings), settings)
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
    return await _published("rollback", f"Rolled back to {done.version or 'no version'}.", done)


@stage(30 * MINUTE)
async def mirror(settings: Settings) -> None:
    """Bring the game's tables up to date, in case they missed a deploy or a rollback."""
    async with open_store(settings) as store:
        await deployments.sync_game_tables(store, settings)


@stage(5 * MINUTE)
async def has_trades_to_settle(settings: Settings) -> bool:
    """Tell whether the watch is waiting for the results of any live trades."""
    async with open_store(settings) as store, store.read() as db:
        return await has_pairs(db)


@stage(30 * MINUTE)
async def watch_versions(settings: Settings) -> list[dict[str, object]]:
    """Widen, roll back or leave each version that serves agents, and publish what was decided."""
    async with open_store(settings) as store:
        news = await look_at_versions(store, settings)
    await publish("watch-versions", f"{len(news)} versions were looked at.", news)
    return news


async def _published(key: str, description: str, done: Deployment) -> Deployment:
    shown = ("archetype", "action", "version", "canary", "percent", "reason")
    await publish(key, description, [{name: getattr(done, name) for name in shown}])
    return done
