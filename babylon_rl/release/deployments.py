"""Which version is live. Each change is one new row, added in one transaction."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress

from babylon_rl.errors import BabylonError, RegistryError, SettingsError
from babylon_rl.release.replicas import make_ready
from babylon_rl.settings import DEFAULT_ARCHETYPE, Settings
from babylon_rl.store.adapters import is_available
from babylon_rl.store.database import Connection, Store
from babylon_rl.store.deployments import (
    Deployment,
    append_deployment,
    deployment_history,
    live_in,
    read_history,
    read_routes,
    was_deployed,
)
from babylon_rl.store.leases import DEPLOYING, lease
from babylon_rl.store.versions import (
    ModelVersion,
    Verdict,
    get_version,
    list_versions,
    newest_version,
)


async def rolled_back(store: Store) -> set[str | None]:
    """The versions that a rollback took down, and that nobody has deployed since."""
    routes = dict[str, Deployment]()
    withdrawn = set[str | None]()
    for event in await deployment_history(store):
        if event.action in ("rollback", "withdraw"):
            before = routes[event.archetype]
            withdrawn |= {before.version, before.canary}
        withdrawn -= {event.version, event.canary}
        routes[event.archetype] = event
    return withdrawn


async def deploy(
    store: Store,
    settings: Settings,
    version: str,
    *,
    force: bool = False,
    reason: str | None = None,
    percent: int | None = None,
    agents: Sequence[str] = (),
) -> Deployment:
    """Make a version live, or with `percent` or `agents` a canary for some.

    One that did not pass the gate takes `force` and a reason. Deploys take turns.
    """
    model = await get_version(store, version)
    forced = model.verdict is not Verdict.PROMOTED
    if forced and not (force and reason and reason.strip()):
        raise RegistryError(
            f"{version} did not pass the gate ({model.verdict or 'not judged yet'}). "
            "To deploy it anyway, give --force and a --reason."
        )
    if percent is not None and not 0 < percent <= 100:
        raise SettingsError(f"A canary takes from 1 to 100 percent of the agents, not {percent}.")
    async with lease(store, DEPLOYING):
        await make_ready(model, settings)
        async with store.write() as db:
            deployment = await _go_live(db, model, forced, reason, percent, agents)
        return await _announced(store, settings, deployment)


async def promote(store: Store, settings: Settings, version: str) -> Deployment | None:
    """Deploy what the gate passed, by `deploy.strategy`, unless the live model has since changed.

    While a canary runs, the next candidate waits.
    """
    model = await get_version(store, version)
    async with store.read() as db:
        if not await _may_go_now(db, model):
            return None
    async with lease(store, DEPLOYING):
        await make_ready(model, settings)
        async with store.write() as db:
            if not await _may_go_now(db, model):
                return None
            audience = settings.deploy.audience
            deployment = await _go_live(db, model, False, model.reason, *audience)
        return await _announced(store, settings, deployment)


async def move_canary(
    store: Store, settings: Settings, seen: Deployment, percent: int, reason: str
) -> Deployment | None:
    """To a percentage, where 0 withdraws it. Not if the route is no longer as `seen`."""
    model = await get_version(store, seen.canary or "")
    if percent:
        await make_ready(model, settings)
    async with store.write() as db:
        if (await read_routes(db))[seen.archetype].id != seen.id:
            return None
        if percent:
            deployment = await _go_live(db, model, False, reason, percent, seen.agents)
        else:
            deployment = await _withdraw(db, seen, reason)
    return await _announced(store, settings, deployment)


async def rollback(
    store: Store,
    settings: Settings,
    reason: str | None = None,
    archetype: str = DEFAULT_ARCHETYPE,
    version: str | None = None,
) -> Deployment:
    """Withdraw the canary, else undo the last deploy; or go back to a `version` that was live.

    Doing it again goes further back, and in the end to the base model. It waits for no server.
    """
    was_live = {event.version for event in await deployment_history(store)}
    was_live -= set() if version else await rolled_back(store)
    models = await list_versions(store, names=[name for name in was_live if name])
    usable = await asyncio.to_thread(_usable, models, settings)
    archetype = (await get_version(store, version)).archetype if version else archetype
    async with store.write() as db:
        current = (await read_routes(db)).get(archetype)
        if current is None or not (current.version or current.canary):
            raise RegistryError(
                f"No {archetype} adapter is live, so there is nothing to roll back. "
                "`babylon-rl models` shows the history."
            )
        if current.canary and version in (None, current.version):
            deployment = await _withdraw(db, current, reason)
        else:
            history = {row.id: row for row in await read_history(db)}
            wanted = usable & {version} if version else usable | {None}
            earlier = history.get(current.fallback_id)
            while earlier and earlier.version not in wanted:
                earlier = history.get(earlier.fallback_id)
            if version and not earlier:
                raise RegistryError(
                    f"{version} was not live before {current.version}, or its adapter is gone. "
                    f"Use `babylon-rl deploy {version}`."
                )
            back = (
                {"version": earlier.version, "fallback_id": earlier.fallback_id} if earlier else {}
            )
            deployment = await append_deployment(db, archetype, "rollback", reason, **back)
    return await _announced(store, settings, deployment)


async def unfinished_version(store: Store, archetype: str = DEFAULT_ARCHETYPE) -> str | None:
    """The newest version, if a run ended before judging it, or before deploying it once passed."""
    if (model := await newest_version(store, archetype)) is None:
        return None
    async with store.read() as db:
        unjudged = model.verdict is None and not await was_deployed(db, model.version)
        return model.version if unjudged or await _awaits_promotion(db, model) else None


async def sync_game_tables(store: Store, settings: Settings) -> None:
    if settings.game.write:
        from babylon_rl.release.game_tables import mirror  # asyncpg is slow to import.

        await mirror(store, settings.game, settings.database_url)


def _usable(models: Sequence[ModelVersion], settings: Settings) -> set[str]:
    """A rollback goes ahead, with what is on this machine, even when storage is away."""
    usable = {one.version for one in models if one.has_adapter}
    with suppress(BabylonError):
        usable |= {one.version for one in models if is_available(one, settings)}
    return usable


async def _may_go_now(db: Connection, model: ModelVersion) -> bool:
    route = (await read_routes(db)).get(model.archetype)
    return not (route and route.canary) and await _awaits_promotion(db, model)


async def _awaits_promotion(db: Connection, model: ModelVersion) -> bool:
    if model.verdict is not Verdict.PROMOTED or model.benchmark is None:
        return False
    if model.benchmark.get("judge_only"):  # No later run may deploy it unasked.
        return False
    live = live_in(await read_routes(db), model.archetype)
    return model.benchmark["incumbent_version"] == live and not await was_deployed(
        db, model.version
    )


async def _go_live(
    db: Connection,
    model: ModelVersion,
    forced: bool,
    reason: str | None,
    percent: int | None,
    agents: Sequence[str],
) -> Deployment:
    current = (await read_routes(db)).get(model.archetype)
    if current and current.version == model.version:
        return await _withdraw(db, current, reason) if current.canary else current
    if percent == 100 or not (percent or agents):
        action = "force" if forced else "deploy"
        fallback = current and current.id
        return await append_deployment(
            db, model.archetype, action, reason, version=model.version, fallback_id=fallback
        )
    stable = {"version": current.version, "fallback_id": current.fallback_id} if current else {}
    action = (
        "force" if forced else "widen" if current and current.canary == model.version else "canary"
    )
    audience = {"canary": model.version, "percent": percent or 0, "agents": list(agents)}
    return await append_deployment(db, model.archetype, action, reason, **stable, **audience)


async def _withdraw(db: Connection, current: Deployment, reason: str | None) -> Deployment:
    stable = {"version": current.version, "fallback_id": current.fallback_id}
    return await append_deployment(db, current.archetype, "withdraw", reason, **stable)


async def _announced(store: Store, settings: Settings, deployment: Deployment) -> Deployment:
    try:
        await sync_game_tables(store, settings)
    except BabylonError as error:
        raise type(error)(
            f"The {deployment.action} is done, but not in the game's tables. {error} "
            "The next run writes them."
        ) from error
    return deployment
