"""The part of exact GRPO's loss that treats the policy as a forecaster.

A bet's profit is a noisy teacher: a long shot pays nine times its stake, and until the policy knows
which side to take, no market is better than another. So the policy's odds between a market's two
sides are also read as a correction to the quoted odds, and scored by log loss. A policy that knows
nothing does best with no preference. One that has an edge prefers that side, favourite or not.

Axes: A actions, M prediction markets that have resolved.
"""

import math
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from babylon_rl.game.decision import BetResult
from babylon_rl.training.objectives.reply_tree import Branch

_CHOICE_WEIGHT = 2.0


def forecast_loss(policy_A: Tensor, branches: Sequence[Branch]) -> Tensor:
    """Return a loss that improves each forecast, and bets where the forecast beats the quote.

    `policy_A` has the log-probability of each action.
    """
    betting, gains = [], []
    for sides in _sides_by_market(branches):
        loser, winner = sorted(sides, key=lambda bet: bet.won)
        on_loser, on_winner = (policy_A[sides[bet]].logsumexp(0) for bet in (loser, winner))
        log_odds = on_winner - on_loser + math.log(winner.price / loser.price)
        gains.append(logsigmoid(log_odds) - math.log(winner.price))
        betting.append(on_winner.logaddexp(on_loser))
    if not gains:
        return policy_A.new_zeros(())
    gain_M, betting_M = torch.stack(gains), torch.stack(betting)
    share_M = betting_M.softmax(0)
    # Every market is forecast, and those that the policy would bet on count for more.
    forecasting = (share_M.detach() + 1 / len(share_M)) @ gain_M
    # The share teaches which market to bet on, and the probability whether to bet at all.
    choosing = (share_M + betting_M.exp()) @ gain_M.detach()
    return -forecasting - _CHOICE_WEIGHT * choosing


def _sides_by_market(branches: Sequence[Branch]) -> list[dict[BetResult, list[int]]]:
    """List the markets where both sides can be bought, each with the actions that buy each side."""
    markets = defaultdict[str | None, dict[BetResult, list[int]]](dict)
    for action, branch in enumerate(branches):
        if branch.bet:
            markets[branch.market].setdefault(branch.bet, []).append(action)
    return [sides for sides in markets.values() if len(sides) == 2]
