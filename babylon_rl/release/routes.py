"""Which version an agent gets. An archetype's newest deployment says it all."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from hashlib import sha256

from babylon_rl.settings import DEFAULT_ARCHETYPE, archetype_name, comma_separated
from babylon_rl.settings.release import ServeSettings


@dataclass(frozen=True)
class Deployment:
    id: int
    archetype: str
    action: str
    """`deploy`, `force` or `rollback`; for a canary, `canary`, `widen` or `withdraw`."""
    version: str | None
    """None is the base model."""
    canary: str | None
    percent: int
    agents: list[str]
    """The canary serves these agents, and that percentage of the others."""
    fallback_id: int | None
    """The deployment that a rollback from this one returns to."""
    reason: str | None
    created_at: datetime

    def picks(self, agent: str) -> bool:
        """Widening keeps those already picked. Each canary draws its own."""
        digest = sha256(f"{self.canary}/{agent}".encode(errors="replace")).digest()
        return agent in self.agents or int.from_bytes(digest[:8]) % 100 < self.percent


Routes = Mapping[str, Deployment]


def archetype_asked_for(model: str, serve: ServeSettings) -> str | None:
    """Return the archetype that a request's model name asks for, or None if it is not ours.

    A version's served name, as the game reads it from its tables, stands for `default`.
    """
    if model in ("default", *comma_separated(serve.aliases)) or model.startswith("babylon-v1."):
        return DEFAULT_ARCHETYPE
    game, dash, archetype = model.partition("-")
    return archetype_name(archetype) if dash and game in ("babylon", "feed") else None


def version_for(routes: Routes, archetype: str, agent: str) -> str | None:
    """The archetype's own adapter, else the default's. None is the base model."""
    for route in filter(None, map(routes.get, (archetype, DEFAULT_ARCHETYPE))):
        if version := route.canary if route.canary and route.picks(agent) else route.version:
            return version
    return None
