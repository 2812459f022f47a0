"""The commands that listen on a port: the gateway, the console and the simulator's bridge."""

import socket
import sys
from contextlib import AbstractAsyncContextManager
from ipaddress import ip_address
from typing import Annotated, Any

from typer import Option

from babylon_rl.cli.app import Invocation, command
from babylon_rl.cli.output import Output
from babylon_rl.errors import SettingsError
from babylon_rl.processes import free_port, kept_running
from babylon_rl.settings import DEFAULT_ARCHETYPE, Settings, as_environment
from babylon_rl.store.database import open_store, read_only_store
from babylon_rl.store.deployments import Routes, live_in

_CONSOLE_PORT = 4300


@command({"vllm.url": (str, Option("--vllm-url", help="With none, models run in this process."))})
async def serve(
    call: Invocation,
    host: Annotated[str, Option(help="Beyond loopback it needs an API key.")] = "127.0.0.1",
    port: Annotated[int, Option(min=1, max=65535)] = 8000,
) -> None:
    """Answer the agents' calls with the live model, through an OpenAI-compatible API."""
    from babylon_rl.gateway.app import gateway_app

    settings = call.settings()
    async with open_store(settings):
        pass  # A store that cannot be opened should say so in a sentence.
    missing_secret = None if settings.api_key or settings.agent_keys else "BABYLON_RL_API_KEY"

    def announce(routes: Routes) -> None:
        call.out.say(f"Ready. {_describe(routes, settings)}")
        sys.stdout.flush()  # A supervisor may be waiting for this line, through a pipe.

    await _serve_http(gateway_app(settings, announce), host, port, call.out, missing_secret)


def _describe(routes: Routes, settings: Settings) -> str:
    """Say what is live, first for all agents and then for each archetype with a deployment."""
    sentences, otherwise = [], "No version"
    if settings.serve.upstream_url:
        otherwise = "The upstream"
    elif settings.serve.allow_base_model:
        otherwise = f"The base model, {settings.training.base_model},"
    for archetype in dict.fromkeys([DEFAULT_ARCHETYPE, *sorted(routes)]):
        live = live_in(routes, archetype) or otherwise
        whom = "" if archetype == DEFAULT_ARCHETYPE else f" for {archetype}"
        route = routes.get(archetype)
        canary = f", and {route.canary} serves {route.audience}" if route and route.canary else ""
        sentences.append(f"{live} is live{whom}{canary}.")
    return " ".join(sentences)


@command()
async def bridge(
    call: Invocation,
    host: Annotated[str, Option(help="Beyond loopback it needs a token.")] = "127.0.0.1",
    port: Annotated[int, Option(min=1, max=65535)] = 3001,
) -> None:
    """Serve the simulator over HTTP, as the game does for online training."""
    from babylon_rl.envs.bridge_server import bridge_app

    token = (secret := call.settings().bridge_token) and secret.get_secret_value()
    lacking = None if token else "SIMULATION_BRIDGE_TOKEN"
    await _serve_http(bridge_app(token or None), host, port, call.out, lacking)


@command()
async def console(
    call: Invocation,
    host: Annotated[str, Option(help="Beyond loopback it needs a key.")] = "127.0.0.1",
    port: Annotated[int, Option(min=1, max=65535)] = _CONSOLE_PORT,
) -> None:
    """Serve web pages on what is live, the week's runs, the versions and the data."""
    from babylon_rl.console.app import console_app

    settings = call.settings()
    async with read_only_store(settings):
        pass  # A store that cannot be opened should say so in a sentence.
    missing_secret = None if settings.console_key else "BABYLON_RL_CONSOLE_KEY"
    await _serve_http(console_app(settings), host, port, call.out, missing_secret)


def claim_console_port(call: Invocation, wanted: int | None) -> int:
    """Choose the port of the console that `up` serves, and have runs and alerts link to it."""
    try:
        port = free_port(wanted or _CONSOLE_PORT)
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


async def _serve_http(
    app: Any, host: str, port: int, out: Output, missing_secret: str | None
) -> None:
    """Serve a web app until the command is stopped.

    `missing_secret` names the secret that would guard the app, if that is not set. The app may
    then listen only on loopback.
    """
    import uvicorn

    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if missing_secret and not ip_address(address[0]).is_loopback:
            raise SettingsError(f"Anyone could use a server on {host}. Set {missing_secret} first.")
        listener = socket.create_server(address, family=family, backlog=2048)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    except (OSError, UnicodeError) as error:
        raise SettingsError(
            f"Cannot listen on {host}:{port}: {error}. Choose another --host or --port."
        ) from error
    out.say(f"Listening on http://{host}:{port}. Ctrl-C stops it.")
    config = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=30)
    await uvicorn.Server(config).serve([listener])
