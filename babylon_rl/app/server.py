"""Finding a Prefect server, or running one. Use this before Prefect is imported."""

import asyncio
import logging
import os
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from importlib import import_module
from pathlib import Path

import httpx
from filelock import FileLock, Timeout

from babylon_rl.errors import SettingsError, UnavailableError
from babylon_rl.processes import PREFECT, first_error, free_port, kept_running

logger = logging.getLogger(__name__)

_START_SECONDS = 180
_QUIET = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
}
_LEASES_ON_DISK = "prefect.server.concurrency.lease_storage.filesystem"
"""Keeps Prefect's concurrency leases on disk, or after a restart a dead run would keep its slot."""


def server_url(home: Path) -> str | None:
    """Return PREFECT_API_URL, or else the URL of the server that `up` runs in this home."""
    return os.getenv("PREFECT_API_URL") or _address_of_up(home)


def _address_of_up(home: Path) -> str | None:
    if (address := home / "prefect/address").exists():
        try:
            with FileLock(home / "prefect/server.lock", timeout=0):
                return None  # It was left by one that was killed.
        except Timeout:
            with suppress(FileNotFoundError):
                return address.read_text()
    return None


@asynccontextmanager
async def prefect_server(
    home: Path, port: int | None = None, keep_days: float = 0
) -> AsyncIterator[str]:
    """Find a Prefect server or start one, and yield the URL of its API.

    One that is started on a given `port` has a UI, keeps runs for `keep_days`, and is shared.
    """
    for name, value in _QUIET.items():
        os.environ.setdefault(name, value)
    ours = [f"http://{host}:{port}/api" for host in ("127.0.0.1", "localhost")]
    if (named := os.getenv("PREFECT_API_URL")) in ours and not await answers(str(named)):
        del os.environ["PREFECT_API_URL"]  # It names the very server that is to be started.
    (folder := home / "prefect").mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / "server.lock", timeout=0)
    waited = False
    while not (url := server_url(home)):
        try:
            held = lock.acquire()
        except Timeout:
            if not waited:
                logger.warning("Waiting for another command's Prefect server in this home.")
            waited = True
            await asyncio.sleep(0.25)
            continue
        with held:
            async with _own_server(folder, port, keep_days) as started:
                yield started
        return
    if url == _address_of_up(home):
        if port:
            raise SettingsError(f"`up` is running in this home already, at {url}. Stop it first.")
        point_at(url)
    if not await answers(url):
        raise no_answer(home, url)
    yield url


def no_answer(home: Path, url: str) -> UnavailableError:
    """Return the error for a server that does not answer, with the remedy for who named it."""
    if url == _address_of_up(home):
        return UnavailableError(
            f"The Prefect server of `up` does not answer at {url}. Restart `up`."
        )
    return UnavailableError(
        "No Prefect server answers at PREFECT_API_URL. Start it, or unset the variable, "
        "and `run` and `up` will start one of their own."
    )


def point_at(url: str) -> None:
    """Make this process and its children use the Prefect server at a URL."""
    os.environ["PREFECT_API_URL"] = url
    for name in ("NO_PROXY", "no_proxy"):
        os.environ[name] = ",".join(filter(None, [os.getenv(name), "127.0.0.1"]))


async def answers(url: str) -> bool:
    """Tell whether a Prefect server answers at a URL."""
    try:
        async with httpx.AsyncClient(verify=url.startswith("https")) as client:
            return (await client.get(f"{url.rstrip('/')}/health")).status_code < 500
    except (httpx.HTTPError, httpx.InvalidURL):
        return False


@asynccontextmanager
async def _own_server(folder: Path, port: int | None, keep_days: float) -> AsyncIterator[str]:
    (address := folder / "address").unlink(missing_ok=True)
    try:
        chosen = free_port(port or 0)
    except OSError as error:
        raise SettingsError(
            f"Cannot listen on port {port}: {error.strerror}. Choose another --port, or set "
            "PREFECT_API_URL to use a server that is running."
        ) from error
    os.environ["PREFECT_HOME"] = str(folder)
    point_at(url := f"http://127.0.0.1:{chosen}/api")
    command = [*PREFECT, "server", "start", "--host=127.0.0.1", f"--port={chosen}"]
    command += ["--analytics-off", "--ui" if port else "--no-ui"]
    env = {"PREFECT_SERVER_CONCURRENCY_LEASE_STORAGE": _LEASES_ON_DISK}
    if port:
        for name in ("OUT", "PUBLISHING"):  # For `prefect deployment run --watch`.
            env[f"PREFECT_SERVER_LOGS_STREAM_{name}_ENABLED"] = "true"
        env["PREFECT_SERVER_UI_STATIC_DIRECTORY"] = str(folder / "ui")
        env["PREFECT_SERVER_SERVICES_DB_VACUUM_ENABLED"] = "events,flow_runs"
        env["PREFECT_SERVER_SERVICES_DB_VACUUM_RETENTION_PERIOD"] = f"P{max(keep_days, 1):.0f}D"
    log = folder / "server.log"
    logged_before = log.stat().st_size if log.exists() else 0
    async with kept_running(command, log, env) as died:
        await asyncio.sleep(0)  # It starts now, so that this process can load meanwhile.
        import_module("babylon_rl.flows.train")
        deadline = time.monotonic() + _START_SECONDS
        while not await answers(url):
            if died.is_set() or time.monotonic() > deadline:
                cause = first_error(log, logged_before)
                raise UnavailableError(f"Prefect did not start: {cause}. See {log}.")
            await asyncio.sleep(0.1)
        if port:
            address.write_text(url)
        try:
            yield url
        finally:
            address.unlink(missing_ok=True)
            await _flush()


async def _flush() -> None:
    """Wait for Prefect's background threads to send logs and states, while the server is up."""
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogHandler

    await APILogHandler.aflush()
    await asyncio.to_thread(EventsWorker.drain_all)
