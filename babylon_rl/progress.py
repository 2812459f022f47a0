"""Long loops report how far they are, and stop when their caller has given up."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from threading import Event
from typing import ParamSpec, TypeVar

from anyio import CancelScope

P = ParamSpec("P")
T = TypeVar("T")

Listener = Callable[[str, int, int], None]
"""A function that takes a loop's label, the items done and their total."""

_listeners: ContextVar[tuple[Listener, ...]] = ContextVar("listeners", default=())
_abandoned: ContextVar[Event | None] = ContextVar("abandoned", default=None)


@contextmanager
def reporting_to(listener: Listener) -> Iterator[None]:
    """Send the progress of every loop inside this block to the listener."""
    token = _listeners.set((*_listeners.get(), listener))
    try:
        yield
    finally:
        _listeners.reset(token)


def keep_alive() -> None:
    """Raise `CancelledError` if the caller of `in_thread` has given up."""
    if (abandoned := _abandoned.get()) and abandoned.is_set():
        raise asyncio.CancelledError


def report(label: str, done: int, total: int) -> None:
    """Tell the listeners how far a loop has come, or stop it if its caller has given up."""
    keep_alive()
    for listener in _listeners.get():
        listener(label, done, total)


async def in_thread(work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Run blocking work off the event loop. If cancelled, it ends at its next `report`.

    That end is awaited, so that its child processes are gone before any lock is given up.
    """
    abandoned = Event()
    token = _abandoned.set(abandoned)
    running = asyncio.ensure_future(asyncio.to_thread(work, *args, **kwargs))
    try:
        return await asyncio.shield(running)
    finally:
        abandoned.set()
        _abandoned.reset(token)
        with CancelScope(shield=True):  # A Prefect time-out cancels every await, not only one.
            while not running.done():
                with suppress(asyncio.CancelledError):
                    await asyncio.shield(asyncio.gather(running, return_exceptions=True))
