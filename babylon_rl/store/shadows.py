"""The versions that the gateway asks in the shadow of real calls, one for each archetype."""

from pydantic import BaseModel
from sqlalchemy import select

from babylon_rl.errors import RegistryError
from babylon_rl.store.database import Store
from babylon_rl.store.states import AWAITING_VERDICT, VersionState
from babylon_rl.store.tables import shadows, versions
from babylon_rl.store.upsert import upsert
from babylon_rl.store.versions import get_version

_NEEDS_EVIDENCE = AWAITING_VERDICT | {VersionState.COLLECTING}


class Shadow(BaseModel):
    """A version whose replies to an archetype's calls are stored, and never shown to an agent."""

    archetype: str
    version: str


async def start_shadow(store: Store, version: str) -> Shadow:
    """Make a version its archetype's shadow, in place of any other, until it has a verdict."""
    model = await get_version(store, version)
    if model.state not in _NEEDS_EVIDENCE:
        raise RegistryError(
            f"{version} is {model.state}, so no trial waits for its replies. Open one with "
            f"`babylon-rl gate {version} --evidence replay`, or choose another --strategy."
        )
    shadow = Shadow(archetype=model.archetype, version=version)
    async with store.write() as db:
        await upsert(db, shadows, [shadow.model_dump()])
    return shadow


async def current_shadows(store: Store) -> list[Shadow]:
    """Return the shadows whose versions still need evidence."""
    states = [state.value for state in _NEEDS_EVIDENCE]
    query = select(shadows).join(versions).where(versions.c.state.in_(states))
    async with store.read() as db:
        return [Shadow(**row._asdict()) for row in await db.execute(query)]
