"""The watch on a canary: its agents against the others, at one look after another."""

import logging
import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from datetime import UTC, datetime, timedelta
from statistics import fmean
from typing import Literal

import httpx
import numpy as np
from scipy.stats import rankdata
from sqlalchemy import Integer, cast, func, insert, select

from babylon_rl.errors import BabylonError
from babylon_rl.release.deployments import move_canary
from babylon_rl.settings import DEFAULT_ARCHETYPE, CanarySettings, Settings
from babylon_rl.store.database import Store
from babylon_rl.store.deployments import Deployment, current_routes
from babylon_rl.store.tables import calls, evaluations, scores, trajectories

logger = logging.getLogger(__name__)

_MEASURES = {"pnl": "less P&L", "errors": "more errors", "unreadable": "more unreadable replies"}
_SHUFFLES = 50_000
_MOST_STAGES = 5
"""From 1% of the agents, widening threefold."""


@dataclass(frozen=True)
class Agent:
    """One agent's record since the canary was last moved."""

    calls: int
    errors: float
    unreadable: float
    pnl: float | None = None
    """The mean for a trajectory, once any has been settled."""
    settled: int = 0


@dataclass(frozen=True)
class Ruling:
    action: Literal["wait", "widen", "roll back"]
    reason: str


def look_due(hours: float, last: int, settings: CanarySettings) -> int | None:
    """A stage is tested at an eighth of its length, and then each time that its age has doubled.

    So it makes no difference how often the watch runs. `last` is -1 before the first look.
    """
    if not settings.stage_hours:
        return last + 1
    look = math.floor(math.log2(max(8 * hours / settings.stage_hours, 0.5)))
    return look if look > last else None


def level_at(look: int, settings: CanarySettings) -> float:
    """Over all looks and stages these add up to the error rate, however the looks overlap."""
    return settings.error_rate / _MOST_STAGES * (4 / (look + 4) - 4 / (look + 5))


def rule(
    ours: Sequence[Agent],
    others: Sequence[Agent],
    look: int | None,
    hours: float,
    settings: CanarySettings,
) -> Ruling:
    """The agent is the unit, since the hash picks agents, and each differs in ways that last."""
    count = sum(one.calls for one in ours)
    failed = _failures(ours)
    usual = _failures(others)
    if count >= settings.min_calls and failed > usual + settings.max_extra_failures:
        return Ruling("roll back", f"{failed:.0%} of its calls failed, against {usual:.0%}.")
    if look is None:
        return Ruling("wait", "Its next test is not due yet.")
    for measure, words in _MEASURES.items():
        sides = [
            [v for one in side if (v := getattr(one, measure)) is not None]
            for side in (ours, others)
        ]
        chance = _chance_of_being_so_high(*(sides[::-1] if measure == "pnl" else sides))
        if chance <= level_at(look, settings) / len(_MEASURES):
            return Ruling(
                "roll back", f"Its agents had {words} than the others (p = {chance:.1g})."
            )
    if hours < settings.stage_hours:
        return Ruling("wait", f"It has run {hours:.1f} of its {settings.stage_hours:g} hours.")
    if not ours and sum(one.calls for one in others) >= settings.min_calls:
        return Ruling("widen", "None of the agents that call was picked.")
    if count < settings.min_calls:
        return Ruling("wait", f"It has served {count} of the {settings.min_calls} calls needed.")
    if (settled := sum(one.settled for one in ours)) < settings.min_settled:
        needed = f"{settings.min_settled} settled trajectories needed (canary.min_settled)"
        return Ruling("wait", f"Its agents' logs hold {settled} of the {needed}.")
    return Ruling("widen", f"No harm was found in {count} calls by {len(ours)} agents.")


async def watch(store: Store, settings: Settings) -> list[dict[str, object]]:
    """Act on each canary, and say what was done. One's failure does not spare the others."""
    news, failures = [], []
    for route in filter(lambda one: one.canary, (await current_routes(store)).values()):
        ruling = await _look_at(store, settings.canary, route)
        percents = {"wait": route.percent, "widen": min(100, 3 * route.percent), "roll back": 0}
        item = {"version": route.canary, "archetype": route.archetype, **asdict(ruling)}
        item["percent"] = percents[ruling.action]
        if ruling.action != "wait":
            try:
                await move_canary(store, settings, route, item["percent"], ruling.reason)
            except BabylonError as error:
                failures.append(error)
            if (await current_routes(store))[route.archetype].reason != ruling.reason:
                continue
            await _notify(settings, item)
        news.append(item)
    if failures:
        raise failures[0]
    return news


async def _look_at(store: Store, settings: CanarySettings, route: Deployment) -> Ruling:
    kind = f"canary stage {route.id}"
    taken = select(evaluations.c.result, evaluations.c.outcome).where(evaluations.c.kind == kind)
    async with store.read() as db:
        last = (await db.execute(taken.order_by(evaluations.c.id.desc()).limit(1))).first()
    if last and last.outcome != "wait":  # It was ruled, but could not be carried out.
        return Ruling(last.outcome, last.result["reason"])
    hours = (datetime.now(UTC) - route.created_at) / timedelta(hours=1)
    look = look_due(hours, last.result["look"] if last else -1, settings)
    ruling = rule(*await _agents(store, route), look, hours, settings)
    if ruling.action == "widen" and not route.percent:
        ruling = Ruling("wait", f"{ruling.reason} A test for named agents is widened by hand.")
    if look is not None:
        result = {"look": look, "reason": ruling.reason}
        row = {"kind": kind, "models": [route.canary], "level": level_at(look, settings)}
        async with store.write() as db:
            await db.execute(
                insert(evaluations).values(**row, outcome=ruling.action, result=result)
            )
    return ruling


def _failures(agents: Sequence[Agent]) -> float:
    shares = [one.errors + one.unreadable for one in agents]
    return fmean(shares, [one.calls for one in agents]) if agents else 0


def _chance_of_being_so_high(one: Sequence[float], other: Sequence[float]) -> float:
    """A rank test by shuffling, which holds with few agents, ties and heavy tails."""
    if not (one and other):
        return 1.0
    ranks = rankdata([*one, *other])
    rng = np.random.default_rng(0)
    count = min(len(one), len(other))
    # Only the smaller side is drawn. If that is `other`, its sum is asked to be as low.
    ranks, own = (ranks, ranks[:count]) if count == len(one) else (-ranks, -ranks[len(one) :])
    as_high, drawn = 0, 0
    while drawn < _SHUFFLES and as_high < 20:
        sums = rng.permuted(np.tile(ranks, (500, 1)), axis=1)[:, :count].sum(1)
        as_high += int((sums >= own.sum()).sum())
        drawn += 500
    return (as_high + 1) / (drawn + 1)


async def _agents(store: Store, route: Deployment) -> tuple[list[Agent], list[Agent]]:
    """Those who would have had the canary if the hash had picked them, by whether it did."""
    routes = await current_routes(store)
    elsewhere = [name for name, one in routes.items() if one.version and name != route.archetype]
    is_default = route.archetype == DEFAULT_ARCHETYPE
    in_reach = (
        calls.c.created_at >= route.created_at,
        calls.c.archetype.not_in(elsewhere) if is_default else calls.c.archetype == route.archetype,
        calls.c.fate != "dropped",
    )
    # The fallback may have covered for the canary's own fault. An outage counts against both sides.
    is_error = (calls.c.fate == "error") | (calls.c.version == "fallback")
    is_unreadable = (calls.c.fate == "unreadable") & ~is_error
    shares = (func.avg(cast(one, Integer)) for one in (is_error, is_unreadable))
    counted = select(calls.c.agent, func.count(), *shares).where(*in_reach).group_by(calls.c.agent)
    joined = select(calls.c.agent, calls.c.key).where(*in_reach).distinct().subquery()
    earned = (
        select(
            joined.c.agent,
            trajectories.c.pnl,
            *scores.c["basis", "decisions", "settled", "waiting"],
        )
        .join_from(joined, trajectories, joined.c.key == trajectories.c.key)
        .join(scores)
    )
    profits = defaultdict[str, list[float]](list)
    traded = Counter[str]()
    async with store.read() as db:
        rows = (await db.execute(counted)).all()
        for row in await db.execute(earned):
            settled = sum(one["profit"] or 0 for one in row.decisions)
            pnl = settled if row.basis == "hindsight" else row.pnl
            if pnl is not None and not row.waiting:
                profits[row.agent].append(pnl)
                traded[row.agent] += bool(row.settled) or row.basis != "hindsight"
    sides: tuple[list[Agent], list[Agent]] = [], []
    for agent, count, errors, unreadable in rows:
        pnl = fmean(profits[agent]) if profits[agent] else None
        sides[not route.picks(agent)].append(
            Agent(count, float(errors), float(unreadable), pnl, traded[agent])
        )
    return sides


async def _notify(settings: Settings, item: Mapping[str, object]) -> None:
    if url := settings.webhook_url:
        try:
            async with httpx.AsyncClient() as client:
                text = f"{item['version']}: {item['action']}. {item['reason']}"
                reply = await client.post(url.get_secret_value(), json={**item, "text": text})
                reply.raise_for_status()
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            logger.warning("The webhook failed (%s). Check its URL.", type(error).__name__)
