"""The servers that calls are passed on to: the agents' own model, the fallback, and vLLM.

Agents' calls go through aiohttp, since httpx costs several times as much for each request, as
`benchmarks/gateway.py` shows. Every other request in the package goes through httpx. No error
here repeats what a server said about an agent's call, since a call may hold a hidden outcome.
"""

from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import aclosing, asynccontextmanager
from itertools import groupby
from typing import Any, Literal

import aiohttp
from pydantic import SecretStr
from pydantic_core import from_json, to_json

from babylon_rl.errors import SettingsError, UnavailableError
from babylon_rl.gateway.protocol import REPLY_LIMITS, Json, RefusedError
from babylon_rl.models.control_tokens import escape_control_tokens
from babylon_rl.models.vllm import check_finished
from babylon_rl.settings import Settings, bearer
from babylon_rl.settings.serve import ServeSettings

_REASONING_TOKENS = 1024
_PASSED_HEADERS = ("content-type", "retry-after", "x-ratelimit-", "x-request-id")


def open_session(serve: ServeSettings) -> aiohttp.ClientSession:
    """Open a pool of connections to the servers."""
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=4),  # vLLM hangs up after 5.
        timeout=aiohttp.ClientTimeout(sock_connect=5, sock_read=serve.timeout_seconds),
        cookie_jar=aiohttp.DummyCookieJar(),
        read_bufsize=2**20,
    )


class Upstream:
    """The model that the agents run without us. Its replies reach them byte for byte."""

    def __init__(self, url: str, key: SecretStr | None, session: aiohttp.ClientSession) -> None:
        self._url, self._headers, self._session = _chat_url(url), bearer(key), session
        self.is_failing = False
        """Whether its last call failed for another reason than the request or a rate limit."""

    @asynccontextmanager
    async def post(self, data: bytes) -> AsyncIterator[aiohttp.ClientResponse]:
        """Send a request as it is, and yield the reply, whatever its status."""
        try:
            async with _post(self._session, self._url, self._headers, data) as reply:
                self.is_failing = _is_servers_fault(reply.status) and reply.status != 429
                yield reply
        except UnavailableError as error:
            self.is_failing = True
            raise UnavailableError(f"{error} Check serve.upstream_url.") from error


def passed_headers(reply: aiohttp.ClientResponse) -> dict[str, str]:
    """Return the headers of a reply that its caller may act on."""
    headers = {name.lower(): value for name, value in reply.headers.items()}
    return {name: value for name, value in headers.items() if name.startswith(_PASSED_HEADERS)}


async def ask_fallback(
    session: aiohttp.ClientSession, settings: Settings, body: Json
) -> AsyncGenerator[Json]:
    """Have the fallback answer. Its refusal is no fault of the caller, who should try again."""
    model, url = settings.serve.fallback_model, _chat_url(str(settings.serve.fallback_url))
    body = body | {"model": model}
    if "gpt-oss" in model:  # Its reasoning counts towards the reply's limit.
        limits = {
            name: int(body[name]) + _REASONING_TOKENS for name in REPLY_LIMITS if body.get(name)
        }
        body = {"reasoning_effort": "low"} | body | limits
    try:
        headers = bearer(settings.fallback_api_key)
        async with aclosing(post_chat(session, url, headers, body)) as chunks:
            async for chunk in chunks:
                yield chunk
    except RefusedError as error:
        raise UnavailableError(
            f"The back end cannot answer, and the fallback refused the call with {error.status}. "
            f"Check that it still serves serve.fallback_model, {model}."
        ) from None


async def check_hosted(settings: Settings, which: Literal["upstream", "fallback"]) -> str:
    """Ask the upstream or the fallback for one token, and raise an error with a remedy if not."""
    serve = settings.serve
    url, model, key = {
        "upstream": (serve.upstream_url, serve.upstream_model, settings.upstream_api_key),
        "fallback": (serve.fallback_url, serve.fallback_model, settings.fallback_api_key),
    }[which]
    model = model or "default"
    body = {"model": model, "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
    try:
        async with open_session(serve) as session:
            async for _ in post_chat(session, _chat_url(str(url)), bearer(key), body):
                pass
    except RefusedError as error:
        raise SettingsError(
            f"The {which} refused {model} with {error.status}: {str(error.message)[:300]!r}. "
            f"Set serve.{which}_model to a model that it serves."
        ) from error
    except UnavailableError as error:
        raise UnavailableError(
            f"{error} Check serve.{which}_url and BABYLON_RL_{which.upper()}_API_KEY."
        ) from error
    return f"{model} answers."


async def post_chat(
    session: aiohttp.ClientSession, url: str, headers: Mapping[str, str], body: Json
) -> AsyncGenerator[Json]:
    """Yield a server's whole reply, or the chunks of its stream.

    The server's faults raise UnavailableError, and the request's raise RefusedError. Closing the
    generator closes the connection, which is how a server is told to stop.
    """
    try:
        async with _post(session, url, headers, to_json(_escaped(body))) as reply:
            if reply.status != 200:
                is_refusal = not _is_servers_fault(reply.status)
                said = from_json(await reply.read())["error"] if is_refusal else {}
                raise _error(reply.status, said)
            if not body.get("stream"):
                yield _read_chunk(await reply.read())
                return
            while line := await reply.content.readline():
                if line.strip() == b"data: [DONE]":
                    return
                if line.startswith(b"data:"):
                    yield _read_chunk(line[5:])
            raise UnavailableError("A server broke off its reply.")
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise UnavailableError("A server's reply is not in OpenAI's form.") from error


@asynccontextmanager
async def _post(
    session: aiohttp.ClientSession, url: str, headers: Mapping[str, str], data: bytes
) -> AsyncIterator[aiohttp.ClientResponse]:
    headers = {**headers, "Content-Type": "application/json"}
    try:
        async with session.post(url, data=data, headers=headers, allow_redirects=False) as reply:
            yield reply
    except (aiohttp.ClientError, TimeoutError) as error:
        raise UnavailableError(f"A server did not answer ({type(error).__name__}).") from error


def _read_chunk(data: bytes) -> Json:
    """Read a reply or a chunk. vLLM reports some failures in one, under a status of 200."""
    chunk = dict(from_json(data))
    if said := chunk.get("error"):
        raise _error(said["code"] if isinstance(said.get("code"), int) else 500, said)
    check_finished(chunk["choices"])
    return chunk


def _error(status: int, said: Json) -> Exception:
    if _is_servers_fault(status):
        return UnavailableError(f"A server answered with {status}.")
    return RefusedError(status, said["message"], said.get("param"))


def _is_servers_fault(status: int) -> bool:
    return status >= 500 or 300 <= status < 400 or status in (401, 403, 408, 429)


def _chat_url(url: str) -> str:
    return f"{url.rstrip('/').removesuffix('/chat/completions')}/chat/completions"


def _escaped(body: Json) -> Json:
    """Escape control tokens in every string that a chat template may write."""
    written: dict[str, Any] = {"messages": [_with_text_joined(sent) for sent in body["messages"]]}
    if body.get("tools"):
        written["tools"] = body["tools"]
    # No control token has a quote or a backslash in it, so JSON spells each as the text does.
    return body | dict(from_json(escape_control_tokens(to_json(written).decode())))


def _with_text_joined(message: Json) -> Json:
    """Join adjacent text parts as the gateway's own models do, so no token can span two."""
    if not isinstance(message.get("content"), list):
        return message
    parts: list[Json] = []
    for is_text, run in groupby(message["content"], lambda part: part.get("text") is not None):
        if is_text:
            parts.append({"type": "text", "text": "".join(part["text"] for part in run)})
        else:
            parts += run
    return message | {"content": parts}
