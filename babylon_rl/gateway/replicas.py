"""The back end that passes calls on to vLLM's replicas."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, contextmanager
from functools import partial

import aiohttp

from babylon_rl.errors import BabylonError, ModelError, PromptTooLongError, UnavailableError
from babylon_rl.game.chat import Prompt
from babylon_rl.gateway.adapters import AdapterCache, load_on
from babylon_rl.gateway.protocol import REPLY_LIMITS, Json, RefusedError, role_ignored
from babylon_rl.gateway.upstream import post_chat
from babylon_rl.models.backend import Questions
from babylon_rl.models.chat import TEMPLATE_OPTIONS
from babylon_rl.models.vllm import OVER_CONTEXT, PLAIN_SAMPLING, Vllm
from babylon_rl.rewards.forecasts import Logits
from babylon_rl.settings import Settings
from babylon_rl.store.versions import ModelVersion

logger = logging.getLogger(__name__)

_USUAL_ROLES = {"system", "user", "assistant"}
_NONE_CAN_ANSWER = "No vLLM replica can answer. See the gateway's log."


class Replica:
    """One vLLM server, and the adapters that it holds."""

    def __init__(self, url: str, settings: Settings, session: aiohttp.ClientSession) -> None:
        self._client = Vllm(url, settings)
        self._session = session
        self._base_name: str | None = None
        # In the loop's own threads, a replica that hangs would hold up look-ups of the upstream.
        self._forecasting = ThreadPoolExecutor(settings.serve.max_concurrency)
        self.is_up = True
        self.in_flight = 0
        self.adapters = AdapterCache(
            lambda model: asyncio.to_thread(load_on, self._client, model),
            lambda model: asyncio.to_thread(self._client.unload, model.served_name),
            settings,
        )

    @contextmanager
    def at_work(self) -> Iterator[None]:
        """Count a call as in flight until the block ends."""
        self.in_flight += 1
        try:
            yield
        finally:
            self.in_flight -= 1

    async def complete(self, model: ModelVersion | None, body: Json) -> AsyncGenerator[Json]:
        """Have the replica answer, repeating a request whose refusal can be mended.

        An adapter that a restart took away is loaded again. A reply limit that overruns the
        context, which vLLM refuses, gives way to the room that is left.
        """
        url = f"{self._client.url}/v1/chat/completions"
        if self._base_name is None:
            self._base_name = await asyncio.to_thread(lambda: self._client.base_name)
        for role in {message["role"] for message in body["messages"]} - _USUAL_ROLES:
            await asyncio.to_thread(self._check_role, role, body["messages"])
        request = _request_for(model.served_name if model else self._base_name, body)
        times_missing = 0
        while times_missing < 2:
            try:
                chunks = post_chat(self._session, url, self._client.headers, request)
                async with self.adapters.using(model), aclosing(chunks):
                    async for chunk in chunks:
                        yield chunk
                return
            except RefusedError as error:
                if error.status == 404:
                    times_missing += 1
                    if model:
                        self.adapters.forget(model)
                elif request.keys() & REPLY_LIMITS and OVER_CONTEXT.search(str(error.message)):
                    request = {key: request[key] for key in request if key not in REPLY_LIMITS}
                else:
                    raise
        raise UnavailableError(f"vLLM at {self._client.url} has lost {request['model']}.")

    async def logits(
        self, model: ModelVersion, prompt: Prompt, questions: Questions, answers: Sequence[str]
    ) -> Logits:
        """Have the replica forecast. An adapter that a restart took away is loaded again."""
        ask = partial(self._client.logits, model.served_name, prompt, questions, answers)
        in_thread = partial(asyncio.get_running_loop().run_in_executor, self._forecasting, ask)
        async with self.adapters.using(model):
            try:
                return await in_thread()
            except PromptTooLongError:
                raise
            except ModelError:
                self.adapters.forget(model)
        async with self.adapters.using(model):
            return await in_thread()

    async def reconcile(self, wanted: Sequence[ModelVersion]) -> None:
        """Find out whether the replica is up, and load the adapters that it lacks or has lost."""
        try:
            is_up = await asyncio.to_thread(self._client.is_up)
            if is_up:
                expected = [adapter.model for adapter in self.adapters.loaded.values()]
                listed = {model["id"] for model in await asyncio.to_thread(self._client.models)}
                for model in expected:
                    if model.served_name not in listed:
                        self.adapters.forget(model)
            self.is_up = is_up
            await self.adapters.warm(wanted if is_up else [])
        except BabylonError as error:
            logger.warning("%s", error)

    async def unload(self, model: ModelVersion) -> None:
        """Unload a version, if the replica holds it."""
        if model.served_name in self.adapters.loaded:
            self.adapters.forget(model)
            await asyncio.to_thread(self._client.unload, model.served_name)

    def _check_role(self, role: str, messages: list[Json]) -> None:
        """Refuse the messages of a role if the prompt is as long without them."""
        others = [message for message in messages if message["role"] != role]
        try:
            is_left_out = self._client.count_tokens(messages) == self._client.count_tokens(others)
        except ModelError:  # Where it cannot be shown, only the protocol's own role is trusted.
            is_left_out = role != "tool"
        if is_left_out:
            raise role_ignored(role)


class Replicas:
    """Spreads calls over the replicas that are up."""

    def __init__(self, settings: Settings, session: aiohttp.ClientSession) -> None:
        self._replicas = [Replica(url, settings, session) for url in settings.vllm.urls]

    @property
    def is_up(self) -> bool:
        """Tell whether any replica is up."""
        return bool(self._up())

    @property
    def unloadable(self) -> set[str]:
        """Return the served names of the versions that every replica that is up failed to load."""
        failures = [replica.adapters.failed for replica in self._up()]
        return set.intersection(*failures) if failures else set()

    async def reconcile(self, wanted: Sequence[ModelVersion]) -> None:
        """Check every replica, and bring each to hold the wanted versions."""
        await asyncio.gather(*(replica.reconcile(wanted) for replica in self._replicas))

    async def complete(self, model: ModelVersion | None, body: Json) -> AsyncGenerator[Json]:
        """Have the least busy replica answer. Until its first word, another can take its place."""
        for replica in self._up():
            has_begun = False
            try:
                with replica.at_work():
                    async with aclosing(replica.complete(model, body)) as chunks:
                        async for chunk in chunks:
                            has_begun = True
                            yield chunk
                return
            except BabylonError as error:
                logger.warning("%s", error)
                # One request that fails or is slow says little. The next check will tell.
                if isinstance(error.__cause__, aiohttp.ClientConnectorError):
                    replica.is_up = False
                if has_begun:
                    raise
        raise UnavailableError(_NONE_CAN_ANSWER)

    async def logits(
        self, model: ModelVersion, prompt: Prompt, questions: Questions, answers: Sequence[str]
    ) -> Logits:
        """Have the least busy replica forecast, or the next if that one fails."""
        for replica in self._up():
            try:
                with replica.at_work():
                    return await replica.logits(model, prompt, questions, answers)
            except BabylonError as error:
                logger.warning("%s", error)
        raise UnavailableError(_NONE_CAN_ANSWER)

    def _up(self) -> list[Replica]:
        """Return the replicas that are up, from the least busy."""
        up = (replica for replica in self._replicas if replica.is_up)
        return sorted(up, key=lambda replica: replica.in_flight)


def _request_for(served_name: str, body: Json) -> Json:
    """Return a caller's request with our defaults, asking for what a call's record needs."""
    given = {name: value for name, value in body.items() if value is not None}
    return {
        **PLAIN_SAMPLING,
        **given,
        "chat_template_kwargs": TEMPLATE_OPTIONS | given.get("chat_template_kwargs", {}),
        "model": served_name,
        "logprobs": True,
        "top_logprobs": given.get("top_logprobs", 0),  # With null, vLLM gives no logprobs.
        "return_token_ids": True,
    }
