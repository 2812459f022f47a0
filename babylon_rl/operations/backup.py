"""Backing a home up while runs write to it, and restoring it.

A backup is a folder in the layout of a home, with the store as a SQLite file whatever it was, and
a manifest of SHA-256 sums. It appears under its name only once it is whole.
"""

import asyncio
import shutil
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from pydantic import BaseModel

from babylon_rl.errors import SettingsError, StoreError
from babylon_rl.settings import Settings
from babylon_rl.store.adapters import adapter_storage
from babylon_rl.store.archives import archive_storage
from babylon_rl.store.artifacts import (
    MANIFEST,
    ArtifactStore,
    appearing,
    check_manifest,
    write_manifest,
)
from babylon_rl.store.blobs import FolderBlobs
from babylon_rl.store.copying import copy_store, require_empty
from babylon_rl.store.database import Store, connected
from babylon_rl.store.permissions import share_adapter
from babylon_rl.store.versions import VersionSummary, served_name, version_summaries
from babylon_rl.training.job import job_folders


class BackupReport(BaseModel):
    """What a backup holds, or what a restore put in place."""

    path: Path
    rows: int
    versions: int
    without_adapter: list[str]
    """The versions whose adapters were not in the home: pruned, or only in storage."""
    warnings: list[str]


async def back_up(store: Store, settings: Settings, target: Path) -> BackupReport:
    """Copy the store as it stands at one moment, with its adapters, reports and local storage."""
    with appearing(target) as folder:
        folder.chmod(0o700)
        # Storage comes first, so that it holds nothing that the copy of the store lacks.
        warnings = await asyncio.to_thread(_copy_storage, settings, folder / "storage")
        async with _sqlite_store(folder, settings) as copy:
            rows = await copy_store(store, copy)
            versions = await version_summaries(copy)
        # An adapter is in place before its version is committed, and never changes.
        missing = await asyncio.to_thread(_copy_files, store.home, folder, versions)
        await asyncio.to_thread(write_manifest, folder)
    return BackupReport(
        path=target, rows=rows, versions=len(versions), without_adapter=missing, warnings=warnings
    )


async def restore(store: Store, settings: Settings, backup: Path) -> BackupReport:
    """Fill an empty store from a backup, and add to the home the files that it lacks."""
    if not (backup / MANIFEST).is_file() or not (backup / "store.db").is_file():
        raise SettingsError(f"{backup} is not a backup. Name a folder that `backup` wrote.")
    async with store.read() as db:
        await require_empty(db)
    await asyncio.to_thread(check_manifest, backup)
    try:
        # Opening a store migrates it, so that is done to a copy.
        with TemporaryDirectory(dir=store.home, prefix=".") as scratch:
            await asyncio.to_thread(shutil.copyfile, backup / "store.db", Path(scratch, "store.db"))
            async with _sqlite_store(Path(scratch), settings) as saved:
                versions = await version_summaries(saved)
                missing = await asyncio.to_thread(_restore_files, backup, settings, versions)
                rows = await copy_store(saved, store)
    except OSError as error:
        raise StoreError(
            f"Cannot restore {backup}: {error}. Check the disk's space and rights, and try again."
        ) from error
    warnings = await asyncio.to_thread(_later_versions, settings, versions)
    return BackupReport(
        path=backup, rows=rows, versions=len(versions), without_adapter=missing, warnings=warnings
    )


def _sqlite_store(home: Path, settings: Settings) -> AbstractAsyncContextManager[Store]:
    return connected(Store(home, None, settings.lease_seconds))


def _copy_storage(settings: Settings, target: Path) -> list[str]:
    """Copy the home's own storage, and return a warning for each part that failed its check."""
    if settings.storage.url:
        return []
    warnings = []
    for storage in (archive_storage(settings), adapter_storage(settings)):
        for name in storage.names():
            try:
                storage.download(name, target / storage.prefix / name)
            except StoreError as error:
                warnings.append(f"{name} was left out, and may have been changing: {error}")
    return warnings


def _copy_files(source: Path, target: Path, versions: Sequence[VersionSummary]) -> list[str]:
    """Copy the reports and the adapters that the target lacks. Return those that neither has."""
    for report in source.glob("reports/*.*"):
        with suppress(FileNotFoundError):  # It has just been pruned.
            shutil.copy2(report, target / "reports")
    for model in versions:
        adapter = source / model.folder
        if adapter.is_dir() and not (target / model.folder).exists():
            with appearing(target / model.folder) as copy:
                shutil.copytree(adapter, copy, dirs_exist_ok=True)
            share_adapter(target / model.folder)
    return [model.version for model in versions if not (target / model.folder).exists()]


def _restore_files(
    backup: Path, settings: Settings, versions: Sequence[VersionSummary]
) -> list[str]:
    # Batches will get the ids of those that were lost, and must not resume from their checkpoints.
    for folder in job_folders(settings.for_job()):
        shutil.rmtree(folder)
    for storage in (archive_storage(settings), adapter_storage(settings)):
        saved = ArtifactStore(FolderBlobs(backup / "storage"), storage.prefix)
        for name in saved.names():
            if not storage.holds(name):
                folder = backup / "storage" / storage.prefix / name
                storage.upload(name, folder, saved.metadata(name))
    return _copy_files(backup, settings.home, versions)


def _later_versions(settings: Settings, versions: Sequence[VersionSummary]) -> list[str]:
    """Warn of versions in storage that are newer than the backup, whose names will be reused."""
    known = {served_name(model.folder) for model in versions}
    storage = adapter_storage(settings)
    return [
        f"Storage holds {name}, which the backup does not know, and a new version will need its "
        "name. Keep it with `babylon-rl models download`, and then run "
        f"`babylon-rl models delete {name}`."
        for name in storage.names()
        if storage.metadata(name).get("served_name") not in known
    ]
