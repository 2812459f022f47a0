"""Writing a world's tables to a folder or to PostgreSQL, and never among a real game's rows."""

import json
from datetime import datetime
from importlib.resources import files
from pathlib import Path
from typing import Any

import asyncpg

from babylon_rl.errors import SettingsError
from babylon_rl.sim.live.play import Play
from babylon_rl.store.postgres import Postgres

_PLAYERS = "User"
"""A table that every real game has, even before it has any rows, and that we never make."""


def write_folder(played: Play, folder: Path, *, replace: bool = False) -> None:
    """Write each table as `<name>.jsonl`. Unless it may `replace` them, none may be there yet."""
    paths = {name: folder / f"{name}.jsonl" for name in played.tables}
    try:
        if not replace and (taken := [path.name for path in paths.values() if path.exists()]):
            raise SettingsError(
                f"{folder} already holds {taken[0]}, which may be a real game's. "
                "Choose a new folder, or empty this one."
            )
        folder.mkdir(parents=True, exist_ok=True)
        for name, rows in played.tables.items():
            with paths[name].open("w", encoding="utf-8") as file:
                file.writelines(json.dumps(row, default=as_iso) + "\n" for row in rows)
    except OSError as error:
        raise SettingsError(
            f"Cannot write logs to {folder}: {error.strerror}. Choose a folder that can be written."
        ) from error


async def write_database(played: Play, database: Postgres) -> None:
    """Create the game's tables and fill them, in one transaction."""
    schema = files(__package__).joinpath("tables.sql").read_text(encoding="utf-8")
    async with database.driver_transaction() as db:
        if database.schema:
            use_schema = "SELECT set_config('search_path', quote_ident($1), true)"
            await db.execute(use_schema, database.schema)
        if sign := await _sign_of_a_game(db, list(played.tables)):
            raise SettingsError(
                f"{database.name} {sign}, so it may be a real game's, and nothing was written. "
                "Create an empty database, and give its URL."
            )
        await db.execute(schema)
        for name, rows in played.tables.items():
            if rows:
                columns = list(rows[0])
                records = ([_as_stored(row[column]) for column in columns] for row in rows)
                await db.copy_records_to_table(name, records=records, columns=columns)


async def _sign_of_a_game(db: asyncpg.Connection, names: list[str]) -> str | None:
    for name in (*names, _PLAYERS):
        if await db.fetchval("SELECT to_regclass(quote_ident($1)) IS NULL", name):
            continue
        if name == _PLAYERS:
            return f'has a "{name}" table'
        if await db.fetchval(f'SELECT true FROM "{name}" LIMIT 1'):
            return f'already has rows in "{name}"'
    return None


def as_iso(time: datetime) -> str:
    """Write a time as the game does in JSON."""
    return time.isoformat(timespec="milliseconds").replace("+00:00", "Z")


def _as_stored(value: Any) -> Any:
    """Drop a time's zone, since the game's columns hold UTC without one."""
    return value.replace(tzinfo=None) if isinstance(value, datetime) else value
