"""Child processes that cannot outlive us."""

import asyncio
import logging
import os
import shutil
import socket
import subprocess
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path

logger = logging.getLogger(__name__)

_LOG_BYTES = 10_000_000
_RESTART_SECONDS = 5
# Its input is a pipe from us. However we end, the pipe closes, and it kills its process group.
_WATCHDOG = ["/bin/sh", "-c", 'trap "" TERM INT HUP; read -r _; kill -KILL 0']


@contextmanager
def supervised_process(
    command: Sequence[str],
    log: Path,
    env: Mapping[str, str] | None = None,
    grace: float = 10,
    cwd: str | None = None,
) -> Iterator[subprocess.Popen[bytes]]:
    """On leaving, the child gets SIGTERM and `grace` seconds. Then it and its own are killed."""
    with subprocess.Popen(_WATCHDOG, stdin=subprocess.PIPE, process_group=0) as watchdog:
        with log.open("ab") as output:
            child = subprocess.Popen(
                command,
                cwd=cwd,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env={**os.environ, **(env or {})},
                process_group=watchdog.pid,
            )
        try:
            yield child
        finally:
            child.terminate()
            with suppress(subprocess.TimeoutExpired):
                child.wait(grace)
            child.kill()
            child.wait()


async def ended(child: subprocess.Popen[bytes]) -> int:
    while (code := child.poll()) is None:
        await asyncio.sleep(0.1)
    return code


@asynccontextmanager
async def kept_running(
    command: Sequence[str], log: Path, env: Mapping[str, str], drain: float = 0
) -> AsyncIterator[asyncio.Event]:
    """A tethered child that is started again whenever it ends. The event says that it has.

    On leaving, its own children get SIGTERM and `drain` seconds first.
    """
    died = asyncio.Event()

    async def keep() -> None:
        while True:
            try:
                with supervised_process(command, log, env) as child:
                    await _attend(child, log, drain)
            except OSError as error:
                logger.warning("A process could not be started: %s.", error)
            died.set()
            await asyncio.sleep(_RESTART_SECONDS)
            logger.warning("A process ended, and is started again. See %s.", log)

    keeper = asyncio.create_task(keep())
    try:
        yield died
    finally:
        keeper.cancel()
        await asyncio.wait([keeper])


async def _attend(child: subprocess.Popen[bytes], log: Path, drain: float) -> None:
    try:
        while child.poll() is None:
            _rotate(log)
            await asyncio.sleep(0.5)
    finally:
        if drain and child.poll() is None:
            _end_children(child.pid, drain)


def _end_children(parent: int, seconds: float) -> None:
    import psutil  # Every command imports this module.

    for child in (children := psutil.Process(parent).children()):
        with suppress(psutil.NoSuchProcess):
            child.terminate()
    psutil.wait_procs(children, seconds)


def _rotate(log: Path) -> None:
    """In place, since the child keeps it open."""
    with suppress(OSError):
        if log.stat().st_size > _LOG_BYTES:
            shutil.copyfile(log, log.with_suffix(".old"))
            os.truncate(log, 0)


def last_line(log: Path) -> str:
    lines = log.read_text(errors="replace").strip().splitlines() if log.exists() else []
    return lines[-1].strip()[:300].rstrip(".") if lines else "it printed nothing"


def free_port(wanted: int = 0) -> int:
    """Any that is free, or the one that is wanted. Raises OSError if that is taken."""
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, bool(wanted))
        probe.bind(("127.0.0.1", wanted))
        return int(probe.getsockname()[1])
