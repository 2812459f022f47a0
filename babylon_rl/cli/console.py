"""The command that serves the operator's web pages, and running it under `up`."""

import sys
from contextlib import AbstractAsyncContextManager
from typing import Annotated

from typer import Option

from babylon_rl.cli.app import Invocation, command
from babylon_rl.errors import SettingsError
from babylon_rl.processes import free_port, kept_running
from babylon_rl.settings import as_environment
from babylon_rl.store.database import read_only_store

_USUAL_PORT = 4300


@command()
async def console(
    call: Invocation,
    host: Annotated[str, Option(help="Beyond loopback it needs a key.")] = "127.0.0.1",
    port: Annotated[int, Option(min=1, max=65535)] = _USUAL_PORT,
) -> None:
    """Serve web pages on what is live, the week's runs, the versions and the data."""
    from babylon_rl.cli.http import serve_http
    from babylon_rl.console.app import console_app

    settings = call.settings()
    async with read_only_store(settings):
        pass  # A store that cannot be opened should say so in a sentence.
    missing_secret = None if settings.console_key else "BABYLON_RL_CONSOLE_KEY"
    await serve_http(console_app(settings), host, port, call.out, missing_secret)


def claim_console_port(call: Invocation, wanted: int | None) -> int:
    """Choose the port of the console that `up` serves, and have runs and alerts link to it."""
    try:
        port = free_port(wanted or _USUAL_PORT)
    except OSError as error:
        if wanted:
            raise SettingsError(
                f"Cannot listen on port {wanted}: {error.strerror}. Choose another --console-port."
            ) from error
        port = free_port()  # A port that nobody asked for must not keep the loop from starting.
    if call.settings().console_url is None:
        call.overrides["console_url"] = f"http://127.0.0.1:{port}"
    return port


def console_process(call: Invocation, port: int) -> AbstractAsyncContextManager[object]:
    """Keep the console running, with the call's settings, for as long as the block lasts."""
    words = [sys.executable, "-P", "-m", "babylon_rl", "console", f"--port={port}"]
    (logs := call.settings().home / "prefect").mkdir(exist_ok=True)
    return kept_running(words, logs / "console.log", as_environment(call.overrides, call.config))
