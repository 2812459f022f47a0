"""Asking our own models, on vLLM or in this process. A decision is asked as the gate asked it."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Iterable, Sequence
from contextlib import aclosing
from pathlib import Path
from typing import Protocol

import aiohttp

from babylon_rl.errors import UnavailableError
from babylon_rl.game.chat import Prompt
from babylon_rl.game.scope import TEMPERATURE
from babylon_rl.game.views import PromptView
from babylon_rl.gateway.adapters import ensure_adapter
from babylon_rl.gateway.protocol import REPLY_LIMITS, ChatRequest, Json
from babylon_rl.gateway.replicas import Replicas
from babylon_rl.models.chat import turns_of
from babylon_rl.models.view_file import load_view
from babylon_rl.settings import Settings
from babylon_rl.store.versions import ModelVersion

Complete = Callable[[ModelVersion | None, Json], AsyncGenerator[Json]]
_views: dict[Path, PromptView] = {}
"""By adapter, so that one that is loaded goes on serving if its folder is lost."""


class Backend(Protocol):
    """What runs our models: vLLM's replicas, or this process. None is the base model."""

    def complete(self, model: ModelVersion | None, body: Json) -> AsyncGenerator[Json]:
        """Yield the whole reply, or the chunks of a stream, with token ids as vLLM gives them."""

    async def reconcile(self, wanted: Sequence[ModelVersion]) -> None:
        """Find out whether the back end is up, and load the versions that should be there."""

    @property
    def is_up(self) -> bool:
        """Tell whether the back end answered when it was last checked."""

    @property
    def unloadable(self) -> set[str]:
        """Return the served names of the versions whose adapters failed to load."""


def backend_for(settings: Settings, session: aiohttp.ClientSession) -> Backend:
    """Return the back end that the settings name."""
    if settings.vllm.urls:
        return Replicas(settings, session)
    from babylon_rl.gateway.local import InProcess  # In front of vLLM, no torch is needed.

    return InProcess(settings)


async def ask_as_judged(
    complete: Complete, model: ModelVersion | None, prompt: Prompt, sent: Json, settings: Settings
) -> Json:
    """Return a version's whole answer to a decision, at the gate's temperature and in its limits.

    Of what the caller `sent`, only a lower temperature or limit of tokens, a seed and a wish for
    alternatives count.
    """
    seconds = settings.gate.max_reply_seconds
    temperatures = TEMPERATURE[model.scope if model else "decisions"], sent.get("temperature")
    limits = settings.benchmark.reply_tokens, *map(sent.get, REPLY_LIMITS)
    try:
        async with asyncio.timeout(seconds):
            shown = await _as_shown(model, prompt, settings)
            body = {
                "model": model.served_name if model else "base",
                "messages": [{"role": role, "content": text} for role, text in turns_of(shown)],
                "temperature": _least(temperatures),
                "max_tokens": int(_least(limits)),
                "seed": sent.get("seed"),
                "logprobs": True,
                "top_logprobs": sent.get("top_logprobs"),
                "stream": False,
            }
            async with aclosing(complete(model, body)) as chunks:
                (whole,) = [chunk async for chunk in chunks]
    except TimeoutError:
        reason = f"A reply took over {seconds:g} seconds, which is gate.max_reply_seconds."
        raise UnavailableError(reason) from None
    if not all("message" in choice for choice in whole["choices"] or [{}]):
        raise UnavailableError("The back end's reply has no message.")
    return whole


async def _as_shown(model: ModelVersion | None, prompt: Prompt, settings: Settings) -> Prompt:
    """Return a prompt through a version's view, which may first have to come from storage."""
    if model is None:
        return prompt
    if (view := _views.get(model.adapter_path)) is None:
        await ensure_adapter(model, settings)
        view = _views[model.adapter_path] = load_view(model.adapter_path)
    return await asyncio.to_thread(view.apply, prompt) if view.layout else prompt


async def chat_through_view(
    complete: Complete,
    model: ModelVersion | None,
    chat: ChatRequest,
    body: Json,
    settings: Settings,
) -> AsyncGenerator[Json]:
    """Yield a model's reply to a call that is no decision, sampled as its caller asks."""
    if (shown := await _as_shown(model, chat.prompt, settings)) != chat.prompt:
        last = max(number for number, message in enumerate(chat.messages) if message.role == "user")
        messages = list(body["messages"])
        messages[last] = messages[last] | {"content": shown.user}
        body = body | {"messages": messages}
    async with aclosing(complete(model, body)) as chunks:
        async for chunk in chunks:
            yield chunk


def _least(values: Iterable[float | None]) -> float:
    return min(float(value) for value in values if value is not None)
