"""What the gateway does with a call: choose its version, have it answered, and note it down."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from datetime import UTC, datetime, timedelta

import aiohttp
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from sqlalchemy import delete, insert

from babylon_rl.errors import BabylonError, UnavailableError
from babylon_rl.game.replies import read_reply, with_older_replies
from babylon_rl.game.views import PromptView
from babylon_rl.gateway.adapters import fetch_view
from babylon_rl.gateway.messages import Backend, Chat, Json, RefusedError, Transcript
from babylon_rl.gateway.remote import Replicas, ask_fallback
from babylon_rl.gateway.routing import archetype_asked_for, version_for
from babylon_rl.gateway.views import through_view
from babylon_rl.ingestion.calls import call_digest
from babylon_rl.ingestion.values import storable
from babylon_rl.settings import Settings
from babylon_rl.store.database import Store
from babylon_rl.store.deployments import Routes, current_routes
from babylon_rl.store.tables import calls
from babylon_rl.store.versions import ModelVersion, get_version

logger = logging.getLogger(__name__)

_ROUTES_SECONDS = 0.2
_MOST_UNSAVED = 50_000
"""Calls kept in memory while the store is away. Serving goes on, with the routes last read."""


class Gateway:
    def __init__(self, store: Store, settings: Settings, session: aiohttp.ClientSession) -> None:
        self.store = store
        self.settings = settings
        self.session = session
        self._reply_rules = with_older_replies(self.settings.rules)  # Any service may call.
        self.routes: Routes = {}
        self.models: dict[str, ModelVersion] = {}
        self._views: dict[str, PromptView] = {}
        self._unsaved: list[Json] = []
        self.backend: Backend
        if self.settings.vllm.urls:
            self.backend = Replicas(self.settings, session)
        else:
            from babylon_rl.gateway.local import InProcess  # In front of vLLM it needs no torch.

            self.backend = InProcess(self.settings)
        own = self.registry = CollectorRegistry()
        self._calls = Counter("babylon_calls", "Calls.", ["version", "fate"], registry=own)
        self._seconds = Histogram("babylon_call_seconds", "Time to answer.", registry=own)
        self.turned_away = Counter("babylon_turned_away", "Calls over the limit.", registry=own)
        up = Gauge("babylon_backend_up", "Whether a back end answers.", registry=own)
        up.set_function(lambda: self.backend.is_up)

    def archetype_for(self, name: str) -> str:
        if (archetype := archetype_asked_for(storable(name), self.settings.serve)) is None:
            raise RefusedError(
                404,
                "Ask for the model `default`, `babylon-<archetype>` or `feed-<archetype>`, or add "
                "this name to serve.aliases.",
                "model",
            )
        return archetype

    async def complete(self, chat: Chat, body: Json, agent: str) -> AsyncGenerator[Json]:
        """Each piece's `model` is the version that made it, `base`, or `fallback`."""
        archetype = self.archetype_for(chat.model)
        version = version_for(self.routes, archetype, agent)
        note: Json = {"agent": agent, "archetype": archetype, "version": version or "base"}
        note |= {"created_at": datetime.now(UTC), "fate": "error"}
        started, said = time.perf_counter(), Transcript()
        try:
            async for piece in self._answer(self.models.get(version or ""), chat, body, note):
                said.take_from(piece, chat)
                yield piece | {"model": note["version"]}
            is_readable = read_reply(said.text, self._reply_rules) is not None
            note["fate"] = "answered" if is_readable else "unreadable"
        except BabylonError as error:
            raise RefusedError(503, str(error)) from error
        except (RefusedError, GeneratorExit, asyncio.CancelledError):
            note["fate"] = "dropped"  # The caller's doing, and so no mark against the version.
            raise
        finally:
            self._seconds.observe(time.perf_counter() - started)
            self._calls.labels(note["version"], note["fate"]).inc()
            names = ("prompt_token_ids", "token_ids", "logprobs")
            note["tokens"] = (
                {name: getattr(said, name) for name in names} if said.logprobs else None
            )
            note["digest"] = call_digest(chat.said_by("system"), chat.said_by("user"), said.text)
            if len(self._unsaved) < _MOST_UNSAVED:
                self._unsaved.append(note)

    async def _answer(
        self, model: ModelVersion | None, chat: Chat, body: Json, note: Json
    ) -> AsyncIterator[Json]:
        serve, has_begun = self.settings.serve, False
        try:
            shown = through_view(await self._view(model), chat, body)
            async for piece in self.backend.complete(model, *shown):
                has_begun = True
                yield piece
        except UnavailableError:
            if has_begun or not serve.fallback_url:
                raise
            note["version"] = "fallback"
            async for piece in ask_fallback(self.session, self.settings, body):
                yield piece

    async def _view(self, model: ModelVersion | None) -> PromptView:
        if model is None:
            return PromptView()
        if model.version not in self._views:
            try:
                view = await asyncio.to_thread(fetch_view, model, self.settings)
            except BabylonError as error:  # The fallback can still answer.
                raise UnavailableError(str(error)) from error
            self._views[model.version] = view
        return self._views[model.version]

    async def read_routes(self) -> None:
        routes = await current_routes(self.store)
        wanted = {name for one in routes.values() for name in (one.version, one.canary) if name}
        self.models = {
            name: self.models.get(name) or await get_version(self.store, name) for name in wanted
        }
        self._views = {name: view for name, view in self._views.items() if name in wanted}
        self.routes = routes

    async def reconcile(self) -> None:
        await self.backend.reconcile(list(self.models.values()))

    async def save_calls(self) -> None:
        if notes := self._unsaved[:]:
            async with self.store.write() as db:
                await db.execute(insert(calls), notes)
            del self._unsaved[: len(notes)]

    async def forget_old_calls(self) -> None:
        oldest = datetime.now(UTC) - timedelta(hours=self.settings.serve.retention_hours)
        async with self.store.write() as db:
            await db.execute(delete(calls).where(calls.c.created_at < oldest))


@asynccontextmanager
async def running_gateway(store: Store, settings: Settings) -> AsyncIterator[Gateway]:
    serve = settings.serve
    timeout = aiohttp.ClientTimeout(sock_connect=5, sock_read=serve.timeout_seconds)
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=4)  # vLLM hangs up after 5.
    async with aiohttp.ClientSession(
        connector=connector, timeout=timeout, read_bufsize=2**20
    ) as session:
        await (gateway := Gateway(store, settings, session)).read_routes()
        stopping = asyncio.Event()
        chores = asyncio.gather(
            _every(_ROUTES_SECONDS, gateway.read_routes, stopping),
            _every(serve.check_seconds, gateway.reconcile, stopping),
            _every(0.5, gateway.save_calls, stopping),
            _every(600, gateway.forget_old_calls, stopping),
        )
        try:
            yield gateway
        finally:
            stopping.set()
            await chores
            await gateway.save_calls()


async def _every(
    seconds: float, chore: Callable[[], Awaitable[None]], stopping: asyncio.Event
) -> None:
    complaint = None
    while not stopping.is_set():
        try:
            await chore()
            complaint = None
        except Exception as error:  # A chore that ended would leave the routes stale for good.
            if complaint != (complaint := str(error)):
                logger.warning("%s", error, exc_info=not isinstance(error, BabylonError))
        with suppress(TimeoutError):
            await asyncio.wait_for(stopping.wait(), seconds)
