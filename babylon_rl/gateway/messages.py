"""The OpenAI chat protocol, as far as the gateway needs to understand it."""

from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Annotated, Any, Protocol, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from babylon_rl.store.versions import ModelVersion

Json = dict[str, Any]


class RefusedError(Exception):
    """Becomes an error reply in OpenAI's form."""

    def __init__(self, status: int, message: str, param: str | None = None) -> None:
        kind = "server_error" if status >= 500 else "invalid_request_error"
        self.status = status
        self.message = message
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": status}}


class Part(BaseModel):
    text: str | None = None
    """An image or a sound has none."""


class ChatMessage(BaseModel):
    role: str
    content: str | list[Part] | None = None
    tool_calls: Any = None

    @property
    def is_text(self) -> bool:
        parts = self.content if isinstance(self.content, list) else []
        return not self.tool_calls and all(part.text is not None for part in parts)

    @property
    def text(self) -> str:
        parts = self.content
        if isinstance(parts, list):
            return "".join(part.text or "" for part in parts)
        return parts or ""


class StreamOptions(BaseModel):
    include_usage: bool | None = False


class Chat(BaseModel):
    """Other fields go on to a server as they came."""

    model_config = ConfigDict(allow_inf_nan=False)

    model: Annotated[str, Field(max_length=200)]
    messages: Annotated[list[ChatMessage], Field(min_length=1)]
    stream: bool | None = False
    stream_options: StreamOptions | None = None
    user: str | None = None
    max_tokens: Annotated[int | None, Field(ge=1)] = None
    max_completion_tokens: Annotated[int | None, Field(ge=1)] = None
    temperature: Annotated[float | None, Field(ge=0, le=2)] = None
    top_p: Annotated[float | None, Field(gt=0, le=1)] = None
    seed: int | None = None
    logprobs: bool | None = False
    top_logprobs: Annotated[int | None, Field(ge=0)] = None
    return_token_ids: bool | None = False

    @model_validator(mode="after")
    def _asks_for_logprobs_too(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        return self

    def said_by(self, role: str) -> str:
        return next((one.text for one in reversed(self.messages) if one.role == role), "")


class Backend(Protocol):
    def complete(self, model: ModelVersion | None, chat: Chat, body: Json) -> AsyncIterator[Json]:
        """The whole reply, or its chunks if it is streamed, with token ids as vLLM gives them."""
        ...

    async def reconcile(self, wanted: list[ModelVersion]) -> None:
        """Find out whether it is up, and load what should be there."""
        ...

    @property
    def is_up(self) -> bool: ...


@dataclass
class Transcript:
    """The first choice of a reply, gathered from its pieces."""

    text: str = ""
    truncated: bool = False
    prompt_token_ids: list[int] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)

    def take_from(self, piece: Json, chat: Chat) -> None:
        """What was asked for only on our own behalf is taken out of the piece."""
        take: Any = dict.get if chat.return_token_ids else dict.pop
        self.prompt_token_ids = take(piece, "prompt_token_ids", None) or self.prompt_token_ids
        for choice in piece.get("choices") or ():
            tokens = take(choice, "token_ids", None)
            logprobs = choice.get("logprobs") or {}
            if not chat.logprobs:
                choice["logprobs"] = None
            if not choice.get("index"):
                message = choice.get("message") or choice.get("delta") or {}
                self.text += message.get("content") or ""
                self.truncated |= choice.get("finish_reason") == "length"
                self.token_ids += tokens or ()
                self.logprobs += (one["logprob"] for one in logprobs.get("content") or ())
