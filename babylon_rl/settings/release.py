"""The settings of the stages that judge a model and put it to use."""

import math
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
    AbsolutePath,
    Section,
    Share,
    StorageUrl,
    Url,
    comma_separated,
)

_BASE_GB = {"small": (8, 5, 3), "medium": (16, 9, 5), "large": (24, 14, 8), "xlarge": (48, 28, 16)}
"""A base model of 4, 8, 14 or 32 billion parameters: whole, in 8 bits and in 4."""


class BenchmarkSettings(Section):
    evidence: Literal["auto", "scenarios", "replay", "snapshots"] = "auto"
    runs: PositiveInt = 32
    ticks: Annotated[int, Field(ge=1, le=1000)] = 6
    archetypes: str | None = None
    replay_decisions: PositiveInt = 2000
    holdout_hours: NonNegativeInt = 48
    holdout_share: Annotated[float, Field(ge=0, lt=1)] = 0.2
    oracle: str | None = None
    snapshots: AbsolutePath | None = None
    snapshot_ticks: PositiveInt = 50
    prompts: Literal["compact", "full"] | None = None
    max_reply_tokens: PositiveInt | None = None
    batch_size: PositiveInt = 64


class GateSettings(Section):
    daily_error_rate: Annotated[float, Field(gt=0, lt=1)] = 0.05
    tests_per_day: PositiveInt = 24
    min_clusters: Annotated[int, Field(ge=2)] = 30
    stop_early: bool = True
    judge_only: bool = False
    max_unreadable: Share = 0.05
    max_drawdown: Share = 0.25


class DeploySettings(Section):
    strategy: Literal["immediate", "gradual", "test"] = "immediate"
    percent: Annotated[int, Field(ge=1, le=100)] = 10
    agents: str | None = None

    @property
    def audience(self) -> tuple[int | None, list[str]]:
        """The percentage and the agents that get a new version first. With neither, all do."""
        named = comma_separated(self.agents) if self.strategy != "immediate" else []
        return self.percent if self.strategy == "gradual" else None, named

    @model_validator(mode="after")
    def _names_its_agents(self) -> Self:
        if self.strategy == "test" and not comma_separated(self.agents):
            raise ValueError("the strategy `test` needs --agents")
        return self


class CanarySettings(Section):
    error_rate: Annotated[float, Field(gt=0, lt=1)] = 0.05
    stage_hours: NonNegativeFloat = 6
    min_calls: PositiveInt = 200
    min_settled: NonNegativeInt = 30
    max_extra_failures: Share = 0.2


class ServeSettings(Section):
    aliases: str | None = "qwen/qwen3-32b,llama-3.1-8b-instant"
    max_concurrency: PositiveInt = 256
    max_body_bytes: PositiveInt = 1_000_000
    timeout_seconds: PositiveFloat = 30
    check_seconds: PositiveFloat = 2
    max_adapters: PositiveInt = 4
    memory_gb: PositiveFloat | None = None
    tier: Literal["small", "medium", "large", "xlarge"] = "small"
    quantisation: Literal["none", "8bit", "4bit"] = "none"
    fallback_url: Url | None = None
    fallback_model: str = "openai/gpt-oss-20b"
    retention_hours: Annotated[float, Field(gt=0, le=1_000_000)] = 168

    @property
    def adapter_bytes(self) -> float:
        """The memory that the base model leaves."""
        base = _BASE_GB[self.tier][("none", "8bit", "4bit").index(self.quantisation)]
        return (self.memory_gb - base) * 2**30 if self.memory_gb else math.inf


class StorageSettings(Section):
    url: StorageUrl | None = None


class GameSettings(Section):
    write: bool = False
    model_id_prefix: str = "babylon-rl"
