"""The windows that trajectories are grouped into, and the hours that are waiting to be grouped."""

from collections.abc import Sequence
from datetime import datetime

from pydantic import BaseModel
from sqlalchemy import delete, func, insert, select, update

from babylon_rl.store.database import Connection
from babylon_rl.store.tables import trajectories, ungrouped_hours, windows
from babylon_rl.store.trajectories import Span, in_span


class WindowTotals(BaseModel):
    """What the trajectories of one window add up to."""

    agents: int
    trajectories: int
    actions: int
    min_pnl: float | None
    mean_pnl: float | None
    max_pnl: float | None


class StoredWindow(WindowTotals):
    """A window that has trajectories."""

    start: datetime | None
    """None gathers the trajectories that have no time."""
    hours: int
    closed: bool
    """Whether it may be scored."""


async def total_window(db: Connection, span: Span | None) -> WindowTotals:
    """Add up the trajectories of these hours, or with None those that have no time."""
    column = trajectories.c
    query = select(
        func.count(column.agent_id.distinct()).label("agents"),
        func.count().label("trajectories"),
        func.coalesce(func.sum(column.actions), 0).label("actions"),
        func.min(column.pnl).label("min_pnl"),
        func.avg(column.pnl).label("mean_pnl"),
        func.max(column.pnl).label("max_pnl"),
    )
    return WindowTotals(**(await db.execute(query.where(in_span(span)))).mappings().one())


async def hours_to_group(db: Connection) -> set[datetime | None]:
    """Return the hours whose trajectories have changed since the windows were last grouped."""
    return set(await db.scalars(select(ungrouped_hours.c.hour).distinct()))


async def grouped_length(db: Connection) -> int | None:
    """Return the length in hours of the stored windows, or None if there is no window."""
    hours: int | None = await db.scalar(select(windows.c.hours).limit(1))
    return hours


async def all_windows(db: Connection) -> list[StoredWindow]:
    """Return the stored windows."""
    rows = await db.execute(select(*windows.c[tuple(StoredWindow.model_fields)]))
    return [StoredWindow(**row) for row in rows.mappings()]


async def closed_starts(db: Connection) -> set[datetime | None]:
    """Return the start of each closed window."""
    return set(await db.scalars(select(windows.c.start).where(windows.c.closed)))


async def delete_windows(db: Connection) -> None:
    """Delete every window, so that all can be grouped again at another length."""
    await db.execute(delete(windows))


async def save_grouping(db: Connection, grouped: Sequence[StoredWindow]) -> None:
    """Replace these windows, dropping any that is now empty, and clear the waiting hours."""
    for window in grouped:
        await db.execute(delete(windows).where(windows.c.start == window.start))
        if window.trajectories:
            await db.execute(insert(windows).values(vars(window)))
    await db.execute(delete(ungrouped_hours))


async def close_windows(db: Connection, first_open: datetime) -> list[StoredWindow]:
    """Close the windows that start before this time, and return those that were open until now.

    Later ones are opened again, which matters only after the grace period has been lengthened.
    """
    start, closed = windows.c.start, windows.c.closed
    await db.execute(update(windows).where(closed, start >= first_open).values(closed=False))
    closing = update(windows).where(~closed, start < first_open).values(closed=True)
    rows = await db.execute(closing.returning(windows))
    return [StoredWindow(**row) for row in rows.mappings()]
