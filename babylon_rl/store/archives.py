"""Archived windows in blob storage, under `training-data/<window>/`."""

from babylon_rl.settings import Settings
from babylon_rl.store.artifacts import ArtifactStore
from babylon_rl.store.blobs import open_blobs


def archive_storage(settings: Settings) -> ArtifactStore:
    """Open the part of blob storage that holds archived windows."""
    return ArtifactStore(open_blobs(settings), "training-data")
