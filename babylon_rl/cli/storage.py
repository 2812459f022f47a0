"""Commands for what is kept in blob storage: model versions, and windows of data."""

import asyncio
from pathlib import Path
from typing import Annotated

from typer import Argument

from babylon_rl.cli.app import Invocation, command, group
from babylon_rl.cli.models import MODELS, Version
from babylon_rl.errors import RegistryError
from babylon_rl.store.adapters import adapter_storage
from babylon_rl.store.archives import archive_storage
from babylon_rl.store.database import open_store
from babylon_rl.store.versions import get_version

ARCHIVE = group("archive", "Keep windows of data in storage.")
WindowId = Annotated[str, Argument(help="Such as 2025-01-15T10:00.")]
Target = Annotated[Path, Argument(help="A new or empty folder.")]


@command(under=MODELS)
async def upload(call: Invocation, version: Version) -> None:
    """Copy a version's adapter to storage."""
    from babylon_rl.release import stored_models

    async with open_store(settings := call.settings()) as store:
        await stored_models.upload_model(store, settings, version)
        note = (await get_version(store, version)).view_note
    _done(call, "uploaded", version, note)


@command(under=MODELS)
async def download(call: Invocation, version: Version, folder: Target) -> None:
    """Copy a version from storage, and check it against its manifest."""
    from babylon_rl.models.view_file import load_view

    await asyncio.to_thread(adapter_storage(call.settings()).download, version, folder)
    _done(call, "downloaded", version, load_view(folder).describe())


@command(under=MODELS)
async def stored(call: Invocation) -> None:
    """List the versions in storage."""
    from babylon_rl.release import stored_models

    found = await stored_models.stored_models(call.settings())
    shown = ("version", "archetype", "base_model", "created_at")
    call.out.listing(
        [{name: metadata.get(name) for name in shown} for metadata in found],
        "No version is in storage.",
    )


@command(under=MODELS)
async def latest(call: Invocation) -> None:
    """Name the newest version in storage, whether or not it is live."""
    from babylon_rl.release import stored_models

    found = await stored_models.stored_models(call.settings())
    if not found:
        raise RegistryError("No version is in storage. `babylon-rl models upload` puts one there.")
    call.out.say(str(found[-1].get("version")))
    call.out.result(found[-1])


@command(under=MODELS, name="delete")
async def delete_model(call: Invocation, version: Version) -> None:
    """Delete a version from storage, unless it is live."""
    from babylon_rl.release import stored_models

    async with open_store(settings := call.settings()) as store:
        await stored_models.delete_model(store, settings, version)
    _done(call, "deleted", version)


@command(under=ARCHIVE)
async def save(call: Invocation, window: WindowId) -> None:
    """Archive a window: its records, groups, scores and market outcomes."""
    from babylon_rl.ingestion.archive import Archiver

    async with open_store(settings := call.settings()) as store:
        archiver = Archiver(store, archive_storage(settings), settings.windows, settings.rewards)
        await archiver.archive_window(window)
    _done(call, "archived", window)


@command(under=ARCHIVE)
async def fetch(call: Invocation, window: WindowId, folder: Target) -> None:
    """Copy an archive into a folder that `ingest` can read."""
    from babylon_rl.ingestion.archive_files import fetch_archive

    await asyncio.to_thread(fetch_archive, archive_storage(call.settings()), window, folder)
    _done(call, "fetched", window)


@command(under=ARCHIVE, name="list")
async def list_archives(call: Invocation) -> None:
    """List the archived windows."""
    names = await asyncio.to_thread(archive_storage(call.settings()).names)
    call.out.listing([{"window_id": name} for name in names], "No window is archived.")


@command(under=ARCHIVE, name="delete")
async def delete_archive(call: Invocation, window: WindowId) -> None:
    """Delete an archive. The store keeps its own copy of the records."""
    await asyncio.to_thread(archive_storage(call.settings()).delete, window)
    _done(call, "deleted", window)


def _done(call: Invocation, verb: str, name: str, view_note: str | None = None) -> None:
    call.out.say(f"{verb.capitalize()} {name}. {view_note or ''}".strip())
    call.out.result({verb: name} | ({"prompt_view": view_note} if view_note else {}))
