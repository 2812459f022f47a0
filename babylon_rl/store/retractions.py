"""What has been taken back, noted outside the store, so that restoring a backup does not undo it.

Each forgotten agent and each distrusted version is an empty file under `retractions/`, in storage
and in every backup that the store has made. So it is known even when the store has been lost.
"""

import asyncio
import logging
import os
from collections.abc import Collection, Set
from pathlib import Path
from tempfile import NamedTemporaryFile

from sqlalchemy import select

from babylon_rl.errors import BabylonError
from babylon_rl.store.artifacts import MANIFEST
from babylon_rl.store.blobs import Blobs, BlobSettings, FolderBlobs, open_blobs
from babylon_rl.store.cursors import move_cursor, read_cursor
from babylon_rl.store.database import Store
from babylon_rl.store.forgotten import read_forgotten
from babylon_rl.store.states import DISTRUSTED, SERVING
from babylon_rl.store.tables import versions
from babylon_rl.store.versions import served_name

logger = logging.getLogger(__name__)

_FOLDER = "retractions"
_CURSOR = "backups"


async def remember_backup(store: Store, folder: Path) -> None:
    """Note where a backup is, so that it is told of what is taken back from now on."""
    async with store.write() as db:
        await move_cursor(db, _CURSOR, await read_cursor(db, _CURSOR) | {str(folder): True})


async def known_backups(store: Store) -> list[Path]:
    """Return where the store's backups were made, whether or not they are still there."""
    async with store.read() as db:
        return list(map(Path, await read_cursor(db, _CURSOR)))


async def record_retractions(store: Store, settings: BlobSettings) -> None:
    """Bring the notes in storage and in the backups up to date. A failure is only logged."""
    async with store.read() as db:
        rows = (await db.execute(select(*versions.c["folder", "state"]))).all()
        retracted = (await read_forgotten(db)).pseudonyms
    retracted |= {served_name(Path(row.folder)) for row in rows if row.state in DISTRUSTED}
    trusted_again = {served_name(Path(row.folder)) for row in rows if row.state in SERVING}
    backups = [path for path in await known_backups(store) if os.path.exists(path / MANIFEST)]
    for blobs in (*map(FolderBlobs, backups), open_blobs(settings)):
        try:
            await asyncio.to_thread(_update, blobs, retracted, trusted_again)
        except BabylonError as error:
            logger.warning("A restored backup may not know of this change. %s", error)


def read_retractions(places: Collection[Blobs]) -> set[str]:
    """Return the agents' pseudonyms and the versions' served names that any of these notes."""
    return {name.removeprefix(f"{_FOLDER}/") for blobs in places for name in blobs.names(_FOLDER)}


def _update(blobs: Blobs, retracted: Set[str], trusted_again: Set[str]) -> None:
    noted = read_retractions([blobs])
    with NamedTemporaryFile() as empty:
        for name in retracted - noted:
            blobs.put(f"{_FOLDER}/{name}", Path(empty.name))
    for name in trusted_again & noted:
        blobs.delete(f"{_FOLDER}/{name}")
