"""From a player's moves to the figures that are judged and shown."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate
from statistics import fmean
from typing import Any

from babylon_rl.evaluation.runner import StepResult
from babylon_rl.evaluation.statistics import Estimate
from babylon_rl.game.orders import Refusal


def per_cluster(
    moves: Iterable[StepResult],
    clusters: Sequence[str],
    value: Callable[[StepResult], float] = lambda m: m.pnl,
) -> list[float]:
    totals = defaultdict[str, float](float)
    for move in moves:
        totals[move.cluster] += value(move)
    return [totals[cluster] for cluster in clusters]


def summarise(moves: Sequence[StepResult], clusters: Sequence[str]) -> dict[str, Any]:
    """`pnl` is the mean for a cluster, and `margin` the half-width of its 95% interval."""
    pnl = Estimate.of(per_cluster(moves, clusters))
    decisions = [move.decision for move in moves]
    opened = [(it.trade, it.profit or 0) for it in decisions if it.trade and it.trade.side.opens]
    bets_won = [profit > 0 for trade, profit in opened if trade.side.is_prediction]
    perps_won = [profit > 0 for trade, profit in opened if not trade.side.is_prediction]
    accuracy = _share(sum(bets_won), len(bets_won))
    refusals = Counter(decision.refusal.value for decision in decisions if decision.refusal)
    optimality = _share(sum(m.best_taken for m in moves), sum(m.best_listed for m in moves))
    return {
        "pnl": pnl.mean,
        "margin": finite(pnl.margin()),
        "episodes": len(clusters),
        "decisions": len(moves),
        "readable": _share(sum(decision.is_readable for decision in decisions), len(moves)),
        "accuracy": accuracy,
        "perp_win_rate": _share(sum(perps_won), len(perps_won)),
        "optimality": optimality,
        "drawdown": mean_drawdown(moves),
        "staked": _share(sum(trade.stake or 0 for trade, _ in opened), len(clusters)),
        "refused": refusals.total() - refusals[Refusal.UNREADABLE],
        "refusals": dict(refusals),
        "latency_ms": _share(1000 * sum(move.seconds for move in moves), len(moves)),
        "score": old_score(pnl.mean, accuracy, optimality),
    }


def old_score(pnl: float, accuracy: float | None, optimality: float | None) -> float:
    """The composite of `@elizaos/training`, on which doing nothing scores 0.2."""
    return (
        0.4 * min(1, max(0, pnl / 10_000 + 0.5)) + 0.3 * (accuracy or 0) + 0.3 * (optimality or 0)
    )


def mean_drawdown(moves: Iterable[StepResult]) -> float:
    """Over the accounts, of the worst fall from a peak as a share of that peak."""
    curves: dict[tuple[str, int], list[float]] = {}
    for number, move in enumerate(moves):
        account = number if move.scenario == "replay" else 0  # There each is another agent's.
        curve = curves.setdefault((move.cluster, account), [move.decision.bankroll])
        curve.append(curve[-1] + move.pnl)
    falls = [
        max(1 - now / peak for now, peak in zip(curve, accumulate(curve, max), strict=True))
        for curve in curves.values()
    ]
    return fmean(falls or [0])


def finite(number: float) -> float | None:
    return number if math.isfinite(number) else None


def _share(part: float, whole: float) -> float | None:
    return part / whole if whole else None
