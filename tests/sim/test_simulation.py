import random
from dataclasses import replace
from functools import partial

import pytest

from babylon_rl.envs.episodes import EpisodeSpec
from babylon_rl.evaluation.episodes import WorldEpisode
from babylon_rl.evaluation.runner import baseline, play
from babylon_rl.evaluation.statistics import estimate, margin
from babylon_rl.game.actions import Side, Trade
from babylon_rl.sim.agents import expected_profit, oracle
from babylon_rl.sim.prompts import render_prompt
from babylon_rl.sim.settlement import EpisodePosition
from babylon_rl.sim.simulation import Simulation
from babylon_rl.sim.world import Regime, WorldRules, make_world

PREDICTIONS = WorldRules(perp_share=0, companies=12)


def test_a_prediction_pays_by_its_entry_price():
    assert EpisodePosition("m", Side.BUY_YES, 100, 0.25).profit(1) == pytest.approx(99 / 0.25 - 100)
    assert EpisodePosition("m", Side.BUY_NO, 100, 0.25).profit(0) == pytest.approx(99 / 0.75 - 100)
    assert EpisodePosition("m", Side.BUY_YES, 100, 0.25).profit(0) == pytest.approx(-100)


def test_a_perpetual_is_levered_and_can_be_liquidated():
    short = EpisodePosition("X", Side.OPEN_SHORT, 100, 50, leverage=10)
    assert short.profit(49) == pytest.approx(20 - 2)
    assert not short.is_liquidated(54)
    assert (short.is_liquidated(54.6), short.value(54.6)) == (True, 0)
    assert short.value(60) == pytest.approx(-101)


def test_a_liquidated_position_leaves_the_account():
    world = make_world("a", WorldRules(perp_share=1), Regime.VOLATILE)
    ticker = world.ticks[0].news.market
    rose = world.ticks[1].quotes[ticker].price > world.ticks[0].quotes[ticker].price
    simulation = Simulation(world)
    simulation.step(Trade(ticker, Side.OPEN_SHORT if rose else Side.OPEN_LONG, 100, 6))
    assert simulation.positions == ()
    assert simulation.pnl == pytest.approx(-100.6)


def test_one_seed_gives_one_world():
    assert make_world("a") == make_world("a") != make_world("b")


def test_a_fork_goes_its_own_way():
    original = Simulation(make_world("a", PREDICTIONS))
    fork = original.fork()
    fork.step(Trade(fork.view().tick.news.market, Side.BUY_YES, 10))
    assert (original.number, original.balance, original.positions) == (0, 1000, ())
    assert (fork.number, len(fork.positions)) == (1, 1)


def test_part_of_a_position_can_be_sold():
    simulation = Simulation(make_world("a", PREDICTIONS))
    market = simulation.view().tick.news.market
    simulation.execute(Trade(market, Side.BUY_YES, 100))
    simulation.execute(Trade(market, Side.SELL_YES, 40))
    assert simulation.balance == pytest.approx(900 + 39.6)
    assert simulation.pnl == pytest.approx(-1.4)


@pytest.mark.parametrize(
    ("trade", "cause"),
    [
        (Trade("ACME", Side.OPEN_LONG, 1000), "balance"),
        (Trade("ACME", Side.OPEN_LONG, 10, 11), "Leverage"),
        (Trade("ACME", Side.BUY_YES, 10), "no side"),
        (Trade("ACME", Side.CLOSE_POSITION), "no such position"),
        (Trade("NOPE", Side.OPEN_LONG, 10), "No market"),
    ],
)
def test_a_refused_trade_changes_nothing(trade, cause):
    simulation = Simulation(make_world("a", PREDICTIONS))
    assert cause in simulation.step(trade).error
    assert simulation.pnl == 0


@pytest.mark.parametrize("regime", Regime)
def test_random_trading_does_not_make_money(regime):
    """Each random trader has a mirror image, which takes most of the luck out of the mean."""
    opposite = {Side.BUY_YES: Side.BUY_NO, Side.OPEN_LONG: Side.OPEN_SHORT}
    rng, pnls = random.Random(0), []
    for seed in range(8000):
        pair = [Simulation(make_world(str(seed), regime=regime))]
        pair.append(pair[0].fork())
        while not pair[0].done:
            tick = pair[0].view().tick
            quote = tick.quotes[tick.news.market]
            side = Side.BUY_YES if quote.is_prediction else Side.OPEN_LONG
            trade = Trade(quote.market, side, 50, rng.randint(1, 10))
            for simulation, taken in zip(pair, rng.sample([side, opposite[side]], 2), strict=True):
                simulation.step(replace(trade, side=taken))
        pnls.append((pair[0].pnl + pair[1].pnl) / 2)
    pnl = estimate(pnls)
    assert pnl.mean + margin(pnl, 0.01) < 0


def test_regimes_move_prices_as_named():
    def changes(regime):
        worlds = [
            make_world(str(seed), WorldRules(ticks=10, companies=12), regime) for seed in range(100)
        ]
        return estimate(
            [w.final_prices["ACME"] / w.ticks[0].quotes["ACME"].price - 1 for w in worlds]
        )

    assert changes(Regime.BULL).mean > 0.01 > -0.01 > changes(Regime.BEAR).mean
    assert changes(Regime.VOLATILE).standard_error > 1.5 * changes(Regime.CALM).standard_error


def test_the_oracle_earns_what_it_expects_and_more_than_the_agents():
    worlds = [make_world(str(seed), WorldRules(ticks=1)) for seed in range(4000)]
    views = [Simulation(world).view() for world in worlds]
    expected = sum(expected_profit(view, trade) for view in views if (trade := oracle(view)))
    cases = [
        partial(WorldEpisode, EpisodeSpec(str(n), "", "", "", world, "compact"))
        for n, world in enumerate(worlds)
    ]
    earned, scripted = (
        estimate([move.pnl for move in play(baseline(name), cases)])
        for name in ("oracle", "scripted")
    )
    assert abs(earned.mean - expected / len(worlds)) < margin(earned, 0.005)
    assert 0 < scripted.mean < earned.mean / 2


@pytest.mark.parametrize("form", ["compact", "full"])
def test_a_prompt_does_not_depend_on_the_future(form):
    world, other = make_world("a", PREDICTIONS), make_world("b", PREDICTIONS)
    spliced = replace(world, ticks=world.ticks[:2] + other.ticks[2:], final_prices={})
    prompts = []
    for simulation in map(Simulation, (world, spliced)):
        simulation.step(Trade(simulation.view().tick.news.market, Side.BUY_YES, 10))
        prompts.append(render_prompt(simulation.view(), form))
    assert prompts[0] == prompts[1]
