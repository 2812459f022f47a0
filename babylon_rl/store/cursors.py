"""How far something has been read. A cursor moves in the transaction that uses what was read."""

from typing import Any

from sqlalchemy import delete, insert, select
from sqlalchemy.ext.asyncio import AsyncConnection

from babylon_rl.store.tables import cursors


async def read_cursor(db: AsyncConnection, name: str) -> dict[str, Any]:
    """Return a cursor's position, which is empty if it has never been moved."""
    return await db.scalar(select(cursors.c.position).where(cursors.c.name == name)) or {}


async def move_cursor(db: AsyncConnection, name: str, position: dict[str, Any]) -> None:
    """Store a cursor's new position."""
    await db.execute(delete(cursors).where(cursors.c.name == name))
    await db.execute(insert(cursors).values(name=name, position=position))
