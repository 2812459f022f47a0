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

_GAME_REPLY_TOKENS = 1000
_BASE_GB = {"small": (8, 5, 3), "medium": (16, 9, 5), "large": (24, 14, 8), "xlarge": (48, 28, 16)}
"""A base model of 4, 8, 14 or 32 billion parameters: whole, in 8 bits and in 4."""


class BenchmarkSettings(Section):
    """These say how a candidate and the incumbent are measured."""

    evidence: Literal["auto", "scenarios", "replay", "snapshots"] = "auto"
    """[The evidence](gate.md#evidence) that the models are compared on."""
    runs: PositiveInt = 32
    """The number of episodes of each scenario."""
    ticks: Annotated[int, Field(ge=1, le=1000)] = 6
    """The length of an episode."""
    archetypes: str | None = None
    """The archetypes whose scenarios are played, with commas between them. By default all are."""
    replay_decisions: PositiveInt = 2000
    """The most new decisions that one run replays. A trial stops once its verdict is clear, and one
    that is still open takes more in the next run."""
    holdout_hours: NonNegativeInt = 48
    """The most hours of logs that are kept from training for replay."""
    holdout_share: Annotated[float, Field(ge=0, lt=1)] = 0.2
    """The share of the hours of logs that is kept from training for replay."""
    oracle: str | None = None
    """Your own `module:function` from a prompt's text to a reply. In replay it is shown beside the
    models."""
    snapshots: AbsolutePath | None = None
    """The path of the game's benchmark files."""
    snapshot_ticks: PositiveInt = 50
    """The number of decisions in each of those files."""
    prompts: Literal["compact", "full"] | None = None
    """The form of the simulator's prompts. By default it is the nearer in length to the prompts
    that were trained on."""
    max_reply_tokens: PositiveInt | None = None
    """A longer reply is cut off. The default is the game's limit of 1,000."""
    batch_size: PositiveInt = 64
    """The number of replies that are generated at once."""

    @property
    def reply_tokens(self) -> int:
        """Return the number of tokens after which a reply is cut off."""
        return self.max_reply_tokens or _GAME_REPLY_TOKENS


class GateSettings(Section):
    """These say what a candidate must show to earn [a passing verdict](gate.md#the-verdict)."""

    daily_error_rate: Annotated[float, Field(gt=0, lt=1)] = 0.05
    """The greatest chance, over a day's tests, of passing a model that is no better."""
    tests_per_day: PositiveInt = 24
    """The number of tests that share the day's error rate."""
    min_clusters: Annotated[int, Field(ge=2)] = 30
    """A verdict needs this many independent markets, episodes or snapshots."""
    stop_early: bool = True
    """Look at the results part of the way through, and stop if they are already clear."""
    judge_only: bool = False
    """Give a verdict but deploy nothing, as `--no-deploy` does."""
    max_unreadable: Share = 0.05
    """A candidate fails if more than this share of its replies are unreadable or cut off."""
    max_drawdown: Share = 0.25
    """A candidate fails if its mean drawdown is above both this share and the incumbent's."""
    max_refused: Share = 0.25
    """A candidate fails if the game would refuse more than this share of its replies, and more than
    of the incumbent's."""
    max_action_shift: Share = 0.4
    """A candidate fails if its share of social actions differs from the logs' by more than this."""
    max_extra_unsettled: Share = 0.25
    """A candidate waits while the share of its trades that cannot be settled exceeds the logs' by
    more than this."""
    min_finish_share: Share = 0.02
    """A candidate fails if less than this share of its replies after a tick's first action end
    the tick."""
    max_reply_seconds: PositiveFloat = 120
    """A candidate fails if one reply takes longer than this, which is how long the game waits."""


class DeploySettings(Section):
    """These say how a version that passed is [deployed](serving.md#deploys)."""

    strategy: Literal["immediate", "gradual", "test", "shadow"] = "immediate"
    """A new version goes to every agent (`immediate`), to a growing share of them (`gradual`), or
    only to those named (`test`). With `shadow` it is [a shadow](serving.md#shadows) while it
    collects evidence, and goes to every agent once it has passed."""
    percent: Annotated[int, Field(ge=1, le=100)] = 10
    """The percentage of agents that a gradual deploy starts with."""
    agents: str | None = None
    """The agents that get a new version first, with commas between them."""

    @property
    def audience(self) -> tuple[int | None, list[str]]:
        """Return the percentage and the agents that get a version first. With neither, all do."""
        named = comma_separated(self.agents) if self.strategy in ("gradual", "test") else []
        return self.percent if self.strategy == "gradual" else None, named

    @model_validator(mode="after")
    def _names_its_agents(self) -> Self:
        if self.strategy == "test" and not comma_separated(self.agents):
            raise ValueError("the strategy `test` needs --agents")
        return self


class CanarySettings(Section):
    """These say how [a canary](serving.md#canaries) is watched."""

    error_rate: Annotated[float, Field(gt=0, lt=1)] = 0.05
    """The greatest chance that the tests roll back a canary that does no harm."""
    stage_hours: NonNegativeFloat = 6
    """A canary runs this long before it is widened."""
    min_calls: PositiveInt = 200
    """A canary must serve this many calls before it is widened."""
    min_settled: NonNegativeInt = 30
    """A canary needs this many trajectories whose P&L is known before it is widened."""
    max_extra_failures: Share = 0.2
    """A canary is rolled back if its share of failed calls exceeds the others' by more than
    this."""


class ServeSettings(Section):
    """These set up [the gateway](serving.md)."""

    aliases: str | None = "qwen/qwen3-32b,llama-3.1-8b-instant"
    """Other model names that the gateway takes as `default`, with commas between them."""
    max_concurrency: PositiveInt = 256
    """The most calls that are served at once."""
    max_body_bytes: PositiveInt = 1_000_000
    """The size of the largest request that is accepted."""
    timeout_seconds: PositiveFloat = 30
    """How long a back end may be silent."""
    caller_timeout_seconds: PositiveFloat = 10
    """How long a caller may take to send its request, or to read the next part of a stream."""
    check_seconds: PositiveFloat = 2
    """How often each back end is checked."""
    max_adapters: PositiveInt = 4
    """The most adapters that are loaded at once."""
    memory_gb: PositiveFloat | None = None
    """The memory for the base model and the adapters together. Adapters are unloaded to stay within
    it."""
    tier: Literal["small", "medium", "large", "xlarge"] = "small"
    """The size of the base model, for counting its memory."""
    quantisation: Literal["none", "8bit", "4bit"] = "none"
    """The quantisation of the base model, for counting its memory."""
    fallback_url: Url | None = None
    """An OpenAI-compatible endpoint that answers while vLLM is down."""
    fallback_model: str = "openai/gpt-oss-20b"
    """The name of the model to ask there."""
    shadow_calls_per_hour: NonNegativeFloat = 120
    """The most requests that one gateway makes to [shadows](serving.md#shadows) in an hour."""
    shadow_url: Url | None = None
    """A vLLM server for shadows alone. By default they use the last replica, while it is idle."""
    retention_hours: Annotated[float, Field(gt=0, le=1_000_000)] = 168
    """How long the records of calls are kept."""

    @property
    def adapter_bytes(self) -> float:
        """Return the memory that the base model leaves."""
        base = _BASE_GB[self.tier][("none", "8bit", "4bit").index(self.quantisation)]
        return (self.memory_gb - base) * 2**30 if self.memory_gb else math.inf


class StorageSettings(Section):
    """This says where archives and adapters are [stored](serving.md#storage)."""

    url: StorageUrl | None = None
    """A folder, or a bucket as `s3://BUCKET/PREFIX`. By default it is a folder in the home."""


class GameSettings(Section):
    """These say what is written to [the game's tables](serving.md#the-games-tables)."""

    write: bool = False
    """Mirror the registry into the game's database."""
    model_id_prefix: str = "babylon-rl"
    """The start of each model's id there."""
