"""The back end in the gateway's own process. It answers one request at a time."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from threading import Event
from typing import TypeVar
from uuid import uuid4

from babylon_rl.gateway.adapters import Adapters
from babylon_rl.gateway.messages import Chat, Json, RefusedError, Transcript
from babylon_rl.inference.chat import Sampling
from babylon_rl.inference.generation import generate
from babylon_rl.inference.host import prove_effect
from babylon_rl.inference.local import LocalModel
from babylon_rl.release.registry import ModelVersion
from babylon_rl.settings import Settings

T = TypeVar("T")
_REPLY_TOKENS = 512
_NEEDS_VLLM = ("tools", "stop", "logit_bias")


class InProcess:
    is_up = True

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._thread = ThreadPoolExecutor(1)
        self._bases: dict[str, LocalModel] = {}
        self.adapters = Adapters(
            lambda model: self._run(lambda: self._load(model)),
            lambda model: self._run(lambda: self._base(model).unload(model.version)),
            settings,
        )

    async def reconcile(self, wanted: list[ModelVersion]) -> None:
        await self.adapters.warm(wanted)

    async def complete(
        self, model: ModelVersion | None, chat: Chat, body: Json
    ) -> AsyncIterator[Json]:
        for name in (*_NEEDS_VLLM, *["n"] * (body.get("n") != 1)):
            if body.get(name):
                raise RefusedError(400, f"`{name}` needs a vLLM back end. Leave it out.", name)
        head = {"id": f"chatcmpl-{uuid4().hex}", "created": int(time.time())}
        pieces, whole = self._pieces(model, chat), Transcript()
        async with self.adapters.using(model):
            async for piece in pieces:
                if chat.stream:
                    yield head | piece | {"object": "chat.completion.chunk"}
                else:
                    whole.take_from(piece, chat)
        if not chat.stream:
            counts = len(whole.prompt_token_ids), len(whole.token_ids)
            choice = _choice(
                whole.token_ids, whole.logprobs, "length" if whole.truncated else "stop"
            )
            yield head | {
                "object": "chat.completion",
                "prompt_token_ids": whole.prompt_token_ids,
                "choices": [choice | {"message": {"role": "assistant", "content": whole.text}}],
                "usage": {
                    "prompt_tokens": counts[0],
                    "completion_tokens": counts[1],
                    "total_tokens": sum(counts),
                },
            }

    async def _pieces(self, model: ModelVersion | None, chat: Chat) -> AsyncIterator[Json]:
        loop = asyncio.get_running_loop()
        queue = asyncio.Queue[Json | None]()
        abandoned = Event()

        def work() -> None:
            try:
                for piece in () if abandoned.is_set() else self._generate(model, chat, abandoned):
                    loop.call_soon_threadsafe(queue.put_nowait, piece)
            finally:
                loop.call_soon_threadsafe(queue.put_nowait, None)

        running = loop.run_in_executor(self._thread, work)
        try:
            while piece := await queue.get():
                yield piece
            await running
        finally:
            abandoned.set()

    def _generate(self, model: ModelVersion | None, chat: Chat, abandoned: Event) -> Iterator[Json]:
        local = self._base(model)
        prompt = local.chat.encode_chat([(one.role, one.text) for one in chat.messages])
        room = getattr(local.model.config, "max_position_embeddings", 8192) - len(prompt)
        if room <= 0:
            raise RefusedError(400, "The prompt is longer than the model can read.", "input_tokens")
        most = min(chat.max_completion_tokens or chat.max_tokens or _REPLY_TOKENS, room)
        temperature = 1.0 if chat.temperature is None else chat.temperature
        sampling = Sampling(most, temperature, chat.seed, chat.top_p or 1)
        tokens = []
        sent = ""
        with local.using(model.version if model else None) as weights:
            for ((_, token, logprob),) in generate(
                weights, [prompt], local.chat.closing_token, sampling
            ):
                if abandoned.is_set():
                    return
                tokens.append(token)
                reply = local.chat.read(tokens, ())
                end = "stop" if not reply.truncated else "length" if len(tokens) == most else None
                text = reply.text if end else reply.text.rstrip("\ufffd")  # Half a character waits.
                delta = {"role": "assistant", "content": text[len(sent) :]}
                sent = text
                first = {"prompt_token_ids": prompt} if len(tokens) == 1 else {}
                yield first | {"choices": [_choice([token], [logprob], end) | {"delta": delta}]}

    def _base(self, model: ModelVersion | None) -> LocalModel:
        name = model.base_model if model else self.settings.training.base_model
        if name not in self._bases:
            self._bases[name] = LocalModel(name, self.settings.hardware)
        return self._bases[name]

    def _load(self, model: ModelVersion) -> None:
        self._base(model).load(model.version, model.adapter_path)
        prove_effect(self._base(model), model.version)

    async def _run(self, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, work)


def _choice(tokens: list[int], logprobs: list[float], end: str | None) -> Json:
    pairs = zip(tokens, logprobs, strict=True)
    content = [{"token": f"token_id:{one}", "logprob": p, "top_logprobs": []} for one, p in pairs]
    return {"index": 0, "token_ids": tokens, "logprobs": {"content": content}, "finish_reason": end}
