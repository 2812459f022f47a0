"""Adapters in blob storage, under `models/<version>/`, for machines that did not train them."""

from babylon_rl.errors import RegistryError
from babylon_rl.store.artifacts import ArtifactStore
from babylon_rl.store.blobs import BlobSettings, open_blobs
from babylon_rl.store.permissions import share_adapter
from babylon_rl.store.versions import ModelVersion


def adapter_storage(settings: BlobSettings) -> ArtifactStore:
    """Open the part of blob storage that holds adapters."""
    return ArtifactStore(open_blobs(settings), "models")


def is_available(model: ModelVersion, settings: BlobSettings) -> bool:
    """Tell whether a version's adapter is on this machine or in storage."""
    if model.has_adapter:
        return True
    storage = adapter_storage(settings)
    if not storage.holds(model.version):
        return False
    return storage.metadata(model.version).get("served_name") == model.served_name


def fetch_adapter(model: ModelVersion, settings: BlobSettings) -> None:
    """Download a version's adapter from storage, unless this machine has it, and share it."""
    if not is_available(model, settings):
        raise RegistryError(
            f"The adapter of {model.version} is missing from {model.adapter_path}. "
            "Restore it, or deploy another version."
        )
    if not model.has_adapter:
        adapter_storage(settings).download(model.version, model.adapter_path)
    share_adapter(model.adapter_path)
