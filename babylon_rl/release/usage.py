"""Which agents really used which version, beside what was deployed for them at the time."""

from bisect import bisect_right
from collections import Counter
from datetime import UTC, datetime, timedelta
from typing import Any

from sqlalchemy import DateTime, column, func, inspect, select, table

from babylon_rl.release.deployments import deployment_history
from babylon_rl.release.registry import list_versions
from babylon_rl.release.routes import Deployment, Routes, version_for
from babylon_rl.settings import DEFAULT_ARCHETYPE
from babylon_rl.storage.postgres import Postgres
from babylon_rl.storage.store import Store
from babylon_rl.storage.tables import calls

_GRACE = timedelta(seconds=2)


async def usage(store: Store) -> list[dict[str, Any]]:
    """For the last day: each agent's calls to each model, and how many were not as deployed."""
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
    served = select(*calls.c["agent", "archetype", "version", "created_at"])
    async with store.read() as db:
        async for agent, archetype, version, time in await db.stream(
            served.where(calls.c.created_at >= since)
        ):
            wanted = {version_for(routes, archetype, agent) or "base" for routes in around(time)}
            total["gateway", agent, version] += 1
            wrong["gateway", agent, version] += version not in wanted

    versions = {one.served_name: one.version for one in await list_versions(store)}
    for agent, model, time in await _game_calls(store, since):
        # The log names no archetype, so any that this agent could have asked for will do.
        near = around(time.replace(tzinfo=UTC))
        live = {version_for(routes, archetype, agent) for routes in near for archetype in routes}
        is_due = all(version_for(routes, DEFAULT_ARCHETYPE, agent) for routes in near)
        is_alias = model == "default" or (model.startswith("babylon-") and model not in versions)
        total["game", agent, model] += 1
        wrong["game", agent, model] += (
            is_due and not is_alias and versions.get(model, model) not in live
        )
    return [
        dict(zip(("source", "agent", "model"), key, strict=True))
        | {"calls": count, "not_as_deployed": wrong[key]}
        for key, count in sorted(total.items())
    ]


async def _game_calls(store: Store, since: datetime) -> list[Any]:
    """Only the calls that chose an action: the game may use other models for other jobs."""
    if store.settings.database_url is None:
        return []
    server = Postgres(store.settings.database_url.get_secret_value(), "DATABASE_URL")
    names: tuple[Any, ...] = (
        column("trajectoryId"),
        column("model"),
        column("purpose"),
        column("timestamp", DateTime),
    )
    logs = table("llm_call_logs", *names, schema=server.schema)
    agents = table("trajectories", column("trajectoryId"), column("agentId"), schema=server.schema)
    query = (
        select(func.coalesce(agents.c.agentId, "unknown"), logs.c.model, logs.c.timestamp)
        .outerjoin_from(logs, agents, logs.c.trajectoryId == agents.c.trajectoryId)
        .where(logs.c.timestamp >= since.replace(tzinfo=None), logs.c.purpose == "action")
    )
    async with server.transaction() as game:
        is_there = await game.run_sync(lambda it: inspect(it).has_table(logs.name, server.schema))
        return list(await game.execute(query)) if is_there else []
