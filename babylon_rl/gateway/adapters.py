"""The adapters that one back end holds: loaded on demand, and the least recently used out first."""

import asyncio
from collections import Counter, OrderedDict
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from threading import Lock

from babylon_rl.errors import ModelError
from babylon_rl.game.views import PromptView
from babylon_rl.models.view_file import load_view
from babylon_rl.settings import Settings
from babylon_rl.store.adapters import fetch_adapter
from babylon_rl.store.versions import ModelVersion

Change = Callable[[ModelVersion], Awaitable[None]]
_fetching = Lock()
"""Two downloads into one folder would clash."""


def fetch_view(model: ModelVersion, settings: Settings) -> PromptView:
    """Return a version's prompt view, which may first have to come from storage."""
    _fetch(model, settings)
    return load_view(model.adapter_path)


def _fetch(model: ModelVersion, settings: Settings) -> None:
    if not model.has_adapter:
        with _fetching:
            fetch_adapter(model, settings)


class Adapters:
    def __init__(self, load: Change, unload: Change, settings: Settings) -> None:
        self._load = load
        self._unload = unload
        self.settings = settings
        self.held = OrderedDict[str, tuple[ModelVersion, int]]()
        """With each one's size in bytes, from the least recently used."""
        self._users = Counter[str]()
        self._changing = asyncio.Lock()
        self._freed = asyncio.Event()

    @asynccontextmanager
    async def using(self, model: ModelVersion | None) -> AsyncIterator[None]:
        if model is None:
            yield
            return
        if model.version not in self.held:
            await self._bring(model)
        self.held.move_to_end(model.version)
        self._users[model.version] += 1
        try:
            yield
        finally:
            self._users[model.version] -= 1
            self._freed.set()

    async def warm(self, wanted: list[ModelVersion]) -> None:
        """Load them while there is room, so that no request has to wait for it."""
        for model in wanted:
            if model.version not in self.held and self._has_room(await self._size(model)):
                await self._bring(model)

    def forget(self, version: str) -> None:
        self.held.pop(version, None)

    async def _bring(self, model: ModelVersion) -> None:
        async with self._changing:
            size = await self._size(model)
            while model.version not in self.held:
                if self._has_room(size):
                    await self._load(model)
                    self.held[model.version] = (model, size)
                elif not self.held:
                    raise ModelError(f"{model.version} does not fit. Raise serve.memory_gb.")
                else:
                    await self._evict()

    async def _evict(self) -> None:
        """If all are in use, the oldest takes no new requests, and goes once it has drained."""
        version = min(self.held, key=lambda one: self._users[one] > 0)
        model, _ = self.held.pop(version)
        while self._users[version]:
            self._freed.clear()
            await self._freed.wait()
        await self._unload(model)

    async def _size(self, model: ModelVersion) -> int:
        await asyncio.to_thread(_fetch, model, self.settings)
        return model.adapter_bytes

    def _has_room(self, size: int) -> bool:
        serve = self.settings.serve
        used = sum(own for _, own in self.held.values())
        return len(self.held) < serve.max_adapters and used + size <= serve.adapter_bytes
