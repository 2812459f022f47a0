"""Making a version ready to serve, before any traffic moves to it."""

import asyncio
from contextlib import closing

from babylon_rl.errors import RegistryError
from babylon_rl.gateway.adapters import load_on
from babylon_rl.models.backend import prove_effect
from babylon_rl.models.hub import revision_to_serve
from babylon_rl.models.vllm import Vllm
from babylon_rl.release.settings import ReleaseSettings
from babylon_rl.store.adapters import fetch_adapter
from babylon_rl.store.versions import ModelVersion


async def make_ready(model: ModelVersion, settings: ReleaseSettings) -> None:
    """Load a version on every replica and prove that it takes effect, or raise.

    A loaded adapter gets no traffic until a deployment says so.
    """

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


def _prove_here(model: ModelVersion, settings: ReleaseSettings) -> None:
    from babylon_rl.models.local import LocalModel

    revision = revision_to_serve(model.base_model, model.adapter_path, settings.training)
    local = LocalModel(model.base_model, settings.hardware, revision=revision)
    local.load(model.version, model.adapter_path)
    prove_effect(local, model.version)
