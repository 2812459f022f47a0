"""The gateway's routes, and what it asks of a caller."""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from hashlib import sha256

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import ValidationError
from pydantic_core import to_json

from babylon_rl.gateway.connections import (
    DisconnectedError,
    EventStream,
    read_body,
    while_connected,
)
from babylon_rl.gateway.keys import ApiKeys
from babylon_rl.gateway.messages import ChatRequest, Json, RefusedError
from babylon_rl.gateway.roles import with_one_system_message
from babylon_rl.gateway.service import Gateway, OnReady, running_gateway
from babylon_rl.gateway.settings import GatewaySettings
from babylon_rl.ingestion.refusals import RecordError
from babylon_rl.ingestion.values import parse_json, storable
from babylon_rl.rewards.archetypes import load_archetypes
from babylon_rl.settings import comma_separated
from babylon_rl.store.database import Store, connected

_OPENAI_PATH = "/v1/chat/completions"
_GAME_PATHS = ("", "/", "/chat/completions", "/v1/chat/completions", "/api/v1/chat/completions")
"""What the game's providers add to the URL that they are given."""
_ERROR_HEADERS = {
    408: {"Connection": "close"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "1"},
}


def gateway_app(settings: GatewaySettings, on_ready: OnReady | None = None) -> FastAPI:
    """Build the gateway's web app. It opens the store and its back ends when it is started."""
    handlers = Handlers(settings)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        store = Store(settings.home, settings.store_url, settings.lease_seconds)
        async with connected(store), running_gateway(store, settings, on_ready) as gateway:
            handlers.gateway = gateway
            yield

    app = FastAPI(lifespan=lifespan, openapi_url=None)
    for root in ("", "/game", "/openai"):
        for path in _GAME_PATHS:
            if root + path:
                app.add_route(root + path, handlers.chat, methods=["POST"])
    app.add_route("/v1/models", handlers.models)
    app.add_route("/health", handlers.health)
    app.add_route("/game/health", handlers.health)
    app.add_route("/metrics", handlers.metrics)

    @app.exception_handler(RefusedError)
    async def refuse(_: Request, error: RefusedError) -> Response:
        return _json(error.body, error.status, _ERROR_HEADERS.get(error.status))

    @app.exception_handler(DisconnectedError)
    async def answer_nobody(_: Request, __: DisconnectedError) -> Response:
        return Response(status_code=499)

    return app


class Handlers:
    """The functions behind the routes."""

    gateway: Gateway

    def __init__(self, settings: GatewaySettings) -> None:
        self._serve = settings.serve
        self._archetypes = load_archetypes(settings.rewards.archetypes_file)
        self._keys = ApiKeys(settings.api_key, settings.agent_keys)
        self._in_flight = 0

    async def chat(self, request: Request) -> Response:
        """Answer a chat completion, whole or as a stream."""
        keyed_agent = self._authenticate(request)
        self._take_slot(request)
        stream = None
        try:
            chat, body = _parse(await read_body(request.receive, self._serve))
            agent = keyed_agent or _agent_of(chat, request)
            chunks = self.gateway.complete(chat, body, storable(agent[:200]))
            if not chat.stream:
                whole = await while_connected(request.receive, _only(chunks))
                return _json(whole, headers={"X-Babylon-Version": whole["model"]})
            first = await while_connected(request.receive, anext(chunks, None))
            if first is None:
                raise RefusedError(502, "The back end sent an empty stream.")
            stream = EventStream(first, chunks, self._serve.caller_timeout_seconds, self._free_slot)
            return stream
        finally:
            if stream is None:  # A stream keeps the slot until it ends.
                self._free_slot()

    async def models(self, request: Request) -> Response:
        """List the model names that a caller may ask for."""
        self._authenticate(request)
        archetypes = {**self._archetypes, **self.gateway.routes}
        names = [
            "default",
            *(f"{game}-{archetype}" for game in ("babylon", "feed") for archetype in archetypes),
            *comma_separated(self._serve.aliases),
        ]
        listed = [
            {"id": name, "object": "model", "created": 0, "owned_by": "babylon-rl"}
            for name in names
        ]
        return _json({"object": "list", "data": listed})

    async def health(self, _: Request) -> Response:
        """Say whether all is well. The status is 503 only if some calls cannot be answered."""
        health = self.gateway.health()
        problems = {"problems": health.problems} if health.problems else {}
        return _json({"status": health.status} | problems, 200 if health.can_answer else 503)

    async def metrics(self, request: Request) -> Response:
        """Return the metrics, in Prometheus's format."""
        self._authenticate(request)
        registry = self.gateway.metrics.registry
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    def _authenticate(self, request: Request) -> str | None:
        return self._keys.authenticate(request.headers.get("authorization", ""))

    def _take_slot(self, request: Request) -> None:
        if self._in_flight >= self._serve.max_concurrency:
            self.gateway.metrics.turned_away.inc()
            # OpenAI's clients expect 429. The game gives up on that, and tries again after 503.
            status = 429 if request.url.path == _OPENAI_PATH else 503
            reason = "The gateway is at serve.max_concurrency. Try again shortly."
            raise RefusedError(status, reason)
        self._in_flight += 1

    def _free_slot(self) -> None:
        self._in_flight -= 1


def _parse(data: bytes) -> tuple[ChatRequest, Json]:
    """Return a request, and its body with every field, to pass on to a server."""
    try:
        body = parse_json(data)
        sent = ChatRequest.model_validate(body)
        body["messages"] = with_one_system_message(sent.messages, body["messages"])
        return ChatRequest.model_validate(body), body | {"stream": bool(sent.stream)}
    except ValidationError as error:
        first = error.errors()[0]
        field = ".".join(map(str, first["loc"]))
        raise RefusedError(400, f"{field or 'The body'}: {first['msg']}.", field) from None
    except (ValueError, RecursionError, RecordError):
        raise RefusedError(400, "The body is not JSON.") from None


def _agent_of(chat: ChatRequest, request: Request) -> str:
    """Return the id that a caller gives itself, or else one made from its system prompt."""
    if named := chat.user or request.headers.get("x-agent-id"):
        return named
    return "prompt-" + sha256(chat.last_text("system").encode()).hexdigest()[:16]


async def _only(chunks: AsyncGenerator[Json]) -> Json:
    (whole,) = [chunk async for chunk in chunks]
    return whole


def _json(body: Json, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(to_json(body), status, headers, "application/json")
