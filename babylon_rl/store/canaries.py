"""What the watch on a canary reads and records: its agents' calls and P&L, and its analyses."""

from collections import Counter, defaultdict
from statistics import fmean
from typing import Literal

from pydantic import BaseModel
from sqlalchemy import ColumnElement, Integer, cast, func, insert, select

from babylon_rl.settings import DEFAULT_ARCHETYPE
from babylon_rl.store.database import Store
from babylon_rl.store.deployments import Deployment, Routes, read_routes
from babylon_rl.store.scores import Basis, read_decisions, realised_pnl
from babylon_rl.store.tables import calls, evaluations, scores, trajectories

CanaryAction = Literal["wait", "widen", "roll back"]


class AgentRecord(BaseModel):
    """How one agent has fared since the canary was last moved."""

    calls: int
    errors: float
    """The share of its calls that failed."""
    unreadable: float
    """The share of its calls whose reply could not be read."""
    pnl: float | None = None
    """The mean for a trajectory, once any has been settled."""
    settled: int = 0


class CanaryAnalysis(BaseModel):
    """One of the interim analyses of a canary's stage."""

    number: int
    action: CanaryAction
    reason: str


async def last_analysis(store: Store, stage: Deployment) -> CanaryAnalysis | None:
    """Return the latest analysis of the stage that a deployment began."""
    query = select(*evaluations.c["result", "outcome"]).where(evaluations.c.kind == _kind(stage))
    async with store.read() as db:
        row = (await db.execute(query.order_by(evaluations.c.id.desc()).limit(1))).first()
    if row is None:
        return None
    return CanaryAnalysis(
        number=row.result["look"], action=row.outcome, reason=row.result["reason"]
    )


async def record_analysis(
    store: Store, stage: Deployment, analysis: CanaryAnalysis, alpha: float
) -> None:
    """Add an analysis to the history of evaluations, with the error rate that it spent."""
    statement = insert(evaluations).values(
        kind=_kind(stage),
        models=[stage.canary],
        level=alpha,
        outcome=analysis.action,
        result={"look": analysis.number, "reason": analysis.reason},
    )
    async with store.write() as db:
        await db.execute(statement)


async def agent_records(store: Store, stage: Deployment) -> dict[str, AgentRecord]:
    """Return, by id, the record of each agent that would get the canary if the hash picked it."""
    # The fallback may have covered for the canary's own fault. An outage counts against both sides.
    is_error = (calls.c.fate == "error") | (calls.c.version == "fallback")
    is_unreadable = (calls.c.fate == "unreadable") & ~is_error
    shares = [func.avg(cast(failure, Integer)) for failure in (is_error, is_unreadable)]
    profits = defaultdict[str, list[float]](list)
    settled = Counter[str]()
    async with store.read() as db:
        in_reach = _in_reach(stage, await read_routes(db))
        counted = select(calls.c.agent, func.count(), *shares).where(in_reach)
        counts = (await db.execute(counted.group_by(calls.c.agent))).all()
        played = select(calls.c.agent, calls.c.key).where(in_reach).distinct().subquery()
        earned = (
            select(played.c.agent, trajectories.c.pnl, *scores.c["basis", "decisions", "settled"])
            .join_from(played, trajectories, played.c.key == trajectories.c.key)
            .join(scores)
            .where(scores.c.waiting == 0)
        )
        for row in await db.execute(earned):
            pnl = realised_pnl(row.basis, read_decisions(row.decisions), row.pnl)
            if pnl is not None:
                profits[row.agent].append(pnl)
                settled[row.agent] += row.basis != Basis.HINDSIGHT or bool(row.settled)
    return {
        agent: AgentRecord(
            calls=count,
            errors=errors,
            unreadable=unreadable,
            pnl=fmean(profits[agent]) if profits[agent] else None,
            settled=settled[agent],
        )
        for agent, count, errors, unreadable in counts
    }


def _in_reach(stage: Deployment, routes: Routes) -> ColumnElement[bool]:
    """The default's canary also reaches each archetype that has no live version of its own."""
    if stage.archetype == DEFAULT_ARCHETYPE:
        apart = {name for name, route in routes.items() if route.version} - {DEFAULT_ARCHETYPE}
        is_reached: ColumnElement[bool] = calls.c.archetype.not_in(apart)
    else:
        is_reached = calls.c.archetype == stage.archetype
    return is_reached & (calls.c.created_at >= stage.created_at) & (calls.c.fate != "dropped")


def _kind(stage: Deployment) -> str:
    return f"canary stage {stage.id}"
