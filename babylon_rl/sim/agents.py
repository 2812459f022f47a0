"""Scripted agents, and the oracle that they are measured against."""

import random
from dataclasses import dataclass

from babylon_rl.game.actions import Side, Trade
from babylon_rl.sim.settlement import EpisodePosition
from babylon_rl.sim.simulation import Observation
from babylon_rl.sim.world import Regime

STAKE = 50.0
LEVERAGE = 5.0
"""Every scripted agent and the oracle stake alike, so their P&L differs by judgement alone."""


@dataclass(frozen=True)
class ScriptedAgent:
    """An agent that sometimes plays as the oracle does, and otherwise guesses or waits."""

    archetype: str
    skill: float
    """How often it acts as the oracle would. Otherwise it guesses."""
    patience: float
    """How often it waits instead of guessing."""

    def decide(self, view: Observation, rng: random.Random) -> Trade | None:
        """Choose a trade, or None to wait."""
        if rng.random() < self.skill:
            return oracle(view)
        return None if rng.random() < self.patience else rng.choice(both_sides(view))


CAST = tuple(
    ScriptedAgent(archetype, skill, patience)
    for archetype, patience, skills in [
        ("trader", 0.1, (0.1, 0.3, 0.5)),
        ("degen", 0.0, (0.0, 0.0, 0.1)),
        ("researcher", 0.3, (0.2, 0.3, 0.5)),
        ("super-predictor", 0.1, (0.2, 0.3, 0.5)),
    ]
    for skill in skills
)


def oracle(view: Observation) -> Trade | None:
    """Return the trade with the best expected profit. It knows the odds, and not the outcome."""
    best = max(both_sides(view), key=lambda trade: expected_profit(view, trade))
    return best if expected_profit(view, best) > 0 else None


def expected_profit(view: Observation, trade: Trade) -> float:
    """Return the mean profit of opening a position in the market that is in the news."""
    quote = view.tick.quotes[trade.market]
    climate = (view.regime or Regime.CALM).value
    if quote.is_prediction:
        prior, high, low = quote.price, 1.0, 0.0
    else:
        prior = climate.rising
        high = quote.price * (1 + climate.jump)
        low = quote.price * (1 - climate.jump)
    up = view.rules.chance_up(prior, view.tick.news.tone)
    position = EpisodePosition(
        trade.market, trade.side, trade.stake or 0.0, quote.price, trade.leverage
    )
    return up * position.profit(high) + (1 - up) * position.profit(low)


def both_sides(view: Observation) -> list[Trade]:
    """Return the two opposite trades in the market that is in the news."""
    quote = view.tick.quotes[view.tick.news.market]
    if quote.is_prediction:
        return [Trade(quote.market, side, STAKE) for side in (Side.BUY_YES, Side.BUY_NO)]
    return [
        Trade(quote.market, side, STAKE, LEVERAGE) for side in (Side.OPEN_LONG, Side.OPEN_SHORT)
    ]
