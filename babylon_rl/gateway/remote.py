"""Back ends over HTTP: vLLM's replicas, and the endpoint that stands in when they are down."""

import asyncio
import logging
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing

import aiohttp
from pydantic_core import from_json, to_json

from babylon_rl.errors import BabylonError, ModelError, UnavailableError
from babylon_rl.gateway.adapters import Adapters
from babylon_rl.gateway.messages import Chat, Json, RefusedError
from babylon_rl.gateway.roles import USUAL_ROLES, passed_over
from babylon_rl.models.chat import TEMPLATE_OPTIONS
from babylon_rl.models.replica import load_on
from babylon_rl.models.vllm import OVER_CONTEXT, PLAIN_SAMPLING, Vllm
from babylon_rl.settings import Settings, bearer
from babylon_rl.store.versions import ModelVersion

logger = logging.getLogger(__name__)

_REPLY_LIMITS = ("max_tokens", "max_completion_tokens")
_REASONING_TOKENS = 1024


async def post_chat(
    session: aiohttp.ClientSession, url: str, headers: dict[str, str], body: Json
) -> AsyncGenerator[Json]:
    """The server's faults raise `UnavailableError`, and the request's are passed on."""
    headers = headers | {"Content-Type": "application/json"}
    try:
        async with session.post(url, data=to_json(body), headers=headers) as reply:
            if reply.status >= 500 or reply.status in (401, 403, 408, 429):
                raise UnavailableError(f"A back end answered with {reply.status}.")
            if reply.status != 200:
                said = from_json(await reply.read())["error"]
                raise RefusedError(reply.status, said["message"], said.get("param"))
            if not body.get("stream"):
                yield dict(from_json(await reply.read()))
                return
            while line := await reply.content.readline():
                if line.strip() == b"data: [DONE]":
                    return
                if line.startswith(b"data:"):
                    yield dict(from_json(line[5:]))
            raise UnavailableError("A back end broke off its reply.")
    except (aiohttp.ClientError, TimeoutError, ValueError, LookupError, TypeError) as error:
        raise UnavailableError(f"A back end did not answer ({type(error).__name__}).") from error


async def ask_fallback(
    session: aiohttp.ClientSession, settings: Settings, body: Json
) -> AsyncIterator[Json]:
    """Have the fallback answer. Its refusal is no fault of the caller, who should try again."""
    model = settings.serve.fallback_model
    url = str(settings.serve.fallback_url).rstrip("/").removesuffix("/chat/completions")
    body = body | {"model": model}
    if "gpt-oss" in model:  # It reasons first, and that counts towards the reply's limit.
        limits = {
            name: int(body[name]) + _REASONING_TOKENS for name in _REPLY_LIMITS if body.get(name)
        }
        body = {"reasoning_effort": "low"} | body | limits
    headers = bearer(settings.fallback_api_key)
    try:
        async for piece in post_chat(session, f"{url}/chat/completions", headers, body):
            yield piece
    except RefusedError as error:
        logger.warning("The fallback answered with %d: %r", error.status, error.message)
        raise UnavailableError(
            f"vLLM is down, and the fallback refused the call with {error.status}. Check that it "
            f"still serves serve.fallback_model, {model}."
        ) from error


class Replica:
    def __init__(self, url: str, settings: Settings, session: aiohttp.ClientSession) -> None:
        self.client = Vllm(url, settings)
        self.session = session
        self.is_up = True
        self.busy = 0
        self.base_name: str | None = None
        self.adapters = Adapters(
            lambda model: asyncio.to_thread(load_on, self.client, model),
            lambda model: asyncio.to_thread(self.client.unload, model.served_name),
            settings,
        )

    async def complete(self, model: ModelVersion | None, body: Json) -> AsyncGenerator[Json]:
        """Have the replica answer, repeating a request whose refusal can be mended.

        An adapter that a restart took away is loaded again. A reply limit that overruns the
        context, which vLLM refuses, gives way to the room that is left.
        """
        url = f"{self.client.url}/v1/chat/completions"
        self.base_name = self.base_name or await asyncio.to_thread(lambda: self.client.base_name)
        for role in {message["role"] for message in body["messages"]} - USUAL_ROLES:
            await asyncio.to_thread(self._check_role, role, body["messages"])
        request = {"chat_template_kwargs": TEMPLATE_OPTIONS} | PLAIN_SAMPLING | body
        request |= {
            "model": model.served_name if model else self.base_name,
            "logprobs": True,
            "top_logprobs": body.get("top_logprobs") or 0,  # With null, vLLM gives no logprobs.
            "return_token_ids": True,
        }
        losses = 0
        while losses < 2:
            try:
                pieces = post_chat(self.session, url, self.client.headers, request)
                async with self.adapters.using(model), aclosing(pieces):
                    async for piece in pieces:
                        yield piece
                return
            except RefusedError as error:
                if error.status == 404:
                    losses += 1
                    self.adapters.forget(model.version if model else "")
                elif request.keys() & _REPLY_LIMITS and OVER_CONTEXT.search(str(error.message)):
                    request = {key: request[key] for key in request if key not in _REPLY_LIMITS}
                else:
                    raise
        raise UnavailableError(f"vLLM at {self.client.url} has lost {request['model']}.")

    def _check_role(self, role: str, messages: list[Json]) -> None:
        """Refuse the messages of a role if the prompt is as long without them."""
        others = [message for message in messages if message["role"] != role]
        try:
            is_left_out = self.client.count_tokens(messages) == self.client.count_tokens(others)
        except ModelError:  # Where it cannot be shown, only the protocol's own role is trusted.
            is_left_out = role != "tool"
        if is_left_out:
            raise passed_over(role)

    async def reconcile(self, wanted: list[ModelVersion]) -> None:
        try:
            if is_up := await asyncio.to_thread(self.client.is_up):
                held = [model for model, _ in self.adapters.held.values()]
                there = {one["id"] for one in await asyncio.to_thread(self.client.models)}
                for model in held:
                    if model.served_name not in there:
                        self.adapters.forget(model.version)
            self.is_up = is_up
            await self.adapters.warm(wanted if is_up else [])
        except BabylonError as error:
            logger.warning("%s", error)


class Replicas:
    def __init__(self, settings: Settings, session: aiohttp.ClientSession) -> None:
        self.replicas = [Replica(url, settings, session) for url in settings.vllm.urls]

    @property
    def is_up(self) -> bool:
        return any(replica.is_up for replica in self.replicas)

    async def reconcile(self, wanted: list[ModelVersion]) -> None:
        await asyncio.gather(*(replica.reconcile(wanted) for replica in self.replicas))

    async def complete(
        self, model: ModelVersion | None, chat: Chat, body: Json
    ) -> AsyncIterator[Json]:
        """The least busy replica answers. Until its first word, another can take its place."""
        for replica in sorted(
            (one for one in self.replicas if one.is_up), key=lambda one: one.busy
        ):
            replica.busy, has_begun = replica.busy + 1, False
            try:
                async with aclosing(replica.complete(model, body)) as pieces:
                    async for piece in pieces:
                        has_begun = True
                        yield piece
                return
            except BabylonError as error:
                logger.warning("%s", error)
                # One request that fails or is slow says little. The next check will tell.
                if isinstance(error.__cause__, aiohttp.ClientConnectorError):
                    replica.is_up = False
                if has_begun:
                    raise
            finally:
                replica.busy -= 1
        raise UnavailableError("No vLLM replica can answer. See the gateway's log.")
