"""The files, objects and database rows that were read. Each is read again only if it changes."""

from collections.abc import Sequence
from typing import NamedTuple

from sqlalchemy import bindparam, delete, insert, select, update

from babylon_rl.store.database import Connection, pages
from babylon_rl.store.tables import inputs

_BY_NAME = select(inputs).where(inputs.c.name.in_(bindparam("names", expanding=True)))


class InputStamp(NamedTuple):
    """An input as it was when it was last read."""

    name: str
    stamp: str
    """It is empty if the input is to be read again in any case."""
    records: int


async def get_stamps(db: Connection, names: Sequence[str]) -> list[InputStamp]:
    """Return the stamps of those of the inputs that have been read."""
    stamps: list[InputStamp] = []
    for page in pages(names, 5000):
        stamps += map(InputStamp._make, await db.execute(_BY_NAME, {"names": page}))
    return stamps


async def add_stamps(db: Connection, stamps: Sequence[InputStamp]) -> None:
    """Note that these inputs have been read to their end."""
    if stamps:
        await db.execute(insert(inputs), [stamp._asdict() for stamp in stamps])


async def delete_stamps(db: Connection, names: Sequence[str]) -> None:
    """Forget that these inputs were read."""
    for page in pages(names):
        await db.execute(delete(inputs).where(inputs.c.name.in_(page)))


async def mark_for_reading(db: Connection, names: Sequence[str]) -> None:
    """Have the next ingest read these inputs even if they have not changed."""
    for page in pages(names):
        await db.execute(update(inputs).where(inputs.c.name.in_(page)).values(stamp=""))


async def has_inputs_outside(db: Connection, folder: str) -> bool:
    """Tell whether anything was read that is not in a folder."""
    elsewhere = ~inputs.c.name.startswith(f"{folder}/", autoescape=True)
    return await db.scalar(select(inputs.c.name).where(elsewhere).limit(1)) is not None
