"""The model that is being trained: frozen base weights under a LoRA adapter."""

import math
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

from peft import LoraConfig, PeftModel, get_peft_model
from transformers import GradientCheckpointingLayer, PreTrainedModel

from babylon_rl.game.views import PromptView
from babylon_rl.models.chat import ChatFormat
from babylon_rl.models.hub import pin_revision, recorded_revision
from babylon_rl.models.loading import load_adapter, load_base, load_chat_format
from babylon_rl.models.prefix_tree.decoder import can_pack
from babylon_rl.models.prefix_tree.selection import candidates, select_attention
from babylon_rl.models.prepacking import prepack
from babylon_rl.models.view_file import save_view
from babylon_rl.settings import HardwareSettings, JobSettings, TrainingSettings
from babylon_rl.training.ranks import Ranks
from babylon_rl.training.sharding import model_without_weights, shard

_ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
_NOT_TEXT = r".*(vision|audio|multi_modal).*"


@dataclass(frozen=True)
class Learner:
    """A model with the adapter that is being trained, and the way that it is prompted."""

    model: PreTrainedModel
    adapter: PeftModel
    chat: ChatFormat
    view: PromptView = field(default_factory=PromptView)
    attention_kernel: str | None = None
    """The name of the fast path's kernel. None on the slow path."""

    @property
    def is_base(self) -> bool:
        """Tell whether the adapter changes nothing yet, as before a new one's first step."""
        weights = self.model.named_parameters()
        return not any(weight.any() for name, weight in weights if "lora_B" in name)

    def train_only_the_top(self, share: float) -> None:
        """Freeze the adapter below this share of the layers, where the backward pass then ends."""
        layers = [
            module
            for module in self.model.get_decoder().modules()
            if isinstance(module, GradientCheckpointingLayer)
        ]
        for layer in layers[: len(layers) - math.ceil(share * len(layers))]:
            layer.requires_grad_(False)

    def save(self, folder: Path) -> None:
        """Save the adapter and its prompt view. One rank can do so while the base is sharded."""
        weights = self.adapter.named_parameters()
        trained = {
            name: weight for name, weight in weights if "lora_" in name or weight.requires_grad
        }
        self.adapter.save_pretrained(
            str(folder), safe_serialization=True, save_embedding_layers=False, state_dict=trained
        )
        save_view(self.view, folder)


def load_learner(settings: JobSettings, parent: Path | None, ranks: Ranks) -> Learner:
    """Load the base model onto this rank's device, under the parent's adapter or a new one."""
    training, hardware = settings.training, settings.hardware
    wanted = training.base_revision or recorded_revision(parent)
    revision = ranks.from_leader(pin_revision(training.base_model, wanted) if ranks.leads else None)
    model, chat = _load_base(training.base_model, revision, hardware, ranks)
    adapter = load_adapter(model, parent, trainable=True) if parent else add_lora(model, training)
    adapter.active_peft_config.revision = revision
    adapter.eval()  # No dropout: it would make the ratios and the taper noisy.
    if hardware.gradient_checkpointing:
        model.activation_checkpointing_enable({"use_reentrant": False})
        model.disable_input_require_grads()
        for module in model.modules():  # transformers checkpoints only what says that it trains.
            module.training = isinstance(module, GradientCheckpointingLayer)
    if ranks.sharded:
        shard(model, ranks)
    if not getattr(model, "is_quantized", False):  # That was put in place as it loaded.
        cast(Any, model).to(ranks.device)
    kernel = None
    if can_pack(model.config):
        kernel = select_attention(model, candidates(ranks.device, hardware.attention))
    return Learner(model, adapter, chat, attention_kernel=kernel)


def _load_base(
    name: str, revision: str | None, hardware: HardwareSettings, ranks: Ranks
) -> tuple[PreTrainedModel, ChatFormat]:
    """Load the base model. Of sharded ranks, only the first reads its weights."""
    if ranks.sharded and not ranks.leads:
        config = ranks.from_leader(cast(Any, None))
        return model_without_weights(config), load_chat_format(name, revision)
    model, chat = load_base(name, hardware, ranks.device, revision)
    if ranks.sharded:
        ranks.from_leader(model.config)
    elif ranks.device.type == "cpu":
        prepack(model)
    return model, chat


def add_lora(model: PreTrainedModel, settings: TrainingSettings) -> PeftModel:
    """Adapt every linear layer, or only attention in a mixture of experts."""
    has_experts = any(".experts" in name for name, _ in model.named_parameters())
    has_other_senses = any(re.fullmatch(_NOT_TEXT, name) for name, _ in model.named_modules())
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=settings.lora_rank,
        lora_alpha=settings.lora_alpha,
        target_modules=_ATTENTION if has_experts else "all-linear",
        exclude_modules=_NOT_TEXT if has_other_senses else None,
    )
    return cast(PeftModel, get_peft_model(model, config))
