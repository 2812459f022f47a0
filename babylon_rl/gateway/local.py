"""The back end in the gateway's own process. It answers one request at a time."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from threading import Event
from typing import TypeVar
from uuid import uuid4

from jinja2 import TemplateError

from babylon_rl.gateway.adapters import Adapters
from babylon_rl.gateway.messages import Chat, ChatMessage, Json, RefusedError
from babylon_rl.gateway.roles import passed_over
from babylon_rl.models.backend import prove_effect
from babylon_rl.models.chat import ChatFormat, Sampling
from babylon_rl.models.generation import SampledToken, generate
from babylon_rl.models.local import LocalModel
from babylon_rl.settings import Settings
from babylon_rl.store.versions import ModelVersion

T = TypeVar("T")
_REPLY_TOKENS = 512
_MAX_TOP_LOGPROBS = 20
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
        _check_supported(chat, body)
        head = {"id": f"chatcmpl-{uuid4().hex}", "created": int(time.time())}
        chunk = head | {"object": "chat.completion.chunk"}
        prompt: list[int] = []
        choices: list[Json] = []
        async with self.adapters.using(model):
            async for piece in self._pieces(model, chat):
                prompt = piece.get("prompt_token_ids", prompt)
                choices += piece["choices"]
                if chat.stream:
                    yield chunk | piece
        usage = {
            "prompt_tokens": len(prompt),
            "completion_tokens": len(choices),
            "total_tokens": len(prompt) + len(choices),
        }
        if not chat.stream:
            whole = {"prompt_token_ids": prompt, "choices": [_joined(choices)], "usage": usage}
            yield head | {"object": "chat.completion"} | whole
        elif chat.stream_options and chat.stream_options.include_usage:
            yield chunk | {"choices": [], "usage": usage}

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
        prompt = _encode(local.chat, chat.messages)
        room = getattr(local.model.config, "max_position_embeddings", 8192) - len(prompt)
        if room <= 0:
            raise RefusedError(400, "The prompt is longer than the model can read.", "input_tokens")
        most = min(chat.max_completion_tokens or chat.max_tokens or _REPLY_TOKENS, room)
        temperature = 1.0 if chat.temperature is None else chat.temperature
        sampling = Sampling(most, temperature, chat.seed, chat.top_p or 1)
        tokens = []
        sent = ""
        with local.using(model.version if model else None) as weights:
            closing, alternatives = local.chat.eos_token_id, chat.top_logprobs or 0
            for (sampled,) in generate(weights, [prompt], closing, sampling, alternatives):
                if abandoned.is_set():
                    return
                tokens.append(sampled.token)
                reply = local.chat.read(tokens, ())
                end = "stop" if not reply.truncated else "length" if len(tokens) == most else None
                text = reply.text if end else reply.text.rstrip("\ufffd")  # Half a character waits.
                delta = {"role": "assistant", "content": text[len(sent) :]}
                sent = text
                first = {"prompt_token_ids": prompt} if len(tokens) == 1 else {}
                choice = {
                    "index": 0,
                    "delta": delta,
                    "token_ids": [sampled.token],
                    "logprobs": {"content": [_logprobs(local.chat, sampled)]},
                    "finish_reason": end,
                }
                yield first | {"choices": [choice]}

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


def _check_supported(chat: Chat, body: Json) -> None:
    asked = [name for name in _NEEDS_VLLM if body.get(name)]
    if body.get("n") not in (None, 1):
        asked.append("n")
    if asked:
        raise RefusedError(400, f"`{asked[0]}` needs a vLLM back end. Leave it out.", asked[0])
    if not all(message.is_text for message in chat.messages):
        reason = "Tool calls and parts that are not text need a vLLM back end. Send only text."
        raise RefusedError(400, reason, "messages")
    if (chat.top_logprobs or 0) > _MAX_TOP_LOGPROBS:
        raise RefusedError(400, f"`top_logprobs` is at most {_MAX_TOP_LOGPROBS}.", "top_logprobs")


def _encode(chat_format: ChatFormat, messages: list[ChatMessage]) -> list[int]:
    """Return the prompt's tokens. A trial with marks for texts shows what the template omits."""
    marked = [(message.role, f"(message {number})") for number, message in enumerate(messages)]
    try:
        written = chat_format.decode(chat_format.encode_chat(marked))
        prompt = chat_format.encode_chat([(message.role, message.text) for message in messages])
    except TemplateError as error:
        reason = f"The model's chat template refuses these messages: {error}"
        raise RefusedError(400, reason, "messages") from error
    for role, mark in marked:
        if mark not in written:
            raise passed_over(role)
    return prompt


def _logprobs(chat_format: ChatFormat, sampled: SampledToken) -> Json:
    # Decoded alone, a token of some vocabularies loses its leading space.
    lead = chat_format.eos_token_id
    lead_chars = len(chat_format.decode([lead]))

    def entry(token: int, logprob: float) -> Json:
        text = chat_format.decode([lead, token])[lead_chars:]
        is_whole = "\ufffd" not in text
        return {"token": text, "logprob": logprob, "bytes": [*text.encode()] if is_whole else None}

    alternatives = [entry(*alternative) for alternative in sampled.alternatives]
    return entry(sampled.token, sampled.logprob) | {"top_logprobs": alternatives}


def _joined(choices: list[Json]) -> Json:
    """Make one whole choice of those that a stream would have sent, a token in each."""
    text = "".join(choice["delta"]["content"] for choice in choices)
    return {
        "index": 0,
        "message": {"role": "assistant", "content": text},
        "token_ids": [choice["token_ids"][0] for choice in choices],
        "logprobs": {"content": [choice["logprobs"]["content"][0] for choice in choices]},
        "finish_reason": choices[-1]["finish_reason"],
    }
