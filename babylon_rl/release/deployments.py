"""Which version is live. Each change is one new row, added in one transaction."""

from dataclasses import dataclass
from datetime import datetime

from sqlalchemy import insert, select
from sqlalchemy.ext.asyncio import AsyncConnection

from babylon_rl.errors import RegistryError
from babylon_rl.release.registry import ModelVersion, Verdict, get_version, list_versions
from babylon_rl.settings import DEFAULT_ARCHETYPE
from babylon_rl.storage.store import Store
from babylon_rl.storage.tables import deployments, versions


@dataclass(frozen=True)
class Deployment:
    id: int
    archetype: str
    action: str
    """`deploy`, `force` or `rollback`."""
    version: str | None
    """None is the base model."""
    fallback_id: int | None
    """The deployment that a rollback from this one returns to."""
    reason: str | None
    created_at: datetime


async def live_version(store: Store, archetype: str = DEFAULT_ARCHETYPE) -> str | None:
    """The archetype's own live version, else the default's. None is the base model."""
    async with store.read() as db:
        return await _serving(db, archetype)


async def rolled_back(store: Store) -> set[str | None]:
    """The versions that a rollback took down, and that nobody has deployed since."""
    live: dict[str, str | None] = {}
    withdrawn: set[str | None] = set()
    for event in await deployment_history(store):
        if event.action == "rollback":
            withdrawn.add(live[event.archetype])
        withdrawn.discard(event.version)
        live[event.archetype] = event.version
    return withdrawn


async def deployment_history(store: Store) -> list[Deployment]:
    async with store.read() as db:
        rows = await db.execute(select(deployments).order_by(deployments.c.id))
    return [Deployment(**row._asdict()) for row in rows]


async def deploy(
    store: Store, version: str, *, force: bool = False, reason: str | None = None
) -> Deployment:
    """Make a version live. One that did not pass the gate takes `force` and a reason."""
    model = await get_version(store, version)
    forced = model.verdict is not Verdict.PROMOTED
    if forced and not (force and reason and reason.strip()):
        raise RegistryError(
            f"{version} did not pass the gate ({model.verdict or 'not judged yet'}). "
            "To deploy it anyway, give --force and a --reason."
        )
    async with store.write() as db:
        return await _go_live(db, model, "force" if forced else "deploy", reason)


async def promote(store: Store, version: str) -> Deployment | None:
    """Deploy what the gate passed, unless the model that it beat is no longer the live one."""
    model = await get_version(store, version)
    async with store.write() as db:
        if not await _awaits_promotion(db, model):
            return None
        return await _go_live(db, model, "deploy", model.reason)


async def rollback(
    store: Store, reason: str | None = None, archetype: str = DEFAULT_ARCHETYPE
) -> Deployment:
    """Undo the last deploy. Doing it again goes further back, and in the end to the base model.

    A version whose adapter is gone is passed over.
    """
    usable = {model.version for model in await list_versions(store) if model.has_adapter}
    async with store.write() as db:
        current = await _current(db, archetype)
        if current is None or current.version is None:
            raise RegistryError(
                f"No {archetype} adapter is live, so there is nothing to roll back. "
                "`babylon-rl models` shows the history."
            )
        history = {row.id: row for row in await db.execute(select(deployments))}
        earlier = history.get(current.fallback_id)
        while earlier and earlier.version and earlier.version not in usable:
            earlier = history.get(earlier.fallback_id)
        version, fallback_id = (earlier.version, earlier.fallback_id) if earlier else (None, None)
        return await _append(db, archetype, "rollback", version, fallback_id, reason)


async def unfinished_version(store: Store, archetype: str = DEFAULT_ARCHETYPE) -> str | None:
    """The newest version, if a run ended before judging it, or before deploying it once passed."""
    async with store.read() as db:
        newest = await db.scalar(
            select(versions.c.version)
            .where(versions.c.archetype == archetype)
            .order_by(versions.c.created_at.desc())
        )
    if newest is None:
        return None
    model = await get_version(store, newest)
    if not model.has_adapter:
        return None
    async with store.read() as db:
        unjudged = model.verdict is None and not await _was_deployed(db, newest)
        return newest if unjudged or await _awaits_promotion(db, model) else None


async def _awaits_promotion(db: AsyncConnection, model: ModelVersion) -> bool:
    if model.verdict is not Verdict.PROMOTED or model.benchmark is None:
        return False
    beat_the_live_one = model.benchmark["incumbent_version"] == await _serving(db, model.archetype)
    return beat_the_live_one and not await _was_deployed(db, model.version)


async def _was_deployed(db: AsyncConnection, version: str) -> bool:
    return bool(await db.scalar(select(deployments.c.id).where(deployments.c.version == version)))


async def _go_live(
    db: AsyncConnection, model: ModelVersion, action: str, reason: str | None
) -> Deployment:
    if not model.has_adapter:
        raise RegistryError(
            f"The adapter of {model.version} is missing from {model.adapter_path}. "
            "Restore it, or deploy another version."
        )
    current = await _current(db, model.archetype)
    if current and current.version == model.version:
        return current
    return await _append(
        db, model.archetype, action, model.version, current.id if current else None, reason
    )


async def _serving(db: AsyncConnection, archetype: str) -> str | None:
    for name in (archetype, DEFAULT_ARCHETYPE):
        if (current := await _current(db, name)) and current.version:
            return current.version
    return None


async def _current(db: AsyncConnection, archetype: str) -> Deployment | None:
    own = select(deployments).where(deployments.c.archetype == archetype)
    row = (await db.execute(own.order_by(deployments.c.id.desc()).limit(1))).first()
    return Deployment(**row._asdict()) if row else None


async def _append(
    db: AsyncConnection,
    archetype: str,
    action: str,
    version: str | None,
    fallback: int | None,
    reason: str | None,
) -> Deployment:
    values = {
        "archetype": archetype,
        "action": action,
        "version": version,
        "fallback_id": fallback,
        "reason": reason,
    }
    row = (await db.execute(insert(deployments).values(values).returning(deployments))).one()
    return Deployment(**row._asdict())
