"""The OpenAI chat protocol, as far as the gateway needs to understand it."""

from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Protocol, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from babylon_rl.store.versions import ModelVersion

Json = dict[str, Any]


class RefusedError(Exception):
    """A request that is not answered. It becomes an error reply in OpenAI's form."""

    def __init__(self, status: int, message: str, param: str | None = None) -> None:
        kind = "server_error" if status >= 500 else "invalid_request_error"
        self.status = status
        self.message = message
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": status}}


class ContentPart(BaseModel):
    """One part of a message's content."""

    text: str | None = None
    """An image or a sound has none."""


class ChatMessage(BaseModel):
    """One message of a chat."""

    role: str
    content: str | list[ContentPart] | None = None
    tool_calls: Any = None

    @property
    def is_text(self) -> bool:
        """Tell whether the message holds nothing but text."""
        parts = self.content if isinstance(self.content, list) else []
        return not self.tool_calls and all(part.text is not None for part in parts)

    @property
    def text(self) -> str:
        """Return the message's text, with its parts joined."""
        parts = self.content
        if isinstance(parts, list):
            return "".join(part.text or "" for part in parts)
        return parts or ""


class StreamOptions(BaseModel):
    """What a caller wants of a stream."""

    include_usage: bool | None = False


class ChatRequest(BaseModel):
    """The fields of a request that the gateway reads. Others go on to a server as they came."""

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
    n: Annotated[int | None, Field(ge=1)] = None
    stop: str | list[str] | None = None
    logprobs: bool | None = False
    top_logprobs: Annotated[int | None, Field(ge=0)] = None
    return_token_ids: bool | None = False

    @model_validator(mode="after")
    def _asks_for_logprobs_too(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        return self

    @property
    def stops(self) -> list[str]:
        """Return the strings that end a reply."""
        stops = [self.stop] if isinstance(self.stop, str) else self.stop or []
        return [stop for stop in stops if stop]

    def last_text(self, role: str) -> str:
        """Return the text of the last message with this role, or an empty string."""
        texts = (message.text for message in reversed(self.messages) if message.role == role)
        return next(texts, "")


class ChatBackend(Protocol):
    """What answers the gateway's calls: vLLM's replicas, or models in this process."""

    def complete(
        self, model: ModelVersion | None, chat: ChatRequest, body: Json
    ) -> AsyncGenerator[Json]:
        """Yield the whole reply, or the chunks of a stream, with token ids as vLLM gives them."""

    async def reconcile(self, wanted: Sequence[ModelVersion]) -> None:
        """Find out whether the back end is up, and load the versions that should be there."""

    @property
    def is_up(self) -> bool:
        """Tell whether the back end answered when it was last checked."""

    @property
    def unloadable(self) -> set[str]:
        """Return the versions that it cannot serve, since their adapters failed to load."""


@dataclass
class Transcript:
    """The first choice of a reply, gathered from its chunks."""

    version: str
    """The version that answers, or `base`, or `fallback`."""
    text: str = ""
    prompt_token_ids: list[int] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)

    def take_from(self, chunk: Json, chat: ChatRequest) -> None:
        """Add a chunk, and remove from it whatever the caller did not ask for."""
        take: Any = dict.get if chat.return_token_ids else dict.pop
        self.prompt_token_ids = take(chunk, "prompt_token_ids", None) or self.prompt_token_ids
        for choice in chunk.get("choices") or ():
            tokens = take(choice, "token_ids", None)
            logprobs = choice.get("logprobs") or {}
            if not chat.logprobs:
                choice["logprobs"] = None
            if not choice.get("index"):
                message = choice.get("message") or choice.get("delta") or {}
                self.text += message.get("content") or ""
                self.token_ids += tokens or ()
                self.logprobs += (entry["logprob"] for entry in logprobs.get("content") or ())
