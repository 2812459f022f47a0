"""The settings of the stages that turn logs into a batch."""

from typing import Annotated, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from babylon_rl.settings.fields import AbsolutePath, Section, Url, WindowId


class IngestSettings(Section):
    min_call_chars: NonNegativeInt = 20
    min_llm_steps: PositiveInt = 1
    min_actions: NonNegativeInt = 0
    min_judge_score: float | None = None
    scored_only: bool = False
    archetype: str | None = None
    lookback_hours: Annotated[float, Field(gt=0, le=1_000_000)] | None = None


class WindowSettings(Section):
    hours: Annotated[int, Field(ge=1, le=8760)] = 1
    grace_minutes: Annotated[float, Field(ge=0, le=1_000_000)] = 5


class RewardSettings(Section):
    max_group_size: Annotated[int, Field(ge=3)] = 16
    horizon_hours: Annotated[float, Field(ge=0, le=100_000)] = 72
    pnl_scale: PositiveFloat = 10
    default_bankroll: PositiveFloat = 1000
    archetypes_file: AbsolutePath | None = None
    quote_parser: str = "babylon_rl.rewards.quotes:parse_quote"
    function: str | None = None
    function_weight: NonNegativeFloat = 1


class JudgeSettings(Section):
    url: Url | None = None
    model: str | None = None
    use_recorded: bool = False
    weight: NonNegativeFloat = 0.5
    context_tokens: Annotated[int, Field(ge=1000)] = 16_000
    reply_tokens: PositiveInt = 1500
    tokens_per_run: NonNegativeInt = 2_000_000
    concurrency: PositiveInt = 4
    attempts: PositiveInt = 3
    backoff_seconds: NonNegativeFloat = 1
    timeout_seconds: PositiveFloat = 120
    seed: int = 0

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if self.url and not self.model:
            raise ValueError("judge.url needs a judge.model too")
        return self


class ReadinessSettings(Section):
    min_groups: PositiveInt = 10
    min_scored: NonNegativeInt = 100
    continue_from: NonNegativeInt = 1000
    max_trajectories: PositiveInt = 2000
    force: bool = False
    first_window: WindowId | None = None
    last_window: WindowId | None = None

    @model_validator(mode="after")
    def _is_a_range(self) -> Self:
        if self.first_window and self.last_window and self.first_window > self.last_window:
            raise ValueError("the first window is after the last, so swap them")
        return self
