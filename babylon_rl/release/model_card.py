"""A version's model card, in the Hub's form. It quotes no prompt and names no agent."""

from pathlib import Path
from typing import Any

import yaml
from jinja2 import Environment, PackageLoader, StrictUndefined

from babylon_rl.evaluation.report import player_names
from babylon_rl.models.hub import recorded_revision
from babylon_rl.models.view_file import VIEW_FILE, load_view
from babylon_rl.store.batches import describe_batch
from babylon_rl.store.database import Store
from babylon_rl.store.versions import ModelVersion, lineage_of

_SETTINGS_SHOWN = ("mode", "lora_rank", "lora_alpha", "learning_rate", "max_sample_tokens", "seed")
_LINEAGE_SHOWN = 50


async def model_card(store: Store, model: ModelVersion, *, is_merged: bool) -> str:
    """Return the text of a version's README.md: its lineage, data, results and prompt view."""
    lineage = await lineage_of(store, model)
    shown = [
        (each, await describe_batch(store, each.batch_id)) for each in lineage[:_LINEAGE_SHOWN]
    ]
    is_folder = Path(model.base_model).is_absolute()
    training = model.settings["training"]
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
