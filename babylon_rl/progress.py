"""Long loops report how far they are, and stop when their caller has given up."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from threading import Event
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

Listener = Callable[[str, int, int], None]
"""Takes a loop's label, the items done and their total."""

_listener: ContextVar[Listener | None] = ContextVar("listener", default=None)
_abandoned: ContextVar[Event | None] = ContextVar("abandoned", default=None)


@contextmanager
def reporting_to(listener: Listener) -> Iterator[None]:
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def report(label: str, done: int, total: int) -> None:
    if (abandoned := _abandoned.get()) and abandoned.is_set():
        raise asyncio.CancelledError
    if listener := _listener.get():
        listener(label, done, total)


def track(label: str, items: Sequence[T]) -> Iterator[T]:
    for done, item in enumerate(items):
        report(label, done, len(items))
        yield item
    report(label, len(items), len(items))


async def in_thread(work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Run blocking work off the event loop. If cancelled, it ends at its next `report`."""
    abandoned = Event()
    token = _abandoned.set(abandoned)
    try:
        return await asyncio.to_thread(work, *args, **kwargs)
    finally:
        abandoned.set()
        _abandoned.reset(token)
