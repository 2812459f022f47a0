"""A Prefect server that lasts as long as one command."""

import asyncio
import os
import sys
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import httpx

from babylon_rl.errors import UnavailableError
from babylon_rl.processes import free_port, tethered
from babylon_rl.storage.locks import turn

_START_SECONDS = 180
_QUIET = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
}


@asynccontextmanager
async def prefect_server(home: Path) -> AsyncIterator[None]:
    """Use PREFECT_API_URL, or start a server. Enter this before Prefect is imported."""
    for name, value in _QUIET.items():
        os.environ.setdefault(name, value)
    if url := os.getenv("PREFECT_API_URL"):
        if not await _answers(url):
            raise UnavailableError(
                "No Prefect server answers at PREFECT_API_URL. Start it, or unset the variable "
                "and this command will start one of its own."
            )
        yield
        return

    (folder := home / "prefect").mkdir(parents=True, exist_ok=True)
    async with turn(folder / "server.lock"), _own_server(folder):
        yield


@asynccontextmanager
async def _own_server(folder: Path) -> AsyncIterator[None]:
    port = free_port()
    url = f"http://127.0.0.1:{port}/api"
    os.environ.update(PREFECT_HOME=str(folder), PREFECT_API_URL=url)
    for name in ("NO_PROXY", "no_proxy"):
        os.environ[name] = ",".join(filter(None, [os.getenv(name), "127.0.0.1"]))
    arguments = f"server start --host 127.0.0.1 --port {port} --analytics-off --no-ui".split()
    (log := folder / "server.log").unlink(missing_ok=True)
    with tethered([sys.executable, "-P", "-m", "prefect", *arguments], log) as server:
        deadline = time.monotonic() + _START_SECONDS
        while not await _answers(url):
            if server.poll() is not None or time.monotonic() > deadline:
                raise UnavailableError(f"The Prefect server did not start. See {log}.")
            await asyncio.sleep(0.25)
        try:
            yield
        finally:
            await _flush()


async def _answers(url: str) -> bool:
    try:
        async with httpx.AsyncClient(verify=url.startswith("https")) as client:
            return (await client.get(f"{url.rstrip('/')}/health")).status_code < 500
    except (httpx.HTTPError, httpx.InvalidURL):
        return False


async def _flush() -> None:
    """Prefect sends logs and task states from background threads, which need the server up."""
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogHandler

    await APILogHandler.aflush()
    await asyncio.to_thread(EventsWorker.drain_all)
