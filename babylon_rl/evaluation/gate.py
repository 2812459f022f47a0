"""The gate: is the candidate shown to be better?"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from pydantic import BaseModel

from babylon_rl.evaluation.statistics import Estimate, p_value
from babylon_rl.settings import GateSettings
from babylon_rl.store.versions import Verdict

_EARLY_SHARES = {4: 0.05, 2: 0.15}
"""Looks at a quarter and at half of the evidence, and the share of the level that each spends."""
_FIRST_LOOK = 50
_SURE = 0.005
"""The level at which a candidate is found worse. A mistake there costs an hour, not money."""


class PairedResults(BaseModel):
    """All that the gate looks at. Each list has an entry for each cluster."""

    unit: str = "episode"
    settled: int
    """Clusters that can tell two models apart: every episode, or each market that was traded."""
    archetypes: list[str]
    pnl: list[float]
    over_incumbent: list[float]
    over_base: list[float] | None = None
    reward_over_incumbent: list[float] | None = None
    """For an archetype's adapter, which is judged on this."""
    incumbent: str = "the live model"
    unreadable: float = 0.0
    drawdown: float = 0.0


@dataclass(frozen=True)
class InterimAnalysis:
    cases: int
    level: float
    is_last: bool


def plan_analyses(cases: int, level: float, *, early: bool = True) -> list[InterimAnalysis]:
    """The looks are fixed in advance and share out the level, so stopping at one stays valid."""
    looks = [
        InterimAnalysis(cases // part, share * level, is_last=False)
        for part, share in _EARLY_SHARES.items()
        if early and cases // part >= _FIRST_LOOK
    ]
    return [*looks, InterimAnalysis(cases, level - sum(look.level for look in looks), is_last=True)]


def decide(
    tally: PairedResults, look: InterimAnalysis, settings: GateSettings
) -> tuple[Verdict, str] | None:
    """None, before the last look, asks for more evidence."""
    if broken := _broken_limit(tally, settings, 1 if look.is_last else 2):
        return Verdict.REJECTED, broken
    if (lacking := settings.min_clusters - tally.settled) > 0:
        reason = (
            f"Only {tally.settled} {tally.unit}s that neither model trained on could be settled. "
            f"At least {lacking} more are needed (gate.min_clusters). Judge it again later with "
            "`babylon-rl gate`, or choose other benchmark.evidence."
        )
        return (Verdict.INCONCLUSIVE, reason) if look.is_last else None

    by_reward = tally.reward_over_incumbent is not None
    main = tally.reward_over_incumbent or tally.over_incumbent
    rivals = [(tally.incumbent, main), ("doing nothing", tally.pnl)]
    rivals += [("the base model", tally.over_base)] if tally.over_base else []
    for rival, gains in rivals:
        gain = Estimate.of(gains)
        if gain.mean <= 0 if look.is_last else gain.is_surely_negative(_SURE):
            return (
                Verdict.REJECTED,
                f"It did no better than {rival}: {gain.mean:+.2f} per {tally.unit}.",
            )
    by_archetype = _by_archetype(tally)
    for where, gain in by_archetype.items():
        if gain.is_surely_negative(_SURE):
            loss = f"{gain.mean:+.2f} per {tally.unit}"
            return Verdict.REJECTED, f"It made clearly less than {tally.incumbent}{where}: {loss}."
    means = [*(fmean(gains) for _, gains in rivals), *(one.mean for one in by_archetype.values())]
    if not look.is_last and min(means) <= 0:  # A guard that is in doubt gets all the evidence.
        return None

    for rival, gains in rivals[: 1 if by_reward else 2]:
        if p_value(gains) > look.level:
            reason = f"{_finding(rival, gains, tally, look)} That is too likely."
            return (Verdict.INCONCLUSIVE, reason) if look.is_last else None
    return Verdict.PROMOTED, _finding(tally.incumbent, main, tally, look)


def _broken_limit(tally: PairedResults, settings: GateSettings, slack: float) -> str | None:
    if tally.unreadable > slack * settings.max_unreadable:
        return (
            f"{tally.unreadable:.0%} of its replies were unreadable or cut off, "
            f"and gate.max_unreadable is {settings.max_unreadable:.0%}."
        )
    if tally.drawdown > slack * settings.max_drawdown:
        return (
            f"Its mean drawdown was {tally.drawdown:.0%}, "
            f"and gate.max_drawdown is {settings.max_drawdown:.0%}."
        )
    return None


def _by_archetype(tally: PairedResults) -> dict[str, Estimate]:
    """The gain in P&L for each, and for all together, which guards an adapter judged on reward."""
    groups = defaultdict[str, list[float]](list)
    for archetype, gain in zip(tally.archetypes, tally.over_incumbent, strict=True):
        groups[f" as {archetype}"].append(gain)
    return {where: Estimate.of(own) for where, own in {**groups, "": tally.over_incumbent}.items()}


def _finding(
    rival: str, gains: Sequence[float], tally: PairedResults, look: InterimAnalysis
) -> str:
    gain = Estimate.of(gains)
    what = "reward" if tally.reward_over_incumbent else "P&L"
    return (
        f"It made {gain.mean:.2f} ± {gain.margin():.2f} more {what} per {tally.unit} than {rival}, "
        f"over {gain.count} {tally.unit}s. The chance of that by luck is at most "
        f"{p_value(gains):.1g}, where {look.level:.2g} is allowed."
    )
