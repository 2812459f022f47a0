"""The kinds of market that a model is benchmarked in, by the archetype that each suits."""

from dataclasses import dataclass, replace

from babylon_rl.settings import GameRules
from babylon_rl.sim.settlement import SIMULATOR_RULES
from babylon_rl.sim.world import Regime, World, WorldRules, make_world


@dataclass(frozen=True)
class Scenario:
    """A kind of market, from which any number of worlds can be drawn."""

    name: str
    archetype: str
    regime: Regime
    rules: WorldRules

    def world(self, seed: str, ticks: int, rules: GameRules = SIMULATOR_RULES) -> World:
        """Draw a world. Of `rules` it takes only which replies can be read."""
        readable = {"actions": rules.actions, "older_replies": rules.older_replies}
        game = self.rules.game.model_copy(update=readable)
        return make_world(seed, replace(self.rules, ticks=ticks, game=game), self.regime)


_PERPS = WorldRules(perp_share=0.6)
_HIGH_LEVERAGE = SIMULATOR_RULES.model_copy(update={"max_leverage": 50})
SCENARIOS = (
    Scenario("bull market", "trader", Regime.BULL, _PERPS),
    Scenario("bear market", "trader", Regime.BEAR, _PERPS),
    Scenario("choppy", "trader", Regime.CHOPPY, _PERPS),
    Scenario("breakout", "trader", Regime.BREAKOUT, _PERPS),
    Scenario("high volatility", "degen", Regime.VOLATILE, _PERPS),
    Scenario("pump", "degen", Regime.PUMP, _PERPS),
    Scenario("leverage", "degen", Regime.CALM, WorldRules(perp_share=1, game=_HIGH_LEVERAGE)),
    Scenario("complex market", "analyst", Regime.CALM, WorldRules(companies=12, market_life=6)),
    Scenario(
        "news driven", "analyst", Regime.CALM, WorldRules(news_accuracy=0.95, idle_news_share=0)
    ),
    Scenario("large position", "whale", Regime.CALM, WorldRules(bankroll=20_000)),
    Scenario("market impact", "whale", Regime.CALM, WorldRules(bankroll=20_000, depth=5000)),
    Scenario("social opportunity", "influencer", Regime.CALM, WorldRules(posted_share=1)),
    Scenario("trending market", "influencer", Regime.TRENDING, _PERPS),
)
