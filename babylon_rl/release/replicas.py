"""Making a version ready to serve, before any traffic moves to it."""

import asyncio
from contextlib import closing

from babylon_rl.errors import RegistryError
from babylon_rl.models.backend import prove_effect
from babylon_rl.models.vllm import Vllm
from babylon_rl.release.registry import ModelVersion
from babylon_rl.settings import Settings
from babylon_rl.store.artifacts import ArtifactStore
from babylon_rl.store.blobs import open_blobs


def model_shelf(settings: Settings) -> ArtifactStore:
    return ArtifactStore(open_blobs(settings), "models")


def can_be_had(model: ModelVersion, settings: Settings) -> bool:
    if model.has_adapter:
        return True
    shelf = model_shelf(settings)
    is_stored = shelf.holds(model.version)
    return is_stored and shelf.metadata(model.version).get("served_name") == model.served_name


def fetch_adapter(model: ModelVersion, settings: Settings) -> None:
    """From storage, if this machine does not have it."""
    if model.has_adapter:
        return
    if not can_be_had(model, settings):
        raise RegistryError(
            f"The adapter of {model.version} is missing from {model.adapter_path}. "
            "Restore it, or deploy another version."
        )
    model_shelf(settings).download(model.version, model.adapter_path)


def load_on(replica: Vllm, model: ModelVersion) -> None:
    replica, _ = replica.select(model.base_model)
    replica.load(model.served_name, model.adapter_path)
    prove_effect(replica, model.served_name, model.version)


async def make_ready(model: ModelVersion, settings: Settings) -> None:
    """Raises if any replica refuses. A loaded adapter gets no traffic until the store says so."""

    def load(url: str) -> None:
        with closing(Vllm(url, settings)) as replica:
            load_on(replica, model)

    await asyncio.to_thread(fetch_adapter, model, settings)
    if model.adapter_bytes > settings.serve.adapter_bytes:
        raise RegistryError(
            f"{model.version} does not fit in what serve.memory_gb leaves beside the base model. "
            "Raise it, or correct serve.tier and serve.quantisation."
        )
    if not settings.vllm.urls and model.verdict is None:  # A trial would have proved it.
        await asyncio.to_thread(_prove_here, model, settings)
    await asyncio.gather(*(asyncio.to_thread(load, url) for url in settings.vllm.urls))


def _prove_here(model: ModelVersion, settings: Settings) -> None:
    from babylon_rl.models.local import LocalModel

    local = LocalModel(model.base_model, settings.hardware)
    local.load(model.version, model.adapter_path)
    prove_effect(local, model.version)
