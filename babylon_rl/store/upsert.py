"""Writing rows that may be there already."""

from collections.abc import Iterable, Sequence
from typing import Any

from sqlalchemy import Table, func, or_, true
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.ext.asyncio import AsyncConnection


async def upsert(
    db: AsyncConnection, table: Table, rows: Iterable[dict[str, Any]], key: Sequence[str] = ()
) -> Sequence[Any]:
    """Insert or update rows by `key`, or by the primary key, and return those that changed.

    Of two rows with one key the later is kept, unless its `updated_at` is older.
    """
    key = key or table.primary_key.columns.keys()
    latest: dict[tuple[Any, ...], dict[str, Any]] = {}
    for row in rows:
        identity = tuple(row[name] for name in key)
        if not _is_older(row, latest.get(identity, row)):
            latest[identity] = row
    if not latest:
        return []
    dialect: Any = postgresql if db.dialect.name == "postgresql" else sqlite
    statement = dialect.insert(table)
    new = {name: statement.excluded[name] for name in row if name not in key}
    if new:
        differs = or_(*(table.c[name].is_distinct_from(value) for name, value in new.items()))
        if "updated_at" in new:
            differs &= func.coalesce(new["updated_at"] >= table.c.updated_at, true())
        statement = statement.on_conflict_do_update(index_elements=key, set_=new, where=differs)
    else:
        statement = statement.on_conflict_do_nothing(index_elements=key)
    return (await db.execute(statement.returning(table), list(latest.values()))).all()


def _is_older(row: dict[str, Any], other: dict[str, Any]) -> bool:
    time, other_time = row.get("updated_at"), other.get("updated_at")
    return bool(time and other_time and time < other_time)
