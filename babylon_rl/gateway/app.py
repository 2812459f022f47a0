"""The gateway's routes, and what it asks of a caller."""

import hmac
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import asynccontextmanager
from hashlib import sha256

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import ValidationError
from pydantic_core import to_json
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from babylon_rl.errors import SettingsError
from babylon_rl.gateway.messages import Chat, Json, RefusedError
from babylon_rl.gateway.roles import with_one_system_message
from babylon_rl.gateway.service import Gateway, running_gateway
from babylon_rl.ingestion.refusals import RecordError
from babylon_rl.ingestion.values import parse_json, storable
from babylon_rl.rewards.archetypes import load_archetypes
from babylon_rl.settings import Settings, comma_separated
from babylon_rl.store.database import open_store

_OPENAI_PATH = "/v1/chat/completions"
_GAME_PATHS = ("", "/", "/chat/completions", "/v1/chat/completions", "/api/v1/chat/completions")
"""What the game's providers add to the URL that they are given."""


def gateway_app(settings: Settings) -> Starlette:
    door = Handlers(settings)

    @asynccontextmanager
    async def lifespan(_: Starlette) -> AsyncIterator[None]:
        async with open_store(settings) as store, running_gateway(store, settings) as door.gateway:
            yield

    async def refuse(_: Request, error: Exception) -> Response:
        assert isinstance(error, RefusedError)
        headers = {"Retry-After": "1"} if error.status in (429, 503) else {}
        return _json(error.body, error.status, headers)

    chat_paths = [root + path for root in ("", "/game", "/openai") for path in _GAME_PATHS]
    routes = [
        *(Route(path, door.chat, methods=["POST"]) for path in chat_paths if path),
        Route("/v1/models", door.models),
        Route("/health", door.health),
        Route("/game/health", door.health),
        Route("/metrics", door.metrics),
    ]
    return Starlette(routes=routes, lifespan=lifespan, exception_handlers={RefusedError: refuse})


class Handlers:
    gateway: Gateway

    def __init__(self, settings: Settings) -> None:
        self.serve, self.in_flight = settings.serve, 0
        self.archetypes = load_archetypes(settings.rewards.archetypes_file)
        self.keys = _keys(settings)

    async def chat(self, request: Request) -> Response:
        keyed_agent = self._admit(request)
        if self.in_flight >= self.serve.max_concurrency:
            self.gateway.turned_away.inc()
            # OpenAI's clients expect 429. The game gives up on that, and tries again after 503.
            status = 429 if request.url.path == _OPENAI_PATH else 503
            raise RefusedError(
                status, "The gateway is at serve.max_concurrency. Try again shortly."
            )
        self.in_flight, is_handed_on = self.in_flight + 1, False
        try:
            chat, body = await self._read(request)
            agent = keyed_agent or chat.user or request.headers.get("x-agent-id")
            agent = agent or "prompt-" + sha256(chat.said_by("system").encode()).hexdigest()[:16]
            pieces = self.gateway.complete(chat, body, storable(agent[:200]))
            if not chat.stream:
                (whole,) = [piece async for piece in pieces]
                return _json(whole, headers={"X-Babylon-Version": whole["model"]})
            if (first := await anext(pieces, None)) is None:
                raise RefusedError(502, "The back end sent an empty stream.")
            is_handed_on = True
            return _Events(first, pieces, self._leave)
        finally:
            if not is_handed_on:
                self._leave()

    async def models(self, request: Request) -> Response:
        self._admit(request)
        archetypes = {**self.archetypes, **self.gateway.routes}
        names = [
            "default",
            *(f"{game}-{archetype}" for game in ("babylon", "feed") for archetype in archetypes),
            *comma_separated(self.serve.aliases),
        ]
        listed = [
            {"id": name, "object": "model", "created": 0, "owned_by": "babylon-rl"}
            for name in names
        ]
        return _json({"object": "list", "data": listed})

    async def health(self, _: Request) -> Response:
        is_up = self.gateway.backend.is_up
        has_fallback = bool(self.serve.fallback_url)
        status = "ok" if is_up else "fallback" if has_fallback else "down"
        return _json({"status": status}, 200 if is_up or has_fallback else 503)

    async def metrics(self, request: Request) -> Response:
        self._admit(request)
        return Response(generate_latest(self.gateway.registry), media_type=CONTENT_TYPE_LATEST)

    def _leave(self) -> None:
        self.in_flight -= 1

    def _admit(self, request: Request) -> str | None:
        """Returns the agent that the key belongs to, if it is one agent's own."""
        given = sha256(request.headers.get("authorization", "").encode()).digest()
        for digest, agent in self.keys.items():
            if hmac.compare_digest(given, digest):
                return agent
        if self.keys:
            raise RefusedError(401, "Send one of the gateway's keys as a Bearer token.")
        return None

    async def _read(self, request: Request) -> tuple[Chat, Json]:
        data = bytearray()
        async for chunk in request.stream():
            data += chunk
            if len(data) > self.serve.max_body_bytes:
                raise RefusedError(413, "The body is over serve.max_body_bytes. Shorten it.")
        try:
            body = parse_json(bytes(data))
            asked = Chat.model_validate(body)
            body["messages"] = with_one_system_message(asked.messages, body["messages"])
            return Chat.model_validate(body), body | {"stream": bool(asked.stream)}
        except ValidationError as error:
            first = error.errors()[0]
            place = ".".join(map(str, first["loc"]))
            raise RefusedError(400, f"{place or 'The body'}: {first['msg']}.", place) from None
        except (ValueError, RecursionError, RecordError):
            raise RefusedError(400, "The body is not JSON.") from None


class _Events(StreamingResponse):
    def __init__(self, first: Json, rest: AsyncGenerator[Json], leave: Callable[[], None]) -> None:
        async def events() -> AsyncIterator[bytes]:
            yield b"data: %b\n\n" % to_json(first)
            try:
                async for piece in rest:
                    yield b"data: %b\n\n" % to_json(piece)
            except RefusedError as error:
                yield b"data: %b\n\n" % to_json(error.body)
            yield b"data: [DONE]\n\n"

        self.rest, self.leave = rest, leave
        super().__init__(events(), 200, {"X-Babylon-Version": first["model"]}, "text/event-stream")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await super().__call__(scope, receive, send)
        finally:  # Also when the caller hangs up.
            self.leave()
            await self.rest.aclose()


def _keys(settings: Settings) -> dict[bytes, str | None]:
    keys: dict[str, str | None] = {}
    if settings.api_key:
        keys[settings.api_key.get_secret_value()] = None
    for entry in settings.agent_keys.get_secret_value().split(",") if settings.agent_keys else ():
        agent, _, key = entry.strip().partition("=")
        if not (agent and key):
            raise SettingsError("Write BABYLON_RL_AGENT_KEYS as AGENT=KEY,AGENT=KEY.")
        keys[key] = agent
    return {sha256(f"Bearer {key}".encode()).digest(): agent for key, agent in keys.items()}


def _json(body: Json, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(to_json(body), status, headers, "application/json")
