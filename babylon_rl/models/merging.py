"""Merging an adapter into its base model, as weights that need neither PEFT nor this package."""

import json
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig, PreTrainedConfig
from transformers.utils.hub import cached_file

from babylon_rl.errors import ModelError
from babylon_rl.game.chat import Prompt
from babylon_rl.models.hub import recorded_revision
from babylon_rl.models.loading import load_adapter, load_base
from babylon_rl.settings import HardwareSettings

_PROBE = Prompt("You trade in prediction markets.", "Will it rain? YES: 40% | NO: 60%. Your move.")


def save_merged(base_model: str, adapter: Path, folder: Path, dtype: str) -> float:
    """Write the merged weights and the tokenizer, and return how far rounding moved the model.

    That is the greatest change in any token's probability, over one short prompt.
    """
    revision = recorded_revision(adapter)
    base, chat = load_base(base_model, HardwareSettings(dtype="float32"), revision=revision)
    adapted = load_adapter(base, adapter).eval()
    tokens_1T = torch.tensor([chat.encode_prompt(_PROBE)])
    before_TV = _probabilities(adapted, tokens_1T)
    try:
        merged: Any = adapted.merge_and_unload(safe_merge=True).to(getattr(torch, dtype))
    except ValueError as error:
        raise ModelError(f"Cannot merge {adapter}: {error}. Export it as an adapter.") from error
    # The base model's own may sample, penalise a repeated id, or run on past a reply's end.
    merged.generation_config = GenerationConfig(
        eos_token_id=sorted(chat.stop_token_ids), pad_token_id=chat.eos_token_id
    )
    merged.save_pretrained(folder)
    _keep_older_keys(folder / "config.json", base_model, revision)
    chat.tokenizer.save_pretrained(folder)
    # transformers no longer saves SentencePiece's own file, which llama.cpp's converter reads.
    with suppress(OSError):
        if original := cached_file(base_model, "tokenizer.model", revision=revision):
            shutil.copyfile(original, folder / "tokenizer.model")
    return (_probabilities(merged, tokens_1T) - before_TV).abs().max().item()


def _keep_older_keys(config: Path, base_model: str, revision: str | None) -> None:
    """Put back the base's keys that transformers 5 renames, for whatever could read the base.

    Without `rope_theta`, transformers 4 takes 10,000 and says nothing.
    """
    original, _ = PreTrainedConfig.get_config_dict(base_model, revision=revision)
    original.pop("_commit_hash", None)
    saved = json.loads(config.read_text())
    config.write_text(json.dumps(original | saved | {"torch_dtype": saved["dtype"]}, indent=2))


@torch.no_grad()
def _probabilities(model: torch.nn.Module, tokens_1T: torch.Tensor) -> torch.Tensor:
    logits_TV: torch.Tensor = model(input_ids=tokens_1T).logits[0]
    return logits_TV.float().softmax(-1)
