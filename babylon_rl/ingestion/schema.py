"""The one schema that every source is read into."""

from contextlib import suppress
from datetime import datetime
from functools import lru_cache
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, FailFast, Field

from babylon_rl.ingestion.fields import (
    AS_LIST,
    OBJECT_OR_NONE,
    OBJECTS_ONLY,
    Flag,
    Id,
    LaxCount,
    LaxFlag,
    LaxName,
    LaxNumber,
    LaxTime,
    Mapping,
    MarketId,
    Name,
    Number,
    Record,
    Text,
    Time,
    to_flag,
)
from babylon_rl.ingestion.values import to_time

SIMULATOR_MARK = {"simulator": "babylon-rl"}
"""What the metadata of each of our simulator's trajectories holds."""


@lru_cache(maxsize=1024)
def _hour_of(when: str | datetime | None) -> datetime | None:
    try:
        time = to_time(when)
    except ValueError:
        return None
    return time.replace(minute=0, second=0, microsecond=0) if time else None


class LLMCall(Record):
    """One request to a language model, and its reply."""

    system_prompt: Text = ""
    user_prompt: Text = ""
    response: Text = ""
    purpose: LaxName = None
    call_id: LaxName = None
    model: LaxName = None
    model_version: LaxName = None
    reasoning: Text = ""
    action_type: LaxName = None
    temperature: LaxNumber = None
    max_tokens: LaxCount = None
    latency_ms: LaxNumber = None
    prompt_tokens: LaxCount = None
    completion_tokens: LaxCount = None
    prompt_token_ids: Any = None
    token_ids: Any = None
    logprobs: Any = None
    """A number for each of the reply's tokens. These three are used where they are well formed."""


class Action(Record):
    """What the game did at a step."""

    synonyms: ClassVar = {"type": "actionType"}

    action_type: LaxName = None
    parameters: Mapping = Field(default_factory=dict)
    success: LaxFlag = None
    result: Any = None
    error: Text = ""
    reasoning: Text = ""


class EnvironmentState(Record):
    """The agent's account at the start of a step."""

    agent_balance: LaxNumber = None
    agent_pnl: Number = Field(None, alias="agentPnL")
    """The P&L over the account's whole life."""
    open_positions: LaxCount = None
    active_markets: LaxCount = None


class ProviderAccess(Record):
    """One look that the agent took at a source of data."""

    provider_name: LaxName = None
    data: Any = None
    purpose: Text = ""


class Step(Record):
    """One action of an episode, with the LLM calls that led to it."""

    step_number: LaxCount = None
    timestamp: LaxTime = None
    environment_state: Annotated[EnvironmentState | None, OBJECT_OR_NONE] = None
    provider_accesses: Annotated[list[ProviderAccess], OBJECTS_ONLY] = Field(default_factory=list)
    llm_calls: Annotated[list[LLMCall], OBJECTS_ONLY] = Field(default_factory=list)
    action: Annotated[Action | None, OBJECT_OR_NONE] = None
    reward: LaxNumber = None


class Trajectory(Record):
    """One episode of one agent. `parse_trajectory` builds it from any of the game's shapes."""

    synonyms: ClassVar = {
        "stepsjson": "steps",
        "metricsjson": "metrics",
        "metadatajson": "metadata",
        "rewardcomponentsjson": "rewardComponents",
    }

    trajectory_id: Id
    agent_id: Id
    archetype: LaxName = None
    start_time: Time = None
    end_time: LaxTime = None
    duration_ms: LaxCount = None
    window_id: Name = None
    scenario_id: Name = None
    episode_id: LaxName = None
    steps: Annotated[list[Step], FailFast(), AS_LIST] = Field(default_factory=list)
    episode_length: LaxCount = None
    final_status: LaxName = None
    final_balance: LaxNumber = None
    final_pnl: Number = Field(None, alias="finalPnL")
    """The P&L over the account's whole life. The episode's own is `pnl`."""
    total_reward: Number = None
    reward_components: Mapping = Field(default_factory=dict)
    ai_judge_reward: Number = None
    ai_judge_reasoning: Text = ""
    judged_at: LaxTime = None
    updated_at: LaxTime = None
    is_training_data: Flag = None
    is_evaluation: Flag = None
    metrics: Mapping = Field(default_factory=dict)
    metadata: Mapping = Field(default_factory=dict)
    original_record: Any = Field(None, exclude=True, repr=False)
    """The record as it came, wrapper and all."""

    @property
    def pnl(self) -> float | None:
        """The P&L of this episode alone, or `final_pnl` as it is if no step has a running P&L."""
        states = [step.environment_state for step in self.steps]
        if not any(state and "agent_pnl" in state.model_fields_set for state in states):
            return self.final_pnl
        opening = states[0].agent_pnl if states[0] else None
        if self.final_pnl is None or opening is None:
            return None
        # Rounding takes off what subtracting two large totals adds, so that equal P&L stays equal.
        return round(self.final_pnl - opening, 8)

    @property
    def hour(self) -> datetime | None:
        """The UTC hour that the game filed it under, else the one in which it began."""
        return _hour_of(self.window_id) or _hour_of(self.start_time)

    @property
    def is_benchmark_run(self) -> bool:
        """Whether the game played it as a benchmark."""
        return (self.window_id or "").lower().startswith("benchmark-")

    @property
    def is_simulated(self) -> bool:
        """Whether our simulator wrote it. Its first releases marked their files in another way."""
        is_older = self.metadata.get("scripted") is True and self.trajectory_id.startswith("sim-")
        return is_older or SIMULATOR_MARK.items() <= self.metadata.items()

    @property
    def actions(self) -> list[Action]:
        """The action of each step that has one."""
        return [step.action for step in self.steps if step.action and step.action.action_type]


def _flag_as_word(outcome: Any) -> Any:
    """Read `true`, `t` or 1 as YES, and their opposites as NO. Any other word stays as it is."""
    if str(outcome).strip().upper() not in ("YES", "NO"):
        with suppress(ValueError):
            return {True: "YES", False: "NO", None: None}[to_flag(outcome)]
    return outcome


class MarketOutcome(Record):
    """What a stock or a prediction market did in a window."""

    window_id: Id
    stock_ticker: Name = None
    start_price: Number = None
    end_price: Number = None
    change_percent: Number = None
    sentiment: LaxName = None
    news_events: Any = None
    prediction_market_id: MarketId = None
    question: Text = ""
    outcome: Annotated[Name, BeforeValidator(_flag_as_word)] = None
    final_probability: Number = None
    volume: LaxNumber = None
    created_at: LaxTime = None

    @property
    def hour(self) -> datetime | None:
        """The UTC hour that its window id names, if it names one."""
        return _hour_of(self.window_id)

    @property
    def final_price(self) -> float | None:
        """A stock's closing price, or 1 for YES and 0 for NO. It is None while unresolved."""
        if self.prediction_market_id:
            return {"YES": 1.0, "NO": 0.0}.get((self.outcome or "").upper())
        return self.end_price


class WindowStatistics(Record):
    """What the trajectories of one window add up to."""

    window_id: str | None
    """None gathers the trajectories that have no time."""
    complete: bool
    agents: int
    trajectories: int
    actions: int
    min_pnl: float | None = None
    mean_pnl: float | None = None
    max_pnl: float | None = None
