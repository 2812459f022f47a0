"""Finding the inputs in a folder or a bucket."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from pydantic import SecretStr

from babylon_rl.errors import SourceError
from babylon_rl.ingestion.inputs import Input, is_hidden, may_hold_records
from babylon_rl.settings import comma_separated
from babylon_rl.store import bucket

GAME_DATABASE = "postgres:"
"""As a source, the database that DATABASE_URL names."""


def is_database(source: str) -> bool:
    """Tell whether a source is a PostgreSQL database."""
    return source.startswith((GAME_DATABASE, "postgresql:", "postgresql+"))


def choose_sources(
    given: Sequence[str | Path], configured: str | None, database_url: SecretStr | None
) -> list[str]:
    """Resolve the given sources, or else the configured ones, or else the game's database.

    The result may hold the database's password, so it must never be shown.
    """
    named = [str(source) for source in given] or comma_separated(configured)
    if not named and database_url:
        named = [GAME_DATABASE]
    chosen = []
    for source in dict.fromkeys(map(resolve_source, named)):
        if source != GAME_DATABASE:
            chosen.append(source)
        elif database_url:
            chosen.append(database_url.get_secret_value())
        else:
            raise SourceError("DATABASE_URL is not set. Set it to the game's PostgreSQL URL.")
    return chosen


def resolve_source(source: str) -> str:
    """Make a path absolute, and refuse one that is not there."""
    if is_database(source):
        return source
    if re.search(r"(?i)^\w+:/+[^/]*[:@]|password=", source):
        raise SourceError(
            "A source seems to hold a password, so it is not shown. Give a database as a "
            "postgres:// URL, and S3 credentials through the AWS variables."
        )
    if bucket.is_url(source):
        return source
    if "://" in source:
        raise SourceError(
            f"A {source.partition('://')[0]}:// URL is not a source. "
            "Give a file, a folder, an s3:// URL or a postgres:// URL."
        )
    path = os.path.expanduser(source)
    if not os.path.exists(path):
        raise SourceError(f"There is no file or folder {source!r}. Check the path.")
    return os.path.realpath(path)


def list_inputs(source: str, skip: frozenset[Path] = frozenset()) -> Iterator[Input]:
    """Yield a file that is named outright, or the files in a folder that are named like logs."""
    if bucket.is_url(source):
        for url, etag, size in bucket.list_objects(source):
            below = url.removeprefix(source).split("/")
            if url == source or (may_hold_records(below[-1]) and not any(map(is_hidden, below))):
                yield Input(url, etag, size)
    elif os.path.isdir(source):
        yield from _walk(source, {str(path) for path in skip})
    else:
        yield _stamped(source)


def _walk(folder: str, seen: set[str]) -> Iterator[Input]:
    """Walk in order of name, so that which copy of a trajectory comes first is not chance."""
    pending = [folder]
    while pending:
        folder, files, folders = pending.pop(), [], []
        seen.add(os.path.realpath(folder))
        try:
            with os.scandir(folder) as entries:
                for entry in entries:
                    if is_hidden(entry.name):
                        continue
                    if entry.is_dir():
                        folders.append(entry.path)
                    elif may_hold_records(entry.name) and (
                        entry.is_file() or not os.path.exists(entry)
                    ):
                        files.append(entry.path)
        except OSError:
            files.append(folder)  # Reading it will fail too, and it is set aside with the reason.
        yield from map(_stamped, sorted(files))
        unseen = [path for path in folders if os.path.realpath(path) not in seen]
        pending += sorted(unseen, reverse=True)


def _stamped(path: str) -> Input:
    try:
        status = os.stat(path)
    except OSError:
        return Input(path, "")
    # The change time moves even when a copy keeps the size and the modification time.
    return Input(
        path, f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}", status.st_size
    )
