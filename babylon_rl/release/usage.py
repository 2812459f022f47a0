"""Which agents really used which version, beside what was deployed for them at the time."""

from bisect import bisect_right
from collections import Counter
from datetime import UTC, datetime, timedelta
from typing import Any

from pydantic import SecretStr

from babylon_rl.gateway.routing import archetype_asked_for, version_for
from babylon_rl.ingestion.game_database.call_logs import ActionCall, read_call_log
from babylon_rl.settings import DEFAULT_ARCHETYPE, comma_separated
from babylon_rl.settings.serve import ServeSettings
from babylon_rl.store.call_history import answered_digests, calls_since
from babylon_rl.store.database import Store
from babylon_rl.store.deployments import Deployment, Routes, deployment_history
from babylon_rl.store.postgres import Postgres
from babylon_rl.store.versions import served_name, version_summaries

_GRACE = timedelta(seconds=2)
_PROVIDERS = ("huggingface", "phala")
"""On these routes the game logs the provider's name, whichever model it asked for."""


async def usage(
    store: Store, serve: ServeSettings, database_url: SecretStr | None
) -> list[dict[str, Any]]:
    """Count each agent's calls to each model in the last day, and those not as deployed."""
    since = datetime.now(UTC) - timedelta(days=1)
    history = await deployment_history(store)
    states: list[dict[str, Deployment]] = [{}]
    for event in history:
        states.append(states[-1] | {event.archetype: event})
    times = [event.created_at for event in history]

    def around(time: datetime) -> list[Routes]:
        return [
            *states[bisect_right(times, time - _GRACE) : bisect_right(times, time + _GRACE) + 1]
        ]

    total = Counter[tuple[str, str, str]]()
    wrong = Counter[tuple[str, str, str]]()
    async with store.read() as db:
        async for agent, archetype, version, time in calls_since(db, since):
            wanted = {version_for(routes, archetype, agent) or "base" for routes in around(time)}
            total["gateway", agent, version] += 1
            wrong["gateway", agent, version] += version not in wanted

    versions = {
        served_name(known.folder): known.version for known in await version_summaries(store)
    }
    logged, through_gateway = await _game_calls(store, serve, database_url, since)
    for agent, model, time in logged:
        # The log names no archetype, so any that this agent could have asked for will do.
        near = around(time)
        live = {version_for(routes, archetype, agent) for routes in near for archetype in routes}
        is_due = all(version_for(routes, DEFAULT_ARCHETYPE, agent) for routes in near)
        if model in comma_separated(serve.aliases):
            is_alias = (agent, model) in through_gateway
        else:
            is_ours = archetype_asked_for(model, serve) and model not in versions
            is_alias = bool(is_ours) or model in _PROVIDERS
        total["game", agent, model] += 1
        wrong["game", agent, model] += (
            is_due and not is_alias and versions.get(model, model) not in live
        )
    return [
        dict(zip(("source", "agent", "model"), key, strict=True))
        | {"calls": count, "not_as_deployed": wrong[key]}
        for key, count in sorted(total.items())
    ]


async def _game_calls(
    store: Store, serve: ServeSettings, database_url: SecretStr | None, since: datetime
) -> tuple[list[ActionCall], set[tuple[str, str]]]:
    """Return the calls that chose an action, and the agents and aliases that reached the gateway.

    An alias is also a model of Groq's, so an agent's newest call under it is looked for among
    those that the gateway answered.
    """
    if database_url is None:
        return [], set()
    server = Postgres(database_url.get_secret_value(), "DATABASE_URL")
    log = await read_call_log(server, since, comma_separated(serve.aliases))
    digests = log.newest_digests
    async with store.read() as db:
        answered = await answered_digests(db, list(digests.values()))
    return log.calls, {caller for caller, digest in digests.items() if digest in answered}
