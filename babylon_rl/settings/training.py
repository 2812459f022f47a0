"""The settings of training, and of the machines that it runs on."""

from typing import Annotated, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from babylon_rl.settings.fields import (
    DEFAULT_ARCHETYPE,
    AbsolutePath,
    ArchetypeName,
    ModelName,
    Section,
    Shares,
    Url,
    Urls,
    comma_separated,
)

Port = Annotated[int, Field(ge=1, le=65535)]


class TrainingSettings(Section):
    base_model: ModelName = "HuggingFaceTB/SmolLM2-135M-Instruct"
    archetype: ArchetypeName = DEFAULT_ARCHETYPE
    mode: Literal["offline", "online", "hybrid"] = "offline"
    objective: Literal["auto", "exact", "tapered", "imitation"] = "auto"
    stakes: Shares = "0.01,0.02,0.05"
    risk_aversion: Annotated[float, Field(ge=0, le=20)] = 4
    kl_weight: PositiveFloat = 0.1
    prompts_per_step: PositiveInt = 6
    validation_share: Annotated[float, Field(ge=0, le=0.5)] = 0.08
    patience: PositiveInt = 3
    lora_rank: PositiveInt = 16
    lora_alpha: PositiveInt = 32
    learning_rate: PositiveFloat = 3e-4
    min_learning_rate: NonNegativeFloat = 5e-5
    schedule: Literal["plateau", "constant", "linear", "cosine"] = "plateau"
    warmup_steps: NonNegativeInt = 3
    max_grad_norm: PositiveFloat = 1.0
    even_stakes: bool = True
    gradient_history: NonNegativeInt = 12
    trajectories_per_step: PositiveInt = 6
    max_steps: PositiveInt = 1000
    minutes: Annotated[float, Field(gt=0, le=1_000_000)] = 40
    max_passes: PositiveInt = 3
    repeat_budget_tokens: NonNegativeInt = 60_000
    max_sample_tokens: Annotated[int, Field(ge=16)] = 4096
    row_tokens: PositiveInt = 4096
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0

    @property
    def stake_shares(self) -> list[float]:
        return [float(share) for share in comma_separated(self.stakes)]


class OnlineSettings(Section):
    hybrid_ratio: Annotated[float, Field(ge=0, lt=1)] = 0.2
    states: PositiveInt = 8
    group_size: Annotated[int, Field(ge=2)] = 4
    prompts: Literal["compact", "full"] = "full"
    max_reply_tokens: PositiveInt = 192
    clip: PositiveFloat = 0.2
    kl_weight: NonNegativeFloat = 0.2
    learning_rate_share: PositiveFloat = 0.5
    bridge_url: Url | None = None
    settle_ticks: PositiveInt = 1


class HardwareSettings(Section):
    gpus: NonNegativeInt = 0
    """On each node."""
    gpu_memory_gb: PositiveFloat | None = None
    cpu_ranks: PositiveInt = 1
    strategy: Literal["ddp", "fsdp"] = "ddp"
    dtype: Literal["float32", "bfloat16"] = "float32"
    quantisation: Literal["none", "8bit", "4bit"] = "none"
    gradient_checkpointing: bool = False
    nodes: PositiveInt = 1
    address: str = "127.0.0.1"
    port: Port | None = None
    check: bool = True

    @property
    def ranks_per_node(self) -> int:
        return self.gpus or self.cpu_ranks

    @model_validator(mode="after")
    def _can_be_combined(self) -> Self:
        if self.strategy == "fsdp" and self.quantisation != "none":
            raise ValueError("fsdp shards only weights that are not quantised, so choose one")
        return self


class CheckpointSettings(Section):
    folder: AbsolutePath | None = None
    every: PositiveInt = 20
    keep: PositiveInt = 2
    resume: AbsolutePath | None = None


class VllmSettings(Section):
    url: Url | None = None
    replicas: Urls | None = None
    command: str | None = None
    port: Port = 9001
    tensor_parallel: PositiveInt = 1
    memory_share: Annotated[float, Field(ge=0, lt=1)] = 0
    quantisation: Literal["none", "fp8", "bitsandbytes"] = "none"
    context_tokens: PositiveInt = 8192
    max_lora_rank: PositiveInt = 16
    timeout_seconds: PositiveFloat = 120
    start_seconds: PositiveFloat = 1200

    @property
    def urls(self) -> list[str]:
        """Every server that agents' calls may go to."""
        return list(dict.fromkeys(comma_separated(f"{self.url or ''},{self.replicas or ''}")))


class WandbSettings(Section):
    mode: Literal["online", "offline", "off"] | None = None
    """By default online where WANDB_API_KEY is set, and off elsewhere."""
    project: str = "babylon-training"
    entity: str | None = None
    run_name: str | None = None
    finish_seconds: NonNegativeFloat = 30
