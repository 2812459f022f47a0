"""The history of deployments. It is only appended to, and an archetype's newest row is in force."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from hashlib import sha256

from pydantic.dataclasses import dataclass
from sqlalchemy import func, insert, select

from babylon_rl.settings import DEFAULT_ARCHETYPE
from babylon_rl.store.database import Connection, Store
from babylon_rl.store.tables import deployments


@dataclass(frozen=True)
class Deployment:
    """One change to what an archetype's agents get, and the state of things after it."""

    id: int
    archetype: str
    action: str
    """`deploy`, `force` or `rollback`; for a canary, `canary`, `widen` or `withdraw`."""
    version: str | None
    """The live version. With none, the agents get the upstream."""
    canary: str | None
    percent: int
    agents: list[str]
    """The canary serves these agents, and that percentage of the others."""
    fallback_id: int | None
    """The deployment that a rollback from this one returns to."""
    reason: str | None
    created_at: datetime

    @property
    def serving(self) -> set[str]:
        """Return the live version and the canary, where there are any."""
        return {version for version in (self.version, self.canary) if version}

    @property
    def is_rollback(self) -> bool:
        """Tell whether it took a live version or a canary down."""
        return self.action in ("rollback", "withdraw")

    @property
    def audience(self) -> str:
        """Say in words which agents get the canary."""
        share = [f"{self.percent}% of agents"] if self.percent else []
        return ", ".join([*share, *self.agents])

    def picks(self, agent: str) -> bool:
        """Tell whether an agent gets the canary.

        Widening keeps the agents already picked, and each canary draws its own.
        """
        digest = sha256(f"{self.canary}/{agent}".encode(errors="replace")).digest()
        return agent in self.agents or int.from_bytes(digest[:8]) % 100 < self.percent


Routes = Mapping[str, Deployment]
"""The deployment in force for each archetype that has ever had one."""


async def live_version(store: Store, archetype: str = DEFAULT_ARCHETYPE) -> str | None:
    """Return the archetype's live version, or else the default's, if there is one."""
    return live_in(await current_routes(store), archetype)


def live_in(routes: Routes, archetype: str) -> str | None:
    """Return the version that these routes make live for an archetype, leaving canaries aside."""
    for name in (archetype, DEFAULT_ARCHETYPE):
        if name in routes and routes[name].version:
            return routes[name].version
    return None


async def current_routes(store: Store) -> Routes:
    """Return the deployment in force for each archetype."""
    async with store.read() as db:
        return await read_routes(db)


async def read_routes(db: Connection) -> Routes:
    """Return the deployment in force for each archetype, within a transaction."""
    newest = select(func.max(deployments.c.id)).group_by(deployments.c.archetype)
    rows = await db.execute(select(deployments).where(deployments.c.id.in_(newest)))
    return {row.archetype: Deployment(**row._asdict()) for row in rows}


async def deployment_history(store: Store) -> list[Deployment]:
    """Return every deployment, oldest first."""
    async with store.read() as db:
        return await read_history(db)


async def read_history(db: Connection) -> list[Deployment]:
    """Return every deployment, oldest first, within a transaction."""
    rows = await db.execute(select(deployments).order_by(deployments.c.id))
    return [Deployment(**row._asdict()) for row in rows]


async def append_deployment(
    db: Connection,
    archetype: str,
    action: str,
    reason: str | None,
    *,
    version: str | None = None,
    fallback_id: int | None = None,
    canary: str | None = None,
    percent: int = 0,
    agents: Sequence[str] = (),
) -> Deployment:
    """Add a deployment, which takes effect when the transaction ends."""
    statement = insert(deployments).values(
        archetype=archetype,
        action=action,
        reason=reason,
        version=version,
        fallback_id=fallback_id,
        canary=canary,
        percent=percent,
        agents=list(agents),
    )
    row = (await db.execute(statement.returning(deployments))).one()
    return Deployment(**row._asdict())
