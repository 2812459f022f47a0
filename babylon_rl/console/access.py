"""Who may see the console, which shows every prompt."""

import hmac
from base64 import b64decode
from urllib.parse import urlsplit

from fastapi import Request
from pydantic import SecretStr
from starlette.exceptions import HTTPException

_LOOPBACK_NAMES = {"localhost", "127.0.0.1", "::1"}


def check_access(request: Request, key: SecretStr | None) -> None:
    """Raise unless the request has the key or, where there is no key, is addressed to loopback.

    A website can point a name of its own at 127.0.0.1, and so read a server that only listens
    there. Its requests still carry that name.
    """
    if key is None:
        if _host_name(request.headers.get("host", "")) not in _LOOPBACK_NAMES:
            raise HTTPException(
                403, "Open it as localhost, or set BABYLON_RL_CONSOLE_KEY to use another name."
            )
        return
    given = _given_key(request.headers.get("authorization", ""))
    if not hmac.compare_digest(given, key.get_secret_value().encode()):
        raise HTTPException(
            401,
            "Give the console's key as the password, under any user name.",
            {"WWW-Authenticate": 'Basic realm="babylon-rl", charset="UTF-8"'},
        )


def _host_name(header: str) -> str | None:
    try:
        return urlsplit(f"//{header}").hostname
    except ValueError:
        return None


def _given_key(authorization: str) -> bytes:
    """Return a Bearer token, or the password that a browser sends under Basic authentication."""
    scheme, _, credentials = authorization.partition(" ")
    if scheme.lower() == "bearer":
        return credentials.strip().encode("latin-1")
    try:
        return b64decode(credentials).partition(b":")[2] if scheme.lower() == "basic" else b""
    except ValueError:
        return b""
