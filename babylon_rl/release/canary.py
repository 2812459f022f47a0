"""The watch on a canary: its agents against the others, in a series of interim analyses."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from datetime import UTC, datetime, timedelta
from statistics import fmean

import numpy as np
from scipy.stats import permutation_test, rankdata

from babylon_rl.errors import BabylonError
from babylon_rl.release.deployments import move_canary
from babylon_rl.release.webhook import console_link, send_alert
from babylon_rl.settings import CanarySettings, Settings
from babylon_rl.store.canaries import (
    AgentRecord,
    CanaryAction,
    CanaryAnalysis,
    agent_records,
    last_analysis,
    record_analysis,
)
from babylon_rl.store.database import Store
from babylon_rl.store.deployments import Deployment, current_routes

_MEASURES = {"pnl": "less P&L", "errors": "more errors", "unreadable": "more unreadable replies"}
_SHUFFLES = (500, 50_000)
_WORTH_A_LONG_TEST = 0.02
_MOST_STAGES = 5
"""From 1% of the agents, widening threefold."""


@dataclass(frozen=True)
class CanaryDecision:
    """What to do with a canary, and why."""

    action: CanaryAction
    reason: str


def analysis_due(hours: float, last: int, settings: CanarySettings) -> int | None:
    """Return the number of the analysis that is now due, or None if none is.

    A stage is tested at an eighth of its length, and then each time that its age has doubled, so it
    makes no difference how often the watch runs. `last` is -1 before the first analysis.
    """
    if not settings.stage_hours:
        return last + 1
    analysis = math.floor(math.log2(max(8 * hours / settings.stage_hours, 0.5)))
    return analysis if analysis > last else None


def alpha_at(analysis: int, settings: CanarySettings) -> float:
    """Return the error rate that one analysis may spend.

    Over all analyses and stages these add up to `canary.error_rate`, however their data overlap.
    """
    return settings.error_rate / _MOST_STAGES * (4 / (analysis + 4) - 4 / (analysis + 5))


def decide(
    picked: Sequence[AgentRecord],
    others: Sequence[AgentRecord],
    analysis: int | None,
    hours: float,
    settings: CanarySettings,
) -> CanaryDecision:
    """Compare the canary's agents with the others, and decide what to do with it.

    The agent is the unit, since the hash picks agents, and each differs in ways that last. With no
    `analysis` due, only an excess of failed calls is acted on.
    """
    count = sum(agent.calls for agent in picked)
    failed = _failures(picked)
    usual = _failures(others)
    if count >= settings.min_calls and failed > usual + settings.max_extra_failures:
        return CanaryDecision(
            "roll back", f"{failed:.0%} of its calls failed, against {usual:.0%}."
        )
    if analysis is None:
        return CanaryDecision("wait", "Its next test is not due yet.")
    for measure, words in _MEASURES.items():
        sides = [_values(picked, measure), _values(others, measure)]
        chance = _p_value_for_higher(*(sides[::-1] if measure == "pnl" else sides))
        if chance <= alpha_at(analysis, settings) / len(_MEASURES):
            return CanaryDecision(
                "roll back", f"Its agents had {words} than the others (p = {chance:.1g})."
            )
    if hours < settings.stage_hours:
        return CanaryDecision(
            "wait", f"It has run {hours:.1f} of its {settings.stage_hours:g} hours."
        )
    if not picked and sum(agent.calls for agent in others) >= settings.min_calls:
        return CanaryDecision("widen", "None of the agents that call was picked.")
    if count < settings.min_calls:
        return CanaryDecision(
            "wait", f"It has served {count} of the {settings.min_calls} calls needed."
        )
    if (settled := sum(agent.settled for agent in picked)) < settings.min_settled:
        needed = f"{settings.min_settled} settled trajectories needed (canary.min_settled)"
        return CanaryDecision("wait", f"Its agents' logs hold {settled} of the {needed}.")
    return CanaryDecision("widen", f"No harm was found in {count} calls by {len(picked)} agents.")


async def watch(store: Store, settings: Settings) -> list[dict[str, object]]:
    """Widen, roll back or leave each canary, and return what was decided for each.

    A failure to move one canary is raised only once the others have been looked at.
    """
    news, failures = [], []
    for route in (await current_routes(store)).values():
        if not route.canary:
            continue
        decision = await _analyse(store, settings.canary, route)
        percents = {"wait": route.percent, "widen": min(100, 3 * route.percent), "roll back": 0}
        percent = percents[decision.action]
        item = {"version": route.canary, "archetype": route.archetype, **asdict(decision)}
        item["percent"] = percent
        if decision.action != "wait":
            try:
                await move_canary(store, settings, route, percent, decision.reason)
            except BabylonError as error:
                failures.append(error)
            if (await current_routes(store))[route.archetype].reason != decision.reason:
                continue
            text = f"{route.canary}: {decision.action}. {decision.reason}"
            link = console_link(settings.console_url, f"versions/{route.canary}")
            await send_alert(settings.webhook_url, "canary", text, link, **item)
        news.append(item)
    if failures:
        raise failures[0]
    return news


async def _analyse(store: Store, settings: CanarySettings, route: Deployment) -> CanaryDecision:
    last = await last_analysis(store, route)
    if last and last.action != "wait":  # It was decided, but could not be carried out.
        return CanaryDecision(last.action, last.reason)
    hours = (datetime.now(UTC) - route.created_at) / timedelta(hours=1)
    number = analysis_due(hours, last.number if last else -1, settings)
    records = await agent_records(store, route)
    picked = [record for agent, record in records.items() if route.picks(agent)]
    others = [record for agent, record in records.items() if not route.picks(agent)]
    decision = decide(picked, others, number, hours, settings)
    if decision.action == "widen" and not route.percent:
        reason = f"{decision.reason} A test for named agents is widened by hand."
        decision = CanaryDecision("wait", reason)
    if number is not None:
        analysis = CanaryAnalysis(number=number, action=decision.action, reason=decision.reason)
        await record_analysis(store, route, analysis, alpha_at(number, settings))
    return decision


def _values(agents: Sequence[AgentRecord], measure: str) -> list[float]:
    values = [getattr(agent, measure) for agent in agents]
    return [value for value in values if value is not None]


def _failures(agents: Sequence[AgentRecord]) -> float:
    shares = [agent.errors + agent.unreadable for agent in agents]
    return fmean(shares, [agent.calls for agent in agents]) if agents else 0


def _p_value_for_higher(sample: Sequence[float], others: Sequence[float]) -> float:
    """Test whether a sample ranks above the others, by permutation.

    That holds with few agents, ties and heavy tails. A quick test comes first, and the long one
    runs only when the quick one finds something.
    """
    if not (sample and others):
        return 1.0
    for shuffles in _SHUFFLES:
        result = permutation_test(
            (rankdata([*sample, *others]),),
            lambda ranks, axis: ranks[..., : len(sample)].sum(axis),
            permutation_type="pairings",
            alternative="greater",
            n_resamples=shuffles,
            batch=_SHUFFLES[0],
            rng=np.random.default_rng(0),
        )
        if result.pvalue > _WORTH_A_LONG_TEST:
            break
    return float(result.pvalue)
