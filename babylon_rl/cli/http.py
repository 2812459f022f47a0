"""Serving an app until the command is stopped."""

import socket
from ipaddress import ip_address
from typing import Any

import uvicorn

from babylon_rl.cli.output import Output
from babylon_rl.errors import SettingsError


async def serve_http(
    app: Any, host: str, port: int, out: Output, missing_secret: str | None
) -> None:
    """Serve a web app until the command is stopped.

    `missing_secret` names the secret that would guard the app, if that is not set. The app may
    then listen only on loopback.
    """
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
