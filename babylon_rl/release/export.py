"""Taking a version out of the registry, as an adapter or as merged weights, with a model card."""

import json
import shutil
from pathlib import Path
from typing import Any

import yaml
from jinja2 import Environment, PackageLoader, StrictUndefined
from pydantic import BaseModel

from babylon_rl.evaluation.players import Model
from babylon_rl.evaluation.report import player_names
from babylon_rl.models.chat import TEMPLATE_OPTIONS
from babylon_rl.models.hub import recorded_revision
from babylon_rl.models.view_file import VIEW_FILE, load_view
from babylon_rl.progress import in_thread
from babylon_rl.release.trader import RULES_FILE
from babylon_rl.rewards.forecasts import FORECASTER_FILE
from babylon_rl.settings import BenchmarkSettings
from babylon_rl.store.adapters import fetch_adapter
from babylon_rl.store.artifacts import appearing
from babylon_rl.store.batches import describe_batch
from babylon_rl.store.blobs import BlobSettings
from babylon_rl.store.database import Store
from babylon_rl.store.versions import ModelVersion, get_version, lineage_of

_ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")
_SETTINGS_SHOWN = ("mode", "lora_rank", "lora_alpha", "learning_rate", "max_sample_tokens", "seed")
_LINEAGE_SHOWN = 50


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
        if Model.of(model).forecaster():
            (folder / RULES_FILE).write_text(json.dumps(model.settings["rules"], indent=2))
        rounding = await in_thread(_write_weights, model, folder, merge_as)
    return ExportedModel(
        version=version,
        path=target,
        files=sorted(path.name for path in target.iterdir()),
        prompt_view=load_view(target).describe(),
        rounding=rounding,
    )


def _write_weights(model: ModelVersion, folder: Path, merge_as: str | None) -> float | None:
    for name in (VIEW_FILE, FORECASTER_FILE):
        if (model.adapter_path / name).exists():
            shutil.copyfile(model.adapter_path / name, folder / name)
    if merge_as is None:
        for name in _ADAPTER_FILES:
            shutil.copyfile(model.adapter_path / name, folder / name)
        return None
    from babylon_rl.models.merging import save_merged  # An adapter is exported without torch.

    rounding = save_merged(model.base_model, model.adapter_path, folder, merge_as)
    for weights in folder.glob("*.safetensors"):  # safetensors makes them private.
        shutil.copymode(folder / "README.md", weights)
    return rounding


async def model_card(store: Store, model: ModelVersion, *, is_merged: bool) -> str:
    """Return a version's README.md, in the Hub's form. It quotes no prompt and names no agent."""
    lineage = await lineage_of(store, model)
    shown = [
        (each, await describe_batch(store, each.batch_id)) for each in lineage[:_LINEAGE_SHOWN]
    ]
    is_folder = Path(model.base_model).is_absolute()
    training, limit = model.settings["training"], model.settings["benchmark"]["max_reply_tokens"]
    environment = Environment(
        loader=PackageLoader(__package__, "."),
        undefined=StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    return environment.get_template("model_card.md").render(
        metadata=yaml.safe_dump(_metadata(model, is_merged, is_folder), sort_keys=False).strip(),
        model=model,
        is_merged=is_merged,
        base=Path(model.base_model).name if is_folder else model.base_model,
        revision=recorded_revision(model.adapter_path),
        lineage=shown,
        earlier=len(lineage) - len(shown),
        settings={name: training[name] for name in _SETTINGS_SHOWN},
        players=_players(model),
        view=load_view(model.adapter_path),
        view_file=VIEW_FILE,
        template_options=TEMPLATE_OPTIONS,
        reply_tokens=BenchmarkSettings(max_reply_tokens=limit).reply_tokens,
        forecaster_file=Model.of(model).forecaster() and FORECASTER_FILE,
    )


def _metadata(model: ModelVersion, is_merged: bool, is_folder: bool) -> dict[str, Any]:
    """Return the card's front matter. The Hub refuses a base model that is not one of its own."""
    metadata = {
        "library_name": "transformers" if is_merged else "peft",
        "pipeline_tag": "text-generation",
        "tags": ["babylon-rl", "trading-agent", "lora"],
    }
    relation = "finetune" if is_merged else "adapter"
    base = {"base_model": model.base_model, "base_model_relation": relation}
    return metadata if is_folder else base | metadata


def _players(model: ModelVersion) -> dict[str, dict[str, Any]]:
    """Return the figures of each player in the version's latest trial, by the player's name."""
    trial = model.benchmark
    if not trial:
        return {}
    names = player_names(trial["evidence"], model.version, trial["incumbent_version"])
    summary = trial["summary"]
    return {name: summary[player] for player, name in names.items() if player in summary}
