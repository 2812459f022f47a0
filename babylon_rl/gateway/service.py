"""What the gateway does with a call: choose its version, have it answered, and record it."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager, suppress
from datetime import UTC, datetime, timedelta
from typing import Literal, NamedTuple

import aiohttp

from babylon_rl.errors import BabylonError
from babylon_rl.game.chat import Prompt
from babylon_rl.game.replies import read_reply, with_older_replies
from babylon_rl.game.views import PromptView
from babylon_rl.gateway.adapters import ensure_adapter
from babylon_rl.gateway.fallback import ask_fallback
from babylon_rl.gateway.messages import ChatBackend, ChatRequest, Json, RefusedError, Transcript
from babylon_rl.gateway.metrics import Metrics
from babylon_rl.gateway.recorder import CallRecorder
from babylon_rl.gateway.replicas import Replicas
from babylon_rl.gateway.routing import archetype_asked_for, version_for
from babylon_rl.gateway.settings import GatewaySettings
from babylon_rl.gateway.shadow import ShadowedCall, Shadows
from babylon_rl.gateway.upstream import open_session
from babylon_rl.gateway.views import through_view
from babylon_rl.ingestion.calls import call_digest
from babylon_rl.ingestion.values import storable
from babylon_rl.models.view_file import load_view
from babylon_rl.store.call_tokens import pack_tokens
from babylon_rl.store.database import Store
from babylon_rl.store.deployments import Routes, current_routes
from babylon_rl.store.served_calls import Fate, ServedCall, delete_calls_before
from babylon_rl.store.versions import ModelVersion, get_version

logger = logging.getLogger(__name__)

_ROUTES_SECONDS = 0.2
_STALE_ROUTES_SECONDS = 5
_SAVE_SECONDS = 0.5
_SHADOW_SECONDS = 0.5
_EXPIRY_SECONDS = 600

OnReady = Callable[[Routes], None]
"""It is called once the back end can serve what is deployed, and again after each deploy."""


class Health(NamedTuple):
    """How the gateway is doing."""

    status: Literal["ok", "degraded", "fallback", "down"]
    can_answer: bool
    """Whether every call can get an answer, if only from the fallback."""
    problems: list[str]
    """Anyone may read these, so they name no path and no server."""


class Gateway:
    """Serves calls by the routes that it last read, so that it outlasts an outage of the store."""

    def __init__(
        self,
        store: Store,
        settings: GatewaySettings,
        session: aiohttp.ClientSession,
        on_ready: OnReady | None = None,
    ) -> None:
        self._on_ready = on_ready
        self._announced: Routes | None = None
        self._store = store
        self._settings = settings
        self._session = session
        self._reply_rules = with_older_replies(settings.rules)  # Any service may call.
        self.routes: Routes = {}
        self._routes_read_at = time.monotonic()
        self._models: dict[str, ModelVersion] = {}
        self._views: dict[str, PromptView] = {}
        self._backend = _backend_for(settings, session)
        self.metrics = Metrics()
        self.metrics.backend_up.set_function(lambda: self._backend.is_up)
        self.recorder = CallRecorder(store, self.metrics.unrecorded)
        self.shadows = Shadows(store, settings, session, self.metrics.shadow_calls)

    async def complete(self, chat: ChatRequest, body: Json, agent: str) -> AsyncGenerator[Json]:
        """Yield a whole reply, or the chunks of a stream, and record the call.

        The `model` of each is the version that made it, or `base`, or `fallback`.
        """
        archetype = self._archetype_for(chat.model)
        version = version_for(self.routes, archetype, agent)
        transcript = Transcript(version or "base")
        created_at, started = datetime.now(UTC), time.perf_counter()
        fate: Fate = "error"
        self.shadows.call_began()
        try:
            model = self._models[version] if version else None
            async with aclosing(self._answer(model, chat, body, transcript)) as chunks:
                async for chunk in chunks:
                    transcript.take_from(chunk, chat)
                    yield chunk | {"model": transcript.version}
            is_readable = read_reply(transcript.text, self._reply_rules) is not None
            fate = "answered" if is_readable else "unreadable"
        except BabylonError as error:
            raise RefusedError(503, str(error)) from error
        except (RefusedError, GeneratorExit, asyncio.CancelledError):
            fate = "dropped"  # The caller's doing, and so no mark against the version.
            raise
        finally:
            self.shadows.call_ended()
            self.metrics.seconds.observe(time.perf_counter() - started)
            self.metrics.calls.labels(transcript.version, fate).inc()
            # A trajectory holds a system text and a user text, which training tokenises again.
            prompt = () if _is_system_and_user(chat, body) else transcript.prompt_token_ids
            call = ServedCall(
                digest=call_digest(
                    chat.last_text("system"), chat.last_text("user"), transcript.text
                ),
                agent=agent,
                archetype=archetype,
                version=transcript.version,
                fate=fate,
                tokens=pack_tokens(prompt, transcript.token_ids, transcript.logprobs),
                created_at=created_at,
            )
            self.recorder.add(call)
            if fate in ("answered", "unreadable") and _is_system_and_user(chat, body):
                asked = Prompt(chat.last_text("system"), chat.last_text("user"))
                self.shadows.offer(ShadowedCall(archetype, asked, call.digest, agent))

    def health(self) -> Health:
        """Return the gateway's status, and a sentence for each thing that is wrong."""
        unloadable = self._backend.unloadable & self._models.keys()
        problems = []
        for version, model in sorted(self._models.items()):
            if not model.has_adapter:
                problems.append(f"The adapter of {version} is missing.")
            elif version in unloadable:
                problems.append(f"The adapter of {version} cannot be loaded.")
        if not self.recorder.is_recording:
            problems.append("Calls are not being recorded, since the store cannot be written.")
        if time.monotonic() - self._routes_read_at > _STALE_ROUTES_SECONDS:
            problems.append("Deploys have no effect, since the store cannot be read.")
        has_fallback = bool(self._settings.serve.fallback_url)
        if not self._backend.is_up:
            return Health("fallback" if has_fallback else "down", has_fallback, problems)
        return Health("degraded" if problems else "ok", has_fallback or not unloadable, problems)

    async def read_routes(self) -> None:
        """Read from the store which versions are live, and which are canaries."""
        routes = await current_routes(self._store)
        wanted = {
            version
            for route in routes.values()
            for version in (route.version, route.canary)
            if version
        }
        self._models = {
            version: self._models.get(version) or await get_version(self._store, version)
            for version in wanted
        }
        self._views = {version: view for version, view in self._views.items() if version in wanted}
        self.routes = routes
        self._routes_read_at = time.monotonic()

    async def reconcile(self) -> None:
        """Check the back end, and have it load the versions that are routed to."""
        routes, models = self.routes, list(self._models.values())
        await self._backend.reconcile(models)
        is_ready = self._backend.is_up and self._backend.unloadable.isdisjoint(self._models)
        if self._on_ready and is_ready and routes != self._announced:
            self._announced = routes
            self._on_ready(routes)
        for model in models:  # A back end that restarts will need the files again.
            await ensure_adapter(model, self._settings)

    async def expire_calls(self) -> None:
        """Delete the records that are older than `serve.retention_hours`."""
        age = timedelta(hours=self._settings.serve.retention_hours)
        await delete_calls_before(self._store, datetime.now(UTC) - age)

    def _archetype_for(self, name: str) -> str:
        archetype = archetype_asked_for(storable(name), self._settings.serve)
        if archetype is None:
            raise RefusedError(
                404,
                "Ask for the model `default`, `babylon-<archetype>` or `feed-<archetype>`, or add "
                "this name to serve.aliases.",
                "model",
            )
        return archetype

    async def _answer(
        self, model: ModelVersion | None, chat: ChatRequest, body: Json, transcript: Transcript
    ) -> AsyncGenerator[Json]:
        """Have the back end answer or, if that fails before its first word, the fallback."""
        serve = self._settings.serve
        has_begun = False
        try:
            shown_chat, shown_body = through_view(await self._view(model), chat, body)
            async with aclosing(self._backend.complete(model, shown_chat, shown_body)) as chunks:
                async for chunk in chunks:
                    has_begun = True
                    yield chunk
        except BabylonError:
            if has_begun or not serve.fallback_url:
                raise
            transcript.version = "fallback"
            key = self._settings.fallback_api_key
            async with aclosing(ask_fallback(self._session, serve, key, body)) as chunks:
                async for chunk in chunks:
                    yield chunk

    async def _view(self, model: ModelVersion | None) -> PromptView:
        """Return a version's prompt view, which may first have to come from storage."""
        if model is None:
            return PromptView()
        if model.version not in self._views:
            await ensure_adapter(model, self._settings)
            self._views[model.version] = await asyncio.to_thread(load_view, model.adapter_path)
        return self._views[model.version]


@asynccontextmanager
async def running_gateway(
    store: Store, settings: GatewaySettings, on_ready: OnReady | None = None
) -> AsyncIterator[Gateway]:
    """Yield a gateway, and do its background work until the block ends."""
    async with open_session(settings.serve) as session:
        gateway = Gateway(store, settings, session, on_ready)
        await gateway.read_routes()
        await gateway.shadows.read_shadows()
        stopping = asyncio.Event()
        background = asyncio.gather(
            _every(_ROUTES_SECONDS, gateway.read_routes, stopping),
            _every(settings.serve.check_seconds, gateway.reconcile, stopping),
            _every(_SAVE_SECONDS, gateway.recorder.save, stopping),
            _every(_SHADOW_SECONDS, gateway.shadows.work, stopping),
            _every(_EXPIRY_SECONDS, gateway.expire_calls, stopping),
        )
        try:
            yield gateway
        finally:
            stopping.set()
            gateway.shadows.close()
            await background
            await gateway.recorder.close()


def _backend_for(settings: GatewaySettings, session: aiohttp.ClientSession) -> ChatBackend:
    if settings.vllm.urls:
        return Replicas(settings, session)
    from babylon_rl.gateway.local import InProcess  # In front of vLLM, no torch is needed.

    return InProcess(settings)


def _is_system_and_user(chat: ChatRequest, body: Json) -> bool:
    roles = [message.role for message in chat.messages]
    return roles == ["system", "user"] and not body.get("tools")


async def _every(
    seconds: float, work: Callable[[], Awaitable[None]], stopping: asyncio.Event
) -> None:
    """Repeat some work until told to stop. An error is logged once, and never ends the loop."""
    last_error = None
    while not stopping.is_set():
        try:
            await work()
            last_error = None
        except Exception as error:
            if str(error) != last_error:
                logger.warning("%s", error, exc_info=not isinstance(error, BabylonError))
            last_error = str(error)
        with suppress(TimeoutError):
            await asyncio.wait_for(stopping.wait(), seconds)
