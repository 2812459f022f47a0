"""A version's ancestors, its children and its own past, without reading every other version."""

from pydantic import BaseModel
from sqlalchemy import select

from babylon_rl.store.database import Connection
from babylon_rl.store.deployments import Deployment
from babylon_rl.store.states import Standing, Transition, read_standing
from babylon_rl.store.tables import deployments, transitions, versions

_MOST_ANCESTORS = 24


class Lineage(BaseModel):
    """Where a version comes from, what came of it, and what happened to it."""

    ancestors: list[Standing]
    """The nearest 24, oldest first."""
    children: list[str]
    transitions: list[Transition]
    deployments: list[Deployment]
    """Those after which it was live or a canary."""


async def read_lineage(db: Connection, version: str) -> Lineage:
    """Return the lineage of a version that exists."""
    line = [await read_standing(db, version)]
    while (parent := line[0].parent) and len(line) <= _MOST_ANCESTORS:
        line.insert(0, await read_standing(db, parent))
    children = select(versions.c.version).where(versions.c.parent == version)
    moves = select(transitions).where(transitions.c.version == version).order_by(transitions.c.id)
    serves = (deployments.c.version == version) | (deployments.c.canary == version)
    served = select(deployments).where(serves).order_by(deployments.c.id)
    return Lineage(
        ancestors=line[:-1],
        children=list(await db.scalars(children.order_by(versions.c.batch_id))),
        transitions=[Transition(**row) for row in (await db.execute(moves)).mappings()],
        deployments=[Deployment(**row) for row in (await db.execute(served)).mappings()],
    )
