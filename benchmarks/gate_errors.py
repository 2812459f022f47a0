"""The gate's error rates, on simulated days of 24 candidates.

A cluster is a window of four decisions. A model's P&L in one is the window's luck, which both
models share, plus luck of its own that is also common to the window, plus each decision's. All are
Student's t with 3 degrees of freedom. The live model is well ahead of doing nothing, so that no
guard does the test's work. Each trial goes through the gate's own looks and ruling.

The old rule passes a candidate whose composite score is 95% of the best so far. It is given the
same P&L, with the share of decisions that won as both accuracy and optimality.
"""

import argparse
import json

import numpy as np

from babylon_rl.evaluation.gate import PairedResults, decide, plan_analyses
from babylon_rl.evaluation.metrics import old_score
from babylon_rl.settings import GateSettings
from babylon_rl.store.versions import Verdict

GATE, DECISIONS, EDGE, SIZE = GateSettings(), 4, 15.0, 10.0
ARCHETYPES = ["trader", "degen", "analyst", "whale", "influencer"]
SPREAD = SIZE * (2 * 3 * (DECISIONS**2 + DECISIONS)) ** 0.5
"""The standard deviation of a cluster's paired difference. A t with 3 degrees has variance 3."""


def trial(rng: np.random.Generator, clusters: int, gain: float, skewed: bool) -> tuple:
    """Whether the gate promotes, the clusters that it used, and whether the old rule passes."""
    shared = rng.standard_t(3, (clusters, 1))
    own = rng.standard_t(3, (2, clusters, 1)) + rng.standard_t(3, (2, clusters, DECISIONS))
    if skewed:  # Small steady wins that a rare large loss takes back: the test's worst case.
        own[0] += 1 - 20 * (rng.random((clusters, 1)) < 0.05)
    decisions = EDGE + SIZE * (shared + own)
    decisions[0] += gain * SPREAD / DECISIONS
    ours, theirs = decisions.sum(2)
    pnl, paired = ours.tolist(), (ours - theirs).tolist()
    for look in plan_analyses(clusters, GATE.daily_error_rate / GATE.tests_per_day):
        tally = PairedResults(
            settled=look.cases,
            archetypes=(ARCHETYPES * clusters)[: look.cases],
            pnl=pnl[: look.cases],
            over_incumbent=paired[: look.cases],
        )
        if ruling := decide(tally, look, GATE):
            break
    new, best = (old_score(one.sum(1).mean(), *[(one > 0).mean()] * 2) for one in decisions)
    return ruling[0] is Verdict.PROMOTED, look.cases, new >= 0.95 * best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--days", type=int, default=5000)
    parser.add_argument("--clusters", type=int, default=400)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    rng = np.random.default_rng(args.seed)

    def trials(count: int, gain: float, skewed: bool = False) -> np.ndarray:
        return np.array([trial(rng, args.clusters, gain, skewed) for _ in range(count)])

    def per_day(results: np.ndarray) -> np.ndarray:
        return results.reshape(-1, 24, 3).any(1).mean(0)

    useless, better = per_day(trials(24 * args.days, 0)), trials(args.days, 0.25).mean(0)
    result = {
        "days": args.days,
        "false_promotion_per_day": useless[0],
        "power": better[0],
        "mean_clusters_used_on_a_gain": better[1],
        "skewed_false_promotion_per_day": per_day(trials(24 * -(-args.days // 5), 0, True))[0],
        "old_rule": {"false_promotion_per_day": useless[2], "power": better[2]},
    }
    print(json.dumps(result, indent=None if args.json else 2))


if __name__ == "__main__":
    main()
