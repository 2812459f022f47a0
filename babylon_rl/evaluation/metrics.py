"""The figures that are shown for a player, worked out from its steps."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from babylon_rl.evaluation.accounts import Accounts
from babylon_rl.evaluation.conduct import count_step
from babylon_rl.evaluation.runner import StepResult
from babylon_rl.evaluation.statistics import estimate, margin
from babylon_rl.store.eval_results import Conduct, PlayerSummary


def pnl_by_cluster(steps: Iterable[StepResult], clusters: Sequence[str]) -> list[float]:
    """Return the P&L in each of the given clusters."""
    totals = defaultdict[str | None, float](float)
    for step in steps:
        totals[step.cluster] += step.pnl
    return [totals[cluster] for cluster in clusters]


def summarise(
    steps: Sequence[StepResult], clusters: Sequence[str], latency_ms: float | None = None
) -> PlayerSummary:
    """Sum up a player's steps. P&L and stakes are given as the mean for one of `clusters`."""
    accounts, conduct = Accounts(), Conduct()
    for step in steps:
        accounts.add(step)
        count_step(conduct, step)
    decisions = [step.decision for step in steps if not step.is_further_order]
    intents = [decision.intent for decision in decisions if decision.intent]
    bets_won, perps_won, staked = list[bool](), list[bool](), 0.0
    for step in steps:
        trade = step.decision.trade
        if trade and trade.side.opens and step.cluster:
            results = bets_won if trade.side.is_prediction else perps_won
            results.append((step.decision.profit or 0) > 0)
            staked += trade.stake or 0
    pnl = estimate(pnl_by_cluster(steps, clusters))
    accuracy = _ratio(sum(bets_won), len(bets_won))
    optimality = _ratio(
        sum(step.optimal_taken for step in steps), sum(step.optimal_listed for step in steps)
    )
    return PlayerSummary(
        pnl=pnl.mean,
        margin=margin(pnl),
        episodes=len(clusters),
        decisions=len(decisions),
        readable=_ratio(len(decisions) - conduct.cut_off - conduct.malformed, len(decisions)),
        accuracy=accuracy,
        perp_win_rate=_ratio(sum(perps_won), len(perps_won)),
        optimality=optimality,
        drawdown=accounts.drawdown,
        staked=_ratio(staked, len(clusters)),
        refused=conduct.refused,
        latency_ms=latency_ms,
        score=composite_score(pnl.mean, accuracy, optimality),
        growth=accounts.growth,
        trades=conduct.trades,
        cut_off=conduct.cut_off,
        malformed=conduct.malformed,
        ends_tick=_ratio(conduct.ends_tick, conduct.could_end_tick),
        refusals=Counter(decision.refusal.value for decision in decisions if decision.refusal),
        unsettled=Counter(step.unsettled for step in steps if step.unsettled),
        actions=Counter(intent.action.name for intent in intents),
    )


def composite_score(pnl: float, accuracy: float | None, optimality: float | None) -> float:
    """Return the composite score of `@elizaos/training`, on which doing nothing gets 0.2."""
    scaled_pnl = min(1, max(0, pnl / 10_000 + 0.5))
    return 0.4 * scaled_pnl + 0.3 * (accuracy or 0) + 0.3 * (optimality or 0)


def _ratio(part: float, whole: float) -> float | None:
    return part / whole if whole else None
