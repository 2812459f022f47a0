"""The files, objects and database rows that were read. Each is read again only if it changes."""

from collections.abc import Sequence
from typing import NamedTuple

from sqlalchemy import delete, func, insert, select, update

from babylon_rl.store.cursors import move_cursor, read_cursor
from babylon_rl.store.database import Connection, among, pages
from babylon_rl.store.tables import inputs

_TOTAL = "records found"
"""The cursor that holds the sum of the inputs' records. A database has an input for each row."""


class InputStamp(NamedTuple):
    """An input as it was when it was last read."""

    name: str
    stamp: str
    """It is empty if the input is to be read again in any case."""
    records: int


async def get_stamps(db: Connection, names: Sequence[str]) -> list[InputStamp]:
    """Return the stamps of those of the inputs that have been read."""
    rows = await db.execute(select(inputs).where(among(db, inputs.c.name, names)))
    return list(map(InputStamp._make, rows))


async def add_stamps(db: Connection, stamps: Sequence[InputStamp]) -> None:
    """Note that these inputs have been read to their end."""
    if stamps:
        await _add_to_total(db, sum(stamp.records for stamp in stamps))
        await db.execute(insert(inputs), [stamp._asdict() for stamp in stamps])


async def delete_stamps(db: Connection, names: Sequence[str]) -> None:
    """Forget that these inputs were read."""
    if stamps := await get_stamps(db, names):
        await _add_to_total(db, -sum(stamp.records for stamp in stamps))
        await db.execute(delete(inputs).where(among(db, inputs.c.name, names)))


async def records_found(db: Connection) -> int:
    """Return how many records all the inputs held when they were last read."""
    total: int | None = (await read_cursor(db, _TOTAL)).get("records")
    if total is None:
        total = await db.scalar(select(func.sum(inputs.c.records)))
    return total or 0


async def outdate_total(db: Connection) -> None:
    """Have the inputs' records added up afresh, after a change that went round this module."""
    await move_cursor(db, _TOTAL, {})


async def _add_to_total(db: Connection, records: int) -> None:
    """Call it before the rows change, since the total may yet have to be counted from them."""
    await move_cursor(db, _TOTAL, {"records": await records_found(db) + records})


async def mark_for_reading(db: Connection, names: Sequence[str]) -> None:
    """Have the next ingest read these inputs even if they have not changed."""
    for page in pages(names):
        await db.execute(update(inputs).where(inputs.c.name.in_(page)).values(stamp=""))


async def has_inputs_outside(db: Connection, folder: str) -> bool:
    """Tell whether anything was read that is not in a folder."""
    elsewhere = ~inputs.c.name.startswith(f"{folder}/", autoescape=True)
    return await db.scalar(select(inputs.c.name).where(elsewhere).limit(1)) is not None
