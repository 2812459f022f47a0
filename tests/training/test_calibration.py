"""Fitting a forecaster's weights to results whose true chances are known."""

import math
import random
from dataclasses import replace

import pytest

from babylon_rl.game.actions import Side, Trade
from babylon_rl.game.board import Quote
from babylon_rl.game.markets import (
    Curve,
    Payout,
    PerpOutcome,
    Pool,
    Reserves,
    SideOutcome,
    bet_profit,
)
from babylon_rl.rewards.forecasts import Calibration, UnseenForecast
from babylon_rl.settings import GameRules, TrainingSettings
from babylon_rl.training.action_lists import Result
from babylon_rl.training.calibration import fit_to_prices, with_evidence
from tests.lessons import result

SETTINGS = TrainingSettings()
FAIR = fit_to_prices([], SETTINGS)


def markets(chance_at, seed=0, count=600):
    rng = random.Random(seed)
    prices = [rng.uniform(0.1, 0.9) for _ in range(count)]
    return [result(f"m{n}", rng.random() < chance_at(p), p) for n, p in enumerate(prices)]


def forecasts(skill, seed=0, count=300):
    """The true log-odds are the model's logit times `skill`."""
    rng = random.Random(seed)
    logits = [rng.gauss(0, 2) for _ in range(count)]
    return [
        UnseenForecast(f"{seed}/{n}", True, 0.0, logit, rng.random() < sigmoid(skill * logit))
        for n, logit in enumerate(logits)
    ]


def sigmoid(log_odds):
    return 1 / (1 + math.exp(-log_odds))


def test_noise_seldom_moves_a_weight_from_its_default():
    quotes = [fit_to_prices(markets(float, seed, 200), SETTINGS).bets for seed in range(20)]
    logits = [with_evidence(FAIR, forecasts(0, seed)).bets for seed in range(20)]
    assert min(quotes.count(Calibration()), logits.count(Calibration())) >= 18


@pytest.mark.parametrize(("chance", "c"), [(0.5, 0), (0.73, 1)])
def test_quotes_that_say_nothing_and_a_bias_to_yes_are_found(chance, c):
    fitted = fit_to_prices(markets(lambda _: chance), SETTINGS).bets
    assert (fitted.a, fitted.c) == pytest.approx((0, c), abs=0.2)


def test_an_overconfident_model_is_scaled_down_and_a_contrary_one_ignored():
    assert with_evidence(FAIR, forecasts(0.5)).bets.b == pytest.approx(0.5, abs=0.15)
    assert with_evidence(FAIR, forecasts(-1)).bets.b == 0
    assert with_evidence(FAIR, forecasts(1)).perps.b == 0


def test_a_market_weighs_once_however_many_prompts_show_it():
    lucky = [result("popular", True, 0.1)] * 500
    assert fit_to_prices([*markets(float), *lucky], SETTINGS).bets == Calibration()
    assert with_evidence(FAIR, [UnseenForecast("popular", True, 0, 2, True)] * 500).bets.b == 0


def test_only_the_latest_forecasts_count():
    skilled = with_evidence(FAIR, forecasts(1))
    assert with_evidence(skilled, forecasts(0, seed=1, count=1000)).bets.b == 0


def test_an_edge_as_small_as_real_headlines_give_is_not_lost_to_luck():
    assert all(with_evidence(FAIR, forecasts(0.25, seed, 1000)).bets.b for seed in range(40))


@pytest.mark.parametrize("stake", [10, 50])
@pytest.mark.parametrize("price", [0.35, 0.6])
def test_a_win_is_taken_to_pay_about_what_thin_pools_paid(price, stake):
    """The fit is a line through a curve, so it is near and not exact."""

    def outcome(price, won):
        winning = price if won else 1 - price
        pool = Pool(800 * winning, 600 * (1 - winning))
        return SideOutcome(won, price, Reserves(9000, 9000).at_chance(price), pool)

    results = [
        result(f"m{n}", True, 0.3 + n / 1000)._replace(outcome=outcome(0.3 + n / 1000, n % 2 == 0))
        for n in range(400)
    ]
    terms, rules = fit_to_prices(results, SETTINGS).terms, GameRules()
    bet = Trade("m", Side.BUY_YES, stake)
    fitted = terms.profit(bet, None, Quote("m", "", price, True), True, rules)
    assert (terms.payout, terms.liquidity) == (Payout.POOL, pytest.approx(9000))
    assert fitted == pytest.approx(bet_profit(bet, outcome(price, True), rules), rel=0.06)


@pytest.mark.parametrize("returns", [True, False])
def test_a_perpetuals_curve_is_an_edge_only_where_its_price_comes_back(returns):
    moved = PerpOutcome(100, 104, Curve(90), prices_return=returns)
    quote = Quote("acme", "Acme", 100, False)
    results = [Result(quote, str(to), replace(moved, later=to), 1000) for to in (104, 96)]
    terms = fit_to_prices(results, SETTINGS).terms
    assert terms.move == pytest.approx(0.04)
    assert terms.curves == ({"ACME": Curve(90)} if returns else {})
