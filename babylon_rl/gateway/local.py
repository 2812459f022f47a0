"""The back end that runs models in the gateway's own process."""

import asyncio
import time
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from uuid import uuid4

import torch

from babylon_rl.errors import UnavailableError
from babylon_rl.gateway.adapters import AdapterCache
from babylon_rl.gateway.choices import ChoiceWriter, whole_choice
from babylon_rl.gateway.messages import ChatMessage, ChatRequest, Json, RefusedError
from babylon_rl.gateway.roles import role_ignored
from babylon_rl.gateway.scheduler import GenerationRequest, Scheduler
from babylon_rl.gateway.settings import BackendSettings
from babylon_rl.models.backend import prove_effect
from babylon_rl.models.chat import ChatFormat, Sampling, TemplateRefusedError
from babylon_rl.models.generation import Completion, for_reply
from babylon_rl.models.hub import revision_to_serve
from babylon_rl.models.local import LocalModel
from babylon_rl.store.versions import ModelVersion

_REPLY_TOKENS = 512
_MAX_TOP_LOGPROBS = 20
_MAX_CHOICES = 16
_NEEDS_VLLM: dict[str, list[object]] = {
    "tools": [[]],
    "functions": [[]],
    "logit_bias": [{}],
    "audio": [],
    "frequency_penalty": [0],
    "presence_penalty": [0],
    "repetition_penalty": [1],
    "top_k": [0, -1],
    "min_p": [0],
}
"""Fields that cannot be honoured here, each with the values that ask for nothing."""


class InProcess:
    """Answers with transformers. It holds one copy of each base model, under its adapters."""

    is_up = True

    def __init__(self, settings: BackendSettings) -> None:
        self._settings = settings
        self._scheduler = Scheduler()
        self._bases: dict[tuple[str, str | None], LocalModel] = {}
        self._base_of: dict[str | None, LocalModel] = {}
        self._adapters = AdapterCache(
            lambda model: self._scheduler.run(lambda: self._load(model)),
            lambda model: self._scheduler.run(lambda: self._base(model).unload(model.version)),
            settings,
        )

    @property
    def unloadable(self) -> set[str]:
        """Return the versions that failed to load."""
        return self._adapters.failed

    async def reconcile(self, wanted: Sequence[ModelVersion]) -> None:
        """Load the wanted versions, as far as there is room."""
        await self._adapters.warm(wanted)

    async def complete(
        self, model: ModelVersion | None, chat: ChatRequest, body: Json
    ) -> AsyncGenerator[Json]:
        """Yield the whole reply, or its chunks if it is streamed."""
        _check_supported(chat, body)
        header = {"id": f"chatcmpl-{uuid4().hex}", "created": int(time.time())}
        chunk = header | {"object": "chat.completion.chunk"}
        streamed: list[Json] = []
        async with self._adapters.using(model):
            local = await self._scheduler.run(lambda: self._base(model))
            completions = await self._scheduler.run(lambda: _completions(local, chat))
            prompt = {"prompt_token_ids": list(completions[0].prompt)}
            adapter = model.version if model else None
            async with aclosing(self._generate(local, adapter, completions, chat)) as choices:
                async for choice in choices:
                    if chat.stream:
                        yield chunk | ({} if streamed else prompt) | {"choices": [choice]}
                    streamed.append(choice)
        usage = {
            "prompt_tokens": len(completions[0].prompt),
            "completion_tokens": len(streamed),
            "total_tokens": len(completions[0].prompt) + len(streamed),
        }
        if not chat.stream:
            whole = [whole_choice(index, streamed) for index in range(len(completions))]
            yield header | prompt | {"object": "chat.completion", "choices": whole, "usage": usage}
        elif chat.stream_options and chat.stream_options.include_usage:
            yield chunk | {"choices": [], "usage": usage}

    async def _generate(
        self,
        local: LocalModel,
        adapter: str | None,
        completions: list[Completion],
        chat: ChatRequest,
    ) -> AsyncGenerator[Json]:
        """Yield a streamed choice for each token. Closing the generator ends the work."""
        loop = asyncio.get_running_loop()
        results = asyncio.Queue[list[Json] | Exception]()
        writers = [
            ChoiceWriter(local.chat, completion, index, chat.stops)
            for index, completion in enumerate(completions)
        ]

        def post(result: list[Json] | Exception) -> None:
            if not loop.is_closed():
                loop.call_soon_threadsafe(results.put_nowait, result)

        def on_progress() -> None:
            post([choice for writer in writers for choice in writer.new_choices()])

        job = GenerationRequest(local, adapter, completions, on_progress, post)
        self._scheduler.submit(job)
        unfinished = len(completions)
        try:
            while unfinished:
                result = await results.get()
                if isinstance(result, torch.OutOfMemoryError):
                    reason = "The model ran out of memory. Lower serve.max_concurrency."
                    raise UnavailableError(reason) from result
                if isinstance(result, Exception):
                    raise result
                for choice in result:
                    unfinished -= bool(choice["finish_reason"])
                    yield choice
        finally:
            job.cancel()

    def _base(self, model: ModelVersion | None) -> LocalModel:
        """Return the base model of a version, at the revision that it was trained on."""
        version = model.version if model else None
        if version not in self._base_of:
            training = self._settings.training
            name = model.base_model if model else training.base_model
            revision = revision_to_serve(name, model.adapter_path if model else None, training)
            if (name, revision) not in self._bases:
                hardware = self._settings.hardware
                self._bases[name, revision] = LocalModel(name, hardware, revision=revision)
            self._base_of[version] = self._bases[name, revision]
        return self._base_of[version]

    def _load(self, model: ModelVersion) -> None:
        self._base(model).load(model.version, model.adapter_path)
        prove_effect(self._base(model), model.version)


def _check_supported(chat: ChatRequest, body: Json) -> None:
    for name, neutral in _NEEDS_VLLM.items():
        if body.get(name) not in [None, *neutral]:
            raise RefusedError(400, f"`{name}` needs a vLLM back end. Leave it out.", name)
    if not all(message.is_text for message in chat.messages):
        reason = "Tool calls and parts that are not text need a vLLM back end. Send only text."
        raise RefusedError(400, reason, "messages")
    if (chat.top_logprobs or 0) > _MAX_TOP_LOGPROBS:
        raise RefusedError(400, f"`top_logprobs` is at most {_MAX_TOP_LOGPROBS}.", "top_logprobs")
    if (chat.n or 1) > _MAX_CHOICES:
        raise RefusedError(400, f"`n` is at most {_MAX_CHOICES}.", "n")


def _completions(local: LocalModel, chat: ChatRequest) -> list[Completion]:
    """Return an empty completion for each choice that a request asks for."""
    prompt = tuple(_encode(local.chat, chat.messages))
    room = getattr(local.model.config, "max_position_embeddings", 8192) - len(prompt)
    if room <= 0:
        raise RefusedError(400, "The prompt is longer than the model can read.", "input_tokens")
    max_tokens = min(chat.max_completion_tokens or chat.max_tokens or _REPLY_TOKENS, room)
    temperature = 1.0 if chat.temperature is None else chat.temperature
    sampling = Sampling(max_tokens, temperature, chat.seed, chat.top_p or 1)
    return [
        Completion(prompt, for_reply(sampling, index), chat.top_logprobs or 0)
        for index in range(chat.n or 1)
    ]


def _encode(chat_format: ChatFormat, messages: list[ChatMessage]) -> list[int]:
    """Return the prompt's tokens. A trial with marks for texts shows what the template omits."""
    marked = [(message.role, f"(message {number})") for number, message in enumerate(messages)]
    try:
        written = chat_format.decode(chat_format.encode_chat(marked))
        prompt = chat_format.encode_chat([(message.role, message.text) for message in messages])
    except TemplateRefusedError as error:
        reason = f"The model's chat template refuses these messages: {error.reason}"
        raise RefusedError(400, reason, "messages") from error
    for role, mark in marked:
        if mark not in written:
            raise role_ignored(role)
    return prompt
