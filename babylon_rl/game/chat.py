"""What a model is asked, and what it answers."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Prompt:
    system: str
    user: str


@dataclass(frozen=True)
class Reply:
    text: str
    truncated: bool = False
    """Whether it ran out of tokens."""
    tokens: tuple[int, ...] = field(default=(), compare=False)
    """As they were sampled, with the closing token."""
    logprobs: tuple[float, ...] = field(default=(), compare=False)
    prompt: tuple[int, ...] = field(default=(), compare=False)
