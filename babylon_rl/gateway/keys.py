"""The keys that callers must show."""

import hmac
from hashlib import sha256

from pydantic import SecretStr

from babylon_rl.errors import SettingsError
from babylon_rl.gateway.messages import RefusedError


class ApiKeys:
    """The gateway's shared key and each agent's. With none at all, anyone may call."""

    def __init__(self, api_key: SecretStr | None, agent_keys: SecretStr | None) -> None:
        self._agents: dict[bytes, str | None] = {}
        if api_key:
            self._agents[_digest(api_key.get_secret_value())] = None
        for entry in agent_keys.get_secret_value().split(",") if agent_keys else ():
            agent, _, key = entry.strip().partition("=")
            if not (agent and key):
                raise SettingsError("Write BABYLON_RL_AGENT_KEYS as AGENT=KEY,AGENT=KEY.")
            self._agents[_digest(key)] = agent

    def authenticate(self, authorization: str) -> str | None:
        """Check an Authorization header, and return its agent if the key is one agent's own."""
        if not self._agents:
            return None
        scheme, _, key = authorization.partition(" ")
        given = _digest(key.strip())
        if scheme.lower() == "bearer":
            for digest, agent in self._agents.items():
                if hmac.compare_digest(given, digest):
                    return agent
        raise RefusedError(401, "Send one of the gateway's keys as a Bearer token.")


def _digest(key: str) -> bytes:
    return sha256(key.encode()).digest()
