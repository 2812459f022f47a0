"""Passing a call on to an OpenAI-compatible server.

Agents' calls go through aiohttp, since httpx costs several times as much for each request, as
`benchmarks/gateway.py` shows. Every other request in the package goes through httpx.
"""

from collections.abc import AsyncGenerator
from itertools import groupby
from typing import Any

import aiohttp
from pydantic_core import from_json, to_json

from babylon_rl.errors import UnavailableError
from babylon_rl.gateway.messages import Json, RefusedError
from babylon_rl.models.control_tokens import escape_control_tokens
from babylon_rl.settings.serve import ServeSettings

REPLY_LIMITS = ("max_tokens", "max_completion_tokens")


def open_session(serve: ServeSettings) -> aiohttp.ClientSession:
    """Open a pool of connections to the back ends."""
    timeout = aiohttp.ClientTimeout(sock_connect=5, sock_read=serve.timeout_seconds)
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=4)  # vLLM hangs up after 5.
    return aiohttp.ClientSession(connector=connector, timeout=timeout, read_bufsize=2**20)


async def post_chat(
    session: aiohttp.ClientSession, url: str, headers: dict[str, str], body: Json
) -> AsyncGenerator[Json]:
    """Yield a server's whole reply, or the chunks of its stream.

    The server's faults raise UnavailableError, and the request's raise RefusedError. Closing the
    generator closes the connection, which is how a server is told to stop.
    """
    headers = headers | {"Content-Type": "application/json"}
    try:
        async with session.post(url, data=to_json(_escaped(body)), headers=headers) as reply:
            if reply.status >= 500 or reply.status in (401, 403, 408, 429):
                raise UnavailableError(f"A back end answered with {reply.status}.")
            if reply.status != 200:
                refusal = from_json(await reply.read())["error"]
                raise RefusedError(reply.status, refusal["message"], refusal.get("param"))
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
