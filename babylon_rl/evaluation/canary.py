"""The watch on a canary: its agents against the others, at one look after another."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from datetime import UTC, datetime, timedelta
from statistics import fmean
from typing import Literal

import httpx
import numpy as np
from scipy.stats import rankdata
from sqlalchemy import Integer, cast, func, select

from babylon_rl.evaluation import history
from babylon_rl.release.deployments import current_routes, move_canary
from babylon_rl.release.routes import Deployment
from babylon_rl.settings import DEFAULT_ARCHETYPE, CanarySettings
from babylon_rl.storage.store import Store
from babylon_rl.storage.tables import calls, evaluations, scores, trajectories

logger = logging.getLogger(__name__)

_MEASURES = {"pnl": "less P&L", "errors": "more errors", "unreadable": "more unreadable replies"}
_SHUFFLES = 20_000


@dataclass(frozen=True)
class Agent:
    """One agent's record since the canary was last moved."""

    calls: int
    errors: float
    unreadable: float
    pnl: float | None = None
    """The mean for a trajectory, once any has been settled."""


@dataclass(frozen=True)
class Ruling:
    action: Literal["wait", "widen", "roll back"]
    reason: str


def level_at(look: int, settings: CanarySettings) -> float:
    """Over all looks these add up to the error rate, so how the looks overlap does not matter."""
    return settings.error_rate * (4 / (look + 3) - 4 / (look + 4))


def rule(
    ours: Sequence[Agent],
    others: Sequence[Agent],
    look: int,
    hours: float,
    settings: CanarySettings,
) -> Ruling:
    """The agent is the unit, since the hash picks agents, and each differs in ways that last."""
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
    if (count := sum(one.calls for one in ours)) < settings.min_calls:
        return Ruling("wait", f"It has served {count} of the {settings.min_calls} calls needed.")
    failed, usual = (
        fmean([one.errors + one.unreadable for one in side], [one.calls for one in side])
        if side
        else 0
        for side in (ours, others)
    )
    if failed > usual + settings.max_extra_failures:  # Too few agents can never reach a p-value.
        return Ruling("roll back", f"{failed:.0%} of its calls failed, against {usual:.0%}.")
    if hours < settings.stage_hours:
        return Ruling("wait", f"It has run {hours:.1f} of its {settings.stage_hours:g} hours.")
    return Ruling("widen", f"No harm was found in {count} calls by {len(ours)} agents.")


async def watch(store: Store) -> list[dict[str, object]]:
    """Take one look at each canary, act on it, and say what was done."""
    settings, news = store.settings.canary, []
    for route in (await current_routes(store)).values():
        if not route.canary:
            continue
        ours, others = await _agents(store, route)
        name = f"canary {route.canary}"
        async with store.read() as db:
            look = 1 + (
                await db.scalar(select(func.count()).where(evaluations.c.kind == name)) or 0
            )
        hours = (datetime.now(UTC) - route.created_at) / timedelta(hours=1)
        ruling = rule(ours, others, look, hours, settings)
        if ruling.action == "widen" and not route.percent:
            ruling = Ruling("wait", f"{ruling.reason} A test for named agents is widened by hand.")
        if ours:
            number, _ = await history.open_evaluation(store, name, [route.canary])
            await history.close_evaluation(store, number, outcome=ruling.action)
        percent = {"wait": route.percent, "widen": min(100, 3 * route.percent), "roll back": 0}[
            ruling.action
        ]
        item: dict[str, object] = {
            "version": route.canary,
            "archetype": route.archetype,
            "percent": percent,
        }
        if ruling.action == "wait":
            news.append(item | asdict(ruling))
        elif await move_canary(store, route, percent, ruling.reason):
            news.append(item | asdict(ruling))
            await _notify(store, news[-1])
    return news


def _chance_of_being_so_high(one: Sequence[float], other: Sequence[float]) -> float:
    """A rank test by shuffling, which holds with few agents, ties and heavy tails."""
    if not (one and other):
        return 1.0
    ranks, rng, count = (
        rankdata([*one, *other]),
        np.random.default_rng(0),
        min(len(one), len(other)),
    )
    # Only the smaller side is drawn. If that is `other`, its sum is asked to be as low.
    ranks, own = (ranks, ranks[:count]) if count == len(one) else (-ranks, -ranks[len(one) :])
    as_high, drawn = 0, 0
    while drawn < _SHUFFLES and as_high < 20:
        sums = rng.permuted(np.tile(ranks, (500, 1)), axis=1)[:, :count].sum(1)
        as_high, drawn = as_high + int((sums >= own.sum()).sum()), drawn + 500
    return (as_high + 1) / (drawn + 1)


async def _agents(store: Store, route: Deployment) -> tuple[list[Agent], list[Agent]]:
    """Those who would have had the canary if the hash had picked them, by whether it did."""
    routes = await current_routes(store)
    elsewhere = [name for name, one in routes.items() if one.version and name != route.archetype]
    is_default = route.archetype == DEFAULT_ARCHETYPE
    in_reach = (
        calls.c.created_at >= route.created_at,
        calls.c.archetype.not_in(elsewhere) if is_default else calls.c.archetype == route.archetype,
        calls.c.version != "fallback",
    )
    shares = (func.avg(cast(calls.c.fate == fate, Integer)) for fate in ("error", "unreadable"))
    counted = select(calls.c.agent, func.count(), *shares).where(*in_reach).group_by(calls.c.agent)
    joined = select(calls.c.agent, calls.c.key).where(*in_reach).distinct().subquery()
    earned = (
        select(joined.c.agent, trajectories.c.pnl, *scores.c["basis", "decisions", "waiting"])
        .join_from(joined, trajectories, joined.c.key == trajectories.c.key)
        .join(scores)
    )
    profits = defaultdict[str, list[float]](list)
    async with store.read() as db:
        rows = (await db.execute(counted)).all()
        for row in await db.execute(earned):
            settled = sum(one["profit"] or 0 for one in row.decisions)
            if (
                pnl := settled if row.basis == "hindsight" else row.pnl
            ) is not None and not row.waiting:
                profits[row.agent].append(pnl)
    sides: tuple[list[Agent], list[Agent]] = [], []
    for agent, count, errors, unreadable in rows:
        pnl = fmean(profits[agent]) if profits[agent] else None
        sides[not route.picks(agent)].append(Agent(count, float(errors), float(unreadable), pnl))
    return sides


async def _notify(store: Store, item: Mapping[str, object]) -> None:
    if url := store.settings.webhook_url:
        try:
            async with httpx.AsyncClient() as client:
                text = f"{item['version']}: {item['action']}. {item['reason']}"
                (
                    await client.post(url.get_secret_value(), json={**item, "text": text})
                ).raise_for_status()
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            logger.warning("The webhook failed (%s). Check its URL.", type(error).__name__)
