"""The hosted model that answers while the gateway's own back end cannot."""

import logging
from collections.abc import AsyncGenerator
from contextlib import aclosing

import aiohttp
from pydantic import SecretStr

from babylon_rl.errors import SettingsError, UnavailableError
from babylon_rl.gateway.messages import Json, RefusedError
from babylon_rl.gateway.upstream import REPLY_LIMITS, open_session, post_chat
from babylon_rl.settings import bearer
from babylon_rl.settings.serve import ServeSettings

logger = logging.getLogger(__name__)

_REASONING_TOKENS = 1024


async def ask_fallback(
    session: aiohttp.ClientSession, serve: ServeSettings, key: SecretStr | None, body: Json
) -> AsyncGenerator[Json]:
    """Have the fallback answer. Its refusal is no fault of the caller, who should try again."""
    body = body | {"model": serve.fallback_model}
    if "gpt-oss" in serve.fallback_model:  # Its reasoning counts towards the reply's limit.
        limits = {
            name: int(body[name]) + _REASONING_TOKENS for name in REPLY_LIMITS if body.get(name)
        }
        body = {"reasoning_effort": "low"} | body | limits
    try:
        async with aclosing(post_chat(session, _url(serve), bearer(key), body)) as chunks:
            async for chunk in chunks:
                yield chunk
    except RefusedError as error:
        logger.warning("The fallback answered with %d: %r", error.status, error.message)
        raise UnavailableError(
            f"The back end cannot answer, and the fallback refused the call with {error.status}. "
            f"Check that it still serves serve.fallback_model, {serve.fallback_model}."
        ) from error


async def check_fallback(serve: ServeSettings, key: SecretStr | None) -> None:
    """Ask the fallback for one token, and raise an error with a remedy if it gives none."""
    body = {"model": serve.fallback_model, "messages": [{"role": "user", "content": "Hi"}]}
    try:
        async with open_session(serve) as session:
            async for _ in post_chat(session, _url(serve), bearer(key), body | {"max_tokens": 1}):
                pass
    except RefusedError as error:
        raise SettingsError(
            f"The fallback refused {serve.fallback_model} with {error.status}: "
            f"{str(error.message)[:300]!r}. Set serve.fallback_model to a model that it serves."
        ) from error
    except UnavailableError as error:
        raise UnavailableError(
            f"{error} Check serve.fallback_url and BABYLON_RL_FALLBACK_API_KEY."
        ) from error


def _url(serve: ServeSettings) -> str:
    root = str(serve.fallback_url).rstrip("/").removesuffix("/chat/completions")
    return f"{root}/chat/completions"
