"""The part of the settings that a training job needs."""

from hashlib import sha256
from pathlib import Path

from pydantic import BaseModel, ConfigDict, Field

from babylon_rl.settings.data import RewardSettings
from babylon_rl.settings.fields import ENV_PREFIX, Secret, secret_text
from babylon_rl.settings.rules import GameRules
from babylon_rl.settings.serve import Scope
from babylon_rl.settings.training import (
    CheckpointSettings,
    HardwareSettings,
    OnlineSettings,
    TrainingSettings,
    VllmSettings,
    WandbSettings,
)

JOB_SECRETS = {name: ENV_PREFIX + name.upper() for name in ("vllm_api_key", "bridge_token")}
"""The environment variable in which each of a job's secrets travels to its ranks."""


class JobSettings(BaseModel):
    """The sections that a training job needs. `Settings.for_job` makes it.

    It is written to the job's folder, and its secrets are left out of that.
    """

    model_config = ConfigDict(frozen=True, from_attributes=True)

    home: Path
    profile: str
    training: TrainingSettings
    online: OnlineSettings
    rules: GameRules
    rewards: RewardSettings
    hardware: HardwareSettings
    checkpoints: CheckpointSettings
    vllm: VllmSettings
    wandb: WandbSettings
    new_scope: Scope
    vllm_api_key: Secret = Field(default=None, exclude=True)
    bridge_token: Secret = Field(default=None, exclude=True)

    def learning_digest(self) -> str:
        """Return a hash of what decides the trained weights, leaving out memory and time limits."""
        learning = self.training.model_dump_json(exclude={"row_tokens", "minutes", "archetypes"})
        return sha256(f"{learning}{self.online.model_dump_json()}".encode()).hexdigest()[:16]

    def secret_variables(self) -> dict[str, str]:
        """Return the secrets as environment variables. One that is not set is empty."""
        secrets = {variable: getattr(self, name) for name, variable in JOB_SECRETS.items()}
        return {variable: secret_text(secret) for variable, secret in secrets.items()}
