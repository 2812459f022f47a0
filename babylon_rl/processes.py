"""Child processes that cannot outlive us."""

import os
import socket
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

# Its input is a pipe from us. However we end, the pipe closes, and it kills its process group.
_WATCHDOG = ["/bin/sh", "-c", 'trap "" TERM INT HUP; read -r _; kill -KILL 0']


@contextmanager
def tethered(
    command: Sequence[str], log: Path, env: Mapping[str, str] | None = None, grace: float = 10
) -> Iterator[subprocess.Popen[bytes]]:
    """On leaving, the child gets SIGTERM and `grace` seconds. Then it and its own are killed."""
    with subprocess.Popen(_WATCHDOG, stdin=subprocess.PIPE, process_group=0) as watchdog:
        with log.open("ab") as output:
            child = subprocess.Popen(
                command,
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


def last_line(log: Path) -> str:
    lines = log.read_text(errors="replace").strip().splitlines()
    return lines[-1].strip()[:300].rstrip(".") if lines else "it printed nothing"


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])
