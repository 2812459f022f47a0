"""The settings of the gateway."""

import math
from typing import Annotated, Literal

from pydantic import (
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
)

from babylon_rl.settings.fields import (
    Section,
    Url,
)

Scope = Literal["trades", "decisions"]
"""What a version takes over from the upstream: only its trades, or whole decisions."""

_BASE_GB = {"small": (8, 5, 3), "medium": (16, 9, 5), "large": (24, 14, 8), "xlarge": (48, 28, 16)}
"""A base model of 4, 8, 14 or 32 billion parameters: whole, in 8 bits and in 4."""


class ServeSettings(Section):
    """These set up [the gateway](serving.md)."""

    upstream_url: Url | None = None
    """The OpenAI-compatible endpoint of the model that the agents run today. It answers whenever no
    version should."""
    upstream_model: str | None = None
    """The name of that model. By default the upstream is asked for the name that the caller
    gave."""
    scope: Scope | None = None
    """[What a new version takes over](serving.md#scope). By default that is `trades` with an
    upstream, and `decisions` without."""
    allow_base_model: bool = False
    """Answer the game with the untrained base model while there is no version and no upstream."""
    aliases: str | None = "moonshotai/kimi-k2-instruct,qwen/qwen3-32b,llama-3.1-8b-instant"
    """Other model names that the gateway takes as `default`, with commas between them."""
    max_concurrency: PositiveInt = 256
    """The most calls that our own models answer at once."""
    max_body_bytes: PositiveInt = 1_000_000
    """The size of the largest request that is accepted."""
    timeout_seconds: PositiveFloat = 120
    """How long any server may be silent. A version's reply has `gate.max_reply_seconds`."""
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
    """An OpenAI-compatible endpoint that answers while vLLM is down, if there is no upstream."""
    fallback_model: str = "openai/gpt-oss-20b"
    """The name of the model to ask there."""
    shadow_calls_per_hour: NonNegativeFloat = 120
    """The most requests that one gateway makes to [shadows](serving.md#shadows) in an hour."""
    shadow_url: Url | None = None
    """A vLLM server for shadows alone. By default they use the last replica, while it is idle."""
    retention_hours: Annotated[float, Field(gt=0, le=1_000_000)] = 168
    """How long the records of calls are kept."""

    @property
    def new_scope(self) -> Scope:
        """Return the scope that a version trained now is given."""
        return self.scope or ("trades" if self.upstream_url else "decisions")

    @property
    def adapter_bytes(self) -> float:
        """Return the memory that the base model leaves."""
        base = _BASE_GB[self.tier][("none", "8bit", "4bit").index(self.quantisation)]
        return (self.memory_gb - base) * 2**30 if self.memory_gb else math.inf
