"""Reading from callers and writing to them, when they may stall or hang up."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, MutableMapping
from typing import Any, TypeVar

from fastapi.responses import StreamingResponse
from pydantic_core import to_json

from babylon_rl.gateway.messages import Json, RefusedError
from babylon_rl.settings.serve import ServeSettings

T = TypeVar("T")
Event = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Event]]
Send = Callable[[Event], Awaitable[None]]


class DisconnectedError(Exception):
    """The caller hung up, so there is nobody to answer."""


async def read_body(receive: Receive, serve: ServeSettings) -> bytes:
    """Return a request's body, or refuse one that is too large or too slow to arrive."""
    body = bytearray()
    try:
        async with asyncio.timeout(serve.caller_timeout_seconds):
            while True:
                event = await receive()
                if event["type"] == "http.disconnect":
                    raise DisconnectedError
                body += event.get("body", b"")
                if len(body) > serve.max_body_bytes:
                    raise RefusedError(413, "The body is over serve.max_body_bytes. Shorten it.")
                if not event.get("more_body"):
                    return bytes(body)
    except TimeoutError:
        reason = "The body did not arrive within serve.caller_timeout_seconds. Send it again."
        raise RefusedError(408, reason) from None


async def while_connected(receive: Receive, work: Awaitable[T]) -> T:
    """Return the result of some work, or cancel it as soon as the caller hangs up.

    The request's body must have been read, so that the only event left is the disconnection.
    """
    working = asyncio.ensure_future(work)
    watching = asyncio.ensure_future(receive())
    try:
        await asyncio.wait([working, watching], return_when=asyncio.FIRST_COMPLETED)
    finally:
        watching.cancel()
        if working.cancel():
            await asyncio.wait([working])
    if working.cancelled():
        raise DisconnectedError
    return working.result()


class EventStream(StreamingResponse):
    """A reply's chunks as server-sent events. However it ends, the work behind it ends too."""

    def __init__(
        self,
        first: Json,
        rest: AsyncGenerator[Json],
        timeout_seconds: float,
        on_close: Callable[[], None],
    ) -> None:
        self._rest = rest
        self._timeout_seconds = timeout_seconds
        self._on_close = on_close
        headers = {"X-Babylon-Version": first["model"]}
        super().__init__(self._events(first), 200, headers, "text/event-stream")

    async def __call__(self, scope: Event, receive: Receive, send: Send) -> None:
        async def send_in_time(event: Event) -> None:
            async with asyncio.timeout(self._timeout_seconds):
                await send(event)

        try:
            await while_connected(receive, self.stream_response(send_in_time))
        except (DisconnectedError, TimeoutError):
            pass  # The caller has gone, or has stopped reading.
        finally:
            self._on_close()
            await self._rest.aclose()

    async def _events(self, first: Json) -> AsyncIterator[bytes]:
        yield b"data: %b\n\n" % to_json(first)
        try:
            async for chunk in self._rest:
                yield b"data: %b\n\n" % to_json(chunk)
        except RefusedError as error:
            yield b"data: %b\n\n" % to_json(error.body)
        yield b"data: [DONE]\n\n"
