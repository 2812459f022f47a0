"""From a player's moves to the figures that are judged and shown."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate
from statistics import fmean
from typing import Any

from babylon_rl.evaluation.runner import Move
from babylon_rl.evaluation.statistics import Estimate
from babylon_rl.market.actions import read_reply
from babylon_rl.rewards import parts
from babylon_rl.rewards.archetypes import Archetype
from babylon_rl.rewards.decisions import Choice
from babylon_rl.rewards.reward import pnl_score
from babylon_rl.settings import RewardSettings
from babylon_rl.trajectories.schema import LLMCall


def per_cluster(
    moves: Iterable[Move], clusters: Sequence[str], value: Callable[[Move], float] = lambda m: m.pnl
) -> list[float]:
    totals = defaultdict[str, float](float)
    for move in moves:
        totals[move.cluster] += value(move)
    return [totals[cluster] for cluster in clusters]


def summarise(moves: Sequence[Move], clusters: Sequence[str]) -> dict[str, Any]:
    """`pnl` is the mean for a cluster, and `margin` the half-width of its 95% interval."""
    pnl = Estimate.of(per_cluster(moves, clusters))
    opened = [move for move in moves if move.trade and move.trade.side.opens]
    bets = [move for move in opened if move.trade and move.trade.side.is_prediction]
    perps = [move for move in opened if move.trade and not move.trade.side.is_prediction]
    accuracy = _share(sum(move.gain > 0 for move in bets), len(bets))
    optimality = _share(sum(m.best_taken for m in moves), sum(m.best_listed for m in moves))
    return {
        "pnl": pnl.mean,
        "margin": finite(pnl.margin()),
        "episodes": len(clusters),
        "decisions": len(moves),
        "readable": _share(sum(move.reply.is_readable for move in moves), len(moves)),
        "accuracy": accuracy,
        "perp_win_rate": _share(sum(move.gain > 0 for move in perps), len(perps)),
        "optimality": optimality,
        "drawdown": mean_drawdown(moves),
        "staked": _share(sum(m.trade.stake or 0 for m in opened if m.trade), len(clusters)),
        "refused": sum(move.refused for move in moves),
        "latency_ms": _share(1000 * sum(move.seconds for move in moves), len(moves)),
        "score": old_score(pnl.mean, accuracy, optimality),
    }


def old_score(pnl: float, accuracy: float | None, optimality: float | None) -> float:
    """The composite of `@elizaos/training`, on which doing nothing scores 0.2."""
    return (
        0.4 * min(1, max(0, pnl / 10_000 + 0.5)) + 0.3 * (accuracy or 0) + 0.3 * (optimality or 0)
    )


def mean_drawdown(moves: Iterable[Move]) -> float:
    """Over the accounts, of the worst fall from a peak as a share of that peak."""
    curves: dict[tuple[str, int], list[float]] = {}
    for number, move in enumerate(moves):
        account = number if move.scenario == "replay" else 0  # There each is another agent's.
        curve = curves.setdefault((move.cluster, account), [move.bankroll])
        curve.append(curve[-1] + move.pnl)
    falls = [
        max(1 - now / peak for now, peak in zip(curve, accumulate(curve, max), strict=True))
        for curve in curves.values()
    ]
    return fmean(falls or [0])


def archetype_reward(move: Move, archetype: Archetype, settings: RewardSettings) -> float:
    """The reward that this move would have earned in the logs."""
    call = LLMCall(
        user_prompt=move.prompt.user, response="" if move.reply.cut_off else move.reply.text
    )
    said = read_reply(call.response)
    verb = "trade" if move.trade else said.fields["action"].lower() if said else ""
    choice = Choice((0, 0), call, verb, move.trade, {}, bool(said) and not move.refused)
    reasoning = parts.reasoning_score(choice)
    weights = archetype.weights
    return (
        weights.pnl * pnl_score(move.gain / move.bankroll, settings)
        + weights.format * parts.format_score(choice)
        + weights.reasoning * (0.5 if reasoning is None else reasoning)
        + weights.behaviour * parts.behaviour_score([choice], move.bankroll, archetype.habits)
    )


def finite(number: float) -> float | None:
    return number if math.isfinite(number) else None


def _share(part: float, whole: float) -> float | None:
    return part / whole if whole else None
