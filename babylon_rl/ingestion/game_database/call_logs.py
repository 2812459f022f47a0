"""The game's own log of LLM calls, which says what model each agent really asked for."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, NamedTuple

from sqlalchemy import DateTime, column, func, inspect, select, table
from sqlalchemy.dialects.postgresql import distinct_on

from babylon_rl.ingestion.calls import call_digest
from babylon_rl.store.postgres import Postgres

_TEXTS = ("systemPrompt", "userPrompt", "response")


class ActionCall(NamedTuple):
    """A call that chose an action. The game may use other models for other jobs."""

    agent: str
    model: str
    time: datetime


@dataclass(frozen=True)
class CallLog:
    """The calls of a period."""

    calls: list[ActionCall]
    newest_digests: dict[tuple[str, str], str]
    """For each agent and each alias that it asked for, the digest of its newest call."""


async def read_call_log(server: Postgres, since: datetime, aliases: Sequence[str]) -> CallLog:
    """Return the calls that chose an action since a time. A game may have no such log."""
    names: list[Any] = [column(name) for name in ("trajectoryId", "model", "purpose", *_TEXTS)]
    logs = table("llm_call_logs", *names, column("timestamp", DateTime), schema=server.schema)
    agents = table("trajectories", column("trajectoryId"), column("agentId"), schema=server.schema)
    query = (
        select(func.coalesce(agents.c.agentId, "unknown"), logs.c.model, logs.c.timestamp)
        .outerjoin_from(logs, agents, logs.c.trajectoryId == agents.c.trajectoryId)
        .where(logs.c.timestamp >= since.replace(tzinfo=None), logs.c.purpose == "action")
    )
    newest = (
        query.add_columns(*logs.c[_TEXTS])
        .where(logs.c.model.in_(aliases))
        .ext(distinct_on(agents.c.agentId, logs.c.model))
        .order_by(agents.c.agentId, logs.c.model, logs.c.timestamp.desc())
    )
    async with server.transaction() as game:
        has_log = await game.run_sync(
            lambda connection: inspect(connection).has_table(logs.name, server.schema)
        )
        if not has_log:
            return CallLog([], {})
        calls = [
            ActionCall(agent, model, time.replace(tzinfo=UTC))
            for agent, model, time in await game.execute(query)
        ]
        uses_alias = any(call.model in aliases for call in calls)
        samples = list(await game.execute(newest)) if uses_alias else []
    digests = {(agent, model): call_digest(*texts) for agent, model, _, *texts in samples}
    return CallLog(calls, digests)
