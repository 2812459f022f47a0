"""Taking a version out of the registry, as an adapter or as merged weights, with a model card."""

import shutil
from pathlib import Path

from pydantic import BaseModel

from babylon_rl.models.view_file import VIEW_FILE, load_view
from babylon_rl.progress import in_thread
from babylon_rl.release.model_card import model_card
from babylon_rl.store.adapters import fetch_adapter
from babylon_rl.store.artifacts import appearing
from babylon_rl.store.blobs import BlobSettings
from babylon_rl.store.database import Store
from babylon_rl.store.versions import ModelVersion, get_version

_ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")


class ExportedModel(BaseModel):
    """What was exported, and where."""

    version: str
    path: Path
    files: list[str]
    prompt_view: str | None
    """What someone who serves it must know, if it was trained on shortened prompts."""
    rounding: float | None
    """For merged weights, the most that a token's probability differs from the adapter's."""


async def export_model(
    store: Store, settings: BlobSettings, version: str, target: Path, merge_as: str | None = None
) -> ExportedModel:
    """Write a version to a new folder: its adapter or, given a dtype, merged weights."""
    model = await get_version(store, version)
    await in_thread(fetch_adapter, model, settings)
    with appearing(target) as folder:
        card = await model_card(store, model, is_merged=merge_as is not None)
        (folder / "README.md").write_text(card, encoding="utf-8")
        rounding = await in_thread(_write_weights, model, folder, merge_as)
    return ExportedModel(
        version=version,
        path=target,
        files=sorted(path.name for path in target.iterdir()),
        prompt_view=load_view(target).describe(),
        rounding=rounding,
    )


def _write_weights(model: ModelVersion, folder: Path, merge_as: str | None) -> float | None:
    if (model.adapter_path / VIEW_FILE).exists():
        shutil.copyfile(model.adapter_path / VIEW_FILE, folder / VIEW_FILE)
    if merge_as is None:
        for name in _ADAPTER_FILES:
            shutil.copyfile(model.adapter_path / name, folder / name)
        return None
    from babylon_rl.models.merging import save_merged  # An adapter is exported without torch.

    rounding = save_merged(model.base_model, model.adapter_path, folder, merge_as)
    for weights in folder.glob("*.safetensors"):  # safetensors makes them private.
        shutil.copymode(folder / "README.md", weights)
    return rounding
