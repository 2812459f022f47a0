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
_FIRM_LEAN = 0.5
"""A preference of this much in log-odds counts as a clear one for that side."""


def forecast_loss(policy_A: Tensor, branches: Sequence[Branch]) -> Tensor:
    """Return a loss that improves each forecast, and bets where the forecast beats the quote.

    `policy_A` has the log-probability of each action.
    """
    betting, gains, calls = [], [], []
    for sides in _sides_by_market(branches):
        loser, winner = sorted(sides, key=lambda bet: bet.won)
        on_loser, on_winner = (policy_A[sides[bet]].logsumexp(0) for bet in (loser, winner))
        lean = on_winner - on_loser
        log_odds = lean + math.log(winner.price / loser.price)
        gains.append(logsigmoid(log_odds) - math.log(winner.price))
        # What a share of the preferred side made. A faint lean counts almost as a strong one, so
        # the policy finds which market it can call long before it is sure of the side.
        calls.append((lean.detach() / _FIRM_LEAN).tanh() * loser.price)
        betting.append(on_winner.logaddexp(on_loser))
    if not gains:
        return policy_A.new_zeros(())
    gain_M, betting_M = torch.stack(gains), torch.stack(betting)
    share_M = betting_M.softmax(0)
    # Every market is forecast, and those that the policy would bet on count for more.
    forecasting = (share_M.detach() + 1 / len(share_M)) @ gain_M
    which_market = share_M @ torch.stack(calls)
    whether_to_bet = betting_M.exp() @ gain_M.detach()
    return -forecasting - _CHOICE_WEIGHT * (which_market + whether_to_bet)


def _sides_by_market(branches: Sequence[Branch]) -> list[dict[BetResult, list[int]]]:
    """List the markets where both sides can be bought, each with the actions that buy each side."""
    markets = defaultdict[str | None, dict[BetResult, list[int]]](dict)
    for action, branch in enumerate(branches):
        if branch.bet:
            markets[branch.market].setdefault(branch.bet, []).append(action)
    return [sides for sides in markets.values() if len(sides) == 2]
