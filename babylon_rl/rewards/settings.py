"""The sections of the settings that scoring reads."""

from typing import Protocol

from pydantic import SecretStr

from babylon_rl.settings import (
    GameRules,
    IngestSettings,
    JudgeSettings,
    RewardSettings,
    WindowSettings,
)


class ScoringSettings(Protocol):
    """Everything that a score may depend on. `Settings` has these sections, among others."""

    @property
    def ingest(self) -> IngestSettings: ...
    @property
    def windows(self) -> WindowSettings: ...
    @property
    def rules(self) -> GameRules: ...
    @property
    def rewards(self) -> RewardSettings: ...
    @property
    def judge(self) -> JudgeSettings: ...
    @property
    def judge_api_key(self) -> SecretStr | None: ...
