"""The part of exact GRPO's loss that treats the policy as a forecaster.

A bet's profit is a noisy teacher: a long shot pays nine times its stake, and until the policy knows
which side to take, no market is better than another. So the policy's odds between a market's two
sides are also read as a correction to the quoted odds, and scored by log loss. A policy that knows
nothing does best with no preference. One that has an edge prefers that side, favourite or not.

A policy learns which side to take long before it learns which market to name. Until it has the
side, what a market paid says nothing about that choice, and is only noise. So the choice weighs
little at first, and several times as much once the forecasts are seen to make money.

Axes: A actions, M prediction markets that have resolved, S a market's losing and winning side,
T trades (a bet in each of those markets, and each sale or perpetual).
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from babylon_rl.training.objectives.reply_tree import Branch

_CHOICE_WEIGHT = 2.0
_FIRM_LEAN = 0.5
"""A preference of this much in log-odds counts as a clear one for that side."""
_LARGEST_PAYOUT = 2
"""A pool with few winners can pay many times its quote, and that luck would drown out the rest."""
_WHICH_TRADE_WEIGHT, _WHETHER_TO_TRADE_WEIGHT = 6.0, 1.5


class _Bets(NamedTuple):
    """What the policy makes of each market, with the stakes on a side taken together."""

    betting_M: Tensor
    """The log-probability that it bets there."""
    forecast_M: Tensor
    """The quoted log-odds of the side that won, corrected by the policy's lean."""
    call_M: Tensor
    """From -1 to 1, how clearly it prefers the side that won."""
    worth_M: Tensor
    """A wrong call costs all that the quote says, but a right one earns only what the pool pays."""
    price_MS: Tensor
    actions_by_side: list[list[int]]
    """The actions that buy each side, market after market."""


def forecast_loss(
    policy_A: Tensor, reward_A: Tensor, branches: Sequence[Branch], trust: float
) -> tuple[Tensor, Tensor]:
    """Return a loss that improves each forecast, and bets where the forecast beats the quote.

    `policy_A` has the log-probability of each action. The second result is the forecasts' profit:
    what a share of the preferred side made, in the markets that the policy would choose.
    """
    # Among the paid actions alone, or whatever favours a bet would count against open markets.
    paid = [action for action, branch in enumerate(branches) if branch.is_paid]
    policy_A = policy_A - policy_A[paid].logsumexp(0)
    bets = _bets(policy_A, branches)
    if bets is None:
        return policy_A.new_zeros(()), policy_A.new_zeros(())
    loser_price_M, winner_price_M = bets.price_MS.T
    gain_M = logsigmoid(bets.forecast_M) - winner_price_M.log()
    share_M = bets.betting_M.softmax(0)
    # Every market is forecast, and those that the policy would bet on count for more.
    forecasting = (share_M.detach() + 1 / len(share_M)) @ gain_M
    which_market = share_M @ (bets.worth_M * bets.call_M * loser_price_M)
    whether_to_bet = bets.betting_M.exp() @ (bets.worth_M * gain_M.detach())
    loss = -forecasting - _CHOICE_WEIGHT * (which_market + whether_to_bet)
    if trust:
        loss = loss + trust * _trusting_loss(policy_A, reward_A, branches, bets)
    return loss, which_market.detach()


def _trusting_loss(
    policy_A: Tensor, reward_A: Tensor, branches: Sequence[Branch], bets: _Bets
) -> Tensor:
    """Choose a trade, and whether to trade at all, as if each bet went to the preferred side.

    It goes by the listed rewards, so it seeks what the policy gradient does, and finds it sooner.
    """
    others = [at for at, it in enumerate(branches) if it.is_paid and it.market and not it.bet]
    not_trading = [at for at, it in enumerate(branches) if it.is_paid and not it.market]
    rewards = [_mean_reward(policy_A, reward_A, actions) for actions in bets.actions_by_side]
    if_lost_M, if_won_M = torch.stack(rewards).view(-1, 2).T
    trading_T = torch.cat([bets.betting_M, policy_A[others]])
    reward_T = torch.cat([if_lost_M.lerp(if_won_M, (1 + bets.call_M) / 2), reward_A[others]])
    gain_T = reward_T - _mean_reward(policy_A, reward_A, not_trading)
    which_trade, whether_to_trade = trading_T.softmax(0) @ gain_T, trading_T.exp() @ gain_T
    return -_WHICH_TRADE_WEIGHT * which_trade - _WHETHER_TO_TRADE_WEIGHT * whether_to_trade


def _bets(policy_A: Tensor, branches: Sequence[Branch]) -> _Bets | None:
    """Gather the actions by market and side, or return None if no market has both sides."""
    sides = [actions for market in _sides_by_market(branches) for actions in market]
    if not sides:
        return None
    results = [[bet for at in actions if (bet := branches[at].bet)] for actions in sides]
    winners = results[1::2]  # The smallest stake dilutes itself least, and so is paid best.
    payout_M = policy_A.new_tensor([max(bet.payout for bet in side) for side in winners])
    policy_MS = torch.stack([policy_A[actions].logsumexp(0) for actions in sides]).view(-1, 2)
    price_MS = policy_A.new_tensor([side[0].price for side in results]).view(-1, 2)
    lean_M = policy_MS[:, 1] - policy_MS[:, 0]
    return _Bets(
        betting_M=policy_MS.logsumexp(-1),
        forecast_M=lean_M + (price_MS[:, 1] / price_MS[:, 0]).log(),
        # A faint lean counts almost as a strong one, so the policy finds which market it can call
        # long before it is sure of the side.
        call_M=(lean_M.detach() / _FIRM_LEAN).tanh(),
        worth_M=payout_M.clamp(max=_LARGEST_PAYOUT).where(lean_M > 0, 1),
        price_MS=price_MS,
        actions_by_side=sides,
    )


def _mean_reward(policy_A: Tensor, reward_A: Tensor, actions: list[int]) -> Tensor:
    """Return what the policy expects if it takes one of these actions, or 0 if there are none."""
    return policy_A.detach()[actions].softmax(0) @ reward_A[actions]


def _sides_by_market(branches: Sequence[Branch]) -> list[list[list[int]]]:
    """List the markets where both sides can be bought: the actions that lose, and that win."""
    markets = defaultdict[str | None, dict[tuple[bool, float], list[int]]](dict)
    for action, branch in enumerate(branches):
        if bet := branch.bet:
            markets[branch.market].setdefault((bet.won, bet.price), []).append(action)
    both = (sides for sides in markets.values() if len(sides) == 2)
    return [[sides[side] for side in sorted(sides)] for sides in both]
