"""Model versions in blob storage, under `models/<version>/`."""

import asyncio
import shutil
from typing import Any

from babylon_rl.errors import RegistryError, StoreError
from babylon_rl.settings import Settings
from babylon_rl.store.adapters import adapter_storage
from babylon_rl.store.database import Store
from babylon_rl.store.deployments import current_routes
from babylon_rl.store.versions import ModelVersion, get_version


async def upload_model(store: Store, settings: Settings, version: str) -> None:
    """Copy a version's adapter to storage, with its metadata."""
    model = await get_version(store, version)
    storage = adapter_storage(settings)
    if not model.has_adapter:
        raise RegistryError(
            f"The adapter of {version} is missing from {model.adapter_path}. Restore it."
        )
    if await asyncio.to_thread(storage.holds, version):
        _must_be_ours(await asyncio.to_thread(storage.metadata, version), model)
    shown = (
        "version",
        "parent",
        "archetype",
        "base_model",
        "trajectories",
        "served_name",
        "created_at",
    )
    metadata = {name: getattr(model, name) for name in (*shown, "settings")}
    metadata |= {"prompt_view": model.view_note} if model.view_note else {}
    await asyncio.to_thread(storage.upload, version, model.adapter_path, metadata)


async def stored_models(settings: Settings) -> list[dict[str, Any]]:
    """Return the metadata of each version in storage, oldest first."""
    storage = adapter_storage(settings)
    found = await asyncio.to_thread(lambda: [storage.metadata(name) for name in storage.names()])
    return sorted(found, key=lambda metadata: str(metadata.get("created_at")))


async def delete_model(store: Store, settings: Settings, version: str) -> None:
    """Delete a version from storage, unless it is serving agents."""
    if any(version in route.serving for route in (await current_routes(store)).values()):
        raise RegistryError(f"{version} is live. Roll it back, or deploy another, first.")
    await asyncio.to_thread(adapter_storage(settings).delete, version)


async def forget_model(settings: Settings, model: ModelVersion) -> None:
    """Delete an adapter from storage and then from this machine. The registry keeps its row."""
    storage = adapter_storage(settings)

    def forget() -> None:
        stored = storage.metadata(model.version) if storage.holds(model.version) else {}
        if stored.get("served_name") == model.served_name:
            storage.delete(model.version)
        shutil.rmtree(model.adapter_path)

    await asyncio.to_thread(forget)


def _must_be_ours(metadata: dict[str, Any], model: ModelVersion) -> None:
    if metadata.get("served_name") != model.served_name:
        raise StoreError(
            f"Storage holds another model named {model.version}. "
            "Give each home a storage.url of its own."
        )
