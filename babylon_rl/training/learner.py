"""The model that is being trained: frozen base weights under a LoRA adapter."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import cast

from peft import LoraConfig, PeftModel, get_peft_model
from transformers import GradientCheckpointingLayer, PreTrainedModel

from babylon_rl.game.views import PromptView
from babylon_rl.models.chat import ChatFormat
from babylon_rl.models.loading import load_adapter, load_base
from babylon_rl.models.view_file import save_view
from babylon_rl.settings import JobSettings, TrainingSettings
from babylon_rl.training.ranks import Ranks

_ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]


@dataclass(frozen=True)
class Learner:
    model: PreTrainedModel
    adapter: PeftModel
    chat: ChatFormat
    view: PromptView = field(default_factory=PromptView)

    @property
    def is_base(self) -> bool:
        """A new adapter changes nothing until its first step."""
        return not any(one.any() for name, one in self.model.named_parameters() if "lora_B" in name)

    def save(self, folder: Path) -> None:
        """Only the adapter is touched, so one rank can do it while the base is sharded."""
        own = {name: one for name, one in self.adapter.named_parameters() if one.requires_grad}
        self.adapter.save_pretrained(
            str(folder), safe_serialization=True, save_embedding_layers=False, state_dict=own
        )
        save_view(self.view, folder)


def load_learner(settings: JobSettings, parent: Path | None, ranks: Ranks) -> Learner:
    training, hardware = settings.training, settings.hardware
    model, chat = load_base(training.base_model, hardware, ranks.device)
    adapter = load_adapter(model, parent, trainable=True) if parent else add_lora(model, training)
    adapter.eval()  # No dropout: it would make the ratios and the taper noisy.
    if hardware.gradient_checkpointing:
        model.activation_checkpointing_enable({"use_reentrant": False})
        model.disable_input_require_grads()
        for module in model.modules():  # transformers checkpoints only what says that it trains.
            module.training = isinstance(module, GradientCheckpointingLayer)
    ranks.place(model)
    return Learner(model, adapter, chat)


def add_lora(model: PreTrainedModel, settings: TrainingSettings) -> PeftModel:
    """Adapt every linear layer, or attention alone where there are experts, which servers skip."""
    has_experts = any(".experts" in name for name, _ in model.named_parameters())
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=settings.lora_rank,
        lora_alpha=settings.lora_alpha,
        target_modules=_ATTENTION if has_experts else "all-linear",
    )
    return cast(PeftModel, get_peft_model(model, config))
