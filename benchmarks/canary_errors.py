"""How often the watch rolls back a harmless canary, and how often a harmful one.

Each agent has a lasting skill and its own rates of errors and unreadable replies. Its P&L in an
hour is that skill plus heavy-tailed luck. The watch runs every hour, from 10% of the agents on.
"""

import argparse
import json

import numpy as np

from babylon_rl.release.canary import analysis_due, decide
from babylon_rl.settings import CanarySettings
from babylon_rl.store.canaries import AgentRecord

SETTINGS, CALLS_AN_HOUR = CanarySettings(), 10


def is_rolled_back(rng: np.random.Generator, agents: int, loss: float, failures: float) -> bool:
    skill, rates = rng.normal(0, 0.5, agents), rng.beta(1, 60, (2, agents))
    place, percent, hours, totals = rng.integers(100, size=agents), 10, 0, 0
    last = -1
    for _ in range(200):
        picked, hours = place < percent, hours + 1
        failed = rng.binomial(CALLS_AN_HOUR, np.minimum(rates + [[0], [failures]] * picked, 1))
        pnl = skill + rng.standard_t(3, agents) / 3**0.5 - loss * picked
        totals = totals + np.vstack([failed / CALLS_AN_HOUR, pnl])
        every = [
            AgentRecord(
                calls=round(hours * CALLS_AN_HOUR),
                errors=errors,
                unreadable=unreadable,
                pnl=pnl,
                settled=round(hours * 2),
            )
            for errors, unreadable, pnl in (totals / hours).T.tolist()
        ]
        sides = (
            [one for one, side in zip(every, picked, strict=True) if side == s] for s in (1, 0)
        )
        look = analysis_due(hours, last, SETTINGS)
        action, last = decide(*sides, look, hours, SETTINGS).action, last if look is None else look
        if action == "widen":
            percent, hours, totals, last = 3 * percent, 0, 0, -1
        if action == "roll back" or percent >= 100:
            break
    return action == "roll back"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rollouts", type=int, default=500)
    parser.add_argument("--agents", type=int, default=100)
    args, rng = parser.parse_args(), np.random.default_rng(0)
    cases = {
        "false_rollbacks": (0, 0, args.rollouts),
        "caught_losing_one_deviation_an_hour": (1, 0, args.rollouts // 5),
        "caught_with_5_percent_more_unreadable": (0, 0.05, args.rollouts // 5),
    }
    shares = {
        name: np.mean([is_rolled_back(rng, args.agents, *harm) for _ in range(count)])
        for name, (*harm, count) in cases.items()
    }
    print(json.dumps(shares))
