"""Which version answers a request."""

from babylon_rl.settings import DEFAULT_ARCHETYPE, archetype_name, comma_separated
from babylon_rl.settings.serve import ServeSettings
from babylon_rl.store.deployments import Routes


def archetype_asked_for(model: str, serve: ServeSettings) -> str | None:
    """Return the archetype that a request's model name asks for, or None if it is not ours.

    A version's served name, as the game reads it from its tables, stands for `default`.
    """
    if model in ("default", *comma_separated(serve.aliases)) or model.startswith("babylon-v1."):
        return DEFAULT_ARCHETYPE
    game, dash, archetype = model.partition("-")
    return archetype_name(archetype) if dash and game in ("babylon", "feed") else None


def version_for(routes: Routes, archetype: str, agent: str) -> str | None:
    """Return the version that an agent gets: its archetype's, or else the default's.

    None is the base model.
    """
    for route in filter(None, map(routes.get, (archetype, DEFAULT_ARCHETYPE))):
        version = route.canary if route.canary and route.picks(agent) else route.version
        if version:
            return version
    return None
