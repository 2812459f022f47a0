"""The part of exact GRPO's loss that treats the policy as a forecaster.

A bet's profit is a noisy teacher: a long shot pays nine times its stake, and until the policy knows
which side to take, no market is better than another. So the policy's odds between a market's two
sides are also read as a correction to the quoted odds, and scored by log loss. A policy that knows
nothing does best with no preference. One that has an edge prefers that side, favourite or not.

A policy learns to forecast a market that it has named long before it learns which market to name.
So once its forecasts are seen to make money, they are trusted to teach it that choice. They give a
clean answer at every prompt, where an outcome is mostly luck.

Axes: A actions, M prediction markets that have resolved.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean, stdev

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from babylon_rl.game.decision import BetResult
from babylon_rl.training.objectives.reply_tree import Branch

_CHOICE_WEIGHT = 2.0
_FIRM_LEAN = 0.5
"""A preference of this much in log-odds counts as a clear one for that side."""
_TEACHING_WEIGHT = 5.0
_TILT = 6.0
"""How far a market's log-odds of being chosen are raised, for each unit of its Sharpe ratio."""
_JUDGED_STEPS, _FEWEST_JUDGED_STEPS = 30, 10
_LUCK = 2
"""A mean profit of up to this many standard errors earns no trust. One more earns all of it."""


def forecast_loss(
    policy_A: Tensor, branches: Sequence[Branch], trust: float
) -> tuple[Tensor, Tensor]:
    """Return a loss that improves each forecast, and bets where the forecast beats the quote.

    `policy_A` has the log-probability of each action. The second result is the forecasts' profit:
    what a share of the preferred side made, in the markets that the policy would choose.
    """
    leans, prices, betting = [], [], []
    for sides in _sides_by_market(branches):
        loser, winner = sorted(sides, key=lambda bet: bet.won)
        on_loser, on_winner = (policy_A[sides[bet]].logsumexp(0) for bet in (loser, winner))
        leans.append(on_winner - on_loser)
        prices.append((loser.price, winner.price))
        betting.append(on_winner.logaddexp(on_loser))
    if not leans:
        return policy_A.new_zeros(()), policy_A.new_zeros(())
    lean_M, betting_M = torch.stack(leans), torch.stack(betting)
    loser_price_M, winner_price_M = policy_A.new_tensor(prices).T
    gain_M = logsigmoid(lean_M + (winner_price_M / loser_price_M).log()) - winner_price_M.log()
    # A faint lean counts almost as a strong one, so the policy finds which market it can call long
    # before it is sure of the side.
    profit_M = (lean_M.detach() / _FIRM_LEAN).tanh() * loser_price_M
    share_M = betting_M.softmax(0)

    # Every market is forecast, and those that the policy would bet on count for more.
    forecasting = (share_M.detach() + 1 / len(share_M)) @ gain_M
    which_market = share_M @ profit_M
    whether_to_bet = betting_M.exp() @ (gain_M.detach() + trust * profit_M)
    sharpe_M = lean_M.abs() * (winner_price_M * loser_price_M).sqrt()
    taught = (betting_M + _TILT * sharpe_M).detach().softmax(0) @ betting_M.log_softmax(0)
    choosing = _CHOICE_WEIGHT * (which_market + whether_to_bet) + trust * _TEACHING_WEIGHT * taught
    return -forecasting - choosing, which_market.detach()


def trust_in_forecasts(profits: Sequence[float]) -> float:
    """Return from 0 to 1 how clearly the forecasts have made money, given each step's profit."""
    recent = profits[-_JUDGED_STEPS:]
    if len(recent) < _FEWEST_JUDGED_STEPS:
        return 0.0
    standard_error = max(stdev(recent) / math.sqrt(len(recent)), 1e-9)
    return min(max(fmean(recent) / standard_error - _LUCK, 0.0), 1.0)


def _sides_by_market(branches: Sequence[Branch]) -> list[dict[BetResult, list[int]]]:
    """List the markets where both sides can be bought, each with the actions that buy each side."""
    markets = defaultdict[str | None, dict[BetResult, list[int]]](dict)
    for action, branch in enumerate(branches):
        if branch.bet:
            markets[branch.market].setdefault(branch.bet, []).append(action)
    return [sides for sides in markets.values() if len(sides) == 2]
