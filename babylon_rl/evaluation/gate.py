"""The gate: is the candidate shown to be better?"""

from statistics import fmean

from babylon_rl.evaluation.benchmark import Benchmark
from babylon_rl.evaluation.play import Play
from babylon_rl.evaluation.statistics import Estimate
from babylon_rl.release.registry import Verdict, get_version, update_version
from babylon_rl.settings import GateSettings, Settings
from babylon_rl.storage.store import Store


async def gate(store: Store, settings: Settings, version: str) -> tuple[Verdict, str]:
    """Judge a version by its stored benchmark, and record the verdict."""
    result = Benchmark.model_validate((await get_version(store, version)).benchmark)
    verdict, reason = judge(result.candidate, result.incumbent, settings.gate)
    await update_version(store, version, verdict=verdict.value, reason=reason)
    return verdict, reason


def judge(candidate: Play, incumbent: Play, settings: GateSettings) -> tuple[Verdict, str]:
    """A paired, one-sided test on P&L per episode, against the incumbent and against nothing.

    Twenty-four tests at 5% would pass a useless model on 71% of days, so they share the 5%.
    """
    if (unreadable := candidate.unreadable / candidate.decisions) > settings.max_unreadable:
        return Verdict.REJECTED, (
            f"{unreadable:.0%} of its replies were unreadable or cut off, "
            f"and gate.max_unreadable is {settings.max_unreadable:.0%}."
        )
    if (drawdown := fmean(candidate.drawdown)) > settings.max_drawdown:
        return Verdict.REJECTED, (
            f"Its mean drawdown was {drawdown:.0%}, "
            f"and gate.max_drawdown is {settings.max_drawdown:.0%}."
        )
    level = settings.daily_error_rate / settings.tests_per_day
    paired = [ours - theirs for ours, theirs in zip(candidate.pnl, incumbent.pnl, strict=True)]
    gains = {"the live model": Estimate.of(paired), "doing nothing": Estimate.of(candidate.pnl)}
    for rival, gain in gains.items():
        if gain.mean <= 0:
            return Verdict.REJECTED, f"It did no better than {rival}: {gain.mean:+.2f} an episode."
    findings = {
        rival: f"It made {gain.mean:.2f} an episode more than {rival} over {gain.count} episodes "
        f"(at least {gain.lower_bound(level):.2f}, with {1 - level:.1%} confidence)."
        for rival, gain in gains.items()
    }
    for rival, gain in gains.items():
        if gain.lower_bound(level) <= 0:
            return Verdict.INCONCLUSIVE, f"{findings[rival]} That may be luck."
    return Verdict.PROMOTED, findings["the live model"]
