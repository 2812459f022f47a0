"""When the policy's forecasts are trusted, and what they then teach it."""

import math
import random

import pytest
import torch

from babylon_rl.game.decision import BetResult
from babylon_rl.training.action_trees import ActionTree, count_markets
from babylon_rl.training.objectives.forecast import forecast_loss
from babylon_rl.training.objectives.reply_tree import Branch
from babylon_rl.training.objectives.trust import trust_in_forecasts
from babylon_rl.training.trainer import TrainState

MANY = 10_000
"""So many markets that their own luck hardly counts."""


def pulls(markets, trust, bonuses=(0, 0), sale=None, payout=1):
    """Return how the loss would raise the logit of waiting and of each market, and the profit.

    A market is its price of YES, the policy's lean to YES, and whether YES won. Given the reward of
    a `sale`, that is listed last.
    """
    choice = torch.zeros(1 + len(markets) + (sale is not None), requires_grad=True)
    waiting, *betting = choice.log_softmax(0)
    policy, branches = [waiting], [Branch((0,), 1, 1, 0.0)]
    for number, (price, lean, yes_won) in enumerate(markets):
        policy += list(betting[number] + torch.tensor([lean, 0.0]).log_softmax(0))
        for bet in (BetResult(price, yes_won, payout), BetResult(1 - price, not yes_won, payout)):
            reward = (payout * (1 / bet.price - 1) if bet.won else -1) + bonuses[number]
            branches.append(Branch((len(branches),), 1, 1, reward, market=str(number), bet=bet))
    if sale is not None:
        policy.append(betting[-1])
        branches.append(Branch((len(branches),), 1, 1, sale, market="0"))
    rewards = torch.tensor([branch.reward for branch in branches])
    loss, profit = forecast_loss(torch.stack(policy), rewards, branches, trust)
    loss.backward()
    return -choice.grad, profit.item()


def added_by_trust(markets, **rest):
    return pulls(markets, 1, **rest)[0] - pulls(markets, 0, **rest)[0]


def test_trust_pulls_several_times_as_hard_to_the_market_that_was_called_right():
    wrong, right = (0.5, 1.0, False), (0.5, 1.0, True)
    untrusted, trusted = (pulls([wrong, right], trust)[0][2] for trust in (0, 1))
    assert trusted > 3 * untrusted > 0


def test_calls_that_did_equally_well_teach_no_choice_of_market():
    alike = [(0.5, 1.0, True), (0.5, -1.0, False)]
    _, first, second = pulls(alike, trust=1)[0]
    assert first == pytest.approx(second)


@pytest.mark.parametrize("price", [0.1, 0.5, 0.9])
def test_at_a_fair_price_trust_favours_neither_long_shots_nor_favourites(price):
    no_lean = (0.5, 0.0, True)
    won, lost = (added_by_trust([(price, 2.0, yes_won), no_lean])[1] for yes_won in (True, False))
    assert won > 0
    assert price * won + (1 - price) * lost == pytest.approx(0, abs=1e-5)


def test_trust_makes_it_bet_more_where_its_side_won_and_less_where_it_lost():
    assert added_by_trust([(0.5, 1.0, True)])[0] < 0 < added_by_trust([(0.5, 1.0, False)])[0]


def test_trust_does_not_lead_it_into_bets_that_the_users_reward_penalises():
    waiting, _ = added_by_trust([(0.5, 1.0, True)], bonuses=[-2])
    assert waiting > 0
    _, penalised, other = added_by_trust([(0.5, 2.0, True), (0.5, 0.6, True)], bonuses=[-2, 0])
    assert penalised < 0 < other


def test_trust_does_not_lead_it_to_bet_where_a_sale_pays_better():
    _, bet, sale = added_by_trust([(0.5, 3.0, True)], sale=1.5)
    assert bet < 0 < sale


@pytest.mark.parametrize("bonus", [-0.5, 0, 0.5])
def test_a_bonus_on_every_bet_leaves_the_choice_to_what_the_markets_pay(bonus):
    pays_more, favourite = (0.4, 3.0, True), (0.8, 3.0, True)
    _, first, second = added_by_trust([pays_more, favourite], bonuses=[bonus] * 2)
    _, plain_first, plain_second = added_by_trust([pays_more, favourite])
    assert first > second
    assert torch.isclose(first - second, plain_first - plain_second)


@pytest.mark.parametrize("price", [0.1, 0.5, 0.8])
def test_at_a_fair_price_no_lean_shows_a_profit(price):
    won, lost = (pulls([(price, 3.0, yes_won)], trust=0)[1] for yes_won in (True, False))
    assert won == pytest.approx(1 - price, abs=1e-4)
    assert price * won + (1 - price) * lost == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize("trust", [0, 1])
def test_a_good_forecast_is_worth_a_bet_only_if_the_pool_pays_for_it(trust):
    def expected(payout):
        won, lost = (
            pulls([(0.5, 2.0, yes_won)], trust, payout=payout) for yes_won in (True, False)
        )
        return 0.9 * won[0][1] + 0.1 * lost[0][1], 0.9 * won[1] + 0.1 * lost[1]

    assert min(expected(payout=1)) > 0
    assert max(expected(payout=0.05)) < 0


def mean_trust(edge):
    rng = random.Random(0)
    profits = [rng.gauss(edge, 0.15) for _ in range(1500)]
    return math.fsum(trust_in_forecasts(profits[:step], MANY) for step in range(1500)) / 1500


def test_luck_is_seldom_trusted_and_an_edge_is():
    assert mean_trust(-0.15) == 0
    assert mean_trust(0) < 0.03
    assert mean_trust(0.15) > 0.95


def test_trust_needs_more_than_a_few_steps_and_ends_with_the_edge():
    winning = [0.2, 0.3]
    assert trust_in_forecasts(winning * 2, MANY) == 0
    assert trust_in_forecasts(winning * 100, MANY) == 1
    assert trust_in_forecasts(winning * 100 + [0.2, -0.2] * 30, MANY) == 0


def test_a_steady_profit_in_a_few_markets_may_be_their_luck():
    steady = [0.2, 0.3] * 100
    assert trust_in_forecasts(steady, markets=8) == 0
    assert trust_in_forecasts(steady, markets=100) == 1


def test_only_the_markets_of_bets_count_towards_trust():
    bet = Branch((0,), 1, 1, 1.0, market="launch", bet=BetResult(0.5, won=True))
    trees = [ActionTree((), (bet, Branch((1,), 1, 1, 0.1, market="an hour of a perpetual")))]
    assert (count_markets(trees), count_markets(trees, only_bets=True)) == (2, 1)


def test_the_online_steps_of_a_hybrid_run_neither_earn_trust_nor_cost_it():
    online = [{"forecast_profit": None}] * 9
    turns = [{"forecast_profit": 0.2}, *online, {"forecast_profit": 0.3}, *online]
    assert TrainState(turns * 4).trust(MANY) == 0
    assert TrainState(turns * 5).trust(MANY) == 1


def test_prompts_with_no_prediction_market_earn_no_trust():
    _, profit = forecast_loss(torch.zeros(1), torch.zeros(1), [Branch((0,), 1, 1, 0.0)], trust=1)
    assert trust_in_forecasts([profit.item()] * 50, markets=0) == 0
